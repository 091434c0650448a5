"""Products with a 3-D weight that stacks the matrices of a mixture of experts.

An overlay of whole inputs or outputs, as `choose` makes, is multiplied as a linear layer's is: the
stock product with the untouched base, and a thin one for the regions. Neither makes a GPU wait.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import slices
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import cat, joined, without_autocast
from slicenn.torch._storage.state import Leaves, SplitState

# The product of an input with a stack of matrices, each inputs by outputs.
Multiply = Callable[[Tensor, Tensor], Tensor]

_ALIGNMENT = 16  # bytes, which `grouped_mm` asks of each row of its operands


def has_same_regions(split: SplitState) -> bool:
    """Whether the weight is an overlay with the same inputs, or outputs, in every expert."""
    return (
        len(split.shape) == 3
        and split.is_overlay
        and not split.partition.growth
        and (split.cut_axis in (1, 2) or not split.partition.covering)
    )


def _over_base(
    base_product: Multiply,
    thin_product: Multiply,
    x: Tensor,
    split: SplitState,
    leaves: Leaves,
    in_axis: int,
) -> Tensor:
    """The product with a weight that `has_same_regions`, and has its inputs along `in_axis`.

    `thin_product` gets a region in the dtype that it is stored in, and casts what it reads of it.
    """
    plan = split.plan(plans.overlay, leaves)
    replaces_inputs = plan.axis == in_axis
    base = leaves[0] if in_axis == 1 else leaves[0].mT
    y = base_product(plan.zero_covered(x) if replaces_inputs else x, base)
    for where in plan.blocks:
        assert where.index is not None and plan.axis is not None
        block = leaves[where.leaves[0]]
        if len(where.leaves) > 1:
            block = joined(leaves, where.leaves, plan.axis, base.dtype)
        block = block if in_axis == 1 else block.mT
        if replaces_inputs:
            y += thin_product(x.index_select(-1, where.index), block)
        else:
            y.scatter_(-1, where.index.expand(*x.shape[:-1], -1), thin_product(x, block))
    return y


def batched(
    multiply: Multiply, x: Tensor, split: SplitState, leaves: Leaves, in_axis: int
) -> Tensor:
    """`multiply(x, weight)`, such as `torch.bmm`, for a weight that `has_same_regions`."""
    dtype = leaves[0].dtype
    return _over_base(
        multiply, lambda x, block: multiply(x, block.to(dtype)), x, split, leaves, in_axis
    )


def grouped(
    x: Tensor, split: SplitState, leaves: Leaves, ends: Tensor, in_axis: int
) -> Tensor | None:
    """`F.grouped_mm`: expert `i` takes the rows of `x` up to `ends[i]`. None says to assemble."""
    with without_autocast(x):
        if has_same_regions(split):
            thin = _grouped_mm_by_row if len(x) <= len(ends) else _padded_grouped_mm
            base = functools.partial(internals.grouped_mm, offs=ends)
            return _over_base(base, functools.partial(thin, ends), x, split, leaves, in_axis)
        # Reading `ends` would make a GPU wait.
        if not ends.is_cpu:
            return None
        return _grouped_mm_by_expert(x, split, leaves, ends.tolist(), in_axis)


def _padded_grouped_mm(ends: Tensor, x: Tensor, block: Tensor) -> Tensor:
    """A grouped product with thin matrices, which are padded to the sizes that it accepts."""
    inputs, outputs = (-size % (_ALIGNMENT // x.itemsize) for size in block.shape[1:])
    padded = block.to(x.dtype)
    if inputs or outputs:
        transposed = not block.is_contiguous()  # the padding keeps the order in memory
        padding = (0, inputs, 0, outputs) if transposed else (0, outputs, 0, inputs)
        padded = F.pad(padded.mT, padding).mT if transposed else F.pad(padded, padding)
    y = internals.grouped_mm(F.pad(x, (0, inputs)) if inputs else x, padded, offs=ends)
    return y[:, : block.shape[2]] if outputs else y


def _grouped_mm_by_row(ends: Tensor, x: Tensor, block: Tensor) -> Tensor:
    """A grouped product for a few rows, as in decoding. It reads only the matrices they use."""
    rows = torch.arange(len(x), device=x.device, dtype=ends.dtype)
    expert = torch.searchsorted(ends, rows, right=True)
    ids = expert.clamp(max=len(ends) - 1)
    # Selecting in the order of memory is several times faster.
    if block.is_contiguous():
        matrices = block.index_select(0, ids).to(x.dtype)
    else:
        matrices = block.mT.index_select(0, ids).mT.to(x.dtype)
    if not (matrices.requires_grad or x.requires_grad):
        return torch.bmm(x[:, None], matrices)[:, 0]
    # Rows after the last end belong to no expert. They and their gradients may hold anything.
    used = (expert < len(ends))[:, None]
    return torch.bmm(x.where(used, 0)[:, None], matrices)[:, 0].where(used, 0)


def _grouped_mm_by_expert(
    x: Tensor, split: SplitState, leaves: Leaves, ends: list[int], in_axis: int
) -> Tensor | None:
    """A grouped product as one product for each expert that has any rows."""
    sizes = [end - start for start, end in itertools.pairwise([0, *ends, len(x)])]
    *shares, unused = x.split(sizes)
    products = []
    with slices.sharing_views():
        for index, share in enumerate(shares):
            if len(share) or index == 0:  # with no rows at all, the leaves still get a gradient
                product = slices.entry_product(share, split, leaves, index, None, 2 - in_axis)
                if product is None:
                    return None
                products.append(product)
    return cat([*products, x.new_zeros(len(unused), split.shape[3 - in_axis])], 0)
