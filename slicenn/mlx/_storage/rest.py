"""The ways to store `rest`. A new one is a subclass here, and a line in `storage_for`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.cells import Cells, Shape
from slicenn._core.errors import SliceError
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import Packed
from slicenn.mlx._storage.arrays import Arrays, Span, index, owned, refine


class Rest(ABC):
    """The leaf of `rest` at one moment, and how it holds what the partition's regions leave."""

    can_train = True
    spans_base = False  # whether its product and rows are those of the whole base

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        self.partition, self.leaf = partition, leaf

    @staticmethod
    @abstractmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        """The leaf's share of an array that is laid out as the `rest` of `before`."""

    @staticmethod  # noqa: B027
    def check(partition: Partition) -> None:
        """Raise if such regions cannot stand beside this kind of `rest`."""

    @property
    def dtype(self) -> mx.Dtype | None:
        """What the layer computes in, if the leaves' dtypes do not say."""
        return None

    def floats(self) -> mx.array:
        """The values that lie at the cells of `rest`."""
        return self.leaf

    def read(self, cells: Cells) -> mx.array:
        """The values of some cells that it still covers."""
        return self.leaf[index(self.partition.within_rest(cells))]

    def times(self, x: mx.array) -> mx.array:
        return x @ self.leaf.T

    def rows(self, ids: Span) -> mx.array:
        return self.leaf[ids]

    def carved(self, after: Partition) -> mx.array:
        """The leaf once more regions have been cut out."""
        return owned(storage_for(after).cut(self.partition, after, self.leaf))

    def shortened(self, rows: int) -> Arrays:
        """The module's arrays that must change if a region has taken over the last rows."""
        return {}

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        """The shapes of the stock layer's arrays for the weight `name`, by their keys."""
        return {name: self.partition.shape}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        """What the stock layer would hold. `whole` assembles the weight."""
        return {name: whole()}

    def from_stock(self, stock: Arrays, exact: Arrays) -> tuple[Arrays, mx.Dtype]:
        """Leaves by name for the stock layer's arrays, and the dtype of those.

        Other arrays of the module come under a dot and their key. `exact` only adds the bits
        that the stock arrays lack.
        """
        (whole,), partition = stock.values(), self.partition
        leaves = {name: whole[index(cells)] for name, cells in partition.cells.items()}
        if REST in leaves:
            leaves[REST] = self.cut(partition, partition, leaves[REST])
        wide = {name: refine(leaves[name], leaf) for name, leaf in exact.items() if name != REST}
        return leaves | wide, whole.dtype


class BlockRest(Rest):
    """The remainder is a block, and its leaf holds just that. So it is when nothing remains."""

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        return old if before is after else old[index(before.within_rest(after.cells[REST]))]


class HoledRest(Rest):
    """The leaf keeps the base shape, with zeros under the regions.

    Products subtract whatever those entries hold, in case a loop over all parameters fills them.
    """

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        base = mx.zeros(after.base, old.dtype)
        base[index(before.cells[REST])] = old
        for hole in after.holes:
            base[index(after.cells[hole])] = 0
        return base


class PackedRest(Rest):
    """The leaf is a quantized layer's whole packed matrix. The regions' rows take precedence."""

    can_train, spans_base = False, True

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        super().__init__(partition, module, leaf)
        self.packed = Packed.of(module, leaf)

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        return old

    @staticmethod
    def check(partition: Partition) -> None:
        if partition.axis != 0:
            raise SliceError(
                "on a quantized layer, regions must be whole rows. Choose rows, or keep this layer "
                "as floats."
            )

    @property
    def dtype(self) -> mx.Dtype:
        return self.packed.dtype

    def floats(self) -> mx.array:
        return self.read(self.partition.cells[REST])

    def read(self, cells: Cells) -> mx.array:
        return self.packed.rows(index(cells)[0])

    def times(self, x: mx.array) -> mx.array:
        return self.packed.times(x)

    def rows(self, ids: Span) -> mx.array:
        return self.packed.rows(ids)

    def carved(self, after: Partition) -> mx.array:
        return self.leaf

    def shortened(self, rows: int) -> Arrays:
        arrays = self.packed.arrays if self.packed.shape[0] > rows else {}
        return {key: owned(array[:rows]) for key, array in arrays.items()}

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        rows = self.partition.shape[0]
        return {key: (rows, array.shape[1]) for key, array in self.packed.arrays.items()}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        """Only rows that are new or changed are packed again."""
        arrays = {key: mx.array(array) for key, array in self.packed.arrays.items()}
        for region, leaf in regions.items():
            fresh = self.packed.pack(leaf)
            if region in self.partition.carved_names:
                rows = index(self.partition.cells[region])[0]
                same = (self.packed.rows(rows) == leaf).all(axis=1, keepdims=True)
                for key, array in arrays.items():
                    array[rows] = mx.where(same, array[rows], fresh[key])
            else:
                arrays = {key: mx.concatenate([array, fresh[key]]) for key, array in arrays.items()}
        return arrays

    def from_stock(self, stock: Arrays, exact: Arrays) -> tuple[Arrays, mx.Dtype]:
        loaded, leaves = Packed(stock, self.packed.options), {}
        for name in (name for name in self.partition.names if name != REST):
            rows = loaded.rows(index(self.partition.cells[name])[0])
            wide = exact.get(name, rows)
            repacked = Packed(loaded.pack(wide), loaded.options).rows(slice(None))
            leaves[name] = mx.where((repacked == rows).all(axis=1, keepdims=True), wide, rows)
        base = {f".{key}": array[: self.partition.base[0]] for key, array in stock.items()}
        return leaves | {REST: base.pop(".weight")} | base, loaded.dtype


def storage_for(partition: Partition, quantized: bool = False) -> type[Rest]:
    return PackedRest if quantized else HoledRest if partition.holed else BlockRest
