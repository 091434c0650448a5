"""Warnings for optimizers and parameters that a split, grow or merge has left behind."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slicenn._core import refusals

Noted = tuple[weakref.ref[Tensor], str]  # a parameter, and its weight's path

# Parameters that left their model but are still alive, by id.
_replaced: dict[int, Noted] = {}
# Every optimizer seen to step, with the grown leaves that it should hold at its next step.
_expected: weakref.WeakKeyDictionary[Optimizer, list[Noted]] = weakref.WeakKeyDictionary()


def retire(parameter: nn.Parameter, path: str) -> None:
    """Note that `parameter` has left its model, so that an optimizer that still holds it warns."""
    _watch_steps()
    parameter.grad = None
    if parameter.requires_grad and not parameter.is_inference():
        parameter.register_post_accumulate_grad_hook(functools.partial(_warn_of_gradient, path))
    key = id(parameter)
    _replaced[key] = (weakref.ref(parameter, lambda _: _replaced.pop(key, None)), path)


def _warn_of_gradient(path: str, _: Tensor) -> None:
    warnings.warn(
        f"{path}: a gradient went to the parameter from before a split, grow or merge, and not to "
        "the model. Read the weight from its layer each time, and run the forward pass after the "
        "change.",
        stacklevel=2,
    )


def expect(grown: Tensor, siblings: Sequence[Tensor], path: str) -> None:
    """Note that optimizers which have been training `siblings` should take `grown` too."""
    for optimizer, leaves in _expected.items():
        if not _held(optimizer).isdisjoint(map(id, siblings)):
            leaves.append((weakref.ref(grown), path))


def _held(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    expected, _expected[optimizer] = _expected.get(optimizer, []), []
    if not (_replaced or expected):
        return
    held = _held(optimizer)
    stale = [_replaced[key][1] for key in held if key in _replaced]
    stale += [path for leaf, path in expected if leaf() is not None and id(leaf()) not in held]
    if stale:
        warnings.warn(refusals.stale_optimizer(min(stale)), stacklevel=3)
