"""The classes of split modules. A module keeps its identity, and only its class is swapped."""

from __future__ import annotations

import copy
import re
from typing import TypeVar

from slicenn._core.errors import SliceError

T = TypeVar("T")


def split_module_class(mixin: type, plain: type, fast_path: type | None) -> type:
    """The class that a module of class `plain` has while it holds a split weight.

    `mixin` comes first in the method order. `fast_path` is a subclass of the stock layer with a
    `forward` for split weights. It comes just above that layer, so a user's own `forward` wins.
    """
    bases: tuple[type, ...] = () if issubclass(mixin, plain) else (plain,)
    if fast_path is not None:
        bases = (fast_path,) if issubclass(fast_path, plain) else (plain, fast_path)
    # The names stay, because transformers and FSDP find layers by the name of their class.
    namespace = {key: getattr(plain, key) for key in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_slicenn_plain": plain, "_slicenn_made": True}
    return type(plain.__name__, (mixin, *bases), namespace)


def plain_class(cls: type) -> type:
    """The original class of a split module, which it gets back after its last merge."""
    return vars(cls).get("_slicenn_plain", cls)


def importable_class(cls: type) -> type:
    """The class for a pickle to name. One that `split_module_class` made cannot be imported."""
    return plain_class(cls) if "_slicenn_made" in vars(cls) else cls


def is_container(cls: type) -> bool:
    """Whether its nearest stock class is a bare module or container, which keeps no sizes."""
    bases = (c for c in cls.__mro__ if "_slicenn_made" not in vars(c))
    stock = next(c for c in bases if c.__module__.startswith(("torch.nn", "mlx.nn")))
    return (
        re.fullmatch("Module|Sequential|(Module|Parameter)(List|Dict)", stock.__name__) is not None
    )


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
