"""Pickles name a class or function by its module. These are the modules that have since moved.

A name that a release could pickle must go on resolving: when one moves, add its module here.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

_PUBLIC = "_files _freezing _gradients _graph _groups _growth _layers _snapshot _summary"

# The old module, and the present one that has its names.
_MOVED = {
    "_core.report": "_core.reports.summary",
    **{f"{end}.{old}": end for end in ("torch", "mlx") for old in _PUBLIC.split()},
    **{f"{end}._layout": f"{end}._storage.layout" for end in ("torch", "mlx")},
    **{f"{end}._owner": f"{end}._module.owner" for end in ("torch", "mlx")},
    "mlx._groups": "mlx._training.groups",
    "mlx._tokens": "mlx.lm",
}


def old_names(present: str) -> Callable[[str], object]:
    """A module's `__getattr__`. It imports `present`, and so a framework, only when asked."""

    def find(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"slicenn.{present}"), name)

    return find


def keep_old_paths() -> None:
    for old, present in _MOVED.items():
        module = sys.modules[f"slicenn.{old}"] = ModuleType(f"slicenn.{old}")
        vars(module)["__getattr__"] = old_names(present)
