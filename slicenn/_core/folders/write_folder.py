"""Writing several files into a folder that may hold others, so that nothing in it is lost.

One rule says what a write may delete or overwrite: the files that slicenn wrote there before, and
those of a model that the caller asks it to replace. Each write lists its files for the next one.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from slicenn._core.errors import SliceError, listing
from slicenn._core.files import scratch
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.files.manifest import parse_json
from slicenn._core.folders import card, description

WRITTEN = ".slicenn-files.json"  # the list, in a folder that has no description to hold it
# What a loader reads from a model's folder. Left beside another model, it would pass for its own.
_MODEL_FILE = re.compile(
    r"""
      (pytorch_)?model([.-][\w-]+)*\.(safetensors|bin)(\.index(\.\w+)?\.json)?
    | (\w+_)?config(_sentence_transformers)?\.json | modules\.json
    | (tokenizer|added_tokens|special_tokens_map|vocab)\.json | (vocab|merges)\.txt
    | (tokenizer|spiece|sentencepiece\.bpe)\.model
    | chat_template\.(jinja|json) | additional_chat_templates/.*
    """,
    re.VERBOSE,
)


class Staging(scratch.Scratch):
    """A scratch folder that moves in by that rule."""

    def commit(self, *, replace_model: bool = False, overwrite: bool = False) -> None:
        """Move the files in, and delete those of slicenn's last write there.

        Args:
            replace_model: Whether a whole model makes way, whoever wrote it.
            overwrite: Whether a file that slicenn did not write makes way for one of its name.

        Raises:
            SliceError: If such a model or file is in the way. Nothing has changed then.
        """
        outdated = set(written_files(self.folder))
        if not replace_model:
            check_no_other_model(self.folder)
        elif holds_other_model(self.folder):
            outdated.update(filter(_MODEL_FILE.fullmatch, scratch.files_under(self.folder)))
            overwrite = True
        if not overwrite:
            differing = (n for n in self.files() if not _is_same(self.path / n, self.folder / n))
            check_overwritable(self.folder, differing)
        if not (self.path / description.FILE).is_file():
            (self.path / WRITTEN).write_text(json.dumps(self.files(), indent=2), encoding="utf-8")
        self.move_in(outdated)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Staging]:
    """A `Staging` that is cleaned up afterwards. A failure to write becomes a `SliceError`."""
    staging = Staging(folder)
    try:
        yield staging
    except Exception as error:
        # safetensors, tokenizers and MLX report the system's errors only in their text.
        in_text = "(os error " in str(error) or str(error).startswith("[write]")
        if not (isinstance(error, OSError) or in_text):
            raise
        raise SliceError(
            f"{folder}: cannot write there ({error}). What it held is unchanged. Free some space, "
            "or name another folder."
        ) from error
    finally:
        staging.close()


def written_files(folder: Path) -> list[str]:
    """The files that slicenn's last write put in the folder, relative to it."""
    names = [IN_FOLDER, description.FILE, WRITTEN]
    # A list that is damaged vouches for no file.
    with contextlib.suppress(OSError, SliceError):
        names += description.read(folder / description.FILE).files
    with contextlib.suppress(OSError, SliceError):
        listed = parse_json((folder / WRITTEN).read_bytes(), list[str])
        description.check_inside(listed)
        names += listed
    if card.is_replaceable(folder / card.FILE):
        names.append(card.FILE)
    return [name for name in dict.fromkeys(names) if (folder / name).is_file()]


def holds_other_model(folder: Path) -> bool:
    """Whether the folder has a whole model that slicenn did not write."""
    return _is_whole_model({file.name for file in folder.glob("*")} - set(written_files(folder)))


def _is_whole_model(names: Collection[str]) -> bool:
    weights = (name for name in names if name.endswith((".safetensors", ".bin")))
    return "config.json" in names and any(map(_MODEL_FILE.fullmatch, weights))


def check_no_other_model(folder: Path) -> None:
    if _is_whole_model({file.name for file in folder.glob("*")}):
        raise SliceError(f"{folder}: it holds a whole model. Name another folder.")


def check_overwritable(folder: Path, names: Iterable[str]) -> None:
    """Raise if the folder has a file of one of these names that slicenn did not write."""
    written = written_files(folder)
    if others := [name for name in names if name not in written and (folder / name).is_file()]:
        raise SliceError(
            f"{folder}: it has {listing(others, 3)}, which slicenn did not write and would "
            "overwrite. Move that away, or name another folder."
        )


def is_empty(folder: Path) -> bool:
    """Whether the folder is missing or has no files. What a killed write left is cleared first."""
    scratch.clear_abandoned(folder)
    return all(path.name.startswith(scratch.PREFIX) for path in folder.glob("*"))


def check_inputs_stay(folder: Path, inputs: Iterable[Path]) -> None:
    """Raise if a write into the folder might delete or overwrite one of these files or folders."""
    names = scratch.files_under(folder) if holds_other_model(folder) else written_files(folder)
    at_risk = {folder.resolve(), *((folder / name).resolve() for name in names)}
    for path in inputs:
        if path.resolve() in at_risk:
            raise SliceError(
                f"{path}: it is an input, and writing to {folder} would replace it. Name another "
                "folder."
            )


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)
