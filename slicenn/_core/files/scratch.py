"""Scratch folders, in which new files are written whole before they replace any others.

A scratch folder lies inside the target's, so that a move is a rename. Its process holds a lock, by
which the next write tells one that a killed process left. If that process had begun to move its
files in, they are all there, and the next write or load finishes the move.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock

from slicenn._core.errors import SliceError

PREFIX = "_slicenn-"  # a trainer does not upload names that start with an underscore
_LOCK, _READY, _OUTDATED = "lock", "ready", "outdated.json"


class Scratch:
    """Files are written to `path`, and `move_in` then moves them all into `folder`.

    Nothing touches the disk before `open`, so every rank of a distributed run can make one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._root = folder, folder / f"{PREFIX}{uuid.uuid4().hex}"
        self.path = self._root / "new"
        self._held = contextlib.ExitStack()
        self._created: list[Path] = []

    def open(self) -> None:
        self._created = [p for p in (self.folder, *self.folder.parents) if not p.exists()]
        clear_abandoned(self.folder)
        self._root.mkdir(parents=True)
        with contextlib.suppress(NotImplementedError):  # some network file systems have no locks
            self._held.enter_context(FileLock(self._root / _LOCK))
        self.path.mkdir()

    def files(self) -> list[str]:
        """What has been written so far, relative to `path`."""
        return files_under(self.path)

    def move_in(self, outdated: Collection[str]) -> None:
        """Move the files to the same places in the folder, and delete `outdated` there."""
        # safetensors makes files that only their owner can read. A folder shows the umask.
        mode, names = self.path.stat().st_mode & 0o666, self.files()
        for name in names:
            (self.path / name).chmod(mode)
            if (target := self.folder / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder")
            target.parent.mkdir(parents=True, exist_ok=True)
        (self._root / _OUTDATED).write_text(json.dumps(sorted({*outdated} - {*names})), "utf-8")
        self.path.rename(self._root / _READY)  # from here on, the write counts as done
        _finish_moving(self._root)

    def close(self) -> None:
        """Remove the scratch folder, and any folder that `open` made and that is still empty."""
        with self._held, contextlib.suppress(OSError):
            _finish_moving(self._root)  # an interrupt may have come in the middle
            self._held.close()
            shutil.rmtree(self._root)
        for folder in self._created:
            with contextlib.suppress(OSError):
                folder.rmdir()


def replace_file(file: Path, fill: Callable[[str], object]) -> None:
    """Have `fill` write a file beside `file`, which replaces it only once it is whole."""
    target = file.resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise SliceError(f"{file}: cannot write there. Name a file in a folder that exists.")
    with contextlib.closing(Scratch(target.parent)) as scratch:
        scratch.open()
        temporary = scratch.path / "partial.safetensors"  # MLX would add the suffix
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        fill(str(temporary))
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)  # safetensors makes files that only their owner can read
        temporary.replace(target)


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
