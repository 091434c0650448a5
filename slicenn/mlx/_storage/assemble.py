"""From leaves to the whole weight and back. `assemble` defines what every fast path computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.elements import Axis, Block, Elements, as_indices
from slicenn._core.plan import Stitch, stitch_plan
from slicenn.mlx._storage.arrays import Arrays, Span, as_index, index
from slicenn.mlx._storage.state import Parts, SplitState


def indices(split: SplitState) -> dict[str, tuple[Span, ...]]:
    elements = split.partition.elements
    return split.cached("indices", lambda: {name: index(c) for name, c in elements.items()})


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


def joint(split: SplitState) -> Joint:
    return split.cached("joint", lambda: Joint.of(split.partition.leaf_axes))


def assemble(parts: Parts) -> mx.array:
    """The weight, as floats. Nothing is computed until something needs its values."""
    return join(parts.split, parts.floats(), parts.dtype)


def join(split: SplitState, leaves: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
    """Arrays that are laid out as the leaves, as one array that is laid out as the weight."""
    partition, cast = split.partition, [leaf.astype(dtype) for leaf in leaves]
    if partition.axis is not None:
        return joint(split)(cast, partition.axis)
    whole = mx.zeros(partition.shape, dtype)
    places = split.cached("places", lambda: list(map(_place, partition.elements.values())))
    for place, leaf in zip(places, cast, strict=True):
        whole[place] = leaf  # `rest` comes first, so the regions fill its holes
    return whole


def _place(elements: Elements) -> tuple[Span, ...]:
    """As `index`. MLX cannot differentiate a write whose index has a slice after an array."""
    if isinstance(elements, Block) and not all(isinstance(axis, range) for axis in elements.axes):
        return as_index(np.ix_(*map(as_indices, elements.axes)))
    return index(elements)


def stock_arrays(parts: Parts, name: str) -> Arrays:
    """What the stock layer would hold in place of these leaves, by its own keys."""
    return parts.rest.to_stock(name, parts.regions(), lambda: assemble(parts))
