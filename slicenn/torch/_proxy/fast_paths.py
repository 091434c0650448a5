"""The operations that a weight proxy sends to the fast paths.

Each function here takes its operation's arguments, with an `Operand` where the proxy stood. It
returns `NotImplemented` to have the operation run on a copy of the values instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import experts, linear, lookup, slices
from slicenn.torch._proxy.proxy import PickedExperts, Slice, Source
from slicenn.torch._storage.assemble import restrict, without_autocast


class Operand(NamedTuple):
    """A split weight, or a slice of one, as an argument of a product. It may be transposed."""

    source: Source
    transposed: bool
    shape: torch.Size  # after any swap


def _product(x: object, weight: object, bias: object, out_axis: int) -> Tensor:
    """`F.linear`, for an operand that has its outputs along `out_axis`."""
    if not (isinstance(x, Tensor) and isinstance(weight, Operand) and len(weight.shape) == 2):
        return NotImplemented
    if not (bias is None or (isinstance(bias, Tensor) and bias.shape == (weight.shape[out_axis],))):
        return NotImplemented
    source, out_axis = weight.source, out_axis ^ weight.transposed
    split, leaves = source.split, source.leaves
    if not isinstance(source, Slice):
        return linear.linear(x, split, leaves, bias, out_axis)
    if isinstance(source.index, int):
        y = slices.entry_product(x, split, leaves, source.index, bias, out_axis)
    else:
        y = slices.rows_product(x, split, leaves, source.rows, out_axis)
        y = y if y is None or bias is None else y + bias.to(y.dtype)
    return NotImplemented if y is None else y


def _linear(input: object, weight: object, bias: object = None) -> Tensor:
    return _product(input, weight, bias, 0)


def _matmul(input: object, other: object, out: Tensor | None = None) -> Tensor:
    return _product(input, other, None, 1) if out is None else _mm(input, other, out=out)


def _mm(
    input: object, mat2: object, *more: object, out: Tensor | None = None, **others: object
) -> Tensor:
    if more or others or not (isinstance(input, Tensor) and input.dim() == 2):
        return NotImplemented
    if out is None:
        return _product(input, mat2, None, 1)
    if not (isinstance(mat2, Operand) and _fits(input, mat2, out)) or out.dtype != input.dtype:
        return NotImplemented
    runs = _runs(mat2) if mat2.transposed and (out.is_cpu or out.is_cuda) else None
    if runs is None:
        with without_autocast(out):  # which leaves operations with `out=` alone
            y = _product(input, mat2, None, 1)
        return y if y is NotImplemented else out.copy_(y)
    for rows, span in runs:
        torch.mm(input, rows.t(), out=restrict(out, 1, span))
    return out


def _fits(x: object, weight: Operand, out: object) -> bool:
    """Whether `x @ weight` can be written into `out` as it is, with nothing to record."""
    return (
        not torch.is_grad_enabled()
        and isinstance(x, Tensor)
        and isinstance(out, Tensor)
        and x.dim() == len(weight.shape) == 2
        and (x.shape[1], *out.shape) == (weight.shape[0], len(x), weight.shape[1])
    )


def _runs(weight: Operand) -> list[slices.Run] | None:
    """The operand's rows as runs in the weight's dtype, if it is made of a few of them."""
    source = weight.source
    split, leaves = source.split, source.leaves
    if len(split.shape) != 2 or split.quantization is not None:
        return None
    rows = source.rows if isinstance(source, Slice) else range(split.shape[0])
    runs, dtype = slices.runs(split, leaves, rows), split.weight_dtype(leaves)
    return runs and [run._replace(rows=run.rows.to(dtype)) for run in runs]


def _addmm(input: object, mat1: object, mat2: object, *more: object, **others: Any) -> Tensor:
    if not (more or others):
        is_matrix = isinstance(mat1, Tensor) and mat1.dim() == 2
        return _product(mat1, mat2, input, 1) if is_matrix else NotImplemented
    if more or others.get("out") is not input or others.keys() - {"out", "out_dtype"}:
        return NotImplemented
    return _accumulate(functools.partial(torch.addmm, **others), input, mat1, mat2)


def _addmm_in_place(self: object, mat1: object, mat2: object, **others: object) -> Tensor:
    return NotImplemented if others else _accumulate(Tensor.addmm_, self, mat1, mat2)


def _accumulate(
    add_product: Callable[[Tensor, Tensor, Tensor], Tensor],
    total: object,
    x: object,
    weight: object,
) -> Tensor:
    """`total += x @ weight`, run by run. In half precision each run would round it again."""
    if not (isinstance(weight, Operand) and _fits(x, weight, total)) or weight.transposed:
        return NotImplemented
    assert isinstance(total, Tensor) and isinstance(x, Tensor)
    runs = _runs(weight)
    if runs is None or (total.itemsize < 4 and len(runs) > 2):
        return NotImplemented
    for rows, span in runs:
        add_product(total, restrict(x, 1, span), rows)
    return total


def _whole(weight: object) -> Source | None:
    """The operand's source, if it is the whole weight and not transposed."""
    is_whole = isinstance(weight, Operand) and type(weight.source) is Source
    return weight.source if is_whole and not weight.transposed else None  # type: ignore[attr-defined]


