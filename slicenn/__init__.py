"""Freeze, train and tune parts of a weight.

Importing this package imports no framework. The names of `slicenn.torch` are offered here too,
and load torch when first used.
"""

import importlib as _importlib
import typing as _typing

from slicenn import _pickles
from slicenn._core.errors import SliceError as SliceError
from slicenn._core.pattern import Pattern as Pattern
from slicenn._core.pattern import pattern as pattern
from slicenn._core.region import Region as Region
from slicenn._core.region import RegionLike as RegionLike
from slicenn._core.region import at as at

__version__ = "0.2.0"

_pickles.keep_old_paths()

if _typing.TYPE_CHECKING:
    from slicenn.torch import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from slicenn import mlx` asks here first, and must not load torch.
        if name == "__all__" or not (name.startswith("_") or name in ("hf", "mlx", "torch")):
            backend = _importlib.import_module("slicenn.torch")
            if name == "__all__" or name in backend.__all__:
                return getattr(backend, name)
        raise AttributeError(f"module 'slicenn' has no attribute {name!r}")
