"""The product of an input with a region of single elements, at a cost set by their number."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage.plans import SparseRows

# The elements read features in no order, so a CPU takes only as many inputs as its cache can hold.
_CPU_BATCH = 128


def add_scattered(
    y: Tensor, x: Tensor, values: Tensor, by_output: SparseRows, by_input: SparseRows
) -> Tensor:
    """Add the product of a 2-D `x` with a sparse matrix of these `values` into `y`, in place."""
    if len(x) == 0:
        return y + values[:0].sum()
    return _AddScattered.apply(y, x, values, _Matrix(by_output, by_input))


def has_sparse_kernels(tensor: Tensor) -> bool:
    """Whether the tensor's device is known to have an embedding bag and its derivative."""
    return tensor.device.type in ("cpu", "cuda")


class _Matrix(NamedTuple):
    """A sparse matrix's indices in CSR form, and those of its transpose."""

    by_output: SparseRows
    by_input: SparseRows


def _batches(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(_CPU_BATCH) if x.is_cpu else (x,)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _features_first(x: Tensor) -> Tensor:
    """`x` transposed, so that each element of the matrix reads one contiguous row."""
    return _at_least_fp32(x.t()[None].contiguous()[0])  # a 2-D transpose gets only one thread


def _sorted(values: Tensor, points: SparseRows) -> Tensor:
    return values if points.order is None else values.index_select(0, points.order)


def _weighted_sums(table: Tensor, weights: Tensor, points: SparseRows) -> Tensor:
    """`(sparse @ table).T`, computed as an embedding bag."""
    sums = F.embedding_bag(
        points.columns, table, points.starts, mode="sum", per_sample_weights=weights
    )
    return sums.t()


class _AddScattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, values: Tensor, plan: _Matrix) -> Tensor:
        ctx.plan = plan
        ctx.mark_dirty(y)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, values)
        weights = _at_least_fp32(_sorted(values.detach(), plan.by_output))
        for target, batch in zip(_batches(y), _batches(x), strict=True):
            target.add_(_weighted_sums(_features_first(batch), weights, plan.by_output))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values = ctx.saved_tensors
        # The sparse kernels have no derivatives or batching rules of their own.
        if torch.is_grad_enabled() or internals.tracing() or internals.is_batched(grad):
            grad_x, by_output = _dense_gradients(grad, x, values, ctx.plan)
        else:
            for_input = ctx.needs_input_grad[1]
            grad_x, by_output = _sparse_gradients(grad, x, values, ctx.plan, for_input)
        order = ctx.plan.by_output.order
        if by_output is None or order is None:
            return grad, grad_x, by_output, None
        return grad, grad_x, torch.zeros_like(by_output).scatter(0, order, by_output), None


def _dense_gradients(
    grad: Tensor, x: Tensor | None, values: Tensor, plan: _Matrix
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the values, the latter sorted by output."""
    points = plan.by_output
    places = (points.rows, points.columns)
    weight = values.new_zeros(len(points.starts), len(plan.by_input.starts))
    # Autocast may have narrowed the output, and so `grad`.
    grad_x = grad @ weight.index_put(places, _sorted(values, points)).to(grad.dtype)
    return grad_x, None if x is None else (grad.t() @ x.to(grad.dtype))[places]


def _sparse_gradients(
    grad: Tensor, x: Tensor | None, values: Tensor, plan: _Matrix, for_input: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the values, with no tensor of the weight's size."""
    points, weights = plan.by_output, _at_least_fp32(_sorted(values.detach(), plan.by_input))
    grad_x = grad.new_empty(len(grad), len(plan.by_input.starts)) if for_input else None
    sums = None if x is None else torch.zeros_like(weights)
    for number, batch in enumerate(_batches(grad)):
        table = _features_first(batch)
        if grad_x is not None:
            _batches(grad_x)[number][None].copy_(_weighted_sums(table, weights, plan.by_input))
        if x is not None and sums is not None:
            inputs = _features_first(_batches(x)[number])
            sums += internals.sampled_products(
                table, inputs, points.rows, points.starts, points.columns
            )
    return grad_x, sums
