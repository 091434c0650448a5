"""Products with a single vector and no gradient, as in a step of decoding on a CPU."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage.state import Leaves, SplitState

# With fewer elements than this, a block is not worth sharing among threads.
MANY_ELEMENTS = 2**18
_VECTOR_DTYPES = (torch.float32, torch.float64)


def product_with_runs(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """`F.linear` for a weight that is cut into a few runs. None unless `x` is such a vector."""
    outputs = split.shape[out_axis]
    if split.tiles is None or internals.tracing() or torch.is_grad_enabled():
        return None
    if not is_one_vector(x) or (bias is not None and bias.shape != (outputs,)):
        return None
    (order, sizes), vector = split.tiles, x.reshape(-1)
    blocks = [leaves[position].t() if out_axis else leaves[position] for position in order]
    y = x.new_zeros(outputs) if bias is None else bias.clone()
    if split.axis == out_axis:
        for part, block in zip(y.split_with_sizes(sizes), blocks, strict=True):
            add_product(part, block, vector)
    else:
        for part, block in zip(vector.split_with_sizes(sizes), blocks, strict=True):
            add_product(y, block, part)
    return y.view(*x.shape[:-1], -1)


def is_one_vector(x: Tensor) -> bool:
    """Whether `x` is a single input, on a CPU, in a dtype that its BLAS library multiplies."""
    is_single = x.is_cpu and x.numel() == x.shape[-1]
    return is_single and x.dtype in _VECTOR_DTYPES and not internals.any_autocast()


def add_product(y: Tensor, block: Tensor, vector: Tensor) -> None:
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
