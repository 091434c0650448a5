"""The classes of split modules. A module keeps its identity, and only its class is swapped."""

from __future__ import annotations

import copy
from typing import TypeVar

from slicenn._core.errors import SliceError

T = TypeVar("T")


def owner_class(front: type, plain: type, tuned: type | None) -> type:
    """A subclass of `plain`, with `front` before it and `tuned` just above its stock layer."""
    bases: tuple[type, ...] = () if issubclass(front, plain) else (plain,)
    if tuned is not None:
        bases = (tuned,) if issubclass(tuned, plain) else (plain, tuned)
    # The names stay, because transformers and FSDP find layers by the name of their class.
    namespace = {key: getattr(plain, key) for key in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_slicenn_plain": plain, "_slicenn_made": True}
    return type(plain.__name__, (front, *bases), namespace)


def plain_class(cls: type) -> type:
    """What a module of this class becomes when it has no split weight left."""
    return vars(cls).get("_slicenn_plain", cls)


def importable_class(cls: type) -> type:
    """`cls`, unless `owner_class` made it, and so pickle cannot find it."""
    return plain_class(cls) if "_slicenn_made" in vars(cls) else cls


def stock_class(cls: type, package: str) -> type:
    """The nearest base that the framework itself defines."""
    bases = (c for c in cls.__mro__ if "_slicenn_made" not in vars(c))
    return next(c for c in bases if c.__module__.startswith(package))


def copied_as(cls: type[T], stock: tuple[type, ...], layer: object) -> T:
    """A copy of a stock layer as the drop-in `cls`. A subclass keeps its class and forward."""
    if not isinstance(layer, stock):
        raise SliceError(
            f"expected an nn.{stock[0].__name__}, not a {type(layer).__name__}. Use split() for "
            "other modules."
        )
    copied = copy.deepcopy(layer)
    if type(copied) is stock[0]:
        copied.__class__ = cls
    return copied  # type: ignore[return-value]
