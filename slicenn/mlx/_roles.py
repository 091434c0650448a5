"""What slicenn knows of stock layers. In all of them, the weight's first axis is the outputs."""

from __future__ import annotations

import mlx.nn as nn

EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
LINEARS = (nn.Linear, nn.QuantizedLinear)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_layer(module: nn.Module) -> bool:
    """Whether it is a linear, convolution or embedding layer."""
    return isinstance(module, EMBEDDINGS + LINEARS + CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)


def is_statistic(module: nn.Module, name: str) -> bool:
    """MLX keeps running statistics among the parameters, but they never train."""
    return isinstance(module, nn.BatchNorm) and name in ("running_mean", "running_var")
