"""How MLX's quantized linear and embedding layers keep their weights."""

from __future__ import annotations

from typing import NamedTuple, TypedDict

import mlx.core as mx
import mlx.nn as nn

QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding)
COMPANIONS = ("scales", "biases")  # the parameters that go with a packed `weight`


class Options(TypedDict):
    """How a layer is quantized, as the keyword arguments of `mx.quantize`."""

    group_size: int
    bits: int
    mode: str


class Packed(NamedTuple):
    """A quantized matrix: its packed integers, scales and biases. Rows are independent."""

    arrays: dict[str, mx.array]  # `weight`, `scales`, and in the affine mode `biases`
    options: Options

    @classmethod
    def of(cls, module: nn.Module, weight: mx.array) -> Packed:
        """The matrix of a quantized layer, given its packed `weight`."""
        arrays = {"weight": weight} | {key: module[key] for key in COMPANIONS if key in module}
        options = Options(group_size=module.group_size, bits=module.bits, mode=module.mode)
        return cls(arrays, options)

    @property
    def shape(self) -> tuple[int, int]:
        rows, words = self.arrays["weight"].shape
        return rows, words * 32 // self.options["bits"]

    @property
    def dtype(self) -> mx.Dtype:
        """What the rows unpack to."""
        if self.options["mode"] == "affine":
            return self.arrays["scales"].dtype
        return self.rows(slice(0, 1)).dtype

    def rows(self, index: slice | mx.array) -> mx.array:
        """Some rows, as floats."""
        part = {key: array[index] for key, array in self.arrays.items()}
        return mx.dequantize(part["weight"], part["scales"], part.get("biases"), **self.options)

    def times(self, x: mx.array) -> mx.array:
        """`x @ matrix.T`."""
        weight, scales = self.arrays["weight"], self.arrays["scales"]
        return mx.quantized_matmul(x, weight, scales, self.arrays.get("biases"), **self.options)

    def pack(self, rows: mx.array) -> dict[str, mx.array]:
        """Quantize other rows with this matrix's options."""
        packed = mx.quantize(rows.astype(self.dtype), **self.options)
        return dict(zip(self.arrays, packed, strict=True))


def strip_quantization(module: nn.Module) -> type[nn.Module]:
    """Remove a quantized layer's scales and settings. Returns the matching class of floats."""
    for key in COMPANIONS:
        module.pop(key, None)
    for attribute in ("group_size", "bits", "mode", "num_embeddings", "dims", "biases"):
        vars(module).pop(attribute, None)
    return nn.Linear if isinstance(module, nn.QuantizedLinear) else nn.Embedding
