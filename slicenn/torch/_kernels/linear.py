"""A split weight's product with an input, leaf by leaf, with no copy of the weight."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import chosen, overlay, vectors
from slicenn.torch._kernels.blocks import BlockMatmul
from slicenn.torch._kernels.products import Piece, kept_for_gradient, sum_products
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, joined, stitch
from slicenn.torch._storage.plans import Product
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
            y = vectors.product_with_runs(x, split, leaves, bias, out_axis)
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
    kept = [kept_for_gradient(flat, piece) for piece in pieces]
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