def _embedding(
    kernel: Any, options: type, input: Tensor, weight: object, *args: Any, **kwargs: Any
) -> Tensor:
    source = _whole(weight)
    if source is None or len(source.split.shape) != 2:
        return NotImplemented
    return kernel(input, source.split, source.leaves, options(*args, **kwargs))


def _rows(weight: object, ids: object) -> Tensor | PickedExperts:
    """`weight[ids]`."""
    source = _whole(weight)
    if source is None or not isinstance(ids, Tensor) or ids.dtype != torch.int64:
        return NotImplemented
    split, leaves = source.split, source.leaves
    if experts.has_same_regions(split) and ids.dim() == 1:
        picked = PickedExperts(split, [leaf[ids] for leaf in leaves])
        return picked if slices.is_sharing_views() else picked.read()
    if split.cut_axis != 0 or split.quantization is not None:
        return NotImplemented
    ids = torch.where(ids < 0, ids + split.shape[0], ids).to(leaves[0].device)
    rows = lookup.lookup(ids, split, [leaf.flatten(1) for leaf in leaves], lookup.Options())
    return rows.unflatten(-1, split.shape[1:])


def _bmm(input: object, mat2: object, *more: object, **others: object) -> Tensor:
    """`torch.bmm` with all the experts, or with those that were picked, on either side."""
    on_left = isinstance(input, Operand)
    weight, x = (input, mat2) if on_left else (mat2, input)
    if more or others or not (isinstance(weight, Operand) and isinstance(x, Tensor)):
        return NotImplemented
    source, x = weight.source, x.mT if on_left and x.dim() == 3 else x
    if isinstance(source, Slice) or not experts.has_same_regions(source.split):
        return NotImplemented
    if x.dim() != 3 or x.shape[2] != weight.shape[1 + on_left]:
        return NotImplemented
    in_axis = 1 + (on_left ^ weight.transposed)
    if not on_left:
        return experts.batched(torch.bmm, x, source.split, source.leaves, in_axis)
    return experts.batched(_bmm_swapped, x, source.split, source.leaves, in_axis).mT.contiguous()


def _bmm_swapped(x: Tensor, matrices: Tensor) -> Tensor:
    """`torch.bmm(x, matrices)`, by the kernel that has the matrices on the left."""
    return torch.bmm(matrices.mT, x.mT).mT


def _grouped_mm(
    input: object,
    mat2: object,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if not (isinstance(mat2, Operand) and type(mat2.source) is Source and len(mat2.shape) == 3):
        return NotImplemented
    if not (isinstance(input, Tensor) and input.shape[1:] == mat2.shape[1:2]):
        return NotImplemented
    if offs is None or offs.shape != mat2.shape[:1] or bias is not None or out_dtype is not None:
        return NotImplemented
    y = experts.grouped(input, mat2.source.split, mat2.source.leaves, offs, 1 + mat2.transposed)
    return NotImplemented if y is None else y


def _convolution(
    function: Callable[..., Tensor],
    out_axis: int,
    input: Tensor,
    weight: object,
    bias: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    source = _whole(weight)
    if source is None or (args[3] if len(args) > 3 else kwargs.get("groups", 1)) != 1:
        return NotImplemented

    def operation(x: Tensor, part: Tensor) -> Tensor:
        return function(x, part, None, *args, **kwargs)

    return linear.convolve(operation, input, source.split, source.leaves, bias, out_axis)


FAST_PATHS: dict[object, Callable[..., Tensor | PickedExperts]] = {
    F.linear: _linear,
    F.embedding: functools.partial(_embedding, lookup.lookup, lookup.Options),
    F.embedding_bag: functools.partial(_embedding, lookup.embedding_bag, lookup.BagOptions),
    torch.addmm: _addmm,
    Tensor.addmm_: _addmm_in_place,
    Tensor.__getitem__: _rows,
    internals.grouped_mm: _grouped_mm,
    **dict.fromkeys([torch.mm, Tensor.mm], _mm),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _bmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **{f: functools.partial(_convolution, f, 0) for f in (F.conv1d, F.conv2d, F.conv3d)},
    **{
        f: functools.partial(_convolution, f, 1)
        for f in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
}
