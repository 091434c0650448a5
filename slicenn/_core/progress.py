"""Progress of a long loop: a bar on a terminal, and under a command also lines in a log file."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 15
_is_logged = ContextVar("is_logged", default=False)


def progress(
    items: Iterable[T], description: str, total: int | None = None, **options: Any
) -> Iterable[T]:
    """`items`, with their progress shown on stderr. `options` are tqdm's, such as `unit`."""
    if sys.stderr.isatty() or not _is_logged.get():
        return tqdm(items, description, total, leave=False, disable=None, **options)
    options |= {"delay": _SECONDS_BETWEEN_LINES, "mininterval": _SECONDS_BETWEEN_LINES}
    return tqdm(
        items, description, total, leave=False, file=_Lines(), ncols=0, miniters=1, **options
    )


@contextlib.contextmanager
def logged() -> Iterator[None]:
    """In this block, progress is also shown when stderr is a file or a pipe."""
    token = _is_logged.set(True)
    try:
        yield
    finally:
        _is_logged.reset(token)


class _Lines:
    """A stream that turns each redrawing of a bar into a line of stderr."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():  # a nested bar moves the cursor up
            print(line, file=sys.stderr, flush=True)
