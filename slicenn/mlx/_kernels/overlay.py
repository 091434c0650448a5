"""The product with an overlaid weight: the stock product with `rest`, and thin ones for regions.

`rest` is only read, so it may be floats or packed. Inputs that a region covers are zeroed for the
stock product, and outputs that a region covers are overwritten. A region that is a smaller block
adds its difference from `rest`, which is read afresh on each call.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from slicenn._core.elements import Block, as_indices
from slicenn._core.plan import covering_groups
from slicenn.mlx._kernels.products import columns, concatenated, times_rows, with_columns
from slicenn.mlx._storage.arrays import Span, span
from slicenn.mlx._storage.state import SplitState, SplitValues


class _Patch(NamedTuple):
    """Leaves that lie over `rest` as one block. None means all outputs, or all inputs."""

    leaves: tuple[int, ...]
    outputs: Span | None
    inputs: Span | None


class _Plan(NamedTuple):
    patches: list[_Patch]
    uncovered_inputs: mx.array | None  # a mask; None if no region covers whole columns
    only_columns: mx.array | None  # their positions, if one patch of whole columns is all


def product(x: mx.array, values: SplitValues) -> mx.array | None:
    """`x @ weight.T`, or None if the weight must be assembled."""
    split, trainable, dtype = values.split, values.trainable, values.dtype
    plan = split.cached(("overlay", trainable, split.disabled), lambda: _plan(split, trainable))
    if plan is None:
        return None
    out = _over_the_base(_first_columns(x, split.partition.base[1]), values, plan, dtype)
    return _with_growth(out, x, values, dtype) if split.partition.growth else out


def _over_the_base(x: mx.array, values: SplitValues, plan: _Plan, dtype: mx.Dtype) -> mx.array:
    rest, mask = values.rest, plan.uncovered_inputs
    if plan.only_columns is not None and x.dtype == rest.leaf.dtype == dtype != mx.complex64:
        region = concatenated(values, plan.patches[0].leaves, dtype)
        return times_with_columns(x, rest.leaf, region, plan.only_columns)
    out = rest.times(x if mask is None else mx.where(mask, x, 0))
    for leaves, outputs, inputs in plan.patches:
        block = concatenated(values, leaves, dtype)
        if outputs is None:
            assert inputs is not None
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


def _plan(split: SplitState, trainable: tuple[bool, ...]) -> _Plan | None:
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
            patches.append(_Patch(leaves, span(rows), None))
        elif 0 not in cut_axes:
            patches.append(_Patch(leaves, None, span(inputs)))
            covered_inputs = as_indices(inputs)
            uncovered[covered_inputs] = False
        elif trainable[0]:  # a difference would leave rounding errors in the gradient of `rest`
            return None
        else:
            patches.append(_Patch(leaves, span(rows), span(inputs)))
    if covered_inputs is None:
        return _Plan(patches, None, None)
    only_columns = mx.array(covered_inputs, mx.int32) if len(patches) == 1 else None
    return _Plan(patches, mx.array(uncovered), only_columns)


_Inputs = tuple[mx.array, mx.array, mx.array, mx.array]
_Outputs = tuple[mx.array, mx.array]


def times_with_columns(
    x: mx.array, base: mx.array, region: mx.array, indices: mx.array
) -> mx.array:
    """`x @ weight.T`, where `weight` is `base` with `region` in the columns `indices`.

    The three arrays of values must have the same real dtype.
    """
    flat = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out, _ = _product(flat, base, region, mx.broadcast_to(indices, (len(flat), len(indices))))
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


_product: Any = mx.custom_function(_forward)
_product.vjp(_backward)
