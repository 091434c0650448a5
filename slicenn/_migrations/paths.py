"""Makes the modules that old pickles name importable, and finds what was in them.

A package that has lost modules gets one more entry in its `__path__`, whose finder makes them on
demand. Python asks it only about that package's children, and only after the real files.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_IN_BACK_ENDS = """
    _freezing _gradients _graph _groups _growth _layers _layout _owner _snapshot _summary _tokens
    _inspect _inspect.reach _inspect.snapshot _inspect.summary _io _io.files _module.owner
    _storage.layout _surgery _surgery.layers _training.gradients
"""
# By package: its modules that are gone, or that have lost names; and where those names are now.
_MOVED = {
    "_core": ("cells report", "_core.elements _core.reports.summary"),
    "torch": (_IN_BACK_ENDS, "torch _migrations.torch"),
    "mlx": (f"{_IN_BACK_ENDS} _training.groups", "mlx mlx.lm _migrations.mlx"),
    "hf": ("_callback _inversion _peft _tokens", "hf"),
}
_PATH_ENTRY = f"{__file__}.old"  # no such folder exists


def keep_old_paths(package: str) -> None:
    """Let pickles name the old modules of `package`. It calls this once it has been imported."""
    sys.path_importer_cache[_PATH_ENTRY] = _OldModules()
    for name in _old_modules(package):
        parent = sys.modules.get(name.rpartition(".")[0])
        if name in sys.modules:
            _OldModules().exec_module(sys.modules[name])
        elif parent is not None and _PATH_ENTRY not in parent.__path__:
            parent.__path__.append(_PATH_ENTRY)


class _OldModules(Loader):
    """The finder and loader of the modules that are gone. Each has only a `__getattr__`."""

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _old_modules(name):
            return None
        spec = ModuleSpec(name, self)
        spec.submodule_search_locations = [_PATH_ENTRY]  # some of them were packages
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_moved_attribute, module.__name__)


def _old_modules(name: str) -> list[str]:
    """The old modules of the package that `name` is, or lies in."""
    package = name.split(".")[1]
    return [f"slicenn.{package}.{module}" for module in _MOVED[package][0].split()]


def _moved_attribute(module: str, name: str) -> object:
    for path in () if name.startswith("_") else _MOVED[module.split(".")[1]][1].split():
        home = importlib.import_module(f"slicenn.{path}")
        if name in getattr(home, "__all__", vars(home)):
            return getattr(home, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
