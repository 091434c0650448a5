"""Products without gradients for a step of decoding, where the cost of every call shows.

Each function returns None unless it applies, and the general kernels then take over.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage import plans
from slicenn.torch._storage.state import Leaves, SplitState

# With fewer elements than this, a block is not worth sharing among threads.
_MANY_ELEMENTS = 2**18
_VECTOR_DTYPES = (torch.float32, torch.float64)


def with_chosen_inputs(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None
) -> Tensor | None:
    """The product with a linear layer of floats that has one region of inputs, as from `choose`."""
    plan = split.plan(plans.overlay, leaves)
    if plan.only_columns is None or internals.tracing() or internals.any_autocast():
        return None
    rest, region = leaves
    if region.dtype != rest.dtype:
        region = region.to(rest.dtype)
    masked, columns = x * plan.mask(x), x.index_select(-1, plan.only_columns)
    if _is_one_vector(x) and rest.numel() >= _MANY_ELEMENTS:
        y = F.linear(columns, region, bias)
        _add_product(y.view(-1), rest, masked.view(-1))
        return y
    return F.linear(masked, rest, bias).add_(F.linear(columns, region))


def with_runs(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """The product of one vector with a weight that is cut into a few runs of rows or columns."""
    outputs = split.shape[out_axis]
    if split.tiles is None or internals.tracing() or internals.any_autocast():
        return None
    if not _is_one_vector(x) or (bias is not None and bias.shape != (outputs,)):
        return None
    (order, sizes), vector = split.tiles, x.reshape(-1)
    blocks = [leaves[position].t() if out_axis else leaves[position] for position in order]
    y = x.new_zeros(outputs) if bias is None else bias.clone()
    if split.axis == out_axis:
        for part, block in zip(y.split_with_sizes(sizes), blocks, strict=True):
            _add_product(part, block, vector)
    else:
        for part, block in zip(vector.split_with_sizes(sizes), blocks, strict=True):
            _add_product(y, block, part)
    return y.view(*x.shape[:-1], -1)


def _is_one_vector(x: Tensor) -> bool:
    """Whether `x` is a single input, on a CPU, in a dtype that its BLAS library multiplies."""
    return x.is_cpu and x.numel() == x.shape[-1] and x.dtype in _VECTOR_DTYPES


def _add_product(y: Tensor, block: Tensor, vector: Tensor) -> None:
    """`y += block @ vector`, a large block as a batch of equal bands of rows.

    On AMD processors MKL gives a product with a vector one thread, but shares out a batch.
    """
    large = block.numel() >= _MANY_ELEMENTS and block.is_contiguous()
    bands = math.gcd(y.numel(), torch.get_num_threads()) if large else 1
    if bands == 1:
        y.addmv_(block, vector)
    else:
        batch = block.view(bands, -1, block.shape[1]).mT
        y.view(bands, 1, -1).baddbmm_(vector.expand(bands, 1, -1), batch)
