"""From leaves to the whole weight and back. `assemble` defines what every tuned path computes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from slicenn._core.partition import REST, Partition
from slicenn.torch._storage import plans
from slicenn.torch._storage.layout import Layout, Leaves
from slicenn.torch._storage.plans import Span, Stitch


def assemble(layout: Layout, leaves: Leaves) -> Tensor:
    """A new tensor holding the weight, made with operations that every transform supports."""
    if layout.tiles is not None:
        return torch.cat([leaves[number] for number in layout.tiles[0]], layout.axis or 0)
    plan, dtype = layout.plan(plans.assembly, leaves), layout.weight_dtype(leaves)
    parts = [leaf.to(dtype) for leaf in leaves]
    if plan.stitch is not None:
        return stitch(parts, plan.stitch, plan.axis or 0)
    ground, placed = layout.rest.ground(parts)
    places = torch.cat([sum(offsets[1:], offsets[0]).flatten() for offsets in plan.offsets])
    values = torch.cat([part.flatten() for part in placed])
    return ground.flatten().index_put((places.to(ground.device),), values).view(layout.shape)


def stitch(parts: Sequence[Tensor], plan: Stitch, dim: int) -> Tensor:
    """Join parts that share out one axis."""
    if not plan.in_order:
        pieces = [
            part.split(list(sizes), dim) if len(sizes) > 1 else (part,)
            for part, sizes in zip(parts, plan.sizes, strict=True)
        ]
        parts = [pieces[part][piece] for part, piece in plan.order]
    joined = torch.cat(list(parts), dim)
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


def bundle(leaves: Leaves, numbers: Sequence[int], dim: int, dtype: torch.dtype) -> Tensor:
    """Some leaves as one tensor of `dtype`, with no copy of a lone leaf that already has it."""
    if len(numbers) == 1:
        leaf = leaves[numbers[0]]
        return leaf if leaf.dtype == dtype else leaf.to(dtype)
    return torch.cat([leaves[number].to(dtype) for number in numbers], dim)


def touch(result: Tensor, leaves: Leaves) -> Tensor:
    """`result`, made to give each trainable leaf a gradient of zeros at the least.

    A stock weight gets one whichever rows were read, and DDP and FSDP2 need every rank to agree.
    """
    if not torch.is_grad_enabled():
        return result
    nothing = [leaf[:0].sum().to(result.dtype) for leaf in leaves if leaf.requires_grad]
    return result + torch.stack(nothing).sum() if nothing else result


@torch.no_grad()
def dense(partition: Partition, parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
    """The values that `assemble` gives, with one allocation and no graph. A None part is zeros."""
    whole = next(part for part in parts if part is not None).new_empty(partition.shape, dtype=dtype)
    for cells, part in zip(partition.cells.values(), parts, strict=True):
        whole[cells.key()] = 0 if part is None else part.to(dtype)
    return whole


def take(layout: Layout, whole: Tensor, name: str) -> Tensor:
    """One leaf's share of a weight-shaped tensor. It may be a view."""
    return layout.rest.share(whole) if name == REST else whole[layout.partition.cells[name].key()]


def owned(part: Tensor, source: Tensor, dtype: torch.dtype) -> Tensor:
    """`part` as a contiguous tensor of `dtype` that does not keep `source`'s memory alive."""
    exact = part.untyped_storage().nbytes() == math.prod(part.shape) * part.element_size()
    shared = not exact or part.data_ptr() == source.data_ptr()
    return part.detach().to(dtype, copy=shared, memory_format=torch.contiguous_format).contiguous()


def refine(values: Tensor, exact: Tensor) -> Tensor:
    """`values`, with the further bits of `exact` wherever `exact` rounds to them."""
    if exact.dtype == values.dtype:
        return values
    exact = exact.to(values.device)
    return torch.where(exact.to(values.dtype) == values, exact, values)


@torch.no_grad()
def write(layout: Layout, parts: Sequence[Tensor | None], whole: Tensor) -> None:
    """Copy an edited weight into its leaves. A wide leaf keeps its bits where nothing changed."""
    for name, part in zip(layout.names, parts, strict=True):
        if part is not None:
            part.copy_(refine(take(layout, whole, name), part))
