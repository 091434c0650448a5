"""The two ways to store a split weight: cut into blocks, or overlaid.

Cut into blocks, `rest` holds only the elements that no region has. Overlaid, `rest` is the weight
as it was, and the regions take precedence over the elements that they cover. Nothing writes to
covered elements, so they are the regions' initial values. A quantized weight is always overlaid.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.elements import Block, Elements, Shape, as_axis, as_indices, is_whole
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import Packed
from slicenn.mlx._storage.arrays import Arrays, Span, index, owned, refine, span


class Divided(NamedTuple):
    """A stock layer's arrays for one weight, divided into a split layer's leaves."""

    leaves: Arrays  # by region name
    companions: Arrays  # a packed matrix's scales and biases, by the module's keys
    dtype: mx.Dtype  # what the layer computes in


class Rest:
    """The leaf `rest` at one moment, and how to read it. This class is for a weight of floats."""

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        self.partition, self.leaf = partition, leaf

    def read(self, elements: Elements) -> mx.array:
        """The floats that the leaf holds for these elements of the weight."""
        return self.leaf[index(self.partition.within_rest(elements))]

    def with_values(self, values: mx.array) -> mx.array:
        """The leaf after it is assigned `values`, which have its shape. Covered elements stay."""
        values = mx.array(values)  # a new object, so that the caller's is not written to
        for name in self.partition.covering:
            covered = index(self.partition.elements[name])
            values[covered] = self.leaf[covered]
        return values

    def take_rows(self, count: int) -> tuple[mx.array, Arrays, Arrays]:
        """Keep the first `count` rows of the base, because a grown region takes the others.

        Returns the leaf, its companion arrays, and whatever `put_rows` needs to undo this.
        """
        return self.leaf[:count] if self.partition.is_overlay else self.leaf, {}, {}

    def rearranged(self, after: Partition, base: Callable[[], mx.array]) -> mx.array:
        """The leaf for another partition. `base` assembles the weight with initial values."""
        before, wanted = self.partition, after.elements[REST]
        cut_out, still_cut_out = ({*p.carved_names}.difference(p.covering) for p in (before, after))
        if REST not in before.elements or after.base != before.base or cut_out - still_cut_out:
            return base()[index(wanted)]
        return self.leaf if wanted == before.elements[REST] else self.read(wanted)

    def put_rows(self, rows: Arrays) -> tuple[mx.array, Arrays]:
        """The leaf and its companion arrays with the rows that `take_rows` set aside."""
        return self.leaf, {}

    @property
    def dtype(self) -> mx.Dtype | None:
        """What the layer computes in, if the dtypes of its leaves do not tell."""
        return None

    def floats(self) -> mx.array:
        """The whole leaf as floats."""
        return self.leaf

    def times(self, x: mx.array) -> mx.array:
        """`x @ leaf.T`."""
        return x @ self.leaf.T

    def rows(self, ids: Span) -> mx.array:
        """`leaf[ids]`, as floats."""
        return self.leaf[ids]

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        """The shapes of the stock layer's arrays for the weight `name`, by their keys."""
        return {name: self.partition.shape}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        """The stock layer's arrays for the weight `name`. `whole` assembles the weight."""
        return {name: whole()}

    def from_stock(self, stock: Arrays, exact: Arrays) -> Divided:
        """Divide the stock layer's arrays among the leaves.

        `exact` has regions in a wider dtype. Each is used only where it rounds to the stock value.
        """
        (whole,) = stock.values()
        leaves = {name: whole[index(part)] for name, part in self.partition.elements.items()}
        for name, leaf in leaves.items():
            if name == REST:
                leaves[name] = self.with_values(leaf)
            elif name in exact:
                leaves[name] = refine(leaf, exact[name])
        return Divided(leaves, {}, whole.dtype)


