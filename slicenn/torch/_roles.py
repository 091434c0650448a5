"""What slicenn knows of stock layers: where their outputs lie, and what records their sizes."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Role(NamedTuple):
    """For a layer's `weight`."""

    out_axis: int  # output units, or an embedding's rows
    sizes: tuple[str, str]  # the attributes that hold the sizes of the first two axes


def role(module: nn.Module) -> Role | None:
    """The role of a linear, convolution or embedding layer's weight; None for other modules."""
    if isinstance(module, nn.Linear):
        return Role(0, ("out_features", "in_features"))
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Role(0, ("num_embeddings", "embedding_dim"))
    if isinstance(module, CONVOLUTIONS):
        return Role(0, ("out_channels", "in_channels"))
    if isinstance(module, TRANSPOSED_CONVOLUTIONS):
        return Role(1, ("in_channels", "out_channels"))
    return Role(1, ("nx", "nf")) if conv1d_class(type(module)) else None


def conv1d_class(cls: type) -> type | None:
    """transformers' `Conv1D`, a linear layer with a transposed weight, if `cls` derives from it."""
    return ancestor(cls, "transformers", "Conv1D")


def ancestor(cls: type, package: str, name: str) -> type | None:
    """The base class with that name from that package, found without importing the package."""
    bases = reversed(cls.__mro__)
    return next((b for b in bases if b.__name__ == name and b.__module__.startswith(package)), None)
