"""A convolution with a weight whose regions are whole channels, with no copy of the weight."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, joined, restrict, stitch
from slicenn.torch._storage.state import Leaves, SplitState


def convolve(
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    split: SplitState,
    leaves: Leaves,
    bias: Tensor | None,
    out_axis: int,
) -> Tensor:
    """`operation(x, weight) + bias`, for an ungrouped convolution of any number of dimensions."""
    plan = split.plan(plans.transposed_product if out_axis else plans.product, leaves)
    channels = 1 - len(split.shape)  # counted from the end, since the batch axis is optional
    fits = x.dim() >= -channels and x.shape[channels] == split.shape[1 - out_axis]
    if fits and split.is_overlay and split.cut_axis in (0, 1) and not split.partition.growth:
        y = _over_rest(operation, x, split, leaves, split.cut_axis == out_axis)
    elif plan is None or not fits:
        y = operation(x, assemble(split, leaves))
    else:
        dtype, parts = split.weight_dtype(leaves), []
        for term in plan.terms:
            weight = joined(leaves, term.leaves, split.axis or 0, dtype)
            parts.append(operation(restrict(x, channels, term.inputs), weight))
        if plan.stitch is not None:
            y = stitch(parts, plan.stitch, channels)
        else:
            y = (
                parts[0] + parts[1]
                if len(parts) == 2
                else torch.stack(parts).sum(0).to(parts[0].dtype)
            )
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (-1 - channels))


def _over_rest(
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    split: SplitState,
    leaves: Leaves,
    by_outputs: bool,
) -> Tensor:
    """Convolve with an overlay, whose regions replace some channels of its `rest`."""
    plan, rest, channels = split.plan(plans.overlay, leaves), leaves[0], 1 - len(split.shape)
    indices = [where.index.to(x.device) for where in plan.blocks if where.index is not None]
    blocks = [joined(leaves, where.leaves, plan.axis or 0, rest.dtype) for where in plan.blocks]
    y = operation(x if by_outputs else x.index_fill(channels, torch.cat(indices), 0), rest)
    for index, block in zip(indices, blocks, strict=True):
        if by_outputs:
            stored = channels if y.is_contiguous() else -1  # or index_copy drops channels_last
            whole, part = (t.movedim(channels, stored) for t in (y, operation(x, block)))
            y = whole.index_copy(stored, index, part).movedim(stored, channels)
        else:
            y = y + operation(x.index_select(channels, index), block)
    return y
