"""`x @ weight.T` as one product for each leaf.

MLX's lazy graph does not skip a frozen leaf's gradient behind a concatenation. With a product
of its own, a frozen leaf costs no copy and no gradient.
"""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.elements import Block, as_indices
from slicenn._core.partition import Partition
from slicenn._core.plan import product_plan
from slicenn.mlx._storage.arrays import Span, span
from slicenn.mlx._storage.assemble import Joint, assemble
from slicenn.mlx._storage.state import Parts, SplitState

_THIN = 128  # rows; transposing the product of a wider block would cost more than it saves


class _Term(NamedTuple):
    leaves: tuple[int, ...]
    outputs: Span | None  # None means all of them
    inputs: Span


class _Plan(NamedTuple):
    terms: list[_Term]
    joint: Joint | None  # joins the products, if the leaves are whole rows
    cuts: list[int] | None  # where to split the input, if the leaves are runs of whole columns
    places: list[int]  # each term's piece of that split


def linear(x: mx.array, parts: Parts, bias: mx.array | None = None) -> mx.array:
    partition = parts.split.partition
    if x.shape[-1:] != partition.shape[1:]:  # slices of `x` would hide the mismatch
        raise ValueError(
            f"{parts.split.path}: an input of shape {x.shape} does not fit a weight of shape "
            f"{partition.shape}."
        )
    out = _over_packed(x, parts) if parts.rest.spans_base else _product(x, parts)
    return out if bias is None else out + bias


def bundle(parts: Parts, numbers: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Some leaves as one array of `dtype`, with no copy of a lone leaf that already has it."""
    cast = [parts.leaves[number].astype(dtype) for number in numbers]
    return cast[0] if len(cast) == 1 else mx.concatenate(cast, parts.split.partition.cut_axis)


def _product(x: mx.array, parts: Parts) -> mx.array:
    split, dtype, partition = parts.split, parts.dtype, parts.split.partition
    plan = split.cached(("product", parts.trainable), lambda: _plan(partition, parts.trainable))
    if plan is None:
        return x @ assemble(parts).T
    if plan.joint is not None:
        return plan.joint([_times(x, bundle(parts, t.leaves, dtype)) for t in plan.terms], -1)
    out = None
    # `rest` comes last, and adds to the others as it multiplies.
    for term, inputs in reversed(list(zip(plan.terms, _inputs(x, plan), strict=True))):
        block, name = bundle(parts, term.leaves, dtype), partition.names[term.leaves[0]]
        if name in partition.covering:
            rows = parts.leaves[0] if term.outputs is None else parts.leaves[0][term.outputs]
            block = block - _columns(rows, term.inputs)
        if term.outputs is None:
            out = inputs @ block.T if out is None else mx.addmm(out, inputs, block.T)
        else:
            share = inputs @ block.T
            out = mx.zeros((*x.shape[:-1], partition.shape[0]), share.dtype) if out is None else out
            out[..., term.outputs] = out[..., term.outputs] + share
    assert out is not None
    return out


def _times(x: mx.array, block: mx.array) -> mx.array:
    """`x @ block.T`. This form gives a thin block a contiguous gradient, quicker to step."""
    if len(block) > _THIN:
        return x @ block.T
    flat = x.reshape(-1, x.shape[-1])
    return (block @ flat.T).T.reshape(*x.shape[:-1], len(block))


def _columns(array: mx.array, which: Span) -> mx.array:
    """`array[..., which]`. On a CPU, `take` is much quicker than indexing with an array."""
    return array[..., which] if isinstance(which, slice) else mx.take(array, which, -1)


def _inputs(x: mx.array, plan: _Plan) -> list[mx.array]:
    """Each term's columns of `x`. A split's gradient is one join, where slices would each pad."""
    if plan.cuts is None:
        return [_columns(x, term.inputs) for term in plan.terms]
    pieces = mx.split(x, plan.cuts, -1)
    return [pieces[place] for place in plan.places]


def _plan(partition: Partition, trainable: tuple[bool, ...]) -> _Plan | None:
    plan = product_plan(partition, 0, trainable)
    if plan is None or plan.scattered:  # MLX has no sparse product
        return None
    terms = [
        _Term(term.leaves, None if term.outputs is None else span(term.outputs), span(term.inputs))
        for term in plan.terms
    ]
    rows = [range(partition.shape[0]) if t.outputs is None else t.outputs for t in plan.terms]
    joint = Joint.of(rows) if partition.axis == 0 else None
    starts = [t.inputs.start for t in plan.terms if isinstance(t.inputs, range)]
    if partition.axis != 1 or len(starts) < len(terms):
        return _Plan(terms, joint, None, [])
    ordered = sorted(starts)
    return _Plan(terms, joint, ordered[1:], [ordered.index(start) for start in starts])


class _Patch(NamedTuple):
    """A region that lies over a packed matrix. None means all outputs, or all inputs."""

    outputs: Span | None
    inputs: Span | None


def _over_packed(x: mx.array, parts: Parts) -> mx.array:
    """The packed product, without the inputs and outputs that regions hold, and then theirs.

    Only the rows under a block are ever unpacked.
    """
    split, rest, regions = parts.split, parts.rest, parts.regions()
    patches, kept = split.cached(("packed", split.disabled), lambda: _patches(split))
    out = rest.times(x if kept is None else mx.where(kept, x, 0))
    for name, (outputs, inputs) in patches.items():
        block = regions[name].astype(out.dtype)
        if inputs is None:
            out[..., outputs] = _times(x, block)
        elif outputs is None:
            out = mx.addmm(out, _columns(x, inputs), block.T)
        else:
            change = block - _columns(rest.rows(outputs), inputs)
            out[..., outputs] = out[..., outputs] + _columns(x, inputs) @ change.T
    grown = [x @ regions[name].astype(out.dtype).T for name, _, _ in split.partition.growth]
    return mx.concatenate([out, *grown], -1) if grown else out


def _patches(split: SplitState) -> tuple[dict[str, _Patch], mx.array | None]:
    """The regions that are on, and which inputs none of them holds whole."""
    partition, patches = split.partition, {}
    kept = np.ones(partition.base[1], bool)
    for name in (name for name in partition.carved_names if name not in split.disabled):
        elements = partition.elements[name]
        assert isinstance(elements, Block)
        cut = elements.cut_axes(partition.base) or (0,)
        patches[name] = _Patch(*(span(elements.axes[d]) if d in cut else None for d in (0, 1)))
        if 0 not in cut:
            kept[as_indices(elements.axes[1])] = False
    return patches, None if kept.all() else mx.array(kept)
