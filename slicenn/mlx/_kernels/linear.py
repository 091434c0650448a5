"""`x @ weight.T` for a split weight, without assembling it.

MLX's lazy graph does not skip a frozen leaf's gradient behind a concatenation. With a product
of its own, a frozen leaf costs no copy and no gradient.

An overlay's `rest` is only read, so it may be floats or packed. Inputs that a region covers are
zeroed for the stock product, and outputs that a region covers are overwritten. A region that is a
smaller block adds its difference from `rest`, which is read afresh on each call.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.elements import Block, Points, as_indices
from slicenn._core.partition import Partition
from slicenn._core.plan import covering_groups, product_plan
from slicenn.mlx._storage.arrays import Span, span
from slicenn.mlx._storage.assemble import Interleaving, assemble
from slicenn.mlx._storage.state import SplitState, SplitValues


def linear(x: mx.array, values: SplitValues, bias: mx.array | None = None) -> mx.array:
    """`x @ weight.T + bias`. The weight is assembled only if its regions allow no fast path."""
    partition = values.split.partition
    if x.shape[-1:] != partition.shape[1:]:  # slices of `x` would hide the mismatch
        raise ValueError(
            f"{values.split.path}: an input of shape {x.shape} does not fit a weight of shape "
            f"{partition.shape}."
        )
    out = (_overlay_product if partition.is_overlay else _block_product)(x, values)
    if out is None:
        out = x @ assemble(values).T
    return out if bias is None else out + bias


_THIN = 128  # rows; transposing the product of a taller block would cost more than it saves


def concatenated(values: SplitValues, numbers: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """The leaves with these numbers as one array of `dtype`. A lone leaf is not copied."""
    cast = [values.leaves[number].astype(dtype) for number in numbers]
    return cast[0] if len(cast) == 1 else mx.concatenate(cast, values.split.partition.cut_axis)


def times_rows(x: mx.array, block: mx.array) -> mx.array:
    """`x @ block.T`. A block of few rows gets a contiguous gradient, which is quicker to step."""
    if len(block) > _THIN:
        return x @ block.T
    flat = x.reshape(-1, x.shape[-1])
    return (block @ flat.T).T.reshape(*x.shape[:-1], len(block))


def columns(array: mx.array, which: Span | None) -> mx.array:
    """`array[..., which]`. On a CPU, `take` is much quicker than indexing with an array."""
    if which is None:
        return array
    return array[..., which] if isinstance(which, slice) else mx.take(array, which, -1)


def with_columns(array: mx.array, which: Span, values: mx.array) -> mx.array:
    """`array` with `values` in these columns. Assigning by an index array would have no `jvp`."""
    if isinstance(which, slice):
        array = mx.array(array)  # a new object, so that the caller's is not written to
        array[..., which] = values
        return array
    return mx.put_along_axis(array, mx.broadcast_to(which, values.shape), values, -1)


class _Term(NamedTuple):
    """One product: these inputs times these leaves, concatenated, add to these outputs."""

    leaves: tuple[int, ...]
    outputs: Span | None  # None means all of them
    inputs: Span | None


class _Plan(NamedTuple):
    terms: list[_Term]
    join_outputs: Interleaving | None  # if the leaves are whole rows
    # If the leaves are runs of whole columns: where to split the input, and each term's piece.
    input_cuts: list[int] | None
    input_pieces: list[int]


def _block_product(x: mx.array, values: SplitValues) -> mx.array | None:
    """`x @ weight.T`, or None if the weight must be assembled."""
    partition, trainable, dtype = values.split.partition, values.trainable, values.dtype
    plan = values.split.cached(("blocks", trainable), lambda: _plan(partition, trainable))
    if plan is None:
        return None
    if plan.join_outputs is not None:
        products = [times_rows(x, concatenated(values, term.leaves, dtype)) for term in plan.terms]
        return plan.join_outputs(products, -1)
    out = None
    # `rest` comes last, and adds to the others as it multiplies.
    for term, inputs in reversed(list(zip(plan.terms, _inputs(x, plan), strict=True))):
        block = concatenated(values, term.leaves, dtype)
        if term.outputs is None:
            out = inputs @ block.T if out is None else mx.addmm(out, inputs, block.T)
        else:
            share = inputs @ block.T
            if out is None:
                out = mx.zeros((*x.shape[:-1], partition.shape[0]), share.dtype)
            out[..., term.outputs] = out[..., term.outputs] + share
    return out


def _inputs(x: mx.array, plan: _Plan) -> list[mx.array]:
    """Each term's columns of `x`. The gradient of `mx.split` is one join; slices would each pad."""
    if plan.input_cuts is None:
        return [columns(x, term.inputs) for term in plan.terms]
    pieces = mx.split(x, plan.input_cuts, -1)
    return [pieces[number] for number in plan.input_pieces]


def _plan(partition: Partition, trainable: tuple[bool, ...]) -> _Plan | None:
    if any(isinstance(elements, Points) for elements in partition.elements.values()):
        return None  # MLX has no sparse product
    plan = product_plan(partition, 0, trainable)
    if plan is None:
        return None
    terms = [
        _Term(term.leaves, None if term.outputs is None else span(term.outputs), span(term.inputs))
        for term in plan
    ]
    if partition.axis == 0:
        rows = [range(partition.shape[0]) if t.outputs is None else t.outputs for t in plan]
        return _Plan(terms, Interleaving.of(rows), None, [])
    starts = [term.inputs.start for term in plan if isinstance(term.inputs, range)]
    if partition.axis != 1 or len(starts) < len(terms):
        return _Plan(terms, None, None, [])
    ordered = sorted(starts)
    return _Plan(terms, None, ordered[1:], [ordered.index(start) for start in starts])


