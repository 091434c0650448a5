"""`slicenn.json`: what a saved folder says of its base, its settings and its other files."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import msgspec

from slicenn._core.errors import SliceError

FILE = "slicenn.json"
VERSION = 1

ProcessorKind = Literal["tokenizer", "processor", "image_processor", "feature_extractor"]
T = TypeVar("T")


@dataclass(frozen=True)
class Base:
    """The checkpoint that a folder holds the difference from, and how it was loaded."""

    name: str | None = None  # a Hub id or an absolute path
    revision: str | None = None  # a commit on the Hub
    class_name: str | None = None  # in transformers
    dtype: str | None = None  # such as "bfloat16"
    quantization: dict[str, Any] | None = None  # its "quant_method" says whose it is
    resized_to: int | None = None  # by `resize_token_embeddings`, before slicenn first changed it
    subfolder: str | None = None
    variant: str | None = None


@dataclass(frozen=True)
class Adapter:
    """One LoRA or other adapter that lies beside the regions."""

    folder: str = ""  # relative to the saved folder
    active: bool = True
    trainable: bool = False


@dataclass(frozen=True)
class Description:
    """The contents of `slicenn.json`. A folder without that file has the defaults."""

    base: Base = Base()
    config: dict[str, Any] = field(default_factory=dict)  # the fields that differ from the base's
    generation_config: dict[str, Any] = field(default_factory=dict)  # likewise
    processor: ProcessorKind | None = None
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by name
    files: tuple[str, ...] = ()  # all that loading needs, relative to the folder
    wrapper: str | None = None  # the class of sentence-transformers that the model was in


@dataclass(frozen=True)
class _Versioned:
    version: int


def write(folder: Path, description: Description) -> None:
    body = {"version": VERSION, **dataclasses.asdict(description)}
    (folder / FILE).write_text(json.dumps(body, indent=2) + "\n", encoding="utf-8")


def read(file: Path) -> Description:
    """Read a `slicenn.json`, and check the type of each field."""
    if (version := _decode(file, _Versioned).version) > VERSION:
        raise SliceError(
            f"{FILE} has version {version}, and this slicenn reads up to {VERSION}. Upgrade "
            "slicenn."
        )
    description = _decode(file, Description)
    # PEFT saves an adapter to the subfolder that has its name.
    folders = [*description.adapters, *(a.folder for a in description.adapters.values())]
    _check_inside(file, [*description.files, *folders, description.base.subfolder or ""])
    return description


def read_names(file: Path) -> list[str]:
    """Read a JSON list of the names of files, which must lie inside its folder."""
    names = _decode(file, list[str])
    _check_inside(file, names)
    return names


def _decode(file: Path, kind: type[T]) -> T:
    """msgspec's own parser refuses `Infinity`, which some configs have."""
    try:
        return msgspec.convert(json.loads(file.read_text(encoding="utf-8-sig")), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _damaged(file, str(error)) from error


def _check_inside(file: Path, names: list[str]) -> None:
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or set(name) & set("\\:\0"):
            raise _damaged(file, f"it names {name!r}, which lies outside the folder")


def _damaged(file: Path, cause: str) -> SliceError:
    return SliceError(f"{file.name} is damaged: {cause}. Copy or save the folder again.")
