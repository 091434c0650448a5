"""`grow`: new entries along one axis of a weight, as a trainable region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core import refusals
from slicenn._core.errors import about
from slicenn._core.partition import Partition, normal_axis
from slicenn.mlx import _rebuild
from slicenn.mlx._assemble import assemble, floats
from slicenn.mlx._freezing import set_trainable
from slicenn.mlx._optimizers import Holders, Optimizers
from slicenn.mlx._packed import check_whole_rows
from slicenn.mlx._roles import is_layer
from slicenn.mlx._targets import Survey, check_dtype
from slicenn.mlx._weights import Weight

Init = mx.array | Callable[[mx.array], mx.array] | None

_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


def grow(
    model: nn.Module,
    path: str,
    count: int,
    *,
    name: str = "new",
    axis: int = 0,
    init: Init = None,
    dtype: mx.Dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Make a weight `count` entries longer along `axis`. They train, and nothing is frozen.

    Examples:
        >>> from slicenn.mlx import grow
        >>> head = nn.Linear(8, 10)
        >>> grow(head, "", 2, name="task2", init=nn.init.normal(std=0.02))
        >>> head(mx.ones(8)).shape
        (12,)

    A layer's bias gains zeros when its outputs grow. A quantized layer can grow only by rows.

    Args:
        model: Changed in place.
        path: A parameter or layer, as in `split`.
        count: The number of new classes, rows or channels.
        name: The region that holds them; each growth of one weight needs its own.
        axis: An axis in MLX's layout, where a convolution's input channels are `-1`.
        init: An array that broadcasts to the new entries, or an initializer such as those of
            `nn.init`. Without one, entries along axis 0 are the mean of the old, others zero.
        dtype: A wider dtype to store the region in.
        optimizer: One or a list, in which the region joins its weight's group with fresh state.
    """
    survey, holders = Survey(model), Holders(optimizer)
    axes: dict[Weight, int] = {}
    targets = [weight for weight, _ in survey.targets(path)]
    survey.check_changeable(targets)
    for weight in targets:
        with about(weight.path):
            axes[weight] = normal_axis(axis, weight.partition.shape)
    biases = [bias for weight in targets if axes[weight] == 0 for bias in survey.biases(weight)]
    survey.check_changeable(biases)
    axes |= dict.fromkeys(biases, 0)

    planned = {}
    for weight, along in axes.items():
        with about(weight.path):
            weight_dtype = weight.parts.dtype
            check_dtype(dtype, weight_dtype)
            after = weight.partition.grown(name, along, count)
            holders.source_for_growth(weight.leaves)
            if weight not in biases:
                check_resizable(weight, after, along)
            stored = weight_dtype if dtype is None else dtype
            fill = mx.zeros_like if weight in biases else init
            planned[weight] = (after, _initial(weight, after, fill, stored))
    for weight, (after, values) in planned.items():
        _rebuild.append(weight, after, values, dtype, holders)
    set_trainable(model, [weight.leaves[-1] for weight in planned], [])


def check_resizable(weight: Weight, after: Partition, axis: int) -> None:
    module, kind = weight.module, type(weight.module).__name__
    if not is_layer(module):
        stock = (c for c in type(module).__mro__ if c.__module__.startswith("mlx.nn"))
        if next(c for c in stock if "_slicenn_made" not in vars(c)) not in (
            nn.Module,
            nn.Sequential,
        ):
            raise refusals.cannot_follow(kind)
    elif weight.name == "bias":
        raise refusals.lone_bias()
    elif weight.quantized:
        check_whole_rows(after)
    elif weight.name == "weight" and (
        0 < axis < len(after.shape) - 1 or getattr(module, "groups", 1) != 1
    ):
        raise refusals.kernel_or_groups(kind)


def _initial(weight: Weight, after: Partition, init: Any, dtype: mx.Dtype) -> mx.array:
    name, axis, _ = after.growth[-1]
    shape = after.cells[name].shape
    if callable(init):
        init = init(mx.zeros(shape, dtype))
    elif init is None:
        init = mean(weight) if axis == 0 else mx.zeros(())
    try:
        values = mx.array(init)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusals.bad_init(f"is a {type(init).__name__}", shape) from error
    refusals.check_init_shape(values.shape, shape)
    return mx.broadcast_to(values.astype(dtype), shape)


def mean(weight: Weight) -> mx.array:
    """The weight's mean along axis 0, with that axis kept, in fp32 at the least."""
    parts, partition = weight.parts, weight.partition
    pieces = (
        [floats(parts, n) for n in partition.names] if partition.axis == 0 else [assemble(parts)]
    )
    total = mx.zeros((), mx.result_type(parts.dtype, mx.float32))
    for piece in pieces:
        step = max(1, _CHUNK * len(piece) // piece.size)
        for start in range(0, len(piece), step):
            total = total + piece[start : start + step].astype(total.dtype).sum(0, keepdims=True)
            mx.eval(total)
    return total / partition.shape[0]
