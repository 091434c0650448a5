"""A split weight's product with an input, leaf by leaf, with no copy of the weight."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import overlay
from slicenn.torch._kernels.blocks import BlockMatmul
from slicenn.torch._kernels.products import Piece, kept_for_gradient, sum_products
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, joined, stitch
from slicenn.torch._storage.plans import Product
from slicenn.torch._storage.state import Leaves, SplitState

# With no more inputs than this, copying the outputs costs less than a custom autograd node.
FEW_INPUTS = 8
# With fewer elements than this, a block is not worth sharing among threads.
MANY_ELEMENTS = 2**19


def linear(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int = 0
) -> Tensor:
    """`F.linear` for a 2-D split weight that has its outputs along `out_axis`."""
    y = None
    # Any other input gets the stock operation, and so its errors.
    if _is_strided(x) and x.shape[-1] == split.shape[1 - out_axis]:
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
    if (
        split.tiles is not None
        and _is_one_vector(x)
        and (bias is None or bias.shape == (split.shape[out_axis],))
    ):
        return _times_vector(x, split, leaves, bias, out_axis)
    plan = split.plan(plans.transposed_product if out_axis else plans.product, leaves)
    if plan is None:
        return None
    dtype = split.weight_dtype(leaves)
    narrowed = _autocast_dtype(x, dtype)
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


def _is_one_vector(x: Tensor) -> bool:
    """Whether this is a step of decoding on a CPU, where the cost of every call shows."""
    return (
        not (internals.tracing() or torch.is_grad_enabled() or internals.any_autocast())
        and x.is_cpu
        and x.numel() == x.shape[-1]
        and x.dtype in (torch.float32, torch.float64)
    )


def _times_vector(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor:
    assert split.tiles is not None
    (order, sizes), vector = split.tiles, x.reshape(-1)
    blocks = [leaves[number].t() if out_axis else leaves[number] for number in order]
    y = x.new_zeros(split.shape[out_axis]) if bias is None else bias.clone()
    if split.axis == out_axis:
        for part, block in zip(y.split_with_sizes(sizes), blocks, strict=True):
            _add_product(part, block, vector)
    else:
        for part, block in zip(vector.split_with_sizes(sizes), blocks, strict=True):
            _add_product(y, block, part)
    return y.view(*x.shape[:-1], -1)


def _add_product(y: Tensor, block: Tensor, vector: Tensor) -> None:
    """`y += block @ vector`, a large block as a batch of equal bands of rows.

    On AMD processors MKL gives a product with a vector one thread, but shares out a batch.
    """
    large = block.numel() >= MANY_ELEMENTS and block.is_contiguous()
    bands = math.gcd(y.numel(), torch.get_num_threads()) if large else 1
    if bands == 1:
        y.addmv_(block, vector)
    else:
        batch = block.view(bands, -1, block.shape[1]).mT
        y.view(bands, 1, -1).baddbmm_(vector.expand(bands, 1, -1), batch)


def _is_strided(x: Tensor) -> bool:
    return not x.is_nested and x.layout == torch.strided and x.dim() > 0


def _autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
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
