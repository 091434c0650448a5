"""`x @ weight.T` for a split weight, without assembling it.

MLX's lazy graph does not skip a frozen leaf's gradient behind a concatenation. With a product
of its own, a frozen leaf costs no copy and no gradient.
"""

from __future__ import annotations

import mlx.core as mx

from slicenn.mlx._kernels import blocks, overlay
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._storage.state import SplitValues


def linear(x: mx.array, values: SplitValues, bias: mx.array | None = None) -> mx.array:
    """`x @ weight.T + bias`. The weight is assembled only if its regions allow no fast path."""
    partition = values.split.partition
    if x.shape[-1:] != partition.shape[1:]:  # slices of `x` would hide the mismatch
        raise ValueError(
            f"{values.split.path}: an input of shape {x.shape} does not fit a weight of shape "
            f"{partition.shape}."
        )
    out = overlay.product(x, values) if partition.is_overlay else blocks.product(x, values)
    if out is None:
        out = x @ assemble(values).T
    return out if bias is None else out + bias
