"""Layers that are split from the start."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.model.classes import copied_as
from slicenn._core.model.surgery import Regions, split_layer
from slicenn.mlx._module.forwards import EmbeddingForward, LinearForward
from slicenn.mlx._module.split_module import Quantizable, SplitModule
from slicenn.mlx._module.weights import EMBEDDINGS, LINEARS
from slicenn.mlx._storage.arrays import can_train
from slicenn.mlx._surgery.weight_editor import Editor


class SlicedLinear(Quantizable, LinearForward, nn.Linear):
    """`y = x @ weight.T + bias`, as `nn.Linear`, with one array for each region of the weight.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at
        >>> SlicedLinear(10, 4, regions={"left": at[:, :5]})
        SlicedLinear(input_dims=10, output_dims=4, bias=True, weight=<rest, left>)

    As `slicenn.torch.SlicedLinear`, with the arguments of MLX's `nn.Linear`.
    """

    _slicenn_plain = nn.Linear

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        *,
        regions: Regions | None = None,
    ) -> None:
        super().__init__(input_dims, output_dims, bias)
        split_layer(Editor, self, regions)

    @classmethod
    def from_module(cls, layer: nn.Linear | nn.QuantizedLinear, regions: Regions) -> SlicedLinear:
        """A copy of `layer` with these regions. A quantized layer or a subclass keeps its class.

        Examples:
            >>> from slicenn.mlx import SlicedLinear, at, leaf
            >>> layer = SlicedLinear.from_module(nn.Linear(10, 4), {"left": at[:, :5]})
            >>> leaf(layer, "left").shape
            (4, 5)
        """
        return split_layer(Editor, copied_as(cls, LINEARS, layer), regions, fresh=False)


class SlicedEmbedding(Quantizable, EmbeddingForward, nn.Embedding):
    """A lookup table, as `nn.Embedding`, with one array for each region.

    Examples:
        >>> from slicenn.mlx import SlicedEmbedding, at
        >>> table = SlicedEmbedding(1000, 16, regions={"new": at[-3:]})
        >>> table.as_linear(table(mx.array([5, 999]))).shape
        (2, 1000)

    As `slicenn.torch.SlicedEmbedding`, but an id out of range gives a row of NaN.
    """

    _slicenn_plain = nn.Embedding

    def __init__(self, num_embeddings: int, dims: int, *, regions: Regions | None = None) -> None:
        super().__init__(num_embeddings, dims)
        split_layer(Editor, self, regions)

    @classmethod
    def from_module(
        cls, layer: nn.Embedding | nn.QuantizedEmbedding, regions: Regions
    ) -> SlicedEmbedding:
        """A copy of `layer` with these regions. A quantized layer or a subclass keeps its class.

        Examples:
            >>> from slicenn.mlx import SlicedEmbedding, at, leaf
            >>> table = SlicedEmbedding.from_module(nn.Embedding(100, 8), {"last": at[-3:]})
            >>> leaf(table, "last").shape
            (3, 8)
        """
        return split_layer(Editor, copied_as(cls, EMBEDDINGS, layer), regions, fresh=False)


class SlicedTensor(SplitModule):
    """A bare array as a module, so that its regions can train apart. Calling it gives the array.

    Examples:
        >>> from slicenn.mlx import SlicedTensor, at, leaf
        >>> vector = SlicedTensor(mx.arange(6.0), {"middle": at[2:-2]})
        >>> leaf(vector, "middle").tolist(), vector().shape
        ([2.0, 3.0], (6,))

    As `slicenn.torch.SlicedTensor`.
    """

    def __init__(self, tensor: mx.array, regions: Regions) -> None:
        super().__init__()
        self.weight = mx.array(tensor)
        if not can_train(self.weight):
            raise SliceError(
                f"weight: {self.weight.dtype} cannot train. Pass tensor.astype(mx.float32)."
            )
        split_layer(Editor, self, regions)

    def __call__(self) -> mx.array:
        return mx.array(self.weight)
