"""Which weights a path names, and whether they can be changed in place."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core import refusals, targets
from slicenn._core.errors import SliceError, about, listing
from slicenn.mlx._layout import can_train
from slicenn.mlx._packed import COMPANIONS, QUANTIZED
from slicenn.mlx._roles import is_layer
from slicenn.mlx._weights import Weight, modules, weights


class Survey:
    """One walk over a model, before a change."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.weights = model, weights(model)
        self._at = {(id(weight.module), weight.name): weight for weight in self.weights}

    def targets(self, path: str) -> list[tuple[Weight, bool]]:
        """The weights that `path` names, each with whether it named the layer."""
        found = targets.named(self.weights, path, is_layer)
        if found:
            return found
        if any(weight.path == path for weight in weights(self.model, statistics=True)):
            raise SliceError(
                f"{path}: it is a running statistic, which never trains. Leave it out."
            )
        raise targets.no_match(self.weights, path, is_layer, dict(modules(self.model)))

    def biases(self, weight: Weight) -> list[Weight]:
        """The bias of the layer that owns `weight`, if there is one."""
        bias = self._at.get((id(weight.module), "bias"))
        return [bias] if bias and weight.name == "weight" and is_layer(weight.module) else []

    def check_changeable(self, changing: Sequence[Weight]) -> None:
        holders: dict[int, list[Weight]] = {}
        for weight in self.weights:
            holders.setdefault(id(weight.leaves[0].array), []).append(weight)
        for weight in changing:
            with about(weight.path):
                _check_storage(weight)
                sharing = holders[id(weight.leaves[0].array)]
                if not all(other in changing for other in sharing):
                    raise SliceError(
                        f"{listing(other.path for other in sharing)} hold one array, which does "
                        "not tie them in MLX. To tie them, use one module for both (an embedding "
                        "has as_linear); otherwise give each its own mx.array(weight)."
                    )


def _check_storage(weight: Weight) -> None:
    module, array = weight.module, weight.leaves[0].array
    if isinstance(module, nn.QQLinear) or (
        isinstance(module, QUANTIZED) and weight.name in COMPANIONS
    ):
        raise SliceError(
            f"it is part of how a {type(module).__name__} is quantized. Regions need a layer of "
            "floats, or the weight of a QuantizedLinear or QuantizedEmbedding."
        )
    if not weight.quantized and not can_train(array):
        raise SliceError(
            f"it is an array of {array.dtype}, not an ordinary floating-point parameter. Change "
            "it before it is quantized, or leave it out of that."
        )


def check_dtype(dtype: mx.Dtype | None, weight_dtype: mx.Dtype) -> None:
    if dtype is None or (isinstance(dtype, mx.Dtype) and dtype == weight_dtype):
        return
    if not (
        isinstance(dtype, mx.Dtype)
        and all(mx.issubdtype(each, mx.floating) for each in (dtype, weight_dtype))
        and dtype.size > weight_dtype.size
    ):
        raise refusals.narrow_dtype(dtype, weight_dtype, "MLX")
