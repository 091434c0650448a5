"""Rolling back a change that an exception, such as Ctrl-C, has interrupted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn


class Rollback:
    """Shallow copies of the containers and classes that a change is about to alter.

    No verb writes into an array, so putting those back restores the model. The copies keep the old
    arrays alive, so a verb that replaces large ones should open one block for each weight.
    """

    def __init__(self) -> None:
        self._undo: dict[object, Callable[[], None]] | None = None  # None outside a block

    @contextmanager
    def on_error(self) -> Iterator[None]:
        """A block whose kept objects are restored if it raises. An inner block joins the outer."""
        if self._undo is not None:
            yield
            return
        undo = self._undo = {}
        try:
            yield
        except BaseException:
            for restore in undo.values():
                restore()
            raise
        finally:
            self._undo = None

    def keep(self, container: dict[Any, Any] | list[Any]) -> None:
        """Remember the items of a dict or list, unless this block already has."""
        if self._undo is None or id(container) in self._undo:
            return
        items = list(container.items() if isinstance(container, dict) else container)

        def restore() -> None:
            container.clear()
            if isinstance(container, dict):
                dict.update(container, items)  # a module's own `update` means something else
            else:
                container.extend(items)

        self._undo[id(container)] = restore

    def keep_module(self, module: nn.Module) -> None:
        """Remember a module's class, parameters and attributes."""
        if self._undo is not None:
            cls = type(module)
            self._undo.setdefault(
                (id(module), "class"), lambda: object.__setattr__(module, "__class__", cls)
            )
        self.keep(module)
        self.keep(vars(module))
