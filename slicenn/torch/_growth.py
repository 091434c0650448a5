"""`grow`: new entries along one axis of a weight, as a trainable region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core import refusals
from slicenn._core.errors import SliceError, about
from slicenn._core.partition import Partition, normal_axis
from slicenn.torch import _rebuild
from slicenn.torch._assemble import dense
from slicenn.torch._optimizers import Holders, Optimizers
from slicenn.torch._roles import role
from slicenn.torch._surgery import check_dtype, keeping_format
from slicenn.torch._targets import Survey, check_sparse
from slicenn.torch._weights import Place, Weight

Init = Tensor | Callable[[Tensor], Any] | None

_SIZELESS = (
    nn.Module,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)
_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


def grow(
    model: nn.Module,
    path: str,
    count: int,
    *,
    name: str = "new",
    axis: int = 0,
    init: Init = None,
    dtype: torch.dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Append `count` entries along `axis` of a weight, as a trainable region. Nothing is frozen.

    Examples:
        >>> from slicenn import grow, leaf
        >>> head = torch.nn.Linear(8, 10)
        >>> grow(head, "", 2, name="task2")
        >>> head.out_features, leaf(head, "weight:task2").shape, head.bias.shape
        (12, torch.Size([2, 8]), torch.Size([12]))

    The layer's size attributes follow, and its bias grows with its outputs.

    Args:
        model: Changed in place.
        path: As for `split`.
        count: How many classes, positions, channels or other entries to add.
        name: The new region's name. Growing again needs another.
        axis: An axis of the weight as it is stored.
        init: The weight's new values: a tensor, or a function that fills one, like those of
            `nn.init`. By default new outputs and embedding rows are the mean of the old, and new
            inputs and biases are zero. In a bare parameter, axis 0 counts as the outputs.
        dtype: How the region is stored, if wider than the weight.
        optimizer: One or a list. The region joins the weight's group, with fresh state.
    """
    survey, holders = Survey(model), Holders(optimizer)
    axes: dict[Weight, int] = {}
    biases: list[Weight] = []
    targets = [target.weight for target in survey.targets(path)]
    survey.check_changeable(targets)
    for weight in targets:
        with about(weight.path):
            axes[weight] = normal_axis(axis, weight.partition.shape)
        biases += [b for place, b in survey.biases(weight) if _is_output(place, axes[weight])]
    survey.check_changeable(biases)
    axes |= dict.fromkeys(biases, 0)

    planned = {}
    growing = {place.module for weight in targets for place in weight.places}
    for weight, along in axes.items():
        with about(weight.path):
            check_dtype(dtype, weight.dtype)
            after = weight.partition.grown(name, along, count)
            holders.source_for_growth(weight.leaves)
            check_sparse(weight, after)
            if weight not in biases:
                check_resizable(weight, along)
            elif any(role(p.module) and p.module not in growing for p in weight.places):
                raise SliceError("another layer shares this bias. Grow both layers in one call.")
            values = _initial(
                weight, after, nn.init.zeros_ if weight in biases else init, dtype or weight.dtype
            )
            planned[weight] = (after, values)
    with keeping_format(model):
        for weight, (after, values) in planned.items():
            _rebuild.append(weight, after, values, dtype, holders)


def _is_output(place: Place, axis: int) -> bool:
    layer = role(place.module)
    return axis == (0 if layer is None else layer.out_axis)


def check_resizable(weight: Weight, axis: int) -> None:
    for module, name, _ in weight.places:
        kind = type(module).__name__
        if role(module) is None:
            stock = (c for c in type(module).__mro__ if c.__module__.startswith("torch.nn"))
            if next(c for c in stock if "_slicenn_made" not in vars(c)) not in _SIZELESS:
                raise refusals.cannot_follow(kind)
        elif name == "bias":
            raise refusals.lone_bias()
        elif name == "weight" and (axis > 1 or getattr(module, "groups", 1) != 1):
            raise refusals.kernel_or_groups(kind)


@_rebuild.makes_leaves
def _initial(weight: Weight, after: Partition, init: Any, dtype: torch.dtype) -> Tensor:
    name, axis, _ = after.growth[-1]
    values = weight.leaves[0].new_zeros(after.cells[name].shape, dtype=dtype)
    if callable(init):
        probe = values.clone()
        returned = init(values)
        if (
            isinstance(returned, Tensor)
            and returned is not values
            and (values.is_meta or torch.equal(values, probe))
        ):
            return _filled(values, returned)  # a function such as torch.randn_like
        return values
    if init is not None:
        return _filled(values, init)
    if any(_is_output(place, axis) for place in weight.places):
        values.copy_(mean(weight, axis))
    return values


def _filled(values: Tensor, init: Any) -> Tensor:
    try:
        init = init if isinstance(init, Tensor) else torch.as_tensor(init, dtype=values.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusals.bad_init(f"is a {type(init).__name__}", tuple(values.shape)) from error
    refusals.check_init_shape(tuple(init.shape), tuple(values.shape))
    return values.copy_(init)


@torch.no_grad()
def mean(weight: Weight, axis: int) -> Tensor:
    """The weight's mean along `axis`, with that axis kept, in fp32 at the least."""
    partition, parts = weight.partition, list[Tensor](weight.leaves)
    if partition.axis != axis and len(parts) > 1:
        parts = [dense(partition, parts, weight.dtype)]
    dtype = torch.promote_types(weight.dtype, torch.float32)
    step = max(1, _CHUNK * parts[0].shape[axis] // parts[0].numel())
    sums = [
        chunk.sum(axis, keepdim=True, dtype=dtype)
        for part in parts
        for chunk in part.split(step, axis)
    ]
    return torch.stack(sums).sum(0) / partition.shape[axis]
