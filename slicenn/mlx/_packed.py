"""The packed rows of a quantized linear or embedding layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.partition import Partition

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

    def rows(self, index: Any) -> mx.array:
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


def check_whole_rows(partition: Partition) -> None:
    if partition.axis != 0:
        raise SliceError(
            "on a quantized layer, regions must be whole rows. Choose rows, or keep this layer "
            "as floats."
        )
