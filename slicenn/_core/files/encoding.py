"""A region file on disk, with its checksum. `docs/files.md` specifies the format.

The back end moves the leaves' values, under the keys that `FileEntry.key` gives, since bfloat16
cannot pass through NumPy. So a file can be inspected without importing a framework.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeGuard

import numpy as np
from safetensors import SafetensorError, safe_open

from slicenn._core.errors import SliceError, about
from slicenn._core.files.manifest import NOTICE, Manifest, damaged, decode, encode
from slicenn._core.files.scratch import replace_file
from slicenn._core.model.editor import Editor
from slicenn._core.model.weight import Values, W

IN_FOLDER = "regions.safetensors"
_METADATA, _CHECKSUM = "slicenn", "slicenn_crc32"  # keys in the safetensors metadata
_CHUNK = 2**24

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
    text, indices = encode(manifest)
    roles = [entry.roles for entry in manifest.weights for _ in entry.saved]
    if roles == [("embedding",)] and not manifest.buffers:
        indices[NOTICE] = np.zeros(1, np.int32)

    def fill(path: str) -> None:
        arrays = {key: editor.from_numpy(array) for key, array in indices.items()}
        editor.write_tensors(path, {**tensors, **arrays}, {_METADATA: text, _CHECKSUM: "0" * 8})
        _seal(Path(path))

    if not is_stream(file, "write"):
        return replace_file(as_path(file), fill)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        fill(path := os.path.join(folder, IN_FOLDER))
        with open(path, "rb") as written:
            shutil.copyfileobj(written, file)


@contextmanager
def on_disk(file: FileOrStream) -> Iterator[File]:
    """A path to read the file from. A file object is copied, since safetensors maps its files."""
    if not is_stream(file, "read"):
        yield regions_file(as_path(file))
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "file-object.safetensors")
        with path.open("wb") as copy:
            shutil.copyfileobj(file, copy)
        if not path.stat().st_size:
            raise SliceError("the file is empty, or is at its end. Call seek(0) first.")
        yield path


def read(file: File) -> Manifest:
    """The file's metadata, once the file has been checked for damage."""
    path = as_path(file)
    if path.is_dir():
        raise SliceError(f"{file}: it is a folder. Name the file in it.")
    with about(str(file)):
        try:
            with safe_open(path, framework="numpy") as opened:
                metadata = opened.metadata() or {}
                if _METADATA not in metadata:
                    raise SliceError(
                        "it is a safetensors file, but not one that save_regions() or "
                        "save_tokens() wrote. Use load_state_dict() for a checkpoint, or "
                        "import_peft() for an adapter."
                    )
                manifest, expected = decode(metadata[_METADATA], opened), metadata.get(_CHECKSUM)
        except SafetensorError as error:
            raise SliceError(
                f"it is cut short, or is not a safetensors file ({error}). Copy or save it again."
            ) from error
        unsealed = expected is None and manifest.version == 1  # as slicenn 0.1 wrote them
        if not unsealed and expected != _checksum(path, with_header=manifest.version >= 3):
            raise damaged("its checksum is wrong")
    return manifest


def check_replaceable(file: Path) -> None:
    """Raise if the file has contents, and slicenn did not write them."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        start = opened.read(_CHUNK)
    if start and f'"{_METADATA}":'.encode() not in start:
        raise SliceError(
            f"{file}: it exists, and is no file of regions that slicenn wrote. Name another file, "
            "or delete this one first."
        )


def is_stream(file: object, method: str) -> TypeGuard[IO[bytes]]:
    """Whether it is a file object, which must then be binary and open to `method`."""
    if not (hasattr(file, "read") or hasattr(file, "write")):
        return False
    allowed = getattr(file, {"read": "readable", "write": "writable"}[method], lambda: True)
    usable = hasattr(file, method) and not getattr(file, "closed", False) and allowed()
    if isinstance(file, io.TextIOBase) or not usable:
        raise SliceError(f"cannot {method} bytes with this file. Open it with '{method[0]}b'.")
    return True


def _checksum(path: Path, with_header: bool = True) -> str:
    """The CRC-32 of slicenn's metadata, and of each tensor in the order of their keys.

    Formats 1 and 2 left the header out, and covered only the tensors' bytes.
    """
    with path.open("rb") as file:
        header, total = json.loads(_header(file)), 0
        origin = file.tell()
        if with_header:
            total = zlib.crc32(header["__metadata__"][_METADATA].encode())
        for key in sorted(header.keys() - {"__metadata__"}):
            if with_header:
                parts = [key, header[key]["dtype"], *map(str, header[key]["shape"])]
                total = zlib.crc32(" ".join(parts).encode(), total)
            start, stop = header[key]["data_offsets"]
            file.seek(origin + start)
            for place in range(start, stop, _CHUNK):
                total = zlib.crc32(file.read(min(_CHUNK, stop - place)), total)
    return f"{total:08x}"


def _seal(path: Path) -> None:
    """Put the checksum in place of zeros. Only the file has bfloat16 values as plain bytes.

    safetensors writes the metadata in a random order. This sets it, so that two saves are alike.
    """
    digits = _checksum(path)
    with path.open("rb+") as file:
        written = _header(file)
        header = json.loads(written)
        header["__metadata__"] = {_METADATA: header["__metadata__"][_METADATA], _CHECKSUM: digits}
        shortest = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        file.seek(8)
        file.write(shortest.ljust(len(written)))


def _header(file: IO[bytes]) -> bytes:
    return file.read(int.from_bytes(file.read(8), "little"))
