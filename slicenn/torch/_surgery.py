"""`split` and `merge`, and the state dict format. Each checks all, then changes the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import numpy as np
import torch
from torch import nn

from slicenn._core import refusals
from slicenn._core.errors import SliceError, about
from slicenn._core.partition import Partition
from slicenn._core.region import RegionLike, Resolved
from slicenn._core.targets import beneath
from slicenn.torch import _rebuild
from slicenn.torch._optimizers import Holders, Optimizers
from slicenn.torch._owner import Owner, release, slots
from slicenn.torch._roles import role
from slicenn.torch._targets import Survey, check_sparse
from slicenn.torch._weights import Place, Weight, modules


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike],
    *,
    dtype: torch.dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Store a parameter as one leaf for each named region, and `rest` for what they leave.

    Examples:
        >>> from slicenn import at, leaves, split
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 10))
        >>> split(model, "0", {"last": at[-3:]})
        >>> list(leaves(model))
        ['0.weight:rest', '0.weight:last', '0.bias:rest', '0.bias:last']

    The model computes what it did before, and the leaves inherit `requires_grad`. Every owner of
    a tied weight follows. On a weight that is already split, the regions are cut from `rest`.

    Args:
        model: Changed in place.
        path: Dotted, and may hold globs. It names parameters, or linear, convolution and
            embedding layers (`""` is the model itself). A layer means its weight, and its bias
            follows the regions that are whole output units.
        regions: Name to region.
        dtype: How these regions are stored, if wider than the weight. The layer still computes
            in the weight's dtype.
        optimizer: One or a list. The leaves take the old parameter's group and state.
    """
    survey, holders = Survey(model), Holders(optimizer)
    planned: dict[Weight, Partition] = {}
    targets = survey.targets(path)
    survey.check_changeable([target.weight for target in targets])
    for weight, as_layer in targets:
        _plan_split(planned, weight, regions, dtype)
        for place, bias in survey.biases(weight) if as_layer else ():
            units = _output_units(place, planned[weight], list(regions))
            if units:
                survey.check_changeable([] if bias in planned else [bias])
                _plan_split(planned, bias, units, dtype)
    planned = {w: after for w, after in planned.items() if after.names != w.partition.names}
    for weight in planned:
        with about(weight.path):
            holders.check_divisible(weight.leaves[0])
    with keeping_format(model):
        for weight, after in planned.items():
            _rebuild.carve(weight, after, dtype, holders)


def _plan_split(
    planned: dict[Weight, Partition],
    weight: Weight,
    regions: Mapping[str, RegionLike],
    dtype: torch.dtype | None,
) -> None:
    with about(weight.path):
        check_dtype(dtype, weight.dtype)
        before = weight.partition
        after = planned[weight] = planned.get(weight, before).carved(regions)
        for name, leaf in zip(before.names, weight.leaves, strict=True):
            if name in regions and dtype not in (None, leaf.dtype):
                raise refusals.already_stored(name, leaf.dtype)
        check_sparse(weight, after)


def _output_units(place: Place, partition: Partition, names: list[str]) -> Mapping[str, RegionLike]:
    """The named regions that are whole output units of this owner, as regions of its bias."""
    layer, groups = role(place.module), getattr(place.module, "groups", 1)
    assert layer is not None
    if layer.out_axis == 0 or groups == 1:
        return partition.whole_units(names, layer.out_axis)
    # A grouped transposed convolution's weight is (group, input, output, ...).
    shape, units = partition.shape, {}
    for name in names:
        mask = (
            Resolved(partition.cells[name])
            .mask(shape)
            .reshape(groups, shape[0] // groups, shape[1], -1)
        )
        if np.array_equal(mask.all(axis=(1, 3)), mask.any(axis=(1, 3))):
            units[name] = mask.all(axis=(1, 3)).ravel()
    return units


def check_dtype(dtype: torch.dtype | None, weight_dtype: torch.dtype) -> None:
    if dtype is None or dtype == weight_dtype:
        return
    if not (
        isinstance(dtype, torch.dtype)
        and (dtype.is_floating_point, dtype.is_complex)
        == (weight_dtype.is_floating_point, weight_dtype.is_complex)
        and dtype.itemsize > weight_dtype.itemsize
    ):
        raise refusals.narrow_dtype(dtype, weight_dtype, "torch")


def merge(model: nn.Module, path: str | None = None, *, optimizer: Optimizers = None) -> None:
    """Turn split weights back into plain parameters, and their layers into the original classes.

    Examples:
        >>> from slicenn import SlicedLinear, at, merge
        >>> layer = SlicedLinear(4, 10, regions={"last": at[-3:]})
        >>> merge(layer)
        >>> layer
        Linear(in_features=4, out_features=10, bias=True)

    Ties are kept, and the result needs no slicenn to run or unpickle. A weight requires grad if
    any of its leaves did. Regions stored wider are rounded to the weight's dtype.

    Args:
        model: Changed in place.
        path: A parameter, or a module with all that is beneath it; it may hold globs. The
            default is the whole model.
        optimizer: One or a list. The leaves of a weight must share a group and a step count.
    """
    survey, holders = Survey(model), Holders(optimizer)
    chosen = survey.weights
    if path is not None:
        chosen = beneath(survey.weights, path, lambda w: [bias for _, bias in survey.biases(w)])
    merging = [weight for weight in chosen if weight.layout is not None]
    survey.check_changeable(merging)
    for weight in merging:
        with about(weight.path):
            holders.check_joinable(weight.leaves)
    for weight in merging:
        _rebuild.join(weight, holders)
    for place in (place for weight in chosen for place in weight.places):
        release(place.module)


def set_state_dict_format(model: nn.Module, format: Literal["dense", "regions"]) -> None:
    """Choose the keys that `state_dict()` gives for split weights. Loading accepts both.

    Examples:
        >>> from slicenn import SlicedTensor, at, set_state_dict_format
        >>> vector = SlicedTensor(torch.zeros(6), {"ends": at[[0, -1]]})
        >>> list(vector.state_dict())
        ['weight']
        >>> set_state_dict_format(vector, "regions")
        >>> list(vector.state_dict()) == [name for name, _ in vector.named_parameters()]
        True

    `"dense"`, the default, has the stock layer's keys, and each entry is a copy. `"regions"` has
    one live entry for each leaf, which in-place averaging and sharded checkpoints need. Weights
    that are split later follow the others.
    """
    if format not in ("dense", "regions"):
        raise SliceError(f"{format!r} is not a state dict format. Use 'dense' or 'regions'.")
    owners = [module for _, module in modules(model) if slots(module)]
    if not owners and format == "regions":
        raise SliceError("the model has no split weight to set a format for. Call split() first.")
    for owner in owners:
        vars(owner)["_slicenn_format"] = format


@contextmanager
def keeping_format(model: nn.Module) -> Iterator[None]:
    """Give the modules that are split inside this block the format of those already split."""
    formats = {m._slicenn_format for _, m in modules(model) if isinstance(m, Owner) and slots(m)}
    yield
    if formats == {"regions"}:
        set_state_dict_format(model, "regions")
