"""What slicenn knows of stock layers. In all of them, the weight's first axis is the outputs."""

from __future__ import annotations

import mlx.nn as nn

EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
LINEARS = (nn.Linear, nn.QuantizedLinear)
_AXIS_ORDERS = {
    "OI": EMBEDDINGS + LINEARS,
    "OWI": (nn.Conv1d, nn.ConvTranspose1d),
    "OHWI": (nn.Conv2d, nn.ConvTranspose2d),
    "ODHWI": (nn.Conv3d, nn.ConvTranspose3d),
}


def layer_axis_order(module: nn.Module) -> str | None:
    """What the axes of a linear, convolution or embedding layer's weight mean, as in `OHWI`."""
    return next((found for found, kinds in _AXIS_ORDERS.items() if isinstance(module, kinds)), None)


def is_statistic(module: nn.Module, name: str) -> bool:
    """MLX keeps running statistics among the parameters, but they never train."""
    return isinstance(module, nn.BatchNorm) and name in ("running_mean", "running_var")