class _OverlayPlan(NamedTuple):
    patches: list[_Term]
    uncovered_inputs: mx.array | None  # a mask; None if no region covers whole columns
    only_columns: mx.array | None  # their positions, if one patch of whole columns is all


def _overlay_product(x: mx.array, values: SplitValues) -> mx.array | None:
    """`x @ weight.T`, or None if the weight must be assembled."""
    split, trainable, dtype = values.split, values.trainable, values.dtype
    plan = split.cached(
        ("overlay", trainable, split.disabled), lambda: _overlay_plan(split, trainable)
    )
    if plan is None:
        return None
    out = _over_the_base(_first_columns(x, split.partition.base[1]), values, plan, dtype)
    return _with_growth(out, x, values, dtype) if split.partition.growth else out


def _over_the_base(
    x: mx.array, values: SplitValues, plan: _OverlayPlan, dtype: mx.Dtype
) -> mx.array:
    rest, mask = values.rest, plan.uncovered_inputs
    if plan.only_columns is not None and x.dtype == rest.leaf.dtype == dtype != mx.complex64:
        region = concatenated(values, plan.patches[0].leaves, dtype)
        return times_with_columns(x, rest.leaf, region, plan.only_columns)
    out = rest.times(x if mask is None else mx.where(mask, x, 0))
    for leaves, outputs, inputs in plan.patches:
        block = concatenated(values, leaves, dtype)
        if outputs is None:
            out = mx.addmm(out, columns(x, inputs), block.T)
        elif inputs is None:
            out = with_columns(out, outputs, times_rows(x, block))
        else:
            difference = block - columns(rest.rows(outputs), inputs)
            corrected = columns(out, outputs) + columns(x, inputs) @ difference.T
            out = with_columns(out, outputs, corrected)
    return out


def _with_growth(out: mx.array, x: mx.array, values: SplitValues, dtype: mx.Dtype) -> mx.array:
    """Extend the base's product by the grown regions, in the order in which they were added."""
    partition, leaves = values.split.partition, values.named()
    pieces, width = [out], partition.base[1]
    for name, axis, added in partition.growth:
        block = leaves[name].astype(dtype)
        if axis == 0:
            pieces.append(times_rows(_first_columns(x, width), block))
        else:
            pieces = [mx.addmm(mx.concatenate(pieces, -1), x[..., width : width + added], block.T)]
            width += added
    return mx.concatenate(pieces, -1)


def _first_columns(x: mx.array, count: int) -> mx.array:
    return x if x.shape[-1] == count else x[..., :count]


def _overlay_plan(split: SplitState, trainable: tuple[bool, ...]) -> _OverlayPlan | None:
    """Leave out disabled regions, so that with all of them disabled this is the stock product."""
    partition, patches, covered_inputs = split.partition, [], None
    uncovered = np.ones(partition.base[1], bool)
    for leaves, elements in covering_groups(partition, trainable):
        if split.disabled.issuperset(partition.names[number] for number in leaves):
            continue
        if not isinstance(elements, Block):  # MLX has no sparse product
            return None
        rows, inputs = elements.axes
        cut_axes = elements.cut_axes(partition.base)
        if 1 not in cut_axes:
            patches.append(_Term(leaves, span(rows), None))
        elif 0 not in cut_axes:
            patches.append(_Term(leaves, None, span(inputs)))
            covered_inputs = as_indices(inputs)
            uncovered[covered_inputs] = False
        elif trainable[0]:  # a difference would leave rounding errors in the gradient of `rest`
            return None
        else:
            patches.append(_Term(leaves, span(rows), span(inputs)))
    if covered_inputs is None:
        return _OverlayPlan(patches, None, None)
    only_columns = mx.array(covered_inputs, mx.int32) if len(patches) == 1 else None
    return _OverlayPlan(patches, mx.array(uncovered), only_columns)


_Inputs = tuple[mx.array, mx.array, mx.array, mx.array]
_Outputs = tuple[mx.array, mx.array]


def times_with_columns(
    x: mx.array, base: mx.array, region: mx.array, indices: mx.array
) -> mx.array:
    """`x @ weight.T`, where `weight` is `base` with `region` in the columns `indices`.

    The three arrays of values must have the same real dtype.
    """
    flat = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out, _ = _columns_product(
        flat, base, region, mx.broadcast_to(indices, (len(flat), len(indices)))
    )
    return out.reshape(*x.shape[:-1], len(base))


def _zeroed(x: mx.array, indices: mx.array) -> mx.array:
    return mx.put_along_axis(x, indices, mx.array(0, x.dtype), -1)


def _forward(x: mx.array, base: mx.array, region: mx.array, indices: mx.array) -> _Outputs:
    """The region's inputs are an output too, so that the backward pass need not keep all of `x`."""
    indices = mx.stop_gradient(indices)  # `jvp` would give every argument a tangent
    inputs = mx.take_along_axis(x, indices, -1)
    return mx.addmm(_zeroed(x, indices) @ base.T, inputs, region.T), inputs


def _backward(primals: _Inputs, cotangents: _Outputs, outputs: _Outputs) -> _Inputs:
    """MLX evaluates only the gradients that were asked for, so a frozen `base` costs none."""
    x, base, region, indices = primals
    grad_out, grad_inputs = cotangents
    grad_x = mx.put_along_axis(
        grad_out @ base, indices, mx.addmm(grad_inputs, grad_out, region), -1
    )
    transposed = grad_out.T
    return grad_x, transposed @ _zeroed(x, indices), transposed @ outputs[1], indices


_columns_product: Any = mx.custom_function(_forward)
_columns_product.vjp(_backward)
