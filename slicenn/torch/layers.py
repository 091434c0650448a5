"""Layers that are split from the start."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model.classes import copied_as
from slicenn._core.model.surgery import Regions, split_layer
from slicenn.torch._module.forwards import EmbeddingForward, LinearForward
from slicenn.torch._module.split_module import SplitModule
from slicenn.torch._storage.assemble import assemble
from slicenn.torch._surgery.weight_editor import Editor


class SlicedLinear(SplitModule, LinearForward):
    """An `nn.Linear`, `y = x @ weight.T + bias`, whose weight is stored as named regions.

    Examples:
        >>> from slicenn import SlicedLinear, at
        >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5], "right": at[:, 5:]})
        >>> layer(torch.ones(2, 10)).shape
        torch.Size([2, 4])

    The other arguments are `nn.Linear`'s, and the same seed gives the same values. The weight is
    `(out_features, in_features)`. If every region is whole rows, the bias is split alike.

    Raises:
        SliceError: If a region does not fit the weight, or regions overlap.
    """

    _slicenn_plain = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        regions: Regions | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        split_layer(Editor, self, regions)

    @classmethod
    def from_module(cls, layer: nn.Linear, regions: Regions) -> SlicedLinear:
        """A sliced copy of `layer`. To change a layer in place and keep its ties, use `split`.

        Examples:
            >>> from slicenn import SlicedLinear, at, leaf
            >>> layer = SlicedLinear.from_module(nn.Linear(10, 4), {"left": at[:, :5]})
            >>> leaf(layer, "left").shape
            torch.Size([4, 5])

        Raises:
            SliceError: If `layer` is of another kind, or the regions do not fit it.
        """
        return split_layer(Editor, copied_as(cls, (nn.Linear,), layer), regions, fresh=False)


class SlicedEmbedding(SplitModule, EmbeddingForward):
    """An `nn.Embedding` whose table is stored as named regions.

    Examples:
        >>> from slicenn import SlicedEmbedding, at
        >>> table = SlicedEmbedding(1000, 16, regions={"new": at[-3:]})
        >>> table(torch.tensor([5, 999])).shape
        torch.Size([2, 16])

    The other arguments are `nn.Embedding`'s. The table is `(num_embeddings, embedding_dim)`.

    Raises:
        SliceError: If a region does not fit the weight, or regions overlap.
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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        regions: Regions | None = None,
    ) -> None:
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, *options, _weight, _freeze, device, dtype)
        split_layer(Editor, self, regions)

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
        """As `nn.Embedding.from_pretrained`: every leaf starts frozen unless `freeze=False`.

        Examples:
            >>> from slicenn import SlicedEmbedding, at, summary, unfreeze
            >>> vectors = torch.ones(100, 8)
            >>> table = SlicedEmbedding.from_pretrained(vectors, regions={"last": at[-3:]})
            >>> unfreeze(table, "last")
            >>> summary(table).trainable
            24
        """
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return split_layer(Editor, super().from_pretrained(embeddings, freeze, *options), regions)

    @classmethod
    def from_module(cls, layer: nn.Embedding, regions: Regions) -> SlicedEmbedding:
        """A sliced copy of `layer`. To change a layer in place and keep its ties, use `split`.

        Examples:
            >>> from slicenn import SlicedEmbedding, at, leaf
            >>> table = SlicedEmbedding.from_module(nn.Embedding(100, 8), {"last": at[-3:]})
            >>> leaf(table, "last").shape
            torch.Size([3, 8])

        Raises:
            SliceError: If `layer` is of another kind, or the regions do not fit it.
        """
        return split_layer(Editor, copied_as(cls, (nn.Embedding,), layer), regions, fresh=False)


class SlicedTensor(SplitModule):
    """A module around a copy of a bare tensor, with every leaf trainable. Call it for the tensor.

    Examples:
        >>> from slicenn import SlicedTensor, at, train_only
        >>> vector = SlicedTensor(torch.zeros(6), {"middle": at[2:-2]})
        >>> train_only(vector, "middle")
        >>> vector().sum().backward()
        >>> vector.weight.grad
        tensor([0., 0., 1., 1., 0., 0.])

    Its parameter's path is `weight`.

    Raises:
        SliceError: If the tensor holds integers, or the regions do not fit it.
    """

    def __init__(self, tensor: Tensor, regions: Regions) -> None:
        super().__init__()
        values = torch.as_tensor(tensor).detach().clone()
        if not (values.is_floating_point() or values.is_complex()):
            raise SliceError(f"weight: {values.dtype} cannot train. Pass tensor.float().")
        self.weight = nn.Parameter(values)
        split_layer(Editor, self, regions)

    def forward(self) -> Tensor:
        split = self._slicenn_splits.get("weight")
        return self.weight if split is None else assemble(*split.in_use(self, "weight"))
