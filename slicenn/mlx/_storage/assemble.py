"""From leaves to the whole weight. `assemble` defines what every fast path must compute."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.elements import Axis, Block, Elements, as_indices
from slicenn._core.plan import Stitch, stitch_plan
from slicenn.mlx._storage.arrays import Arrays, Span, as_index, index
from slicenn.mlx._storage.state import SplitState, SplitValues


class Interleaving(NamedTuple):
    """Joins arrays that each hold some of the positions along one axis."""

    plan: Stitch
    gather: mx.array | None

    @classmethod
    def of(cls, positions: Sequence[Axis]) -> Interleaving:
        plan = stitch_plan(positions)
        return cls(plan, None if plan.gather is None else mx.array(plan.gather))

    def __call__(self, arrays: Sequence[mx.array], axis: int) -> mx.array:
        pieces = [
            mx.split(array, list(itertools.accumulate(sizes[:-1])), axis) if sizes[1:] else [array]
            for array, sizes in zip(arrays, self.plan.sizes, strict=True)
        ]
        joined = mx.concatenate([pieces[array][piece] for array, piece in self.plan.order], axis)
        return joined if self.gather is None else mx.take(joined, self.gather, axis)


def interleaving(split: SplitState) -> Interleaving:
    """What joins the leaves of a weight that is cut into blocks along one axis."""
    return split.cached("interleaving", lambda: Interleaving.of(split.partition.leaf_axes))


def assemble(values: SplitValues) -> mx.array:
    """The weight, as a new array of floats. Nothing is computed until its values are needed."""
    return join(values.split, values.floats(), values.dtype)


def join(split: SplitState, leaves: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
    """Join arrays that have the shapes of the leaves into one that has the shape of the weight."""
    partition, leaves = split.partition, [leaf.astype(dtype) for leaf in leaves]
    if partition.axis is not None:
        return interleaving(split)(leaves, partition.axis)
    whole, elements = mx.zeros(partition.shape, dtype), partition.elements.values()
    indices = split.cached("indices", lambda: list(map(_differentiable_index, elements)))
    # `rest` comes first, so the regions of an overlay replace the elements that they cover.
    for where, leaf in zip(indices, leaves, strict=True):
        whole[where] = leaf
    return whole


def _differentiable_index(elements: Elements) -> tuple[Span, ...]:
    """MLX cannot differentiate a write whose index has a slice after an array, so use no slice."""
    if isinstance(elements, Block) and not all(isinstance(axis, range) for axis in elements.axes):
        return as_index(np.ix_(*map(as_indices, elements.axes)))
    return index(elements)


def stock_arrays(values: SplitValues, name: str) -> Arrays:
    """What the stock layer would hold for the weight `name`, by its own keys."""
    return values.rest.to_stock(name, values.regions(), lambda: assemble(values))
