"""A split weight's product with an input, leaf by leaf, with no copy of the weight."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import overlay
from slicenn.torch._kernels.blocks import BlockMatmul, sum_products
from slicenn.torch._kernels.scattered import add_scattered, has_sparse_kernels
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, bundle, restrict, stitch
from slicenn.torch._storage.plans import Product, Term
from slicenn.torch._storage.state import Leaves, SplitState

# With no more inputs than this, copying the outputs costs less than a custom autograd node.
FEW_INPUTS = 8
# With fewer elements than this, a block is not worth sharing among threads.
MANY_ELEMENTS = 2**19


def linear(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int = 0
) -> Tensor:
    """`F.linear` for a 2-D split weight that has its outputs along `out_axis`."""
    if split.holes is not None and _fits(x, split.shape[1 - out_axis]):
        y = overlay.product(x, split, leaves, bias, out_axis)
        if y is not None:
            return y
    if (
        split.tiles is not None
        and _is_one_vector(x, split.shape[1 - out_axis])
        and (bias is None or bias.shape == (split.shape[out_axis],))
    ):
        return _times_vector(x, split, leaves, bias, out_axis)
    plan = split.plan(plans.transposed_product if out_axis else plans.product, leaves)
    plain = internals.tracing() or x.is_complex()  # the custom derivatives are for real numbers
    if (
        plan is None
        or not _fits(x, plan.inputs)
        or (plan.scattered and (plain or not has_sparse_kernels(x)))
        or not split.rest.has_own_product(leaves[0])
    ):
        weight = assemble(split, leaves)
        return F.linear(x, weight.t() if out_axis else weight, bias)

    dtype = split.weight_dtype(leaves)
    narrowed = _autocast_dtype(x, dtype)
    if narrowed is not None:
        x, dtype, bias = x.to(narrowed), narrowed, bias if bias is None else bias.to(narrowed)
    blocks = [_block(term, split, leaves, out_axis, dtype) for term in plan.terms]
    if not plan.scattered and (plain or x.numel() <= FEW_INPUTS * plan.inputs):
        y = _with_plain_ops(x, blocks, plan)
        return y if bias is None else y + bias

    flat = x.reshape(-1, plan.inputs)
    kept = [_kept(flat, term, block) for term, block in zip(plan.terms, blocks, strict=True)]
    y = BlockMatmul.apply(plan, flat, bias, *blocks, *kept)
    for points in plan.scattered:
        values = leaves[points.leaf].to(dtype)
        if points.holes is not None:
            values = values - leaves[0].flatten().index_select(0, points.holes).to(dtype)
        y = add_scattered(y, flat, values, points)
    return y.view(*x.shape[:-1], plan.outputs)


def _is_one_vector(x: Tensor, inputs: int) -> bool:
    """Whether this is a step of decoding on a CPU, where the cost of every call shows."""
    return (
        not (internals.tracing() or torch.is_grad_enabled() or internals.any_autocast())
        and x.is_cpu
        and x.numel() == inputs
        and x.dtype in (torch.float32, torch.float64)
        and _is_strided(x)
        and x.shape[-1] == inputs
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


def _fits(x: Tensor, inputs: int) -> bool:
    """Whether `x` is an ordinary input. Others get the stock operation, and so its errors."""
    return _is_strided(x) and x.shape[-1] == inputs


def _autocast_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """What autocast would compute in. It casts nothing for operations with `out=`."""
    if x.is_meta:
        return None
    device = x.device.type
    if not torch.is_autocast_enabled(device) or torch.float64 in (x.dtype, dtype):
        return None
    return torch.get_autocast_dtype(device) if x.is_floating_point() else None


def _block(
    term: Term, split: SplitState, leaves: Leaves, out_axis: int, dtype: torch.dtype
) -> Tensor:
    """A term's matrix, outputs by inputs."""
    block = bundle(leaves, term.leaves, split.axis or 0, dtype)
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
    return sum_products(x, pieces, plan.outputs)
