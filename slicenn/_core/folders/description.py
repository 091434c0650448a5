"""`slicenn.json`: what a saved folder says of its base, its settings and its other files."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Json

FILE = "slicenn.json"
VERSION = 1
PROCESSORS = ("tokenizer", "processor", "image_processor", "feature_extractor")

T = TypeVar("T")


@dataclass(frozen=True)
class Base:
    """The pretrained model that a folder was trained from, and how it was loaded."""

    name: str | None = None  # a Hub id or an absolute path
    revision: str | None = None  # a commit on the Hub
    class_name: str | None = None  # in transformers
    dtype: str | None = None  # such as "bfloat16"
    quantization: Json | None = None  # its "quant_method" says whose it is
    resized_to: int | None = None  # by `resize_token_embeddings`, before slicenn first changed it


@dataclass(frozen=True)
class Description:
    """The contents of `slicenn.json`. A folder without that file has the defaults."""

    base: Base = Base()
    config: Json = field(default_factory=dict)  # the fields that differ from the base's
    generation_config: Json = field(default_factory=dict)  # likewise
    processor: str | None = None  # which of PROCESSORS the folder holds
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by name
    files: tuple[str, ...] = ()  # all that loading needs, relative to the folder


@dataclass(frozen=True)
class Adapter:
    """One LoRA or other adapter that lies beside the regions."""

    folder: str = ""  # relative to the saved folder
    active: bool = True
    trainable: bool = False


def write(folder: Path, description: Description) -> None:
    body = {"version": VERSION, **dataclasses.asdict(description)}
    (folder / FILE).write_text(json.dumps(body, indent=2) + "\n", encoding="utf-8")


def read(file: Path) -> Description:
    """Read a `slicenn.json`, and check the type of each field."""
    try:
        body = json.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise _damaged("it is not JSON") from error
    version = _field(body, "version", int)
    if version > VERSION:
        raise SliceError(
            f"{FILE} has version {version}, and this slicenn reads up to {VERSION}. Upgrade "
            "slicenn."
        )
    base = _field(body, "base", dict)
    processor = _optional(body, "processor", str)
    if processor not in (None, *PROCESSORS):
        raise _damaged(f"{processor!r} is no kind of processor")
    return Description(
        Base(
            _optional(base, "name", str),
            _optional(base, "revision", str),
            _optional(base, "class_name", str),
            _optional(base, "dtype", str),
            _optional(base, "quantization", dict),
            _optional(base, "resized_to", int),
        ),
        _field(body, "config", dict),
        _field(body, "generation_config", dict),
        processor,
        # PEFT saves an adapter to the subfolder that has its name.
        {_inside_folder(k): _adapter(v) for k, v in _field(body, "adapters", dict).items()},
        tuple(map(_inside_folder, _field(body, "files", list))),
    )


def _adapter(entry: object) -> Adapter:
    folder = _inside_folder(_field(entry, "folder", str))
    return Adapter(folder, _field(entry, "active", bool), _field(entry, "trainable", bool))


def _inside_folder(name: object) -> str:
    if not isinstance(name, str):
        raise _damaged("a file's name is no string")
    if name.startswith("/") or ".." in PurePosixPath(name).parts or set(name) & set("\\:\0"):
        raise _damaged(f"it names {name!r}, which lies outside the folder")
    return name


def _field(holder: object, key: str, kind: type[T]) -> T:
    value = _optional(holder, key, kind)
    if value is None:
        raise _damaged(f"it lacks {key!r}")
    return value


def _optional(holder: object, key: str, kind: type[T]) -> T | None:
    if not isinstance(holder, dict):
        raise _damaged(f"what should hold {key!r} is no object")
    value = holder.get(key)
    if value is not None and not isinstance(value, kind):
        raise _damaged(f"{key!r} is no {kind.__name__}")
    return value


def _damaged(cause: str) -> SliceError:
    return SliceError(f"{FILE} is damaged: {cause}. Copy or save the folder again.")
