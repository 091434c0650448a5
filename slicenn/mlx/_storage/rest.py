"""The ways to store `rest`. A new one is a subclass here, and a line in `storage_for`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.elements import Block, Elements, Shape, as_axis, as_indices
from slicenn._core.model import refusals
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import Packed
from slicenn.mlx._storage.arrays import Arrays, Span, index, owned, refine, span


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
        """The values that lie at the elements of `rest`."""
        return self.leaf

    def read(self, elements: Elements) -> mx.array:
        """The values of some elements that it still covers."""
        return self.leaf[index(self.partition.within_rest(elements))]

    def times(self, x: mx.array) -> mx.array:
        return x @ self.leaf.T

    def rows(self, ids: Span) -> mx.array:
        return self.leaf[ids]

    def carved(self, after: Partition) -> mx.array:
        """The leaf once more regions have been cut out."""
        if after.stays_overlay:
            return self.leaf
        return owned(storage_for(after).cut(self.partition, after, self.leaf))

    def share(self, values: mx.array) -> mx.array:
        """The leaf for other values at the elements of `rest`."""
        return self.cut(self.partition, self.partition, values)

    def shortened(self, rows: int) -> Arrays:
        """The module's arrays that must change if a region has taken over the last rows."""
        return {}

    def between(self, start: int, stop: int) -> Arrays:
        """Those rows of the module's arrays, if first values would not give them back."""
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
        leaves = {name: whole[index(elements)] for name, elements in partition.elements.items()}
        if REST in leaves:
            leaves[REST] = self.share(leaves[REST])
        wide = {name: refine(leaves[name], leaf) for name, leaf in exact.items() if name != REST}
        return leaves | wide, whole.dtype


class BlockRest(Rest):
    """The remainder is a block, and its leaf holds just that. So it is when nothing remains."""

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        return old if before is after else old[index(before.within_rest(after.elements[REST]))]


class HoledRest(Rest):
    """The leaf keeps the base shape, with zeros under the regions.

    Products subtract whatever those entries hold, in case a loop over all parameters fills them.
    """

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        base = mx.zeros(after.base, old.dtype)
        base[index(before.elements[REST])] = old
        for hole in after.covering:
            base[index(after.elements[hole])] = 0
        return base


class OverlayRest(HoledRest):
    """The leaf is the array that the weight was, so its holes hold the regions' first values."""

    def shortened(self, rows: int) -> Arrays:
        return {"weight": self.leaf[:rows]} if len(self.leaf) > rows else {}

    def share(self, values: mx.array) -> mx.array:
        """The holes stay as they are, so that the checksum tells only of other elements."""
        values = mx.array(values)
        for hole in (index(self.partition.elements[name]) for name in self.partition.covering):
            values[hole] = self.leaf[hole]
        return values


class PackedRest(Rest):
    """The leaf is a quantized layer's whole packed matrix. The regions take precedence."""

    can_train, spans_base = False, True

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        super().__init__(partition, module, leaf)
        self.packed = Packed.of(module, leaf)

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        return old

    @staticmethod
    def check(partition: Partition) -> None:
        refusals.check_packable(partition)

    @property
    def dtype(self) -> mx.Dtype:
        return self.packed.dtype

    def floats(self) -> mx.array:
        return self.read(self.partition.elements[REST])

    def read(self, elements: Elements) -> mx.array:
        assert isinstance(elements, Block)
        return self.packed.rows(span(elements.axes[0]))[:, span(elements.axes[1])]

    def times(self, x: mx.array) -> mx.array:
        return self.packed.times(x)

    def rows(self, ids: Span) -> mx.array:
        return self.packed.rows(ids)

    def carved(self, after: Partition) -> mx.array:
        return self.leaf

    def shortened(self, rows: int) -> Arrays:
        return self.between(0, rows) if self.packed.shape[0] > rows else {}

    def between(self, start: int, stop: int) -> Arrays:
        arrays = self.packed.arrays if stop > start else {}
        return {key: owned(array[start:stop]) for key, array in arrays.items()}

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        rows = self.partition.shape[0]
        return {key: (rows, array.shape[1]) for key, array in self.packed.arrays.items()}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        return self._repacked(regions)

    def _repacked(self, regions: Arrays) -> Arrays:
        """Only rows that are new or changed are packed again."""
        arrays, partition = dict(self.packed.arrays), self.partition
        blocks = {name: _block(partition, name) for name in partition.carved_names}
        if blocks:
            touched = np.unique(np.concatenate([as_indices(b.axes[0]) for b in blocks.values()]))
            rows = mx.array(touched)
            old = self.packed.rows(rows).astype(mx.float32)
            new = mx.array(old)
            for name, block in blocks.items():
                local = as_axis(np.searchsorted(touched, as_indices(block.axes[0])))
                new[index(Block((local, block.axes[1])))] = regions[name]
            same = (old == new).all(axis=1, keepdims=True)
            for key, fresh in self.packed.pack(new).items():
                arrays[key] = mx.array(arrays[key])
                arrays[key][rows] = mx.where(same, arrays[key][rows], fresh)
        for growth in partition.growth:
            grown = self.packed.pack(regions[growth.name])
            arrays = {key: mx.concatenate([array, grown[key]]) for key, array in arrays.items()}
        return arrays

    def from_stock(self, stock: Arrays, exact: Arrays) -> tuple[Arrays, mx.Dtype]:
        """Packing moves a region's neighbours too, so a checkpoint of this base leaves it alone."""
        loaded, leaves = Packed(stock, self.packed.options), {}
        names = [name for name in self.partition.names if name != REST]
        if exact.keys() >= set(names) and loaded.dtype == self.dtype:
            own = self._repacked(exact)
            if all(mx.array_equal(own[key], array) for key, array in stock.items()):
                kept = {f".{key}": array for key, array in self.packed.arrays.items()}
                return {n: exact[n] for n in names} | {REST: kept.pop(".weight")} | kept, self.dtype
        for name in names:
            rows, columns = map(span, _block(self.partition, name).axes)
            whole = loaded.rows(rows)
            leaves[name] = whole[:, columns]
            if name in exact and exact[name].shape == whole.shape:
                repacked = Packed(loaded.pack(exact[name]), loaded.options).rows(slice(None))
                same = (repacked == whole).all(axis=1, keepdims=True)
                leaves[name] = mx.where(same, exact[name], whole)
            elif name in exact:  # what its neighbours were is lost, so ask only for a near value
                step = abs(whole).max(axis=1, keepdims=True) / 2 ** (loaded.options["bits"] - 2)
                near = (abs(exact[name] - leaves[name]) <= step).all(axis=1, keepdims=True)
                leaves[name] = mx.where(near, exact[name], leaves[name])
        base = {f".{key}": array[: self.partition.base[0]] for key, array in stock.items()}
        return leaves | {REST: base.pop(".weight")} | base, loaded.dtype


def _block(partition: Partition, name: str) -> Block:
    elements = partition.elements[name]
    assert isinstance(elements, Block)
    return elements


def storage_for(partition: Partition, quantized: bool = False) -> type[Rest]:
    if quantized or not partition.is_overlay:
        return PackedRest if quantized else BlockRest
    return OverlayRest if partition.stays_overlay else HoledRest
