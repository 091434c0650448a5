"""Warnings for optimizers and parameters that a split, grow or merge has left behind.

A parameter does not know its optimizers, so this takes a global hook on their steps. The hook is
there only while something outside the model holds on to such a parameter.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from slicenn._core.model import refusals


class _Watched(NamedTuple):
    parameter: weakref.ref[Tensor]
    path: str
    siblings: list[weakref.ref[Tensor]]  # of a grown leaf; a replaced parameter has none


_watched: dict[int, _Watched] = {}  # by the parameter's id
_hook: list[RemovableHandle] = []


def retire(parameter: nn.Parameter, path: str) -> None:
    """Note that `parameter` has left its model, so that an optimizer that still holds it warns."""
    parameter.grad = None
    if parameter.requires_grad and not parameter.is_inference():
        parameter.register_post_accumulate_grad_hook(functools.partial(_warn_of_gradient, path))
    _watch(parameter, path, [])


def expect(grown: Tensor, siblings: Sequence[Tensor], path: str) -> None:
    """Note that the next optimizer to step one of `siblings` should hold `grown` too."""
    _watch(grown, path, list(map(weakref.ref, siblings)))


def _warn_of_gradient(path: str, _: Tensor) -> None:
    warnings.warn(
        f"{path}: a gradient went to the parameter from before a split, grow or merge, and not to "
        "the model. Read the weight from its layer each time, and run the forward pass after the "
        "change.",
        stacklevel=2,
    )


def _watch(parameter: Tensor, path: str, siblings: list[weakref.ref[Tensor]]) -> None:
    key = id(parameter)
    _watched[key] = _Watched(weakref.ref(parameter, lambda _: _forget(key)), path, siblings)
    if not _hook:
        _hook.append(register_optimizer_step_pre_hook(_before_step))


def _forget(key: int) -> None:
    _watched.pop(key, None)
    if _hook and not _watched:
        _hook.pop().remove()


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _watched:
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    stale = []
    for key, (parameter, path, siblings) in list(_watched.items()):
        if any(id(sibling()) in held for sibling in siblings):
            if key not in held and getattr(parameter(), "requires_grad", False):
                stale.append(path)
            _watched.pop(key, None)  # the hook stays: torch is going through its hooks now
        elif key in held and not siblings:
            stale.append(path)
    if stale:
        warnings.warn(refusals.stale_optimizer(min(stale)), stacklevel=3)
