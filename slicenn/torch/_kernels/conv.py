"""A convolution with a weight that is split by channel, leaf by leaf."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, bundle, restrict, stitch
from slicenn.torch._storage.layout import Layout, Leaves


def convolve(
    operation: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    layout: Layout,
    leaves: Leaves,
    bias: Tensor | None,
    out_axis: int,
) -> Tensor:
    """`operation(x, weight) + bias`, for an ungrouped convolution of any number of dimensions."""
    plan = layout.plan(plans.transposed_product if out_axis else plans.product, leaves)
    channels = 1 - len(layout.shape)  # counted from the end, since the batch axis is optional
    if plan is None or x.dim() < -channels or x.shape[channels] != plan.inputs:
        y = operation(x, assemble(layout, leaves))
    else:
        dtype, parts = layout.weight_dtype(leaves), []
        for term in plan.terms:
            weight = bundle(leaves, term.leaves, layout.axis or 0, dtype)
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
