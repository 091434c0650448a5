"""Writing several files into a folder, so that a failure leaves what was there."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from slicenn._core.errors import SliceError
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders import card, description, hub
from slicenn._core.folders.card import read_contents
from slicenn._core.folders.description import Description

# Files that a tokenizer reads if they are there. One that an earlier tokenizer left behind would
# change the new one: an old template would come back, and converters prefer a `tokenizer.model`.
_TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.j*",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
# In a folder with neither of these, a `vocab.txt` or the like is the user's own.
_SIGNS_OF_A_MODEL = ("config.json", "tokenizer_config.json")


class Staging:
    """Files are written to `path`, and `commit` then moves them all into `folder`.

    `folder` may hold other files, such as a trainer's checkpoints, so it is not replaced whole.
    Nothing touches the disk before `open`, so every rank of a distributed run can make one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # It lies inside the folder, so that a move is a rename. A trainer does not upload names
        # that start with an underscore.
        self._scratch = folder / f"_slicenn-{uuid.uuid4().hex}"
        self.path = self._scratch / "new"
        self._created: list[Path] = []

    def open(self) -> None:
        self._created = [p for p in (self.folder, *self.folder.parents) if not p.exists()]
        self.path.mkdir(parents=True)

    def files(self) -> list[str]:
        """What has been written so far, relative to `path`."""
        found = (file for file in self.path.rglob("*") if file.is_file())
        return sorted(file.relative_to(self.path).as_posix() for file in found)

    def commit(self, outdated: Iterable[str] = ()) -> None:
        """Move the files in, and remove the folder's files that match the globs `outdated`.

        A new tokenizer also removes all the files of an earlier model's tokenizer.
        """
        new, backup = self.files(), self._scratch / "old"
        held_a_model = any((self.folder / name).is_file() for name in _SIGNS_OF_A_MODEL)
        if held_a_model and "tokenizer_config.json" in new:
            outdated = [*outdated, *_TOKENIZER_FILES]
        old = {file for pattern in outdated for file in self.folder.glob(pattern)}
        old.update(self.folder / name for name in new)
        moves = [(file, backup / file.relative_to(self.folder)) for file in old if file.is_file()]
        moves += [(self.path / name, self.folder / name) for name in new]
        # safetensors makes files that only their owner can read. A folder shows the umask.
        mode = self.path.stat().st_mode & 0o666
        for name in new:
            (self.path / name).chmod(mode)
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
        self._created = []

    def close(self) -> None:
        """Remove the scratch folder, and without a commit any folder that `open` made."""
        shutil.rmtree(self._scratch, ignore_errors=True)
        for folder in self._created:
            with contextlib.suppress(OSError):
                folder.rmdir()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """A `Staging` that is cleaned up afterwards. A failure to write becomes a `SliceError`."""
    staging = Staging(folder)
    try:
        yield staging
    except Exception as error:
        if not _is_write_failure(error):
            raise
        raise SliceError(
            f"{folder}: cannot write there ({error}). What it held is unchanged. Free some space, "
            "or name another folder."
        ) from error
    finally:
        staging.close()


def _is_write_failure(error: Exception) -> bool:
    """safetensors and tokenizers report the system's errors only in their text, and so does MLX."""
    in_text = "(os error " in str(error) or str(error).startswith("[write]")
    return isinstance(error, OSError) or in_text


def finish(staging: Staging, described: Description) -> None:
    """Add the description and the card to the staged files, and move all into their folder."""
    for file in staging.path.rglob(card.FILE):  # PEFT's, which knows nothing of the regions
        file.unlink()
    described = dataclasses.replace(described, files=tuple(staging.files()))
    description.write(staging.path, described)
    if card.is_replaceable(staging.folder / card.FILE):
        text = card.render(read_contents(staging.path / IN_FOLDER, described))
        (staging.path / card.FILE).write_text(text, encoding="utf-8")
    was_saved = (staging.folder / IN_FOLDER).is_file()
    adapter = (hub.PEFT_CONFIG, hub.PEFT_TENSORS, hub.MLX_TENSORS)
    staging.commit(adapter if was_saved else ())
