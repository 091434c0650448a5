"""Writing and reading a file's metadata. `docs/files.md` specifies the format.

A back end moves the leaves' values itself, under the keys that `FileEntry.key` gives, since
bfloat16 cannot pass through NumPy. So a file can be inspected without importing a framework.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from slicenn._core.elements import Indices, Points
from slicenn._core.errors import SliceError, about
from slicenn._core.files import container, parsing
from slicenn._core.files.manifest import (
    NOTICE,
    VERSION,
    FileEntry,
    Fingerprint,
    Manifest,
    Token,
    damaged,
)
from slicenn._core.model.editor import Editor
from slicenn._core.model.weights import Values, W

IN_FOLDER = "regions.safetensors"

File = str | os.PathLike[str]
FileOrStream = File | IO[bytes]
IndexArrays = dict[str, NDArray[np.integer]]


def as_path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise SliceError(f"a file is a str or a Path, not a {type(file).__name__}. Pass its name.")
    return Path(file)


def located(file: File) -> File:
    """The file itself, or the file of regions in a folder that a trainer saved."""
    path = as_path(file)
    if not path.is_dir():
        return file
    if not (path / IN_FOLDER).is_file():
        raise SliceError(f"{file}: it is a folder with no {IN_FOLDER}. Name the file in it.")
    return path / IN_FOLDER


def write(
    editor: Editor[W], file: FileOrStream, manifest: Manifest, tensors: Mapping[str, Values]
) -> None:
    """Write the file. An older one is replaced only once the new one is whole."""
    indices: IndexArrays = {}
    body: dict[str, object] = {
        "version": VERSION,
        "weights": [_encode(entry, indices) for entry in manifest.weights],
        "buffers": manifest.buffers,
        "base": {
            name: [members, elements, *_encode_fingerprint(fingerprint)]
            for name, (members, elements, fingerprint) in manifest.base.items()
        },
    }
    if manifest.tokens is not None:
        body["tokens"] = list(map(_encode_token, manifest.tokens))
    if manifest.base_tokens is not None:
        body["base_tokens"] = manifest.base_tokens
    if manifest.resized_buffers:
        body["resized_buffers"] = manifest.resized_buffers
    if _is_one_embedding_leaf(manifest):
        indices[NOTICE] = np.zeros(1, np.int32)
    text = json.dumps(body, separators=(",", ":"))

    def fill(path: str) -> None:
        arrays = {key: editor.from_numpy(array) for key, array in indices.items()}
        metadata = {container.METADATA: text, container.CHECKSUM: container.BLANK}
        editor.write_tensors(path, {**tensors, **arrays}, metadata)
        container.seal(Path(path))

    if not container.is_stream(file, "write"):
        return container.replace_file(as_path(file), fill)
    with container.spooled(file, "write") as path:
        fill(str(path))


def read(file: File) -> Manifest:
    """The file's metadata, once the file has been checked for damage."""
    path = as_path(file)
    if path.is_dir():
        raise SliceError(f"{file}: it is a folder. Name the file in it.")
    with about(str(file)):
        try:
            with safe_open(path, framework="numpy") as opened:
                found = parsing.parse(opened)
                expected = opened.metadata().get(container.CHECKSUM)
        except SafetensorError as error:
            raise SliceError(
                f"it is cut short, or is not a safetensors file ({error}). Copy or save it again."
            ) from error
        unsealed = expected is None and found.version == 1  # as slicenn 0.1 wrote them
        if not unsealed and expected != container.checksum(path, with_header=found.version >= 3):
            raise damaged("its checksum is wrong")
    return found


def _is_one_embedding_leaf(manifest: Manifest) -> bool:
    leaves = [entry.roles for entry in manifest.weights for _ in entry.saved]
    return leaves == [("embedding",)] and not manifest.buffers


def _encode(entry: FileEntry, indices: IndexArrays) -> dict[str, object]:
    """An entry as JSON. The positions that it refers to are added to `indices`."""

    def stored(key: str, array: Indices) -> str:
        indices[key] = array.astype(np.int32 if array.max() < 2**31 else np.int64)
        return key

    grown = {growth.name: growth for growth in entry.growth}
    regions = []
    for name, elements in entry.regions.items():
        key = entry.key(name)
        where: dict[str, object]
        if name in grown:
            where = {"axis": grown[name].axis, "added": grown[name].added}
        elif isinstance(elements, Points):
            where = {"points": stored(f"{key}/points", elements.flat)}
        else:
            axes = [
                [a.start, a.stop] if isinstance(a, range) else stored(f"{key}/axis{d}", a)
                for d, a in enumerate(elements.axes)
            ]
            where = {"block": axes}
        regions.append({"name": name, **where})
    optional = {
        "layout": entry.axis_order,
        "fingerprint": entry.fingerprint and _encode_fingerprint(entry.fingerprint),
        "roles": entry.roles or None,
        "token_axis": entry.token_axis,
        "overlay": entry.overlay or None,
        "own_dtype": entry.own_dtype or None,
        "resized_from": entry.resized_from,
        "optional": entry.optional or None,
    }
    return {
        "paths": entry.paths,
        "shape": entry.base,
        "dtype": entry.dtype,
        "regions": regions,
        "trainable": dict(entry.saved),
        **{key: value for key, value in optional.items() if value is not None},
    }


def _encode_token(token: Token) -> dict[str, object]:
    details = token.options if token.parts is None else {"parts": token.parts}
    score = {} if token.score is None else {"score": token.score}
    return {"id": token.id, "content": token.content, **details, **score}


def _encode_fingerprint(fingerprint: Fingerprint) -> list[float]:
    return [fingerprint.bits, fingerprint.norm, *fingerprint.sums]
