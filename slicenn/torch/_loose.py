"""The product of an input with a leaf of scattered points, at a cost set by their number."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch import _internals
from slicenn.torch._plans import Loose, Rows


def add_loose(y: Tensor, x: Tensor, values: Tensor, plan: Loose) -> Tensor:
    """Add the points' product with a 2-D `x` into `y`, in place."""
    if len(x) == 0:
        return y + values[:0].sum()
    return y.add_(_LooseProduct.apply(x, values, plan).to(y.dtype))


def _by_feature(x: Tensor) -> Tensor:
    """Features by inputs, in fp32 at the least, so that each point reads one contiguous row."""
    return x.t().contiguous().to(torch.promote_types(x.dtype, torch.float32))


def _weighted_sums(table: Tensor, values: Tensor, points: Rows) -> Tensor:
    """A sparse matrix times `table`. An embedding bag is that, on every device."""
    weights = values.detach().index_select(0, points.order).to(table.dtype)
    return F.embedding_bag(
        points.columns, table, points.starts, mode="sum", per_sample_weights=weights
    )


class _LooseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, plan: Loose) -> Tensor:
        ctx.plan = plan
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, values)
        return _weighted_sums(_by_feature(x), values, plan.by_output).t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), plan = ctx.saved_tensors, ctx.plan
        points, grad_x, ordered = plan.by_output, None, None
        if torch.is_grad_enabled() or _internals.tracing() or _internals.is_batched(grad):
            # The sparse kernels have no derivatives or batching rules of their own.
            grad, places = grad.to(values.dtype), (points.rows, points.columns)
            weight = values.new_zeros(len(points.starts), len(plan.by_input.starts))
            grad_x = grad @ weight.index_put(places, values[points.order])
            ordered = None if x is None else (grad.t() @ x)[places]
        else:
            table = _by_feature(grad)
            if ctx.needs_input_grad[0]:
                grad_x = _weighted_sums(table, values, plan.by_input).t()
            if x is not None:
                ordered = _internals.sampled_products(
                    table, _by_feature(x), points.rows, points.starts, points.columns
                )
        if ordered is None:
            return grad_x, None, None
        return grad_x, torch.zeros_like(ordered).index_copy(0, points.order, ordered), None
