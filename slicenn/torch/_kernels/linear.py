"""A split weight's product or convolution with an input, leaf by leaf, with no copy of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import chosen, overlay, products
from slicenn.torch._kernels.products import Piece, block_gradient, sum_products, thin_product
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, joined, restrict, stitch
from slicenn.torch._storage.plans import Product, Span
from slicenn.torch._storage.state import Leaves, SplitState

# With no more inputs than this, copying the outputs costs less than a custom autograd node.
FEW_INPUTS = 8


def linear(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int = 0
) -> Tensor:
    """`F.linear` for a 2-D split weight that has its outputs along `out_axis`."""
    y = None
    # Any other input gets the stock operation, and so its errors.
    if _is_strided(x) and x.shape[-1] == split.shape[1 - out_axis]:
        if not split.is_overlay:
            y = products.product_with_runs(x, split, leaves, bias, out_axis)
        elif out_axis == 0 and split.quantization is None:
            y = chosen.product(x, split, leaves, bias)
        if y is None:
            kernel = overlay.product if split.is_overlay else _product_with_blocks
            y = kernel(x, split, leaves, bias, out_axis)
    if y is None:
        weight = assemble(split, leaves)
        y = F.linear(x, weight.t() if out_axis else weight, bias)
    return y


def _product_with_blocks(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """The product with a weight that is cut into blocks. None says to assemble the weight."""
    plan = split.plan(plans.transposed_product if out_axis else plans.product, leaves)
    if plan is None:
        return None
    dtype = split.weight_dtype(leaves)
    narrowed = autocast_dtype(x, dtype)
    if narrowed is not None:
        x, dtype, bias = x.to(narrowed), narrowed, bias if bias is None else bias.to(narrowed)
    pieces = []
    for term in plan.terms:
        block = joined(leaves, term.leaves, split.axis or 0, dtype)
        pieces.append(Piece(block.t() if out_axis else block, term.outputs, term.inputs))
    # The custom derivative is for real numbers.
    if internals.tracing() or x.is_complex() or x.numel() <= FEW_INPUTS * plan.inputs:
        y = _with_plain_operations(x, pieces, plan)
        return y if bias is None else y + bias
    flat = x.reshape(-1, plan.inputs)
    kept = [products.kept_for_gradient(flat, piece) for piece in pieces]
    y = BlockMatmul.apply(plan, flat, bias, *(piece.block for piece in pieces), *kept)
    return y.view(*x.shape[:-1], plan.outputs)


def _is_strided(x: Tensor) -> bool:
    return not x.is_nested and x.layout == torch.strided and x.dim() > 0


def autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """The dtype that autocast would compute in, if it is on. It skips operations with `out=`."""
    if x.is_meta:
        return None
    device = x.device.type
    if not torch.is_autocast_enabled(device) or torch.float64 in (x.dtype, dtype):
        return None
    return torch.get_autocast_dtype(device) if x.is_floating_point() else None


def _with_plain_operations(x: Tensor, pieces: Sequence[Piece], plan: Product) -> Tensor:
    if plan.stitch is not None:
        return stitch([F.linear(x, piece.block) for piece in pieces], plan.stitch, -1)
    return sum_products(x, pieces, plan.outputs)


def _sum_in_place(x: Tensor, pieces: Sequence[Piece], width: int, tiled: bool) -> Tensor:
    """The sum of the pieces' products with a 2-D `x`, written into one output, with no graph.

    `tiled` says that each output position is written by exactly one piece.
    """
    dtype = x.dtype if tiled else products.sum_dtype(x, len(pieces))
    out = x.new_empty((len(x), width), dtype=dtype)
    if not tiled:  # a thin product that fills the output goes first: adding it would cost more
        pieces = sorted(pieces, key=lambda piece: (piece.writes is not None, piece.block.numel()))
    overwrite = tiled or pieces[0].writes is None
    if not overwrite:
        out.zero_()
    for block, writes, reads in pieces:
        source = restrict(x, 1, reads)
        if writes is not None and writes.index is not None:
            products.write_columns(out, thin_product(source, block).to(dtype), writes, overwrite)
        else:
            target = restrict(out, 1, writes)
            if dtype != x.dtype or not (target.is_contiguous() or _writes_strided(target)):
                (target.copy_ if overwrite else target.add_)(source @ block.t())
            elif overwrite:
                torch.mm(source, block.t(), out=target)
            else:
                torch.addmm(target, source, block.t(), out=target)
        overwrite = tiled
    return out.to(x.dtype)


def _writes_strided(out: Tensor) -> bool:
    """Whether a product may write to a strided `out=`. Before macOS 26, MPS gets that wrong."""
    return out.is_cpu or out.is_cuda


def _spans(plan: Product) -> list[tuple[Span | None, Span | None]]:
    """Each term's outputs and inputs, as they lie after `_permuted`."""
    if plan.packing is None:
        return [(term.outputs, term.inputs) for term in plan.terms]
    return [(span, None) if plan.by_outputs else (None, span) for span in plan.packing.spans]


