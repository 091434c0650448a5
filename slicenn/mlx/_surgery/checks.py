"""Whether a weight's leaves can be replaced in place."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.model import classes, refusals
from slicenn._core.partition import REST
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED
from slicenn.mlx._module.weights import ModelIndex, Weight
from slicenn.mlx._storage.arrays import can_train
from slicenn.mlx._storage.state import splits


def check_changeable(index: ModelIndex, changing: Sequence[Weight]) -> None:
    """Raise if regions are disabled, or a weight holds integers or shares its array."""
    index.check_enabled()
    if not changing:
        return
    holders: dict[int, list[Weight]] = {}
    for weight in index.weights:
        holders.setdefault(id(_first_leaf(weight)), []).append(weight)
    changes = set(changing)
    for weight in changing:
        with about(weight.path):
            _check_storage(weight)
            sharing = holders[id(_first_leaf(weight))]
            if not changes.issuperset(sharing):
                raise SliceError(
                    f"{listing(other.path for other in sharing)} hold one array, which does not "
                    "tie them in MLX. To tie them, use one module for both (an embedding has "
                    "as_linear); otherwise give each its own mx.array(weight)."
                )


def _first_leaf(weight: Weight) -> mx.array:
    return weight.array(REST if weight.split is None else weight.partition.names[0])


def _check_storage(weight: Weight) -> None:
    module, array = weight.module, _first_leaf(weight)
    if isinstance(module, nn.QQLinear) or (
        isinstance(module, QUANTIZED) and weight.name in COMPANIONS
    ):
        raise SliceError(
            f"it is part of how a {type(module).__name__} is quantized. Regions need a layer of "
            "floats, or the weight of a QuantizedLinear or QuantizedEmbedding."
        )
    if not weight.packed and not can_train(array):
        raise SliceError(
            f"it is an array of {array.dtype}, not an ordinary floating-point parameter. Change "
            "it before it is quantized, or leave it out of that."
        )


def check_dtype(dtype: mx.Dtype | None, weight_dtype: mx.Dtype) -> None:
    """Raise unless `dtype` is None, the weight's, or a wider dtype of floats."""
    if dtype is None or (isinstance(dtype, mx.Dtype) and dtype == weight_dtype):
        return
    if not (
        isinstance(dtype, mx.Dtype)
        and all(mx.issubdtype(each, mx.floating) for each in (dtype, weight_dtype))
        and dtype.size > weight_dtype.size
    ):
        raise refusals.narrow_dtype(dtype, weight_dtype, "MLX")


def check_unpackable(weight: Weight, merging: Sequence[Weight]) -> None:
    """Raise unless the weight's quantized layer can become a stock layer of floats."""
    module = weight.module
    if left := set(splits(module)) - {other.name for other in merging if other.module is module}:
        raise refusals.still_split(left.pop())
    if classes.plain_class(type(module)) not in QUANTIZED:
        raise SliceError(
            f"a {type(module).__name__} has no stock layer of floats to become. Pass "
            "requantize=True, or leave it split."
        )