class PackedRest(Rest):
    """An overlay's `rest` that is quantized. It is kept even if regions cover all of it."""

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        super().__init__(partition, module, leaf)
        self.packed = Packed.of(module, leaf)

    @property
    def dtype(self) -> mx.Dtype:
        return self.packed.dtype

    def floats(self) -> mx.array:
        return self.rows(slice(None))

    def read(self, elements: Elements) -> mx.array:
        rows, columns = map(span, _block(elements).axes)
        return self.rows(rows)[:, columns]

    def times(self, x: mx.array) -> mx.array:
        return self.packed.times(x)

    def rows(self, ids: Span) -> mx.array:
        return self.packed.rows(ids)

    def with_values(self, values: mx.array) -> mx.array:
        """Packed values make sense only beside their own scales, so they are taken whole."""
        return values

    def rearranged(self, after: Partition, base: Callable[[], mx.array]) -> mx.array:
        return self.leaf

    def take_rows(self, count: int) -> tuple[mx.array, Arrays, Arrays]:
        kept = {key: owned(array[:count]) for key, array in self.packed.arrays.items()}
        taken = {key: owned(array[count:]) for key, array in self.packed.arrays.items()}
        return kept.pop("weight"), kept, taken

    def put_rows(self, rows: Arrays) -> tuple[mx.array, Arrays]:
        longer = {key: owned(mx.concatenate([self.packed.arrays[key], rows[key]])) for key in rows}
        return longer.pop("weight"), longer

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        rows = self.partition.shape[0]
        return {key: (rows, array.shape[1]) for key, array in self.packed.arrays.items()}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        return self._with_regions_packed(regions)

    def from_stock(self, stock: Arrays, exact: Arrays) -> Divided:
        # Packing a region moves its neighbours too, so the base stays if the arrays came from it.
        if self._is_saved_from_this_base(stock, exact):
            base, dtype = dict(self.packed.arrays), self.dtype
            regions = {name: exact[name] for name in self._region_blocks()}
        else:
            loaded = Packed(stock, self.packed.options)
            base, dtype = self._base_from(loaded), loaded.dtype
            regions = {
                name: _unpacked_region(loaded, block, exact.get(name))
                for name, block in self._region_blocks().items()
            }
        return Divided(regions | {REST: base.pop("weight")}, base, dtype)

    def _region_blocks(self) -> dict[str, Block]:
        return {name: _block(e) for name, e in self.partition.elements.items() if name != REST}

    def _is_saved_from_this_base(self, stock: Arrays, regions: Arrays) -> bool:
        """Whether `stock` is just what this base gives when `regions` are packed into it."""
        same_dtype = Packed(stock, self.packed.options).dtype == self.dtype
        if not (same_dtype and regions.keys() >= self._region_blocks().keys()):
            return False
        requantized = self._with_regions_packed(regions)
        return all(mx.array_equal(requantized[key], array) for key, array in stock.items())

    def _base_from(self, loaded: Packed) -> Arrays:
        """The base's rows of `loaded`. Rows that a region covers whole stay as they are."""
        height, width = self.partition.base
        base = {key: array[:height] for key, array in loaded.arrays.items()}
        for name in self.partition.carved_names:
            rows, columns = _block(self.partition.elements[name]).axes
            if is_whole(columns, width):
                for key, array in base.items():
                    array[span(rows)] = self.packed.arrays[key][span(rows)]
        return base

    def _with_regions_packed(self, regions: Arrays) -> Arrays:
        """The stock layer's arrays. Only rows that are new or have changed are packed again."""
        arrays, partition = dict(self.packed.arrays), self.partition
        blocks = {name: _block(partition.elements[name]) for name in partition.carved_names}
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


def _unpacked_region(loaded: Packed, block: Block, exact: mx.array | None) -> mx.array:
    """A region's values in a packed matrix, or its `exact` ones in the rows where the two agree."""
    rows, columns = map(span, block.axes)
    whole_rows = loaded.rows(rows)
    values = whole_rows[:, columns]
    if exact is None:
        return values
    if exact.shape == whole_rows.shape:
        agrees = Packed(loaded.pack(exact), loaded.options).rows(slice(None)) == whole_rows
    else:  # the neighbours that it was packed with are lost, so a near value must do
        step = abs(whole_rows).max(axis=1, keepdims=True) / 2 ** (loaded.options["bits"] - 2)
        agrees = abs(exact - values) <= step
    return mx.where(agrees.all(axis=1, keepdims=True), exact, values)


def _block(elements: Elements) -> Block:
    """A quantized layer has no regions of single elements."""
    assert isinstance(elements, Block)
    return elements
