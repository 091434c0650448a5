"""Scratch folders, in which new files are written whole before they replace any others.

A scratch folder lies inside the target's, so that a move is a rename. Its process holds a lock, by
which the next write tells one that a killed process left. If that process had begun to move its
files in, they are all there, and the next write or load finishes the move.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock

PREFIX = "_slicenn-"  # a trainer does not upload names that start with an underscore
_LOCK, _READY, _OUTDATED = "lock", "ready", "outdated.json"


class Scratch:
    """A scratch folder inside `folder`. It exists from `open` to `close`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{PREFIX}{uuid.uuid4().hex}"
        self._held = contextlib.ExitStack()

    def open(self) -> None:
        clear_abandoned(self.path.parent)
        self.path.mkdir(parents=True)
        with contextlib.suppress(NotImplementedError):  # some network file systems have no locks
            self._held.enter_context(FileLock(self.path / _LOCK))

    def move_in(self, source: Path, outdated: Collection[str]) -> None:
        """Move the files under `source` to the same places in the folder, and delete `outdated`."""
        # safetensors makes files that only their owner can read. A folder shows the umask.
        mode = source.stat().st_mode & 0o666
        names = files_under(source)
        for name in names:
            (source / name).chmod(mode)
            if (target := self.path.parent / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder")
            target.parent.mkdir(parents=True, exist_ok=True)
        (self.path / _OUTDATED).write_text(json.dumps(sorted({*outdated} - {*names})), "utf-8")
        source.rename(self.path / _READY)  # from here on, the write counts as done
        _finish_moving(self.path)

    def close(self) -> None:
        with self._held, contextlib.suppress(OSError):
            _finish_moving(self.path)  # an interrupt may have come in the middle
            self._held.close()
            shutil.rmtree(self.path)


def clear_abandoned(folder: Path) -> None:
    """Remove the scratch folders whose process has died, after finishing any move."""
    for path in folder.glob(PREFIX + "[0-9a-f]" * 32):
        # A lock that is held raises `TimeoutError`, which is an `OSError`.
        with contextlib.suppress(OSError, NotImplementedError):
            if any(path.iterdir()):  # else its process may be about to take the lock
                with FileLock(path / _LOCK, timeout=0):
                    _finish_moving(path)
                shutil.rmtree(path)


def files_under(folder: Path) -> list[str]:
    """Every file at any depth, relative to the folder."""
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


def _finish_moving(scratch: Path) -> None:
    ready, folder = scratch / _READY, scratch.parent
    if scratch.is_symlink() or ready.is_symlink() or not ready.is_dir():
        return
    for name in files_under(ready):
        (ready / name).replace(folder / name)
    for name in json.loads((scratch / _OUTDATED).read_text("utf-8")):
        file = folder / name
        if file.parent.resolve().is_relative_to(folder.resolve()):
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # a subfolder goes with its last file
                file.parent.rmdir()
    shutil.rmtree(ready)
