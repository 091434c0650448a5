"""A fast path for what `choose` makes by default: one region of columns over a float weight.

It computes what `overlay.py` would, in far fewer Python calls and autograd nodes. Those show in the
time of a small batch, and on a GPU.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import products
from slicenn.torch._kernels.products import block_gradient, thin_product
from slicenn.torch._storage import plans
from slicenn.torch._storage.plans import OverlayPlan
from slicenn.torch._storage.state import Leaves, SplitState


def product(x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None) -> Tensor | None:
    """`F.linear` for an overlay of floats. None unless it has one region, of whole columns."""
    plan = split.plan(plans.overlay, leaves)
    index = plan.only_columns
    if index is None or internals.tracing() or x.is_complex():
        return None
    rest, region = leaves
    if torch.is_grad_enabled():
        if rest.requires_grad or not region.requires_grad:
            return None
        return _ChosenInputs.apply(x, region, bias, rest, plan)[0]
    if rest.numel() >= products.MANY_ELEMENTS and products.is_one_vector(x):
        y = F.linear(x.index_select(-1, index), region.to(rest.dtype), bias)
        products.add_product(y.view(-1), rest, plan.zero_covered(x).view(-1))
        return y
    return _forward(x, region, bias, rest, plan)[0]


def _forward(
    x: Tensor, region: Tensor, bias: Tensor | None, rest: Tensor, plan: OverlayPlan
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the columns of the flattened input that the region read."""
    flat = x.reshape(-1, x.shape[-1])
    assert plan.only_columns is not None
    columns = flat.index_select(1, plan.only_columns)
    # The thin product goes first, since the large one adds to its result at no cost.
    y = F.linear(columns, region if region.dtype == rest.dtype else region.to(rest.dtype), bias)
    if flat.dtype != y.dtype or rest.dtype != y.dtype:  # autocast skips an operation with `out=`
        flat, columns, rest = flat.to(y.dtype), columns.to(y.dtype), rest.to(y.dtype)
    torch.addmm(y, plan.zero_covered(flat), rest.t(), out=y)
    return y.view(*x.shape[:-1], y.shape[1]), columns


class _ChosenInputs(torch.autograd.Function):
    """Keeps only the region's columns of the input for the backward pass.

    It also returns them, so that a second derivative can reach `x` through them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, region: Tensor, bias: Tensor | None, rest: Tensor, plan: OverlayPlan
    ) -> tuple[Tensor, Tensor]:
        y, columns = _forward(x, region, bias, rest, plan)
        ctx.input_shape = x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(columns, region, rest, plan.only_columns)
        return y.detach(), columns  # autograd would not let the caller change a view in place

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_columns: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        columns, region, rest, index = ctx.saved_tensors
        grad_x = grad_region = grad_bias = None
        if grad is not None:
            grad = grad.reshape(-1, grad.shape[-1])
            grad_region = block_gradient(grad, columns)
            grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if ctx.needs_input_grad[0]:
            positions = index.expand(columns.shape)
            if grad is None:
                grad_x = columns.new_zeros(len(columns), rest.shape[1])
            else:
                grad_x = grad @ rest.to(grad.dtype)
                grad_x.scatter_(1, positions, thin_product(grad, region.to(grad.dtype).t()))
            if grad_columns is not None:
                grad_x = grad_x.scatter_add(1, positions, grad_columns)
            grad_x = grad_x.view(ctx.input_shape)
        return grad_x, grad_region, grad_bias, None, None
