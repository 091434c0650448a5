"""`slicenn.json`: what a saved folder says of its base, its settings and its other files."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from slicenn._core.errors import about
from slicenn._core.files.manifest import damaged, parse_json

FILE = "slicenn.json"
VERSION = 1

ProcessorKind = Literal["tokenizer", "processor", "image_processor", "feature_extractor"]


@dataclass(frozen=True)
class Base:
    """The checkpoint that a folder holds the difference from, and how it was loaded."""

    name: str | None = None  # a Hub id or an absolute path
    revision: str | None = None  # a commit on the Hub
    subfolder: str | None = None
    variant: str | None = None
    class_name: str | None = None  # in transformers
    dtype: str | None = None  # such as "bfloat16"
    quantization: dict[str, Any] | None = None  # its "quant_method" says whose it is
    resized_to: int | None = None  # by `resize_token_embeddings`, before slicenn first changed it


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


def write(folder: Path, description: Description) -> None:
    body = {"version": VERSION, **dataclasses.asdict(description)}
    (folder / FILE).write_text(json.dumps(body, indent=2) + "\n", encoding="utf-8")


def read(file: Path) -> Description:
    """Read a `slicenn.json`, and check the type of each field."""
    with about(FILE):
        description = parse_json(file.read_bytes(), Description, VERSION)
        # PEFT saves an adapter to the subfolder that has its name.
        folders = [*description.adapters, *(a.folder for a in description.adapters.values())]
        check_inside([*description.files, *folders, description.base.subfolder or ""])
    return description


def check_inside(names: list[str]) -> None:
    """Raise unless these paths, which some file lists, lie inside that file's folder."""
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or set(name) & set("\\:\0"):
            raise damaged(f"it names {name!r}, which lies outside the folder")
