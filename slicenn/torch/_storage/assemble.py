"""From leaves to the whole weight and back. `assemble` defines what every fast path computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model.weight import HostArray
from slicenn._core.partition import REST, Partition
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._storage import plans
from slicenn.torch._storage.plans import Span, Stitch
from slicenn.torch._storage.state import Leaves, SplitState

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def assemble(split: SplitState, leaves: Leaves) -> Tensor:
    """A new tensor holding the weight, made with operations that every transform supports."""
    if split.tiles is not None:
        whole = cat([leaves[number] for number in split.tiles[0]], split.axis or 0)
        return whole.to(split.weight_dtype(leaves))  # a state dict's leaves may predate a cast
    plan, dtype = split.plan(plans.assembly, leaves), split.weight_dtype(leaves)
    parts = [leaf.to(dtype) for leaf in split.floats(leaves)]
    if plan.stitch is not None:
        return stitch(parts, plan.stitch, plan.axis or 0)
    if not split.is_overlay:
        whole, remaining = parts[0].new_zeros(split.shape), parts
    else:
        sizes = zip(split.shape[::-1], split.base[::-1], strict=True)
        padding = [amount for new, old in sizes for amount in (0, new - old)]
        whole, remaining = F.pad(parts[0], padding) if any(padding) else parts[0], parts[1:]
    if not remaining:
        return whole.clone()
    with without_autocast(whole):
        offsets = torch.cat([sum(axes[1:], axes[0]).flatten() for axes in plan.offsets])
        values = torch.cat([part.flatten() for part in remaining])
        return whole.flatten().index_put((offsets.to(whole.device),), values).view(split.shape)


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off: it promotes what is concatenated, and refuses the other half dtype."""
    device = tensor.device.type
    if tensor.is_meta or not torch.is_autocast_enabled(device):
        return nullcontext()
    return torch.autocast(device, enabled=False)


def cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    with without_autocast(parts[0]):
        return torch.cat(list(parts), dim)


def stitch(parts: Sequence[Tensor], plan: Stitch, dim: int) -> Tensor:
    """Interleave parts that each hold some positions along `dim`."""
    if not plan.in_order:
        pieces = [
            part.split(list(sizes), dim) if len(sizes) > 1 else (part,)
            for part, sizes in zip(parts, plan.sizes, strict=True)
        ]
        parts = [pieces[part][piece] for part, piece in plan.order]
    joined = cat(parts, dim)
    return joined if plan.gather is None else pick(joined, dim, plan.gather)


def pick(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return tensor.index_select(dim, index.to(tensor.device))


def restrict(tensor: Tensor, dim: int, span: Span | None) -> Tensor:
    """The positions of `span` along `dim`: a view if they are consecutive."""
    if span is None:
        return tensor
    if span.index is None:
        return tensor.narrow(dim, span.start, span.length)
    return pick(tensor, dim, span.index)


def joined(leaves: Leaves, numbers: Sequence[int], dim: int, dtype: torch.dtype) -> Tensor:
    """Some leaves as one tensor of `dtype`, with no copy of a lone leaf that already has it."""
    if len(numbers) == 1:
        leaf = leaves[numbers[0]]
        return leaf if leaf.dtype == dtype else leaf.to(dtype)
    return cat([leaves[number].to(dtype) for number in numbers], dim)


def overlaid(parts: Leaves, plan: plans.OverlayPlan, dim: int) -> Tensor:
    """Join the rows that were read from each leaf of an overlay, whose regions cut `dim`."""
    out = parts[0]
    with without_autocast(out):
        for where in plan.blocks:
            assert where.index is not None
            block = joined(parts, where.leaves, dim, out.dtype)
            out = out.index_copy(dim, where.index.to(out.device), block)
    return out


@torch.no_grad()
def dense(partition: Partition, parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
    """The values that `assemble` gives, with one allocation and no graph. A None part is zeros."""
    parts = [part.to_dense() if part is not None and part.is_sparse else part for part in parts]
    whole = next(part for part in parts if part is not None).new_empty(partition.shape, dtype=dtype)
    with without_autocast(whole):
        for elements, part in zip(partition.elements.values(), parts, strict=True):
            whole[elements.key()] = 0 if part is None else part.to(dtype)
    return whole


def take(split: SplitState, whole: Tensor, name: str) -> Tensor:
    """The elements of one leaf in a tensor of the weight's shape. It may be a view."""
    return whole[split.partition.elements[name].key()]


def zero_covered(partition: Partition, values: Tensor) -> Tensor:
    """A gradient or optimizer state for `rest`. An overlay's is copied, with zeros in regions."""
    zeroed = values.clone() if partition.is_overlay else values
    for name in partition.covering:
        zeroed[partition.elements[name].key()] = 0
    return zeroed


def as_own_tensor(part: Tensor, source: Tensor, dtype: torch.dtype) -> Tensor:
    """`part` as a contiguous tensor of `dtype` that does not keep `source`'s memory alive."""
    exact = part.untyped_storage().nbytes() == math.prod(part.shape) * part.element_size()
    shared = not exact or part.data_ptr() == source.data_ptr()
    return part.detach().to(dtype, copy=shared, memory_format=torch.contiguous_format).contiguous()


def refine(values: Tensor, exact: Tensor) -> Tensor:
    """`values` in the precision of `exact`, taken from `exact` wherever that rounds to them."""
    if exact.dtype == values.dtype:
        return values
    exact = exact.to(values.device)
    same = exact.to(values.dtype) == values
    if not values.is_complex():
        same &= exact.signbit() == values.signbit()
    return torch.where(same, exact, values)


@torch.no_grad()
def write(
    split: SplitState, parts: Sequence[Tensor | None], whole: Tensor, assigned: Tensor | None = None
) -> None:
    """Copy an edited weight into its leaves, or its gradients. A None part is skipped.

    A leaf that is stored wider keeps its precision where the edit changed nothing, unless the
    mask `assigned` says that the edit set the element to the value that it already had.
    """
    for name, part in zip(split.names, parts, strict=True):
        if part is None:
            continue
        values = take(split, whole, name)
        if name == REST:
            values = split.keep_covered(values, part)
        mask = None if assigned is None else take(split, assigned, name)
        part.copy_(keeping_bits(values, part, mask))


def keeping_bits(values: Tensor, old: Tensor, assigned: Tensor | None) -> Tensor:
    """`values`, but with the precision of `old` where they are unchanged and not `assigned`."""
    if assigned is None or old.dtype == values.dtype:
        return refine(values, old)
    return torch.where(assigned, values, refine(values, old))


def host_copy(values: Tensor, copy: bool = True) -> Tensor:
    """All of the tensor on the CPU, with no graph. Without `copy`, the two may share memory."""
    if nn.parameter.is_lazy(values) or values.is_meta:
        raise SliceError("it has no values yet. Load or run the model first.")
    return gathered(values.detach()).to("cpu", copy=copy)


def to_numpy(values: Tensor) -> HostArray:
    """The tensor as an array, with no loss of bits. The two may share memory."""
    values = host_copy(values, copy=False).to_dense()
    if values.is_floating_point() and values.dtype not in _IN_NUMPY:
        values = values.float()  # which holds bfloat16 and the 8-bit formats exactly
    return np.from_dlpack(values.resolve_conj().resolve_neg())
