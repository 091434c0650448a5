"""How slicenn's objects are pickled, so that a pickle names nothing private.

A public function or class is named by its public package: see `publish`. Any other object is a
call of `slicenn.unpickle` with a kind, the format's version, and the data that rebuild it. So
classes, attributes and files may be renamed freely.

What must stay is each kind's name and the order of its data, and the attributes that slicenn puts
on a user's module. New data may follow the old if they have defaults. Any other change needs a new
`VERSION`, and a conversion in `slicenn._migrations`.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar

from slicenn._core.errors import SliceError

VERSION = 1

Reduced = tuple[Callable[..., object], tuple[object, ...]]  # what `__reduce__` returns
F = TypeVar("F", bound=Callable[..., object])
C = TypeVar("C", bound=type)

_builders: dict[str, Callable[..., object]] = {}  # by kind


def unpickle(kind: str, version: int, *data: object) -> object:
    """Rebuild one of slicenn's objects. Pickles call this function; programs need not.

    Examples:
        >>> import pickle
        >>> from slicenn import at
        >>> b"unpickle" in pickle.dumps(at[:2])
        True

    It is public so that a pickle does not depend on slicenn's internals. An unpickler that allows
    only listed names must list this one.

    Raises:
        SliceError: If a later release of slicenn wrote the pickle.
    """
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
    return unpickle, (kind, VERSION, *data)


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


def publish(package: str, values: Iterable[object]) -> None:
    """Make `package` the `__module__` of these functions and classes, and of their methods.

    Those that another package has published stay with it.
    """
    for value in values:
        if not (inspect.isfunction(value) or inspect.isclass(value)):
            continue
        home = value.__module__
        if "._" not in home:
            continue
        members = vars(value).values() if inspect.isclass(value) else ()
        for member in members:
            method = getattr(member, "__func__", member)
            if inspect.isfunction(method) and method.__module__ == home:
                method.__module__ = package
        value.__module__ = package
