"""The library's one error, and helpers that make its messages useful."""

from __future__ import annotations

import difflib
import importlib.util
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_EXTRAS = {
    "hf": ("transformers", "tokenizers", "accelerate", "peft", "sentencepiece", "google"),
    "mlx": ("mlx", "mlx_lm"),
    "plot": ("matplotlib",),
}
# A warning skips these packages' frames, which lie between the user's line and slicenn's.
_LIBRARIES = ("slicenn", "contextlib", "torch", "mlx")


class SliceError(ValueError):
    """An operation was refused before it changed anything.

    Examples:
        >>> from slicenn import SliceError, at
        >>> try:
        ...     at[7].mask((4,))
        ... except SliceError:
        ...     print("refused")
        refused

    The message names the parameter, the cause and the remedy.
    """


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Prefix the message of any `SliceError` in this block with `subject`, usually a path."""
    try:
        yield
    except SliceError as error:
        error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """If an import fails because one of the extra's packages is absent, name the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS[extra] or importlib.util.find_spec(package) is not None:
            raise
        raise ImportError(f"{error}. Install the '{extra}' extra: slicenn[{extra}]") from error


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence offering the known names nearest to `typed`, or else the first few."""
    names = [name for name in dict.fromkeys(known) if name]
    near = [name for name in names if name.endswith(f".{typed}") or typed.endswith(f".{name}")]
    near = list(dict.fromkeys(near + difflib.get_close_matches(typed, names)))
    if near:
        return f"Did you mean {' or '.join(map(repr, near[:3]))}?"
    return f"Choose from {listing(names)}." if names else "There is nothing to choose from."


def listing(names: Iterable[str], most: int = 6) -> str:
    """The first few names, quoted, with a count of the others."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
