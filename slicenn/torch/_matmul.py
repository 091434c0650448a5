"""A split weight's product with an input, leaf by leaf, with no copy of the weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch import _internals
from slicenn.torch._assemble import assemble, bundle, restrict, stitch
from slicenn.torch._layout import Layout, Leaves
from slicenn.torch._loose import add_loose
from slicenn.torch._plans import Product, Span, Term

# With no more inputs than this, copying the outputs costs less than a custom autograd node.
FEW_INPUTS = 8

Piece = tuple[Tensor, Span | None, Span | None]  # a block, the positions it writes and reads


def linear(
    x: Tensor, layout: Layout, leaves: Leaves, bias: Tensor | None, out_axis: int = 0
) -> Tensor:
    """`F.linear` for a 2-D split weight that has its outputs along `out_axis`."""
    if layout.tiles is not None and _is_one_vector(x, layout.shape[1 - out_axis]):
        return _times_vector(x, layout, leaves, bias, out_axis)
    plan: Product | None = layout.plan("product1" if out_axis else "product0", leaves)
    plain = _internals.tracing() or x.is_complex()  # the custom derivatives are for real numbers
    if (
        plan is None
        or not _fits(x, plan)
        or (plain and plan.loose)
        or _trains_holes(layout, leaves)
    ):
        weight = assemble(layout, leaves)
        return F.linear(x, weight.t() if out_axis else weight, bias)

    dtype = layout.weight_dtype(leaves)
    narrowed = _autocast_dtype(x, dtype)
    if narrowed is not None:
        x, dtype, bias = x.to(narrowed), narrowed, bias if bias is None else bias.to(narrowed)
    blocks = [_block(term, layout, leaves, out_axis, dtype) for term in plan.terms]
    if not plan.loose and (plain or x.numel() <= FEW_INPUTS * plan.inputs):
        y = _with_plain_ops(x, blocks, plan)
        return y if bias is None else y + bias

    flat = x.reshape(-1, plan.inputs)
    kept = [_kept(flat, term, block) for term, block in zip(plan.terms, blocks, strict=True)]
    y = _Product.apply(plan, flat, bias, *blocks, *kept)
    for loose in plan.loose:
        values = leaves[loose.leaf].to(dtype)
        if layout.holed:
            values = values - leaves[0].flatten().index_select(0, loose.places).to(dtype)
        y = add_loose(y, flat, values, loose)
    return y.view(*x.shape[:-1], plan.outputs)


def _is_one_vector(x: Tensor, inputs: int) -> bool:
    """Whether this is a step of decoding, where every call into torch shows in the time."""
    return (
        not (_internals.tracing() or torch.is_grad_enabled() or _internals.any_autocast())
        and x.numel() == inputs
        and x.dtype in (torch.float32, torch.float64)
        and _is_strided(x)
        and x.shape[-1] == inputs
    )


def _times_vector(
    x: Tensor, layout: Layout, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor:
    assert layout.tiles is not None
    (order, sizes), vector = layout.tiles, x.reshape(-1)
    y = x.new_zeros(layout.shape[out_axis]) if bias is None else bias.clone()
    blocks = [leaves[number].t() if out_axis else leaves[number] for number in order]
    if layout.axis == out_axis:
        for part, block in zip(y.split_with_sizes(sizes), blocks, strict=True):
            part.addmv_(block, vector)
    else:
        for part, block in zip(vector.split_with_sizes(sizes), blocks, strict=True):
            y.addmv_(block, part)
    return y.view(*x.shape[:-1], -1)


def _is_strided(x: Tensor) -> bool:
    return not x.is_nested and x.layout == torch.strided and x.dim() > 0


def _fits(x: Tensor, plan: Product) -> bool:
    """Whether `x` is an ordinary input. Others get the stock operation, and so its errors."""
    return _is_strided(x) and x.shape[-1] == plan.inputs


def _trains_holes(layout: Layout, leaves: Leaves) -> bool:
    return layout.holed and leaves[0].requires_grad and torch.is_grad_enabled()


def _autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """What autocast would compute in. It casts nothing for operations with `out=`."""
    if x.is_meta:
        return None
    device = x.device.type
    if not torch.is_autocast_enabled(device) or torch.float64 in (x.dtype, dtype):
        return None
    return torch.get_autocast_dtype(device) if x.is_floating_point() else None


def _block(term: Term, layout: Layout, leaves: Leaves, out_axis: int, dtype: torch.dtype) -> Tensor:
    """A term's matrix, outputs by inputs."""
    block = bundle(leaves, term.leaves, layout.axis or 0, dtype)
    block = block.t() if out_axis else block
    if term.in_hole:
        under = leaves[0].t() if out_axis else leaves[0]
        block = block - restrict(restrict(under, 0, term.outputs), 1, term.inputs).to(dtype)
    return block


