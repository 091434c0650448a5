"""Makes the modules that old pickles name importable, and finds what was in them.

A module that is gone has a stub in `old_modules`, in a folder that ends its old package's
`__path__`. A module that still exists, but has lost names, is listed in `_OUTLIVED`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path

_BACKEND_FOLDERS = {
    "": "backend",
    "._storage": "storage",
    "._module": "module",
    "._surgery": "surgery",
    "._training": "training",
}
# By package: the folder of stubs for itself and for its subpackages.
_FOLDERS = {
    "slicenn._core": {"": "core"},
    "slicenn.torch": _BACKEND_FOLDERS,
    "slicenn.mlx": _BACKEND_FOLDERS,
    "slicenn.hf": {"": "hf"},
}
_OUTLIVED = ("slicenn.torch._surgery", "slicenn.mlx._surgery", "slicenn.mlx._training.groups")
# By package: the modules whose `__all__` has the names that its old modules had.
_HOMES = {
    "slicenn._core": ("slicenn._migrations.core",),
    "slicenn.torch": ("slicenn.torch", "slicenn._migrations.torch"),
    "slicenn.mlx": ("slicenn.mlx", "slicenn.mlx.lm", "slicenn._migrations.mlx"),
    "slicenn.hf": ("slicenn.hf",),
}


def keep_old_paths(package: str) -> None:
    """Let pickles name the old modules of `package`. It calls this once it has been imported."""
    for subpackage, folder in _FOLDERS[package].items():
        stubs = Path(__file__).with_name("old_modules") / folder
        importlib.import_module(package + subpackage).__path__.append(str(stubs))
    for module in _OUTLIVED:
        if _package_of(module) == package:
            vars(importlib.import_module(module))["__getattr__"] = old_names(module)


def old_names(module: str) -> Callable[[str], object]:
    """The `__getattr__` of a module that old pickles name."""

    def find(name: str) -> object:
        homes = () if name.startswith("_") else _HOMES.get(_package_of(module), ())
        for home in map(importlib.import_module, homes):
            if name in home.__all__:
                return getattr(home, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _package_of(module: str) -> str:
    return ".".join(module.split(".")[:2])
