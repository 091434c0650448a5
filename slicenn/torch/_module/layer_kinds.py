"""torch's stock layers: what the axes of each one's weight mean, and where it keeps their sizes."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import nn

from slicenn._core.axes import kernel
from slicenn.torch._compat.libraries import conv1d_class

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class LayerKind(NamedTuple):
    """What the axes of a stock layer's `weight` mean."""

    axis_order: str  # see `slicenn._core.axes`
    sizes: tuple[str, str]  # the attributes that hold the sizes of the first two axes


@functools.lru_cache(maxsize=1024)
def layer_kind(cls: type) -> LayerKind | None:
    """None unless it is a linear, convolution or embedding layer."""
    if issubclass(cls, nn.Linear):
        return LayerKind("OI", ("out_features", "in_features"))
    if issubclass(cls, nn.Embedding | nn.EmbeddingBag):
        return LayerKind("OI", ("num_embeddings", "embedding_dim"))
    for ndim, (plain, transposed) in enumerate(zip(CONVOLUTIONS, _TRANSPOSED, strict=True), 3):
        if issubclass(cls, plain):
            return LayerKind("OI" + kernel(ndim), ("out_channels", "in_channels"))
        if issubclass(cls, transposed):
            return LayerKind("IO" + kernel(ndim), ("in_channels", "out_channels"))
    return LayerKind("IO", ("nx", "nf")) if conv1d_class(cls) else None
