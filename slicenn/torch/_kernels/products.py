"""Products of an input with blocks of a weight, which the linear kernels are built from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage.assemble import restrict
from slicenn.torch._storage.plans import Span
from slicenn.torch._storage.state import Leaves, SplitState

# On a CPU, computing a product transposed is up to 3x faster at this many rows per column,
_TALL = 16
# or if it has fewer columns than this, and at least as many rows.
_THIN = 24


class Piece(NamedTuple):
    """A block of a weight, with the outputs that it `writes` and the inputs that it `reads`.

    The block is outputs by inputs. A span of None means every position.
    """

    block: Tensor
    writes: Span | None
    reads: Span | None

    def transposed(self) -> Piece:
        return Piece(self.block.t(), self.reads, self.writes)


def sum_dtype(x: Tensor, count: int) -> torch.dtype:
    """The dtype for adding up `count` products. Half precision loses a little with each one."""
    return torch.promote_types(x.dtype, torch.float32) if count > 2 else x.dtype


def sum_products(x: Tensor, pieces: Sequence[Piece], width: int) -> Tensor:
    """The sum of the pieces' products, with operations that every transform supports."""
    total, dtype = None, sum_dtype(x, len(pieces))
    for block, writes, reads in pieces:
        y = F.linear(restrict(x, -1, reads), block).to(dtype)
        if writes is not None and writes.index is not None:
            y = y.new_zeros((*y.shape[:-1], width)).index_copy(-1, writes.index.to(y.device), y)
        elif writes is not None:
            y = F.pad(y, (writes.start, width - writes.start - writes.length))
        total = y if total is None else total + y
    assert total is not None
    return total.to(x.dtype)


def thin_product(x: Tensor, block: Tensor) -> Tensor:
    """`x @ block.T` for a 2-D `x`. The result may be a transposed view."""
    if x.is_cpu and block.shape[0] < _THIN <= x.shape[0]:
        return (block @ x.t()).t()
    return x @ block.t()


def block_gradient(output_grad: Tensor, columns: Tensor) -> Tensor:
    """`output_grad.T @ columns`: the gradient of the block that read these columns of the input."""
    if output_grad.is_cpu and output_grad.shape[1] > _TALL * columns.shape[1]:
        return (columns.t() @ output_grad).t()
    return output_grad.t() @ columns


def kept_for_gradient(x: Tensor, piece: Piece) -> Tensor | None:
    """The input columns to save for a block's gradient. A few are copied, so that `x` is freed."""
    if not (piece.block.requires_grad and torch.is_grad_enabled()):
        return None
    columns = restrict(x, 1, piece.reads)
    return columns.contiguous() if 2 * columns.shape[1] < x.shape[1] else columns


def write_columns(target: Tensor, values: Tensor, span: Span, overwrite: bool) -> None:
    """Add `values` to those columns of a 2-D `target`, or overwrite the columns with them."""
    if span.index is None:
        columns = target.narrow(1, span.start, span.length)
        (columns.copy_ if overwrite else columns.add_)(values)
    else:  # a CPU scatters three times faster than it runs `index_copy_`
        index = span.index.expand(target.shape[0], -1)
        (target.scatter_ if overwrite else target.scatter_add_)(1, index, values)


# With fewer elements than this, a block is not worth sharing among threads.
MANY_ELEMENTS = 2**18
_VECTOR_DTYPES = (torch.float32, torch.float64)


def product_with_runs(
    x: Tensor, split: SplitState, leaves: Leaves, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """`F.linear` of one input vector, as in decoding, with a weight cut into a few runs.

    None if the input or the weight is of another kind, or if gradients are on.
    """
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
