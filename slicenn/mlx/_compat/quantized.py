"""How MLX's quantized linear and embedding layers keep their weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding)
COMPANIONS = ("scales", "biases")  # the parameters that go with a packed `weight`


class Packed(NamedTuple):
    """A quantized matrix. Each row is packed on its own."""

    arrays: dict[str, mx.array]  # `weight`, `scales`, and in the affine mode `biases`
    options: dict[str, Any]  # `group_size`, `bits` and `mode`

    @classmethod
    def of(cls, module: nn.Module, weight: mx.array) -> Packed:
        arrays = {"weight": weight} | {key: module[key] for key in COMPANIONS if key in module}
        return cls(arrays, {key: getattr(module, key) for key in ("group_size", "bits", "mode")})

    @property
    def shape(self) -> tuple[int, int]:
        rows, words = self.arrays["weight"].shape
        return rows, words * 32 // self.options["bits"]

    @property
    def dtype(self) -> mx.Dtype:
        """What the rows unpack to."""
        return self.rows(slice(0, 1)).dtype

    def rows(self, index: slice | mx.array) -> mx.array:
        """Some rows, as floats."""
        named: dict[str, Any] = {key: array[index] for key, array in self.arrays.items()}
        return mx.dequantize(named.pop("weight"), **named, **self.options)

    def times(self, x: mx.array) -> mx.array:
        """`x @ matrix.T`."""
        named: dict[str, Any] = dict(self.arrays)
        return mx.quantized_matmul(x, named.pop("weight"), **named, **self.options)

    def pack(self, rows: mx.array) -> dict[str, mx.array]:
        """Other rows, packed as these are."""
        packed = mx.quantize(rows.astype(self.dtype), **self.options)
        return dict(zip(self.arrays, packed, strict=True))


def become_floats(module: nn.Module) -> None:
    """Make a quantized layer, whose weight is floats by now, the stock layer of floats."""
    for key in COMPANIONS:
        module.pop(key, None)
    for attribute in ("group_size", "bits", "mode", "num_embeddings", "dims", "biases"):
        vars(module).pop(attribute, None)
    module.__class__ = nn.Linear if isinstance(module, nn.QuantizedLinear) else nn.Embedding
