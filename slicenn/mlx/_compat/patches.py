"""Changes to MLX's own classes, which have no hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

LEAF_STEP = "leaf_step"  # in a leaf's optimizer state: how many updates it has had


@functools.cache
def wrap(method: Callable[..., object]) -> None:
    """From now on, `nn.Module`'s method of that name calls `method(stock, module, ...)`.

    MLX runs such methods on the outermost module, which reads its children without asking them,
    so a split layer cannot override them. `method` must leave other models to `stock`.
    """
    stock = getattr(nn.Module, method.__name__)

    @functools.wraps(stock)
    def wrapped(module: nn.Module, *args: object, **kwargs: object) -> object:
        return method(stock, module, *args, **kwargs)

    setattr(nn.Module, method.__name__, wrapped)


@contextmanager
def counting_by_leaf(inner: Optimizer) -> Iterator[None]:
    """In this block, the optimizer updates each leaf by that leaf's own count of steps.

    Adam's bias correction would be wrong for a leaf that starts late, or was frozen for a while.
    Schedules still see the optimizer's count.
    """
    apply_single = inner.apply_single

    def counted(gradient: mx.array, parameter: mx.array, state: dict[str, mx.array]) -> mx.array:
        shared_step = inner.state["step"]
        inner.state["step"] = state[LEAF_STEP] = state[LEAF_STEP] + 1
        updated = apply_single(gradient, parameter, state)
        inner.state["step"] = shared_step
        return updated

    vars(inner)["apply_single"] = counted
    try:
        yield
    finally:
        del vars(inner)["apply_single"]
