"""A global hook that lets `head.weight = table.weight` tie a plain head to a split table.

The head is a stock module, so nothing else tells slicenn of the assignment.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from slicenn.torch._compat import internals

Assignment = Callable[[nn.Module, str, Any], None]


@functools.cache
def intercept(cls: type, check: Assignment, store: Assignment) -> None:
    """When a `cls` is assigned as a parameter, `check` it, then `store` it in torch's stead."""

    class Diverting(dict[str, Any]):
        """The module's parameter table until the next store. A later hook may still refuse."""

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
            table = Diverting(internals.own_parameters(module))
            table.module = module
            internals.set_own_parameters(module, table)

    register_module_parameter_registration_hook(hook)
