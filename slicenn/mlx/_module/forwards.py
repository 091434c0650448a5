"""The `__call__` of a linear or embedding layer whose weight may be split.

For a subclass of a stock layer, the class here goes between the subclass and the stock layer, so
that the subclass's own `super().__call__` arrives at the fast path.
"""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn.mlx._kernels.linear import linear
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._storage.state import splits


def _stock(layer: nn.Module, cls: type[nn.Module]) -> Any:
    """`super()`, for a method of `cls` that may have been kept from before a `merge`.

    Such a layer has its stock class back, so `super()` would raise.
    """
    return super(cls, layer) if isinstance(layer, cls) else layer


class _Linear(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        split = splits(self).get("weight")
        if split is not None:
            return linear(x, split.in_effect(self), self.get("bias"))
        return _stock(self, _Linear).__call__(x)


class _Embedding(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        split = splits(self).get("weight")
        if split is not None:
            return lookup(x if isinstance(x, mx.array) else mx.array(x), split.in_effect(self))
        return _stock(self, _Embedding).__call__(x)

    def as_linear(self, x: mx.array) -> mx.array:
        """Use the table as a linear layer, as a tied output head does."""
        split = splits(self).get("weight")
        if split is not None:
            return linear(x, split.in_effect(self))
        return _stock(self, _Embedding).as_linear(x)


class LinearForward(_Linear, nn.Linear):
    pass


class EmbeddingForward(_Embedding, nn.Embedding):
    pass


class _QuantizedLinearForward(_Linear, nn.QuantizedLinear):
    pass


class _QuantizedEmbeddingForward(_Embedding, nn.QuantizedEmbedding):
    pass


_FORWARDS = {
    nn.Linear: LinearForward,
    nn.Embedding: EmbeddingForward,
    nn.QuantizedLinear: _QuantizedLinearForward,
    nn.QuantizedEmbedding: _QuantizedEmbeddingForward,
}


def forward_class(plain: type) -> type | None:
    """The class that has the fast path for layers of class `plain`, if there is one."""
    return next((cls for stock, cls in _FORWARDS.items() if issubclass(plain, stock)), None)
