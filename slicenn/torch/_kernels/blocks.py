"""The sum of some blocks' products with an input, written in place, and its derivative."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage.assemble import restrict
from slicenn.torch._storage.plans import Product, Span

Piece = tuple[Tensor, Span | None, Span | None]  # a block, the positions it writes and reads
_TALL = 16  # rows for each column


def _sum_dtype(x: Tensor, count: int) -> torch.dtype:
    """Half precision loses a little with each addition, so longer sums are made in fp32."""
    return torch.promote_types(x.dtype, torch.float32) if count > 2 else x.dtype


def sum_products(x: Tensor, pieces: Sequence[Piece], width: int) -> Tensor:
    """The sum of the pieces' products, with operations that every transform supports."""
    total, dtype = None, _sum_dtype(x, len(pieces))
    for block, writes, reads in pieces:
        y = F.linear(restrict(x, -1, reads), block).to(dtype)
        if writes is not None and writes.index is not None:
            y = y.new_zeros((*y.shape[:-1], width)).index_copy(-1, writes.index.to(y.device), y)
        elif writes is not None:
            y = F.pad(y, (writes.start, width - writes.start - writes.length))
        total = y if total is None else total + y
    assert total is not None
    return total.to(x.dtype)


def block_gradient(down: Tensor, across: Tensor) -> Tensor:
    """`down.T @ across`. A CPU makes a tall, thin result up to three times faster on its side."""
    if down.is_cpu and down.shape[1] > _TALL * across.shape[1]:
        return (across.t() @ down).t()
    return down.t() @ across


def _fill(x: Tensor, pieces: Sequence[Piece], width: int, tiled: bool) -> Tensor:
    """As `sum_products` for a 2-D `x`, but written straight into one output, with no graph.

    `tiled` says that each output position is written by exactly one piece.
    """
    dtype = x.dtype if tiled else _sum_dtype(x, len(pieces))
    out = x.new_empty((len(x), width), dtype=dtype)
    if not tiled:  # a thin product that fills the output goes first: adding it would cost more
        pieces = sorted(pieces, key=lambda piece: (piece[1] is not None, piece[0].numel()))
    fresh = tiled or pieces[0][1] is None
    if not fresh:
        out.zero_()
    for block, writes, reads in pieces:
        source = restrict(x, 1, reads)
        if writes is not None and writes.index is not None:
            product, index = (source @ block.t()).to(dtype), writes.index.expand(len(x), -1)
            (out.scatter_ if fresh else out.scatter_add_)(1, index, product)
        else:
            target = restrict(out, 1, writes)
            if dtype != x.dtype or not (target.is_contiguous() or _writes_strided(target)):
                (target.copy_ if fresh else target.add_)(source @ block.t())
            elif fresh:
                torch.mm(source, block.t(), out=target)
            else:
                torch.addmm(target, source, block.t(), out=target)
        fresh = tiled
    return out.to(x.dtype)


def _writes_strided(out: Tensor) -> bool:
    """Before macOS 26, MPS puts wrong values into an `out=` that is not contiguous."""
    return out.is_cpu or out.is_cuda


def _spans(plan: Product) -> list[tuple[Span | None, Span | None]]:
    """Each term's outputs and inputs, after any packing."""
    if plan.packing is None:
        return [(term.outputs, term.inputs) for term in plan.terms]
    return [(span, None) if plan.by_outputs else (None, span) for span in plan.packing.spans]


def _pieces(plan: Product, blocks: Sequence[Tensor]) -> Iterator[Piece]:
    """The terms, with those that have long runs cut into views, so that nothing is gathered."""
    for term, block, spans in zip(plan.terms, blocks, _spans(plan), strict=True):
        if term.runs is None or plan.packing is not None:
            yield block, *spans
        elif term.inputs is None:
            yield from ((block.narrow(0, i, n), Span(o, n), None) for i, o, n in term.runs)
        else:
            yield from ((block.narrow(1, i, n), None, Span(o, n)) for i, o, n in term.runs)


def _packed(tensor: Tensor, plan: Product, shared: bool) -> Tensor:
    """`shared` says that the tensor's last axis is the one that the terms share out."""
    return tensor.index_select(1, plan.packing.order) if shared and plan.packing else tensor


def _unpacked(tensor: Tensor, plan: Product, shared: bool) -> Tensor:
    return tensor.index_select(1, plan.packing.inverse) if shared and plan.packing else tensor


class BlockMatmul(torch.autograd.Function):
    """Writes each block's product into its place, which spares a copy of the whole output.

    The arguments after `bias` are the blocks, then for each the columns of `x` that its gradient
    needs. Those are inputs, so that a second derivative can reach `x` through them.
    """

    @staticmethod
    def forward(ctx: Any, plan: Product, x: Tensor, bias: Tensor | None, *tensors: Any) -> Tensor:
        count = len(plan.terms)
        blocks = tensors[:count] if ctx.needs_input_grad[1] else [None] * count
        ctx.plan = plan
        ctx.save_for_backward(*blocks, *tensors[count:])
        pieces = list(_pieces(plan, tensors[:count]))
        y = _fill(_packed(x, plan, plan.by_inputs), pieces, plan.outputs, plan.by_outputs)
        y = _unpacked(y, plan, plan.by_outputs)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved, count = ctx.plan, ctx.saved_tensors, len(ctx.plan.terms)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_x, grad = None, _packed(grad, plan, plan.by_outputs)
        if ctx.needs_input_grad[1]:
            pieces = [(b.t(), reads, writes) for b, writes, reads in _pieces(plan, saved[:count])]
            if torch.is_grad_enabled() or internals.tracing() or internals.is_batched(grad):
                grad_x = sum_products(grad, pieces, plan.inputs)
            else:
                grad_x = _fill(grad, pieces, plan.inputs, plan.by_inputs)
            grad_x = _unpacked(grad_x, plan, plan.by_inputs)
        grad_blocks = [
            None if kept is None else block_gradient(restrict(grad, 1, outputs), kept)
            for (outputs, _), kept in zip(_spans(plan), saved[count:], strict=True)
        ]
        return None, grad_x, grad_bias, *grad_blocks, *[None] * count
