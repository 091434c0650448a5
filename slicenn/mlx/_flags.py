"""Which of a module's parameters are frozen, in a form that a compiled step notices.

MLX keeps the frozen names in a plain set, which `mx.compile` does not look at: a compiled step
would train on after a freeze. It does look at the shape of every array in a module's state. So
the set is replaced by one that keeps an empty private array, whose shape tells its contents.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.partition import REST
from slicenn.mlx._layout import layouts

_MARK = "_slicenn_flags"


class _Frozen(set[str]):
    """A module's `_no_grad`. The name of a split weight stands for all of its leaves."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._no_grad)
        self._module = weakref.ref(module)

    def update(self, *groups: Iterable[str]) -> None:
        super().update(self._leaf_keys(groups))
        self._mark()

    def difference_update(self, *groups: Iterable[Any]) -> None:
        super().difference_update(self._leaf_keys(groups))
        self._mark()

    def clear(self) -> None:
        super().clear()
        self._mark()

    def __reduce__(self) -> Any:
        return set, (list(self),)

    def _leaf_keys(self, groups: Iterable[Iterable[str]]) -> list[str]:
        module = self._module()
        split = {} if module is None else layouts(module)
        keys = (key for group in groups for key in group)
        return [k for key in keys for k in (split[key].keys.values() if key in split else [key])]

    def _mark(self) -> None:
        module = self._module()
        if module is None:
            return
        split = layouts(module).values()
        super().update(layout.keys[REST] for layout in split if layout.quantized)  # cannot train
        if any("." in key for key in self):
            _accept_placeholders()
        story = repr((sorted(self), [layout.keys for layout in split]))
        dict.__setitem__(module, _MARK, mx.zeros((0, zlib.crc32(story.encode()) >> 1)))


def set_flags(module: nn.Module, train: Iterable[str] = (), freeze: Iterable[str] = ()) -> None:
    """Unfreeze and freeze some of the module's own parameters, and watch its flags from now on."""
    flags = vars(module)["_no_grad"] = _Frozen(module)
    flags.difference_update(train)
    flags.update(freeze)


@functools.cache
def _accept_placeholders() -> None:
    """Let a model train while an array in one of its lists or dicts is frozen.

    `trainable_parameters()` puts `{}` in such an array's place, and `update` then refuses it.
    """
    stock = nn.Module.update

    @functools.wraps(stock)
    def update(module: nn.Module, parameters: Any, strict: bool = True) -> nn.Module:
        return stock(module, _filled(parameters, module), strict)

    nn.Module.update = update  # type: ignore[method-assign, assignment]


def _filled(given: Any, held: Any) -> Any:
    if isinstance(given, dict) and isinstance(held, dict):
        return {key: _filled(value, dict.get(held, key)) for key, value in given.items()}
    if isinstance(given, list) and isinstance(held, list):
        return [*map(_filled, given, held), *given[len(held) :]]
    return held if isinstance(held, mx.array) and isinstance(given, dict) and not given else given


def stop_watching(module: nn.Module) -> None:
    vars(module)["_no_grad"] = set(module._no_grad)
    dict.pop(module, _MARK, None)
