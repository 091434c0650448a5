"""A safetensors file as bytes: its checksum, replacing it whole, and file objects for paths."""

from __future__ import annotations

import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from slicenn._core.errors import SliceError
from slicenn._core.files.scratch import Scratch

METADATA, CHECKSUM = "slicenn", "slicenn_crc32"  # keys in the safetensors metadata
BLANK = "0" * 8  # stands for the checksum until the tensors are written
_CHUNK = 2**24


def checksum(path: Path, with_header: bool = True) -> str:
    """The CRC-32 of slicenn's metadata, and of each tensor in the order of their keys.

    Formats 1 and 2 left the header out, and covered only the tensors' bytes.
    """
    with path.open("rb") as file:
        header, total = json.loads(_header(file)), 0
        origin = file.tell()
        if with_header:
            total = zlib.crc32(header["__metadata__"][METADATA].encode())
        for key in sorted(header.keys() - {"__metadata__"}):
            if with_header:
                parts = [key, header[key]["dtype"], *map(str, header[key]["shape"])]
                total = zlib.crc32(" ".join(parts).encode(), total)
            start, stop = header[key]["data_offsets"]
            file.seek(origin + start)
            for place in range(start, stop, _CHUNK):
                total = zlib.crc32(file.read(min(_CHUNK, stop - place)), total)
    return f"{total:08x}"


def seal(path: Path) -> None:
    """Put the checksum in place of `BLANK`. Only the file has bfloat16 values as plain bytes.

    safetensors writes the metadata in a random order. This sets it, so that two saves are alike.
    """
    digits = checksum(path)
    with path.open("rb+") as file:
        written = _header(file)
        header = json.loads(written)
        header["__metadata__"] = {METADATA: header["__metadata__"][METADATA], CHECKSUM: digits}
        shortest = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        file.seek(8)
        file.write(shortest.ljust(len(written)))


def _header(file: IO[bytes]) -> bytes:
    return file.read(int.from_bytes(file.read(8), "little"))


def replace_file(file: Path, fill: Callable[[str], object]) -> None:
    """Have `fill` write a file beside `file`, which replaces it only once it is whole."""
    target = file.resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise SliceError(f"{file}: cannot write there. Name a file in a folder that exists.")
    with closing(Scratch(target.parent)) as scratch:
        scratch.open()
        temporary = scratch.path / "partial.safetensors"  # MLX would add the suffix
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        fill(str(temporary))
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)  # safetensors makes files that only their owner can read
        temporary.replace(target)


def check_replaceable(file: Path) -> None:
    """Raise if the file has contents, and slicenn did not write them."""
    if not file.is_file():
        return
    with file.open("rb") as opened:
        start = opened.read(_CHUNK)
    if start and f'"{METADATA}":'.encode() not in start:
        raise SliceError(
            f"{file}: it exists, and is no file of regions that slicenn wrote. Name another file, "
            "or delete this one first."
        )


def is_stream(file: object, method: str) -> bool:
    """Whether it is a file object, which must then be binary and open to `method`."""
    if not (hasattr(file, "read") or hasattr(file, "write")):
        return False
    allowed = getattr(file, {"read": "readable", "write": "writable"}[method], lambda: True)
    usable = hasattr(file, method) and not getattr(file, "closed", False) and allowed()
    if isinstance(file, io.TextIOBase) or not usable:
        raise SliceError(f"cannot {method} bytes with this file. Open it with '{method[0]}b'.")
    return True


@contextmanager
def spooled(file: Any, method: str) -> Iterator[Path]:
    """A path in place of a file object, since safetensors maps its files into memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "file-object.safetensors")
        if method == "read":
            with path.open("wb") as copy:
                shutil.copyfileobj(file, copy)
            if not path.stat().st_size:
                raise SliceError("the file is empty, or is at its end. Call seek(0) first.")
        yield path
        if method == "write":
            with path.open("rb") as copy:
                shutil.copyfileobj(copy, file)
