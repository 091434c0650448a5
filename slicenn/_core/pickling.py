"""How slicenn's objects are pickled, so that a pickled model names nothing private.

An object is pickled as a call of `slicenn.unpickle` with a kind, the format's version, and the data
that rebuild it. So classes, attributes and files may be renamed freely. Only a pickled function or
class names its module: moving a public one needs an entry in `_migrations/paths.py`.

What must stay is each kind's name and the order of its data, and the attributes that slicenn puts
on a user's module. New data may follow the old if they have defaults. Any other change needs a new
`VERSION`, and a conversion in `slicenn._migrations`.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import TypeVar

from slicenn._core.errors import SliceError

VERSION = 1

Reduced = tuple[Callable[..., object], tuple[object, ...]]  # what `__reduce__` returns
F = TypeVar("F", bound=Callable[..., object])
C = TypeVar("C", bound=type)

_builders: dict[str, Callable[..., object]] = {}  # by kind


def rebuild(kind: str, version: int, *data: object) -> object:
    """Call the builder of that kind. This is the body of `slicenn.unpickle`."""
    backend = kind.partition(".")[0]
    if backend in ("torch", "mlx"):
        importlib.import_module(f"slicenn.{backend}")  # which registers its kinds
    if version > VERSION or kind not in _builders:
        raise SliceError(
            f"this pickle holds a {kind!r} of format {version}, which a later release of slicenn "
            "wrote. Upgrade slicenn."
        )
    return _builders[kind](*data)


def reduced(kind: str, *data: object) -> Reduced:
    """What `__reduce__` returns, to have the builder of that kind called with `data`."""
    # The function is defined in the top package, so that a pickle names it by its public path.
    return importlib.import_module("slicenn").unpickle, (kind, VERSION, *data)


def builds(kind: str) -> Callable[[F], F]:
    """Register a function as the builder of a kind. A back end's kinds start with its name."""

    def register(builder: F) -> F:
        _builders[kind] = builder
        return builder

    return register


def pickled_as(kind: str, *attributes: str) -> Callable[[C], C]:
    """Have a class pickled and copied as the arguments of its constructor.

    They are read from `attributes`, or else from the attributes that have the parameters' names.
    """

    def decorate(cls: C) -> C:
        names = attributes or tuple(inspect.signature(cls).parameters)

        def __reduce__(self: object) -> Reduced:
            return reduced(kind, *[getattr(self, name) for name in names])

        cls.__reduce__ = __reduce__  # type: ignore[assignment]
        return builds(kind)(cls)

    return decorate
