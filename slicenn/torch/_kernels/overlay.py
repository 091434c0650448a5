"""An overlay's product with an input: one stock product, and a thin one for each gradient.

Floats are written through: the regions go into the holes of `rest`, which is then the weight.
Where nothing may be written, the holes are masked out. A packed `rest` gets a correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels.blocks import block_gradient, sum_products
from slicenn.torch._kernels.scattered import sampled_gradient
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import cat, filled, patch_values, restrict
from slicenn.torch._storage.holes import is_writable, put
from slicenn.torch._storage.plans import Overlay, Patch
from slicenn.torch._storage.rest import PackedRest
from slicenn.torch._storage.state import Leaves, SplitState


def product(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """As `linear`, for an input that fits. None says to assemble the weight."""
    if split.base == split.shape:
        return _over_base(x, split, leaves, bias, out_axis)
    inputs = split.base[1 - out_axis]
    y = _over_base(x[..., :inputs], split, leaves, None, out_axis)
    if y is None:
        return None
    dtype = split.weight_dtype(leaves) if split.quantization is None else x.dtype
    for number, axis in split.plan(plans.overlay, leaves).grown:
        block = _by_outputs(leaves[number].to(dtype), out_axis)
        if axis == out_axis:
            y = cat([y, F.linear(x[..., :inputs], block).to(y.dtype)], -1)
        else:
            y = y + F.linear(x[..., inputs : inputs + block.shape[1]], block)
            inputs += block.shape[1]
    return y if bias is None else y + bias.to(y.dtype)


def _by_outputs(matrix: Tensor, out_axis: int) -> Tensor:
    return matrix.t() if out_axis else matrix


def _over_base(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    rest, recording = leaves[0], torch.is_grad_enabled()
    if split.quantization is not None:
        return _over_packed(x, split, leaves, bias, out_axis)
    if internals.tracing() or not is_writable(rest):
        return _masked(x, split, leaves, bias, out_axis)
    if not recording:
        weight = filled(split, leaves)
        return F.linear(x, weight.t() if out_axis else weight, bias)
    if rest.requires_grad or rest.is_complex():
        return _masked(x, split, leaves, bias, out_axis)
    return _recorded(x, _Call(split, split.plan(plans.overlay, leaves), out_axis), leaves, bias)


def _masked(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """With operations that every transform supports, and whatever the holes hold."""
    plan = split.plan(plans.overlay, leaves)
    if plan.axis is None:
        return None
    rest = _by_outputs(leaves[0], out_axis)
    places = [patch.index.to(x.device) for patch in plan.patches if patch.index is not None]
    blocks = [_by_outputs(v.to(rest.dtype), out_axis) for v in patch_values(leaves, plan)]
    if plan.axis == out_axis:
        y = F.linear(x, rest)
        for index, block in zip(places, blocks, strict=True):
            y = y.index_copy(-1, index, F.linear(x, block))
        return y if bias is None else y + bias.to(y.dtype)
    y = F.linear(x.index_fill(-1, torch.cat(places), 0) if places else x, rest, bias)
    for index, block in zip(places, blocks, strict=True):
        y = y + F.linear(x.index_select(-1, index), block)
    return y


def _over_packed(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    plan, quantization = split.plan(plans.overlay, leaves), split.quantization
    assert quantization is not None
    if out_axis or plan.has_points:
        return None
    cast = x.to(quantization.compute_dtype(x))
    if not internals.tracing():
        y = _recorded(cast, _Call(split, plan, 0), leaves, bias)
    else:
        y = _packed(split).times(cast, leaves[0], bias)
        changes = _changes(split, plan, patch_values(leaves, plan))
        pieces = [(c.to(cast.dtype), *p.spans) for c, p in zip(changes, plan.patches, strict=True)]
        y = y + sum_products(cast, pieces, split.base[0]) if pieces else y  # type: ignore[arg-type]
    return y.to(x.dtype) if quantization.casts_back else y


def _packed(split: SplitState) -> PackedRest:
    assert isinstance(split.rest, PackedRest)
    return split.rest


def _changes(split: SplitState, plan: Overlay, values: Sequence[Tensor]) -> list[Tensor]:
    """How far each patch is from the packed values under it."""
    first = [split.initial_values.get(name) for name in split.names]
    under = patch_values(first, plan)  # type: ignore[arg-type]
    return [now - old.to(now.device, now.dtype) for now, old in zip(values, under, strict=True)]


class _Call(NamedTuple):
    split: SplitState
    plan: Overlay
    out_axis: int


def _recorded(x: Tensor, call: _Call, leaves: Leaves, bias: Tensor | None) -> Tensor:
    flat, values = x.reshape(-1, x.shape[-1]), patch_values(leaves, call.plan)
    always, recording = call.split.quantization is not None, torch.is_grad_enabled()
    read = [
        _columns(flat, patch, call.out_axis) if always or part.requires_grad else None
        for patch, part in zip(call.plan.patches, values, strict=True)
    ]
    if recording:
        y = _OverlayMatmul.apply(call, flat, bias, leaves[0], *values, *read)
    else:
        y = _corrected(call, flat, bias, leaves[0], values, read)
    return y.view(*x.shape[:-1], y.shape[1])


def _columns(x: Tensor, patch: Patch, out_axis: int) -> Tensor:
    """What a patch reads of the input. A few columns are copied, to free `x`."""
    columns = restrict(x, 1, patch.spans[1 - out_axis]) if patch.spans else x
    return columns.contiguous() if 2 * columns.shape[1] < x.shape[1] else columns


def _corrected(
    call: _Call, x: Tensor, bias: Tensor | None, rest: Tensor, values: Leaves, read: Sequence[Any]
) -> Tensor:
    split, plan, _ = call
    y = _packed(split).times(x, rest, bias)
    changes = _changes(split, plan, values)
    for patch, change, columns in zip(plan.patches, changes, read, strict=True):
        outputs, change, columns = patch.spans[0], change.to(y.dtype).t(), columns.to(y.dtype)
        if outputs is None:
            y.addmm_(columns, change)
        elif outputs.index is None:
            restrict(y, 1, outputs).add_((columns @ change).to(y.dtype))
        else:
            y.scatter_add_(1, outputs.index.expand(len(y), -1), (columns @ change).to(y.dtype))
    return y


class _OverlayMatmul(torch.autograd.Function):
    """The arguments after `rest` are the patches' values, then the columns that each one reads.

    Those are inputs, so that a second derivative can reach `x` through them.
    """

    @staticmethod
    def forward(
        ctx: Any, call: _Call, x: Tensor, bias: Tensor | None, rest: Tensor, *tensors: Any
    ) -> Tensor:
        split, plan, out_axis = ctx.call = call
        values, read = tensors[: len(plan.patches)], tensors[len(plan.patches) :]
        kept = [c if needed else None for c, needed in zip(read, ctx.needs_input_grad[4:])]  # noqa: B905
        if split.quantization is not None:
            ctx.packed = rest  # a saved tensor would lose what its library has attached
            ctx.save_for_backward(None, *values, *kept)
            return _corrected(call, x, bias, rest, values, read)
        assert split.holes is not None
        weight = split.holes.write(rest, plan, values)
        ctx.stamp = split.holes.stamp
        ctx.save_for_backward(rest, *values, *kept)
        return F.linear(x, _by_outputs(weight, out_axis), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (_, plan, out_axis), (rest, *saved) = ctx.call, ctx.saved_tensors
        count, grad_x = len(plan.patches), None
        if ctx.needs_input_grad[1]:
            weight = _weight_of_the_forward_pass(ctx, rest, saved[:count])
            grad_x = grad @ _by_outputs(weight.to(grad.dtype), out_axis)
        grads = [
            None if columns is None else _gradient(patch, grad, columns.to(grad.dtype), out_axis)
            for patch, columns in zip(plan.patches, saved[count:], strict=True)
        ]
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_bias, None, *grads, *[None] * count


def _weight_of_the_forward_pass(ctx: Any, rest: Tensor, values: Leaves) -> Tensor:
    split, plan, _ = ctx.call
    if split.quantization is not None:
        return put(split.rest.floats(ctx.packed), plan.patches, values)
    if torch.is_grad_enabled() or internals.tracing():
        return put(rest.clone(), plan.patches, values)
    if split.holes.is_current(ctx.stamp):
        return rest
    weight = split.holes.write(rest, plan, values)
    split.holes.forget()  # a hook may have saved a copy of `rest`, and this wrote to that
    return weight


def _gradient(patch: Patch, grad: Tensor, columns: Tensor, out_axis: int) -> Tensor:
    if patch.points is not None:
        down, across = (columns, grad) if out_axis else (grad, columns)
        return sampled_gradient(down, across, patch.points)
    rows = restrict(grad, 1, patch.spans[out_axis])
    return block_gradient(columns, rows) if out_axis else block_gradient(rows, columns)
