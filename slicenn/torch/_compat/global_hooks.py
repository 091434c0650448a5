"""torch's two global hooks: for stale optimizers, and for tying a layer to a split weight.

A parameter knows neither its optimizers nor its modules. So after a split, grow or merge, those
that still hold the old parameter are caught when they use it: layers by `ReplacedParameter`, and
optimizers by a hook on every step. That hook is there only while such a parameter is alive, or
after a `grow` that was given no optimizer.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from slicenn._core.errors import SliceError, warn
from slicenn._core.model import refusals
from slicenn._core.model.weight import Owner
from slicenn.torch._compat import internals

_LAYER_OPERATIONS = {
    *(F.linear, F.embedding, F.embedding_bag, F.layer_norm, F.rms_norm),
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__),
}


class _Watched(NamedTuple):
    """A parameter that an optimizer should no longer hold, or a new one that it should."""

    parameter: weakref.ref[Tensor]
    path: str
    siblings: list[weakref.ref[Tensor]]  # the other leaves of a new region; else none
    replacement: tuple[weakref.ref[nn.Module], str] | None  # where a replaced weight now is


_watched: dict[int, _Watched] = {}  # by the parameter's id
_step_hook: list[RemovableHandle] = []


class ReplacedParameter(nn.Parameter):
    """The parameter that a weight was before it was split.

    It can still be read. A layer cannot compute with it once the weight has other values, since
    that layer was tied to the weight and has come untied.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(not issubclass(cls, other) for other in types):
            return NotImplemented
        with internals.without_torch_function():
            result = func(*args, **(kwargs or {}))
        if func in _LAYER_OPERATIONS:
            for argument in internals.tree_leaves((args, kwargs)):
                if isinstance(argument, cls):
                    _check_up_to_date(argument)
        return result


def retire(parameter: nn.Parameter, path: str, owner: tuple[nn.Module, str] | None = None) -> None:
    """Watch a parameter that was replaced. If it was a whole weight, `owner` has the split one."""
    parameter.grad = None
    if parameter.requires_grad and not parameter.is_inference():
        parameter.register_post_accumulate_grad_hook(functools.partial(_warn_of_gradient, path))
    _watch(parameter, path, [], owner and (weakref.ref(owner[0]), owner[1]))
    if owner is not None:
        parameter.__class__ = ReplacedParameter


def expect(grown: Tensor, siblings: Sequence[Tensor], path: str) -> None:
    """Warn if the next optimizer to step the older leaves `siblings` does not hold `grown` too."""
    _watch(grown, path, list(map(weakref.ref, siblings)), None)


def check_not_replaced(parameter: Tensor, owner: Owner) -> None:
    """Refuse a module that holds the old parameter of a weight that was split."""
    if type(parameter) is ReplacedParameter and _replacement(parameter) is not None:
        raise SliceError(f"{owner.path}: {_untied_message(parameter)}")


def _replacement(parameter: Tensor) -> Tensor | None:
    """The weight that took the parameter's place, if its module is still alive."""
    watched = _watched.get(id(parameter))
    if watched is None or watched.replacement is None:
        return None
    module, name = watched.replacement
    return getattr(module(), name, None)


@internals.never_compiled
def _check_up_to_date(parameter: Tensor) -> None:
    weight = _replacement(parameter)
    if weight is None or weight.is_meta or parameter.is_meta:
        return
    with torch.no_grad():
        if not torch.equal(parameter.to(weight.device, weight.dtype), weight):
            raise SliceError(_untied_message(parameter))


def _untied_message(parameter: Tensor) -> str:
    return (
        f"this is the parameter from before {_watched[id(parameter)].path} was split or grown, so "
        "it was tied to a module outside the one passed, and has been left behind. Tie the two "
        "again (head.weight = table.weight), or make the change on a model that holds both. To "
        "keep old values on purpose, use .detach().clone()."
    )


def _warn_of_gradient(path: str, _: Tensor) -> None:
    warn(
        f"{path}: a gradient went to the parameter from before a split, grow or merge, and not to "
        "the model. Read the weight from its layer each time, tie any other layer to it again, "
        "and run the forward pass after the change."
    )


def _watch(
    parameter: Tensor,
    path: str,
    siblings: list[weakref.ref[Tensor]],
    replacement: tuple[weakref.ref[nn.Module], str] | None,
) -> None:
    key = id(parameter)
    reference = weakref.ref(parameter, lambda _: _forget(key))
    _watched[key] = _Watched(reference, path, siblings, replacement)
    if not _step_hook:
        _step_hook.append(register_optimizer_step_pre_hook(_before_step))


def _forget(key: int) -> None:
    _watched.pop(key, None)
    if _step_hook and not _watched:
        _step_hook.pop().remove()


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _watched:
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    stale = []
    for key, (parameter, path, siblings, _replacement) in list(_watched.items()):
        if any(id(sibling()) in held for sibling in siblings):
            # An optimizer that lacks older trainable leaves too was given a subset on purpose.
            if _is_left_out(parameter, held) and not any(_is_left_out(s, held) for s in siblings):
                stale.append(path)
            _watched.pop(key, None)  # the hook stays: torch is going through its hooks now
        elif key in held and not siblings:
            stale.append(path)
    if stale:
        warn(refusals.stale_optimizer(min(stale)))


def _is_left_out(parameter: weakref.ref[Tensor], held: set[int]) -> bool:
    """Whether the parameter trains, but its id is not among those that an optimizer holds."""
    return getattr(parameter(), "requires_grad", False) and id(parameter()) not in held


Assignment = Callable[[nn.Module, str, Any], None]


@functools.cache
def intercept(cls: type, check: Assignment, store: Assignment) -> None:
    """Intercept `module.name = value` for values of type `cls`: `check` it, then `store` it.

    torch's registration hook can replace the value, but cannot skip storing it. So the hook gives
    the module a parameter dict that hands the next store to `store`.
    """

    class OneShotTable(dict[str, Any]):
        """Stands in for `_parameters` until the next store. A later hook may still refuse."""

        module: nn.Module

        def __setitem__(self, name: str, value: object) -> None:
            internals.set_own_parameters(self.module, dict(self))
            if isinstance(value, cls):
                store(self.module, name, value)
            else:
                internals.own_parameters(self.module)[name] = value

        def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
            return dict, (dict(self),)

    def hook(module: nn.Module, name: str, value: object) -> None:
        if isinstance(value, cls):
            check(module, name, value)
            table = OneShotTable(internals.own_parameters(module))
            table.module = module
            internals.set_own_parameters(module, table)

    register_module_parameter_registration_hook(hook)
