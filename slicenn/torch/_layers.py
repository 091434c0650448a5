"""Layers that are split from the start."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError, about
from slicenn._core.partition import Partition
from slicenn._core.region import RegionLike
from slicenn.torch._assemble import assemble
from slicenn.torch._forwards import EmbeddingForward, LinearForward
from slicenn.torch._owner import Owner, slots
from slicenn.torch._surgery import split

Regions = Mapping[str, RegionLike]
Layer = TypeVar("Layer", bound=nn.Module)


class SlicedLinear(Owner, LinearForward):
    """An `nn.Linear`, `y = x @ weight.T + bias`, whose weight is stored as named regions.

    Examples:
        >>> from slicenn import SlicedLinear, at
        >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5], "right": at[:, 5:]})
        >>> layer(torch.ones(2, 10)).shape
        torch.Size([2, 4])

    The other arguments are `nn.Linear`'s, and the same seed gives the same values. The weight is
    `(out_features, in_features)`. If every region is whole rows, the bias is split alike.
    """

    _slicenn_plain = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        regions: Regions | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        _split_layer(self, regions)

    @classmethod
    def from_module(cls, layer: nn.Linear, regions: Regions) -> SlicedLinear:
        """A sliced copy of `layer`. To change a layer in place and keep its ties, use `split`."""
        return _sliced_copy(cls, nn.Linear, layer, regions)


class SlicedEmbedding(Owner, EmbeddingForward):
    """An `nn.Embedding` whose table is stored as named regions.

    Examples:
        >>> from slicenn import SlicedEmbedding, at
        >>> table = SlicedEmbedding(1000, 16, regions={"new": at[-3:]})
        >>> table(torch.tensor([5, 999])).shape
        torch.Size([2, 16])

    The other arguments are `nn.Embedding`'s. The table is `(num_embeddings, embedding_dim)`.
    """

    _slicenn_plain = nn.Embedding

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        regions: Regions | None = None,
    ) -> None:
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, *options, _weight, _freeze, device, dtype)
        _split_layer(self, regions)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        regions: Regions | None = None,
    ) -> SlicedEmbedding:
        """As `nn.Embedding.from_pretrained`: every leaf starts frozen unless `freeze=False`."""
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        layer = super().from_pretrained(embeddings, freeze, *options)
        _split_layer(layer, regions)
        return layer

    @classmethod
    def from_module(cls, layer: nn.Embedding, regions: Regions) -> SlicedEmbedding:
        """A sliced copy of `layer`. To change a layer in place and keep its ties, use `split`."""
        return _sliced_copy(cls, nn.Embedding, layer, regions)


class SlicedTensor(Owner):
    """A module around a copy of a bare tensor, with every leaf trainable. Call it for the tensor.

    Examples:
        >>> from slicenn import SlicedTensor, at, train_only
        >>> vector = SlicedTensor(torch.zeros(6), {"middle": at[2:-2]})
        >>> train_only(vector, "middle")
        >>> vector().sum().backward()
        >>> vector.weight.grad
        tensor([0., 0., 1., 1., 0., 0.])

    Its parameter's path is `weight`.
    """

    def __init__(self, tensor: Tensor, regions: Regions) -> None:
        super().__init__()
        values = torch.as_tensor(tensor).detach().clone()
        if not (values.is_floating_point() or values.is_complex()):
            raise SliceError(f"weight: {values.dtype} cannot train. Pass tensor.float().")
        self.weight = nn.Parameter(values)
        split(self, "weight", regions)

    def forward(self) -> Tensor:
        slot = slots(self).get("weight")
        return self.weight if slot is None else assemble(slot.layout, slot.leaves(self))


def _split_layer(layer: nn.Linear | nn.Embedding, regions: Regions | None) -> None:
    if regions is None:
        return
    with about("weight"):
        partition = Partition.whole(layer.weight.shape).carved(regions)
    all_rows = len(partition.whole_units(regions, 0)) == len(regions)
    split(layer, "" if all_rows else "weight", regions)


def _sliced_copy(cls: type[Layer], stock: type[nn.Module], layer: Any, regions: Regions) -> Layer:
    if not isinstance(layer, stock):
        raise SliceError(
            f"expected an nn.{stock.__name__}, not a {type(layer).__name__}. Use split() for "
            "other modules."
        )
    copied: Any = copy.deepcopy(layer)
    if type(copied) is stock:  # a subclass keeps its class, and so its forward
        copied.__class__ = cls
    _split_layer(copied, regions)
    return copied
