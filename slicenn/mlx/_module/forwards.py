"""The tuned `__call__` of each stock layer that has one.

A subclass of a stock layer gets its class here placed between itself and that layer, so that its
own `super().__call__` arrives at the fast path.
"""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn.mlx._kernels.linear import linear
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._storage.state import Parts, splits


def _parts(layer: Any) -> Parts | None:
    split = splits(layer).get("weight")
    return None if split is None else split.values(layer)


class _Linear:
    def __call__(self: Any, x: mx.array) -> mx.array:
        parts = _parts(self)
        if parts is None:
            return super().__call__(x)  # type: ignore[misc]
        return linear(x, parts, self.get("bias"))


class _Embedding:
    def __call__(self, x: mx.array) -> mx.array:
        parts = _parts(self)
        if parts is None:
            return super().__call__(x)  # type: ignore[misc]
        return lookup(x if isinstance(x, mx.array) else mx.array(x), parts)

    def as_linear(self, x: mx.array) -> mx.array:
        """Use the table as a linear layer, as a tied output head does."""
        parts = _parts(self)
        return super().as_linear(x) if parts is None else linear(x, parts)  # type: ignore[misc]


class LinearForward(_Linear, nn.Linear):
    pass


class EmbeddingForward(_Embedding, nn.Embedding):
    pass


class _QuantizedLinearForward(_Linear, nn.QuantizedLinear):
    pass


class _QuantizedEmbeddingForward(_Embedding, nn.QuantizedEmbedding):
    pass


def forward_class(plain: type) -> type | None:
    tuned = (LinearForward, EmbeddingForward, _QuantizedLinearForward, _QuantizedEmbeddingForward)
    return next((cls for cls in tuned if issubclass(plain, cls.__bases__[-1])), None)
