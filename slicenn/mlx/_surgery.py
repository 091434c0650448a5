"""`split` and `merge`. Each checks all, then changes the model."""

from __future__ import annotations

from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn

from slicenn._core import refusals, targets
from slicenn._core.errors import SliceError, about
from slicenn._core.partition import Partition
from slicenn._core.region import RegionLike
from slicenn.mlx import _rebuild
from slicenn.mlx._layout import layouts
from slicenn.mlx._optimizers import Holders, Optimizers
from slicenn.mlx._owner import release
from slicenn.mlx._packed import QUANTIZED, check_whole_rows
from slicenn.mlx._targets import Survey, check_dtype
from slicenn.mlx._weights import Weight


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike],
    *,
    dtype: mx.Dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Give each named region of a parameter an array of its own. What is left over is `rest`.

    Examples:
        >>> from slicenn.mlx import at, leaves, split
        >>> model = nn.Sequential(nn.Embedding(100, 8))
        >>> split(model, "layers.0", {"digits": at[10:20]})
        >>> {address: array.shape for address, array in leaves(model).items()}
        {'layers.0.weight:rest': (90, 8), 'layers.0.weight:digits': (10, 8)}

    Outputs and gradients stay as they were, and the leaves are frozen if the parameter was. A
    second split takes its regions from `rest`. On a quantized layer the regions must be whole
    rows: they become trainable floats, and `rest` stays packed.

    Args:
        model: Changed in place.
        path: The dotted path of a parameter, or of a linear, convolution or embedding layer
            (`""` for the model itself); globs are allowed. For a layer, regions of whole output
            units take their bias entries with them.
        regions: Name to region, in MLX's layout of the weight.
        dtype: A wider dtype to store these regions in. The layer computes as before.
        optimizer: One or a list, to carry the parameter's group and state over to its leaves.
    """
    survey, holders = Survey(model), Holders(optimizer)
    planned: dict[Weight, Partition] = {}
    found = survey.targets(path)
    survey.check_changeable([weight for weight, _ in found])
    for weight, as_layer in found:
        _plan_split(planned, weight, regions, dtype)
        units = planned[weight].whole_units(regions, 0)
        for bias in survey.biases(weight) if as_layer and units else ():
            _plan_split(planned, bias, units, dtype)
    survey.check_changeable(list(planned))
    planned = {w: after for w, after in planned.items() if after.names != w.partition.names}
    for weight in planned:
        with about(weight.path):
            holders.check_divisible(weight.leaves[0])
    for weight, after in planned.items():
        _rebuild.carve(weight, after, dtype, holders)


def _plan_split(
    planned: dict[Weight, Partition],
    weight: Weight,
    regions: Mapping[str, RegionLike],
    dtype: mx.Dtype | None,
) -> None:
    with about(weight.path):
        parts = weight.parts
        check_dtype(dtype, parts.dtype)
        planned[weight] = planned.get(weight, parts.layout.partition).carved(regions)
        for name, leaf in parts.regions().items():
            if name in regions and dtype is not None and dtype != leaf.dtype:
                raise refusals.already_stored(name, leaf.dtype)
        if weight.quantized:
            check_whole_rows(planned[weight])


def merge(
    model: nn.Module,
    path: str | None = None,
    *,
    optimizer: Optimizers = None,
    requantize: bool | None = None,
) -> None:
    """Join the leaves into plain arrays again, and give the layers their stock classes back.

    Examples:
        >>> from slicenn.mlx import SlicedEmbedding, at, merge
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> merge(table)
        >>> type(table) is nn.Embedding, list(table.parameters())
        (True, ['weight'])

    A weight trains afterwards if any of its leaves did. Wider regions are rounded to its dtype.

    Args:
        model: Changed in place.
        path: Merge only this parameter, or what is under this module; globs are allowed.
        optimizer: One or a list. It must hold a weight's leaves in one group, equally far along.
        requantize: Required for a quantized layer. `False` makes it a layer of floats. `True`
            packs the regions' rows, which loses precision, and leaves the other rows as they are.
    """
    survey, holders = Survey(model), Holders(optimizer)
    chosen = survey.weights
    if path is not None:
        chosen = targets.beneath(survey.weights, path, survey.biases)
    merging = [weight for weight in chosen if weight.layout is not None]
    for weight in merging:
        with about(weight.path):
            if weight.quantized:
                _check_choice(weight, requantize, merging)
            holders.check_joinable(weight.leaves)
    unpacked = [weight.module for weight in merging if weight.quantized and not requantize]
    for weight in merging:
        _rebuild.join(weight, requantize, holders)
    for module in unpacked:
        _rebuild.dequantized(module)
    for weight in chosen:
        release(weight.module)


def _check_choice(weight: Weight, requantize: bool | None, merging: list[Weight]) -> None:
    if not isinstance(requantize, bool):
        raise SliceError(
            "it is quantized, and its regions are floats. Pass requantize=False to make the whole "
            "layer floats, or requantize=True to pack the regions' rows with some loss."
        )
    module = weight.module
    left = set(layouts(module)) - {other.name for other in merging if other.module is module}
    if not requantize and left:
        raise SliceError(
            f"its layer would change class while {left.pop()!r} is still split. Give the layer's "
            "path."
        )
    if not requantize and module._slicenn_plain not in QUANTIZED:
        raise SliceError(
            f"a {type(module).__name__} has no stock layer of floats to become. Pass "
            "requantize=True, or leave it split."
        )
