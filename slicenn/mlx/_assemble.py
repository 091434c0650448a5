"""From leaves to the whole weight and back. `assemble` defines what every tuned path computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.cells import Axis, Block, Cells, as_indices
from slicenn._core.partition import REST, Partition
from slicenn._core.plan import Stitch, leaf_axes, stitch_plan
from slicenn.mlx._layout import Layout, Parts

Span = slice | mx.array  # positions along one axis


def as_index(key: tuple[Any, ...]) -> tuple[Span, ...]:
    """One of the core's indices, whose NumPy arrays MLX does not accept as they are."""
    return tuple(part if isinstance(part, slice) else mx.array(part) for part in key)


def index(cells: Cells) -> tuple[Span, ...]:
    """What reads or writes these cells of an array."""
    return as_index(cells.key())


def indices(layout: Layout) -> dict[str, tuple[Span, ...]]:
    cells = layout.partition.cells
    return layout.cached("indices", lambda: {name: index(c) for name, c in cells.items()})


def span(axis: Axis | None) -> Span:
    if axis is None:
        return slice(None)
    return slice(axis.start, axis.stop) if isinstance(axis, range) else mx.array(axis)


class Joint(NamedTuple):
    """Joins parts that share out one axis."""

    plan: Stitch
    gather: mx.array | None

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> Joint:
        plan = stitch_plan(axes)
        return cls(plan, None if plan.gather is None else mx.array(plan.gather))

    def __call__(self, parts: Sequence[mx.array], axis: int) -> mx.array:
        pieces = [
            mx.split(part, [sum(sizes[:n]) for n in range(1, len(sizes))], axis)
            if len(sizes) > 1
            else [part]
            for part, sizes in zip(parts, self.plan.sizes, strict=True)
        ]
        joined = mx.concatenate([pieces[part][piece] for part, piece in self.plan.order], axis)
        return joined if self.gather is None else mx.take(joined, self.gather, axis)


def joint(layout: Layout) -> Joint:
    return layout.cached("joint", lambda: Joint.of(leaf_axes(layout.partition)))


def assemble(parts: Parts) -> mx.array:
    """The weight, as floats. Nothing is computed until something needs its values."""
    dtype = parts.dtype
    return join(parts.layout, [floats(parts, name) for name in parts.named()], dtype)


def floats(parts: Parts, name: str) -> mx.array:
    """One leaf's values, unpacked if need be."""
    if name == REST and parts.packed is not None:
        return parts.packed.rows(indices(parts.layout)[REST][0])
    return parts.leaves[parts.layout.partition.names.index(name)]


def join(layout: Layout, leaves: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
    """Arrays that are laid out as the leaves, as one array that is laid out as the weight."""
    partition, cast = layout.partition, [leaf.astype(dtype) for leaf in leaves]
    if partition.axis is not None:
        return joint(layout)(cast, partition.axis)
    whole = mx.zeros(partition.shape, dtype)
    places = layout.cached("places", lambda: list(map(_place, partition.cells.values())))
    for place, leaf in zip(places, cast, strict=True):
        whole[place] = leaf  # `rest` comes first, so the regions fill its holes
    return whole


def _place(cells: Cells) -> tuple[Span, ...]:
    """As `index`. MLX cannot differentiate a write whose index has a slice after an array."""
    if isinstance(cells, Block) and not all(isinstance(axis, range) for axis in cells.axes):
        return as_index(np.ix_(*map(as_indices, cells.axes)))
    return index(cells)


def take(partition: Partition, whole: mx.array, name: str) -> mx.array:
    """One leaf's share of a weight-shaped array."""
    part = whole[index(partition.cells[name])]
    return emptied(partition, part) if name == REST and partition.holed else part


def emptied(partition: Partition, base: mx.array) -> mx.array:
    """`base` with zeros under the carved regions, as a holed `rest` is stored."""
    base = mx.array(base)
    for hole in partition.carved_names:
        base[index(partition.cells[hole])] = 0
    return base


def owned(part: mx.array) -> mx.array:
    """`part`, evaluated into memory of its own. A slice would keep all of its source alive."""
    # `mx.contiguous` keeps a slice that is nearly all of its source, which costs next to nothing.
    part = mx.contiguous(part)
    mx.eval(part)
    return part


def refine(values: mx.array, exact: mx.array) -> mx.array:
    """`values` in the dtype of `exact`, with its further bits wherever it rounds to them."""
    if exact.dtype.size <= values.dtype.size:
        return values
    return mx.where(exact.astype(values.dtype) == values, exact, values.astype(exact.dtype))


def divide(parts: Parts, whole: mx.array) -> dict[str, mx.array]:
    """New leaves for new values. A wide leaf keeps its bits where nothing changed."""
    layout, leaves = parts.layout, {}
    for name, old in parts.named().items():
        part = take(layout.partition, whole, name)
        part = refine(part, old) if name in layout.stored else part
        leaves[name] = mx.contiguous(part.astype(layout.leaf_dtype(name, whole.dtype)))
    return leaves


def repack(parts: Parts) -> dict[str, mx.array]:
    """A quantized weight's stock parameters. Only rows that are new or changed are packed again."""
    packed, layout = parts.packed, parts.layout
    assert packed is not None
    arrays: dict[str, Any] = {key: mx.array(array) for key, array in packed.arrays.items()}
    for name, leaf in parts.regions().items():
        fresh = packed.pack(leaf)
        if name in layout.partition.carved_names:
            rows = indices(layout)[name][0]
            same = (packed.rows(rows) == leaf).all(axis=1, keepdims=True)
            for key, array in arrays.items():
                array[rows] = mx.where(same, array[rows], fresh[key])
        else:
            arrays = {key: mx.concatenate([array, fresh[key]]) for key, array in arrays.items()}
    return arrays