def _pieces(plan: Product, blocks: Sequence[Tensor]) -> Iterator[Piece]:
    """The terms, with those that have long runs cut into views, so that nothing is gathered."""
    for term, block, spans in zip(plan.terms, blocks, _spans(plan), strict=True):
        if term.runs is None or plan.packing is not None:
            yield Piece(block, *spans)
            continue
        for inner, outer, length in term.runs:
            if term.inputs is None:
                yield Piece(block.narrow(0, inner, length), Span(outer, length), None)
            else:
                yield Piece(block.narrow(1, inner, length), None, Span(outer, length))


def _permuted(tensor: Tensor, plan: Product, shared: bool) -> Tensor:
    """If the terms divide these columns (`shared`), reorder them so that each has a range."""
    return tensor.index_select(1, plan.packing.order) if shared and plan.packing else tensor


def _unpermuted(tensor: Tensor, plan: Product, shared: bool) -> Tensor:
    """The inverse of `_permuted`."""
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
        y = _sum_in_place(_permuted(x, plan, plan.by_inputs), pieces, plan.outputs, plan.by_outputs)
        y = _unpermuted(y, plan, plan.by_outputs)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved, count = ctx.plan, ctx.saved_tensors, len(ctx.plan.terms)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_x, grad = None, _permuted(grad, plan, plan.by_outputs)
        if ctx.needs_input_grad[1]:
            pieces = [piece.transposed() for piece in _pieces(plan, saved[:count])]
            if torch.is_grad_enabled() or internals.tracing() or internals.is_batched(grad):
                grad_x = sum_products(grad, pieces, plan.inputs)
            else:
                grad_x = _sum_in_place(grad, pieces, plan.inputs, plan.by_inputs)
            grad_x = _unpermuted(grad_x, plan, plan.by_inputs)
        grad_blocks = [
            None if kept is None else block_gradient(restrict(grad, 1, outputs), kept)
            for (outputs, _), kept in zip(_spans(plan), saved[count:], strict=True)
        ]
        return None, grad_x, grad_bias, *grad_blocks, *[None] * count


def convolve(
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    split: SplitState,
    leaves: Leaves,
    bias: Tensor | None,
    out_axis: int,
) -> Tensor:
    """`operation(x, weight) + bias`, for an ungrouped convolution of any number of dimensions."""
    plan = split.plan(plans.transposed_product if out_axis else plans.product, leaves)
    channels = 1 - len(split.shape)  # counted from the end, since the batch axis is optional
    fits = x.dim() >= -channels and x.shape[channels] == split.shape[1 - out_axis]
    if fits and split.is_overlay and split.cut_axis in (0, 1) and not split.partition.growth:
        y = _over_rest(operation, x, split, leaves, split.cut_axis == out_axis)
    elif plan is None or not fits:
        y = operation(x, assemble(split, leaves))
    else:
        dtype, parts = split.weight_dtype(leaves), []
        for term in plan.terms:
            weight = joined(leaves, term.leaves, split.axis or 0, dtype)
            parts.append(operation(restrict(x, channels, term.inputs), weight))
        if plan.stitch is not None:
            y = stitch(parts, plan.stitch, channels)
        elif len(parts) == 2:
            y = parts[0] + parts[1]
        else:
            y = torch.stack(parts).sum(0).to(parts[0].dtype)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (-1 - channels))


def _over_rest(
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    split: SplitState,
    leaves: Leaves,
    by_outputs: bool,
) -> Tensor:
    """Convolve with an overlay, whose regions replace some channels of its `rest`."""
    plan, rest, channels = split.plan(plans.overlay, leaves), leaves[0], 1 - len(split.shape)
    indices = [where.index.to(x.device) for where in plan.blocks if where.index is not None]
    blocks = [joined(leaves, where.leaves, plan.axis or 0, rest.dtype) for where in plan.blocks]
    y = operation(x if by_outputs else x.index_fill(channels, torch.cat(indices), 0), rest)
    for index, block in zip(indices, blocks, strict=True):
        if by_outputs:
            stored = channels if y.is_contiguous() else -1  # or index_copy drops channels_last
            whole, part = (t.movedim(channels, stored) for t in (y, operation(x, block)))
            y = whole.index_copy(stored, index, part).movedim(stored, channels)
        else:
            y = y + operation(x.index_select(channels, index), block)
    return y