def _kept(x: Tensor, term: Term, block: Tensor) -> Tensor | None:
    """What a block's gradient will need of the input. A few columns are copied, to free `x`."""
    if not (block.requires_grad and torch.is_grad_enabled()):
        return None
    columns = restrict(x, 1, term.inputs)
    return columns.contiguous() if 2 * columns.shape[1] < x.shape[1] else columns


def _with_plain_ops(x: Tensor, blocks: Sequence[Tensor], plan: Product) -> Tensor:
    if plan.stitch is not None:
        return stitch([F.linear(x, block) for block in blocks], plan.stitch, -1)
    pieces = [(b, term.outputs, term.inputs) for b, term in zip(blocks, plan.terms, strict=True)]
    return _sum_products(x, pieces, plan.outputs)


def _sum_dtype(x: Tensor, count: int) -> torch.dtype:
    """Half precision loses a little with each addition, so longer sums are made in fp32."""
    return torch.promote_types(x.dtype, torch.float32) if count > 2 else x.dtype


def _sum_products(x: Tensor, pieces: Sequence[Piece], width: int) -> Tensor:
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


def _fill(x: Tensor, pieces: Sequence[Piece], width: int, tiled: bool) -> Tensor:
    """As `_sum_products` for a 2-D `x`, but written straight into one output, with no graph.

    `tiled` says that each output position is written by exactly one piece.
    """
    dtype = x.dtype if tiled else _sum_dtype(x, len(pieces))
    out = x.new_empty((len(x), width), dtype=dtype)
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
            if dtype != x.dtype:
                (target.copy_ if fresh else target.add_)(source @ block.t())
            elif fresh:
                torch.mm(source, block.t(), out=target)
            else:
                torch.addmm(target, source, block.t(), out=target)
        fresh = tiled
    return out.to(x.dtype)


def _pieces(plan: Product, blocks: Sequence[Tensor]) -> Iterator[Piece]:
    """The terms, with those that have long runs cut into views, so that nothing is gathered."""
    for term, block in zip(plan.terms, blocks, strict=True):
        if term.runs is None:
            yield block, term.outputs, term.inputs
        for inner, outer, length in term.runs or ():
            if term.inputs is None:
                yield block.narrow(0, inner, length), Span(outer, length), None
            else:
                yield block.narrow(1, inner, length), None, Span(outer, length)


class _Product(torch.autograd.Function):
    """Writes each block's product into its place, which spares a copy of the whole output.

    The arguments after `bias` are the blocks, then what `_kept` gave for each. Those are inputs,
    not values made here, so that a second derivative can reach `x` through them.
    """

    @staticmethod
    def forward(ctx: Any, plan: Product, x: Tensor, bias: Tensor | None, *tensors: Any) -> Tensor:
        count = len(plan.terms)
        blocks = tensors[:count] if ctx.needs_input_grad[1] else [None] * count
        ctx.plan = plan
        ctx.save_for_backward(*blocks, *tensors[count:])
        y = _fill(x, list(_pieces(plan, tensors[:count])), plan.outputs, plan.by_outputs)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved, count = ctx.plan, ctx.saved_tensors, len(ctx.plan.terms)
        grad_x = None
        if ctx.needs_input_grad[1]:
            pieces = [(b.t(), reads, writes) for b, writes, reads in _pieces(plan, saved[:count])]
            if torch.is_grad_enabled() or _internals.tracing() or _internals.is_batched(grad):
                grad_x = _sum_products(grad, pieces, plan.inputs)
            else:
                grad_x = _fill(grad, pieces, plan.inputs, plan.by_inputs)
        grad_blocks = [
            None if kept is None else restrict(grad, 1, term.outputs).t() @ kept
            for term, kept in zip(plan.terms, saved[count:], strict=True)
        ]
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_bias, *grad_blocks, *[None] * count
