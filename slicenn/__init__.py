"""Freeze, train and tune parts of a weight.

Examples:
    >>> from slicenn import SlicedLinear, at, summary, train_only
    >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5]})
    >>> train_only(layer, "left")
    >>> summary(layer).trainable
    20

Importing this package imports no framework. The names of `slicenn.torch` are offered here too,
and load torch when first used.
"""

import importlib as _importlib
import typing as _typing

from slicenn._core.errors import SliceError
from slicenn._core.pattern import Pattern, pattern
from slicenn._core.pickling import rebuild as _rebuild
from slicenn._core.region import Region, RegionLike, at
from slicenn._core.reports.snapshot import Snapshot
from slicenn._core.reports.summary import Summary
from slicenn._migrations.paths import keep_old_paths as _keep_old_paths

__version__ = "0.4.0"

# `slicenn.torch.__all__`, and `unpickle`. It is spelled out because pickle and other tools ask
# every module for all sorts of names, and that must not load torch.
# ruff: noqa: F405
__all__ = [
    "Pattern",
    "Region",
    "RegionLike",
    "SliceError",
    "SlicedEmbedding",
    "SlicedLinear",
    "SlicedTensor",
    "Snapshot",
    "Summary",
    "Valve",
    "at",
    "backward",
    "can_backward",
    "choose",
    "disabled",
    "freeze",
    "gate",
    "grow",
    "leaf",
    "leaves",
    "load_regions",
    "merge",
    "param_groups",
    "pattern",
    "plot",
    "reach",
    "save_regions",
    "scale_gradient",
    "set_state_dict_format",
    "snapshot",
    "split",
    "stop_gradient",
    "summary",
    "train_only",
    "unfreeze",
    "unload",
    "unpickle",
]

_keep_old_paths("slicenn._core")

if _typing.TYPE_CHECKING:
    from slicenn.torch import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'slicenn' has no attribute {name!r}")
        return getattr(_importlib.import_module("slicenn.torch"), name)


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
    return _rebuild(kind, version, *data)


def __dir__() -> list[str]:
    """What `dir()`, `help()` and completion show, including the names that are not loaded yet."""
    return sorted({*globals(), *__all__})
