"""Writing a region file, and reading its metadata. `docs/files.md` specifies the format.

The back end moves the leaves' values, under the keys that `FileEntry.key` gives, since bfloat16
cannot pass through NumPy. So a file can be inspected without importing a framework.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from slicenn._core.errors import SliceError, about
from slicenn._core.files import container, schema
from slicenn._core.files.manifest import NOTICE, Manifest, damaged
from slicenn._core.model.editor import Editor
from slicenn._core.model.weight import Values, W

IN_FOLDER = "regions.safetensors"

File = str | os.PathLike[str]
FileOrStream = File | IO[bytes]


def as_path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise SliceError(f"a file is a str or a Path, not a {type(file).__name__}. Pass its name.")
    return Path(file)


def regions_file(file: File) -> File:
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
    text, indices = schema.encode(manifest)
    if _is_one_embedding_leaf(manifest):
        indices[NOTICE] = np.zeros(1, np.int32)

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
                manifest = schema.decode(opened)
                expected = opened.metadata().get(container.CHECKSUM)
        except SafetensorError as error:
            raise SliceError(
                f"it is cut short, or is not a safetensors file ({error}). Copy or save it again."
            ) from error
        unsealed = expected is None and manifest.version == 1  # as slicenn 0.1 wrote them
        if not unsealed and expected != container.checksum(path, with_header=manifest.version >= 3):
            raise damaged("its checksum is wrong")
    return manifest


def _is_one_embedding_leaf(manifest: Manifest) -> bool:
    leaves = [entry.roles for entry in manifest.weights for _ in entry.saved]
    return leaves == [("embedding",)] and not manifest.buffers
