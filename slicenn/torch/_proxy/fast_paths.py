"""The operations that a weight proxy sends to the fast paths.

Each function here takes its operation's arguments, with an `Operand` where the proxy stood. It
returns `NotImplemented` to have the weight assembled instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import conv, linear, lookup
from slicenn.torch._proxy.sources import Slice, Source


class Operand(NamedTuple):
    """A weight or one entry along its first axis, as it is or with its last two axes swapped."""

    source: Source
    transposed: bool
    ndim: int


Argument = Any  # whatever the caller passed, with an `Operand` for the proxy


def _product(x: Argument, weight: Argument, bias: Tensor | None, out_axis: int) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(weight, Operand) and weight.ndim == 2):
        return NotImplemented
    source, out_axis = weight.source, out_axis ^ weight.transposed
    if isinstance(source, Slice):
        matrix = source.view()
        return source.reaching_other_leaves(F.linear(x, matrix.t() if out_axis else matrix, bias))
    if bias is not None and bias.shape != (source.split.shape[out_axis],):
        return NotImplemented
    return linear.linear(x, source.split, source.leaves, bias, out_axis)


def _linear(input: Argument, weight: Argument, bias: Tensor | None = None) -> Tensor:
    return _product(input, weight, bias, 0)


def _matmul_right(input: Argument, other: Argument, **others: object) -> Tensor:
    return NotImplemented if others else _product(input, other, None, 1)


def _addmm(
    input: Argument, mat1: Argument, mat2: Argument, *more: object, **others: object
) -> Tensor:
    return NotImplemented if more or others else _product(mat1, mat2, input, 1)


def _whole(weight: Argument) -> Source | None:
    plain = isinstance(weight, Operand) and not weight.transposed
    return weight.source if plain and not isinstance(weight.source, Slice) else None


def _embedding(input: Argument, weight: Argument, *args: Any, **kwargs: Any) -> Tensor:
    source = _whole(weight)
    if source is None or weight.ndim != 2:
        return NotImplemented
    return lookup.lookup(input, source.split, source.leaves, lookup.Options(*args, **kwargs))


def _rows(weight: Argument, ids: Argument) -> Tensor:
    if _whole(weight) is None or not isinstance(ids, Tensor) or ids.dtype != torch.int64:
        return NotImplemented
    split, leaves = weight.source.split, weight.source.leaves
    if split.cut_axis != 0 or split.quantization is not None:
        return NotImplemented
    ids = torch.where(ids < 0, ids + split.shape[0], ids).to(leaves[0].device)
    rows = lookup.lookup(ids, split, [leaf.flatten(1) for leaf in leaves], lookup.Options())
    return rows.unflatten(-1, split.shape[1:])


def _by_expert(
    input: Argument,
    mat2: Argument,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.grouped_mm`, expert by expert. Reading `offs` would make a GPU wait, so that assembles."""
    if not (isinstance(mat2, Operand) and mat2.ndim == 3 and mat2.source.split.cut_axis == 0):
        return NotImplemented
    whole = mat2.source
    if offs is None or not offs.is_cpu or offs.shape != whole.split.shape[:1]:
        return NotImplemented
    if isinstance(whole, Slice) or bias is not None or out_dtype is not None:
        return NotImplemented
    *shares, unused = input.tensor_split(offs.tolist())
    dtype = whole.split.weight_dtype(whole.leaves)
    experts = [leaf.to(dtype).unbind() for leaf in whole.leaves]
    products = []
    for index, share in enumerate(shares):
        entry = Slice.of(whole, index)
        matrix = experts[entry.leaf][entry.row]
        products.append(share @ (matrix.t() if mat2.transposed else matrix))
    return (
        F.pad(torch.cat(products), (0, 0, 0, len(unused))) if len(unused) else torch.cat(products)
    )


def _convolution(
    function: Callable[..., Tensor],
    out_axis: int,
    input: Argument,
    weight: Argument,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    source = _whole(weight)
    if source is None or (args[3] if len(args) > 3 else kwargs.get("groups", 1)) != 1:
        return NotImplemented

    def operation(x: Tensor, part: Tensor) -> Tensor:
        return function(x, part, None, *args, **kwargs)

    return conv.convolve(operation, input, source.split, source.leaves, bias, out_axis)


FAST_PATHS: dict[object, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    Tensor.__getitem__: _rows,
    internals.grouped_mm: _by_expert,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul_right),
    **{f: functools.partial(_convolution, f, 0) for f in (F.conv1d, F.conv2d, F.conv3d)},
    **{
        f: functools.partial(_convolution, f, 1)
        for f in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
}
