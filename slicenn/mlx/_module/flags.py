"""Which of a module's parameters are frozen, in a form that a compiled step notices.

MLX keeps the frozen names in a plain set, which `mx.compile` does not look at: a compiled step
would train on after a freeze. It does look at the shape of every array in a module's state. So
the set is replaced by one that keeps an empty private array, whose shape tells its contents.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.partition import REST
from slicenn.mlx._compat.internals import frozen_keys, set_frozen_keys, wrap
from slicenn.mlx._storage.arrays import Location, dotted
from slicenn.mlx._storage.state import splits

_MARK = "_slicenn_flags"


class _FrozenKeys(set[str]):
    """A module's frozen keys. The name of a split weight stands for all of its leaves."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(frozen_keys(module))
        self._module = weakref.ref(module)

    def update(self, *groups: Iterable[str]) -> None:
        self.change((), itertools.chain(*groups))

    def difference_update(self, *groups: Iterable[object]) -> None:
        self.change(map(str, itertools.chain(*groups)), ())

    def change(self, train: Iterable[str], freeze: Iterable[str]) -> None:
        """Unfreeze some keys, then freeze others."""
        names = set(train)
        # A name from before the split must go too: in a list, it would hide all the leaves.
        super().difference_update(names, self._leaf_keys(names))
        super().update(self._leaf_keys(set(freeze)))
        self._mark()

    def clear(self) -> None:
        super().clear()
        self._mark()

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return set, (list(self),)

    def _leaf_keys(self, names: set[str]) -> set[str]:
        """`names`, with each split weight's name replaced by the keys of its leaves."""
        module = self._module()
        own_splits = {} if module is None else splits(module)
        leaves = (split.keys.values() for name, split in own_splits.items() if name in names)
        return names.difference(own_splits).union(*leaves)

    def _mark(self) -> None:
        """Update the empty marker array, and keep a quantized `rest` frozen."""
        module = self._module()
        if module is None:
            return
        own_splits = splits(module).values()
        super().update(split.keys[REST] for split in own_splits if split.quantized)
        if any("." in key for key in self):
            wrap(update)
        leaves = [("/".join(split.keys.values()), sorted(split.disabled)) for split in own_splits]
        description = repr((sorted(self), leaves))
        dict.__setitem__(module, _MARK, mx.zeros((0, zlib.crc32(description.encode()) >> 1)))


def set_flags(module: nn.Module, train: Iterable[str] = (), freeze: Iterable[str] = ()) -> None:
    """Unfreeze and freeze some of the module's parameters, in a way that `mx.compile` sees."""
    flags = _FrozenKeys(module)
    set_frozen_keys(module, flags)
    flags.change(train, freeze)


def update(
    stock: Callable[..., nn.Module], module: nn.Module, parameters: object, strict: bool = True
) -> nn.Module:
    """Let a model train while slicenn has frozen an array in one of its lists or dicts.

    `trainable_parameters()` puts `{}` in such an array's place, and `update` then refuses it.
    """
    return stock(module, _with_gaps_filled(parameters, module, module, ()), strict)


def _with_gaps_filled(given: object, held: object, owner: nn.Module, location: Location) -> object:
    """The tree `given`, with the frozen arrays of `held` where it has `{}` for them."""
    if isinstance(held, nn.Module):
        owner, location = held, ()
    if isinstance(given, dict) and isinstance(held, dict):
        return {
            k: _with_gaps_filled(v, dict.get(held, k), owner, (*location, k))
            for k, v in given.items()
        }
    if isinstance(given, list) and isinstance(held, list):
        pairs = enumerate(zip(given, held, strict=False))
        filled = [_with_gaps_filled(*pair, owner, (*location, i)) for i, pair in pairs]
        return filled + given[len(held) :]
    if isinstance(held, mx.array) and isinstance(given, dict) and not given and len(location) > 1:
        frozen = frozen_keys(owner)
        return held if isinstance(frozen, _FrozenKeys) and dotted(location) in frozen else given
    return given


def stop_watching(module: nn.Module) -> None:
    """Give the module a plain set of frozen keys again, and remove the marker array."""
    set_frozen_keys(module, set(frozen_keys(module)))
    dict.pop(module, _MARK, None)
