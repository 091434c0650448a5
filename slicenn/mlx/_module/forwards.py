"""The `__call__` of a linear or embedding layer whose weight may be split.

For a subclass of a stock layer, the class here goes between the subclass and the stock layer, so
that the subclass's own `super().__call__` arrives at the fast path.
"""

from __future__ import annotations

import functools
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn.mlx._kernels.linear import linear
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._module.weights import EMBEDDINGS, LINEARS
from slicenn.mlx._storage.state import splits


def _stock(layer: nn.Module, cls: type[nn.Module]) -> Any:
    """`super()`, for a method of `cls` that may have been kept from before a `merge`.

    Such a layer has its stock class back, so `super()` would raise.
    """
    return super(cls, layer) if isinstance(layer, cls) else layer


class LinearForward(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        split = splits(self).get("weight")
        if split is not None:
            return linear(x, split.in_effect(self), self.get("bias"))
        return _stock(self, LinearForward).__call__(x)


class EmbeddingForward(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        split = splits(self).get("weight")
        if split is not None:
            return lookup(x if isinstance(x, mx.array) else mx.array(x), split.in_effect(self))
        return _stock(self, EmbeddingForward).__call__(x)

    def as_linear(self, x: mx.array) -> mx.array:
        """Use the table as a linear layer, as a tied output head does."""
        split = splits(self).get("weight")
        if split is not None:
            return linear(x, split.in_effect(self))
        return _stock(self, EmbeddingForward).as_linear(x)


@functools.cache
def forward_class(plain: type) -> type | None:
    """The class that has the fast path for layers of class `plain`, if there is one."""
    stock = next((cls for cls in (*LINEARS, *EMBEDDINGS) if issubclass(plain, cls)), None)
    if stock is not plain:
        return stock and forward_class(stock)
    fast = LinearForward if plain in LINEARS else EmbeddingForward
    return type(fast.__name__, (fast, plain), {})
