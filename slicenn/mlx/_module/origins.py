"""Whether a parameter that is not split still has the base model's values.

A module keeps what is known in plain numbers, so it can be copied and unpickled without slicenn.
"""

from __future__ import annotations

import contextlib

import mlx.core as mx
import mlx.nn as nn

from slicenn.mlx._storage.arrays import checksum

_KEY = "_slicenn_origins"


def note(module: nn.Module, name: str, array: mx.array) -> None:
    """Remember its values before it first trains, as they are and as any cast would leave them."""
    if name not in vars(module).get(_KEY, ()):
        casts = {array.dtype, mx.float32, mx.bfloat16, mx.float16}
        casts = {d for d in casts if d.size <= array.dtype.size and mx.issubdtype(d, mx.floating)}
        with contextlib.suppress(ValueError):  # under `mx.compile`, arrays have no values
            _set(module, name, tuple(_digest(array.astype(d)) for d in casts | {array.dtype}))


def note_changed(module: nn.Module, name: str) -> None:
    _set(module, name, ())


def forget(module: nn.Module, name: str) -> None:
    _set(module, name, None)


def changed(module: nn.Module, name: str, array: mx.array) -> bool:
    known = vars(module).get(_KEY, {}).get(name)
    return known is not None and (not known or _digest(array) not in known)


def _digest(array: mx.array) -> int:
    return checksum(array, mx.float32) if array.dtype.size < 4 else checksum(array)


def _set(module: nn.Module, name: str, known: tuple[int, ...] | None) -> None:
    """The dict is replaced, never edited, since shallow copies share it."""
    origins = vars(module).pop(_KEY, {}) | {name: known}
    if origins := {key: value for key, value in origins.items() if value is not None}:
        vars(module)[_KEY] = origins
