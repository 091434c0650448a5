"""The file format: one safetensors file whose metadata says what its tensors are leaves of.

`docs/files.md` is the specification. The back end moves the leaves' values itself, under the keys
that `Record.key` gives, since bfloat16 cannot pass through NumPy.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from slicenn._core.elements import Axis, Block, Elements, Indices, Points, Shape, as_axis
from slicenn._core.errors import SliceError, about
from slicenn._core.files import container
from slicenn._core.files.fingerprint import BANDS, Fingerprint
from slicenn._core.partition import REST, Growth, check_name
from slicenn._core.selector import address
from slicenn._core.steps import slab

IN_FOLDER = "regions.safetensors"
VERSION = 2  # the one that is written. Every earlier one is read too
_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|F8_E4M3|F8_E5M2|B?F16|F32|F64|C64")
ROLES = ("embedding", "head", "bias")
TOKEN_OPTIONS = ("special", "normalized", "lstrip", "rstrip", "single_word")
# diffusers takes any file of one tensor for a textual inversion, with the key as its token. Given
# two, it refuses, and prints the keys.
NOTICE = "for load_tokens() of slicenn; export_textual_inversion() writes a file for diffusers"

File = str | os.PathLike[str]
FileOrStream = File | IO[bytes]
# Writes a safetensors file: the leaves, plus these index arrays and this metadata.
Save = Callable[[str, dict[str, NDArray[Any]], dict[str, str]], None]


@dataclass(frozen=True, eq=False)
class FileEntry:
    """What a file says of one weight. An unsplit weight has no regions: all of it is `rest`."""

    paths: tuple[str, ...]  # one for each owner
    base: Shape  # before any growth
    dtype: str  # the weight's, as safetensors spells it
    axis_order: str | None  # one for each axis, such as "OIHW"
    regions: Mapping[str, Elements]  # carved and grown, as they were made; `rest` is not among them
    growth: tuple[Growth, ...]
    saved: Mapping[str, bool]  # the leaves that have a tensor, and whether each is trainable
    fingerprint: Fingerprint | None = None  # of a `rest` that is left out
    roles: tuple[str, ...] = ()  # of ROLES; a tied table has two
    token_axis: int | None = None  # the axis that token ids index
    overlay: bool = False

    def key(self, name: str) -> str:
        """The key of a leaf's tensor."""
        return address(self.paths[0], name if self.regions else None)


class Token(NamedTuple):
    """A token that was added to a tokenizer, and its id when the file was written."""

    id: int
    content: str
    options: Mapping[str, bool]  # of TOKEN_OPTIONS
    # Only of a token that was learned: the two that its merge joins, or none for a character.
    parts: tuple[str, ...] | None = None


class Stored(NamedTuple):
    """A tensor, as the file's header describes it."""

    dtype: str
    shape: Shape


@dataclass(frozen=True, eq=False)
class Manifest:
    weights: tuple[FileEntry, ...]
    statistics: tuple[str, ...] = ()  # the paths, and keys, of running statistics
    tokens: tuple[Token, ...] | None = None  # None unless `save_tokens` wrote the file
    tensors: Mapping[str, Stored] = field(default_factory=dict)  # filled by `read`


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


def _needs_notice(manifest: Manifest) -> bool:
    """Whether all that it holds is one leaf of a text encoder's embedding."""
    leaves = [entry.roles for entry in manifest.weights for _ in entry.saved]
    return leaves == [("embedding",)] and not manifest.statistics


def write(file: FileOrStream, manifest: Manifest, save: Save) -> None:
    """Have `save` write the file, atomically."""
    indices: dict[str, NDArray[Any]] = {}
    body: dict[str, Any] = {
        "version": VERSION,
        "weights": [_encode(entry, indices) for entry in manifest.weights],
        "statistics": manifest.statistics,
    }
    if manifest.tokens is not None:
        body["tokens"] = list(map(_encode_token, manifest.tokens))
    if _needs_notice(manifest):
        indices[NOTICE] = np.zeros(1, np.int32)
    text = json.dumps(body, separators=(",", ":"))

    def fill(path: str) -> None:
        save(path, indices, {"slicenn": text, container.CHECKSUM: container.BLANK})
        container.seal(Path(path))

    if not container.is_stream(file, "write"):
        return container.replace_file(as_path(file), fill)
    with container.spooled(file, "write") as path:
        fill(str(path))


def read(file: File) -> Manifest:
    """The file's manifest, checked against its tensors. Nothing is allocated on its word."""
    path = as_path(file)
    if path.is_dir():
        raise SliceError(f"{file}: it is a folder. Name the file in it.")
    with about(str(file)):
        try:
            with safe_open(path, framework="numpy") as opened:
                found = _Decoder(opened).manifest()
                expected = opened.metadata().get(container.CHECKSUM)
        except SafetensorError as error:
            raise SliceError(
                f"it is cut short, or is not a safetensors file ({error}). Copy or save it again."
            ) from error
        _require(expected is None or expected == container.checksum(path), "its checksum is wrong")
    return found


def damaged(cause: str) -> SliceError:
    return SliceError(f"the file is damaged: {cause}. Copy or save it again.")


def dtype_code(name: str) -> str:
    """A dtype such as "bfloat16", as safetensors spells it."""
    for long, short in {"float": "f", "uint": "u", "int": "i", "complex": "c"}.items():
        name = name.replace(long, short)
    return name.upper()


def is_float(dtype: str) -> bool:
    """Whether a safetensors dtype is real or complex floating point."""
    return dtype.startswith(("F", "BF", "C"))


def _encode(entry: FileEntry, indices: dict[str, NDArray[Any]]) -> dict[str, Any]:
    def stored(key: str, array: Indices) -> str:
        indices[key] = array.astype(np.int32 if array.max() < 2**31 else np.int64)
        return key

    grown = {growth.name: growth for growth in entry.growth}
    regions = []
    for name, elements in entry.regions.items():
        key = entry.key(name)
        where: dict[str, Any]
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
        "fingerprint": entry.fingerprint,
        "roles": entry.roles or None,
        "token_axis": entry.token_axis,
        "overlay": entry.overlay or None,
    }
    return {
        "paths": entry.paths,
        "shape": entry.base,
        "dtype": entry.dtype,
        "regions": regions,
        "trainable": dict(entry.saved),
        **{key: value for key, value in optional.items() if value is not None},
    }


def _encode_token(token: Token) -> dict[str, Any]:
    details = token.options if token.parts is None else {"parts": token.parts}
    return {"id": token.id, "content": token.content, **details}


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def _field(holder: Any, key: str, kind: type, *, optional: bool = False) -> Any:
    _require(type(holder) is dict, f"what should hold {key!r} is no object")
    value = holder.get(key)
    _require(type(value) is kind or (optional and value is None), f"{key!r} is no {kind.__name__}")
    return value


def _items(holder: Any, key: str, kind: type, *, optional: bool = False) -> tuple[Any, ...]:
    values = _field(holder, key, list, optional=optional) or ()
    _require(all(type(v) is kind for v in values), f"{key!r} is no list of {kind.__name__}")
    return tuple(values)


class _Decoder:
    def __init__(self, opened: Any) -> None:
        self.opened = opened
        views = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        self.tensors = {k: Stored(v.get_dtype(), tuple(v.get_shape())) for k, v in views.items()}
        self.unclaimed = set(self.tensors) - {NOTICE}

    def manifest(self) -> Manifest:
        text = (self.opened.metadata() or {}).get("slicenn")
        if text is None:
            raise SliceError(
                "it is a safetensors file, but not one that save_regions() or save_tokens() "
                "wrote. Use load_state_dict() for a checkpoint, or import_peft() for an adapter."
            )
        try:
            body = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise damaged("its metadata is not JSON") from error
        version = _field(body, "version", int)
        if version > VERSION:
            raise SliceError(
                f"it has format version {version}, and this slicenn reads up to {VERSION}. Upgrade "
                "slicenn."
            )
        _require(version >= 1, f"there is no format version {version}")
        weights = tuple(map(self.entry, _items(body, "weights", dict)))
        statistics = _items(body, "statistics", str)
        for key in statistics:
            self.claim(key)
        _require(not self.unclaimed, f"nothing describes {min(self.unclaimed, default='')!r}")
        tokens = None
        if "tokens" in body:
            tokens = tuple(map(_token, _items(body, "tokens", dict)))
            ids, contents = {t.id for t in tokens}, {t.content for t in tokens}
            _require(len(ids) == len(contents) == len(tokens), "it lists a token twice")
        return Manifest(weights, statistics, tokens, self.tensors)

    def claim(self, key: str) -> Stored:
        _require(key in self.unclaimed, f"tensor {key!r} is missing, or is described twice")
        self.unclaimed.remove(key)
        dtype = self.tensors[key].dtype
        _require(_DTYPES.fullmatch(dtype), f"tensor {key!r} is {dtype}, which slicenn never writes")
        return self.tensors[key]

    def entry(self, fields: dict[str, Any]) -> FileEntry:
        paths, base = _items(fields, "paths", str), _items(fields, "shape", int)
        _require(paths, "a weight has no path")
        with about(paths[0]):
            _require(len(base) <= 32 and all(0 <= n < 2**62 for n in base), "its shape is absurd")
            _require(math.prod(base) < 2**62, "its shape is absurd")
            regions, growth = self.regions(_items(fields, "regions", dict), base)
            entry = FileEntry(
                paths,
                base,
                _field(fields, "dtype", str),
                _field(fields, "layout", str, optional=True),
                regions,
                growth,
                _field(fields, "trainable", dict),
                _field(fields, "fingerprint", list, optional=True),
                _items(fields, "roles", str, optional=True),
                _field(fields, "token_axis", int, optional=True),
                bool(_field(fields, "overlay", bool, optional=True)),
            )
            _check_notes(entry)
            self.check_leaves(entry)
        return entry

    def regions(
        self, listed: tuple[Any, ...], base: Shape
    ) -> tuple[dict[str, Elements], tuple[Growth, ...]]:
        regions: dict[str, Elements] = {}
        growth, shape = [], list(base)
        for fields in listed:
            name = _field(fields, "name", str)
            check_name(name)
            _require(name not in regions, f"it lists region {name!r} twice")
            _require(base and all(base), "it has regions but no elements")
            if "added" in fields:
                axis, added = _field(fields, "axis", int), _field(fields, "added", int)
                _require(0 <= axis < len(base) and 0 < added < 2**48, f"{name!r} grows absurdly")
                regions[name] = slab(tuple(shape), axis, range(shape[axis], shape[axis] + added))
                growth.append(Growth(name, axis, added))
                shape[axis] += added
            elif "points" in fields:
                flat = self.positions(_field(fields, "points", str), math.prod(base))
                _require((np.diff(flat) > 0).all(), f"the points of {name!r} do not ascend")
                regions[name] = Points(flat, base)
            else:
                axes = _field(fields, "block", list)
                _require(len(axes) == len(base), f"{name!r} has the wrong number of axes")
                regions[name] = Block(tuple(map(self.axis, axes, base)))
        return regions, tuple(growth)

    def axis(self, fields: Any, size: int) -> Axis:
        if type(fields) is str:
            return as_axis(self.positions(fields, size))
        _require(
            type(fields) is list and list(map(type, fields)) == [int, int], "a range is no pair"
        )
        _require(0 <= fields[0] < fields[1] <= size, f"range {fields} is not within size {size}")
        return range(*fields)

    def positions(self, key: str, size: int) -> Indices:
        dtype, shape = self.claim(key)
        _require(dtype in ("I32", "I64") and len(shape) == 1 and shape[0], f"{key!r} is no index")
        array = self.opened.get_tensor(key).astype(np.int64)
        _require(array.min() >= 0 and array.max() < size, f"{key!r} is not within size {size}")
        _require(len(np.unique(array)) == len(array), f"{key!r} repeats a position")
        return array

    def check_leaves(self, entry: FileEntry) -> None:
        """A split weight's `rest` waits for the load's plan, since finding it takes memory."""
        _require(entry.saved, "none of its leaves is saved")
        for name, trainable in entry.saved.items():
            _require(name == REST or name in entry.regions, f"it has no region {name!r}")
            _require(type(trainable) is bool, f"the flag of {name!r} is no bool")
            dtype, shape = self.claim(entry.key(name))
            _require(is_float(dtype) == is_float(entry.dtype), f"{name!r} is {dtype}")
            _require(is_float(dtype) or not (trainable or entry.regions), f"{name!r} is {dtype}")
            if name != REST or not entry.regions:
                claimed = entry.base if name == REST else entry.regions[name].shape
                _require(shape == claimed, f"{name!r} should have shape {claimed}, not {shape}")


def _check_notes(entry: FileEntry) -> None:
    order, axes = entry.axis_order, len(entry.base)
    _require(order is None or len(set(order)) == len(order) == axes, "its axis order is wrong")
    _require(entry.token_axis in (None, *range(axes)), "its token axis is wrong")
    _require(not entry.roles or entry.token_axis is not None, "it has no token axis")
    if entry.fingerprint is not None:
        bands = entry.fingerprint
        _require(entry.regions and len(bands) == min(BANDS, entry.base[0]), "a band is missing")
        for band in bands:
            _require(
                type(band) is list
                and len(band) == 3
                and all(type(x) in (int, float) and abs(x) < 1e300 for x in band),
                "its fingerprint is not made of numbers",
            )


def _token(fields: dict[str, Any]) -> Token:
    parts = _items(fields, "parts", str) if "parts" in fields else None
    _require(parts is None or len(parts) in (0, 2), "a merge does not join two tokens")
    options = {key: _field(fields, key, bool) for key in TOKEN_OPTIONS if parts is None}
    token = Token(_field(fields, "id", int), _field(fields, "content", str), options, parts)
    _require(token.content and token.id >= 0, "a token is empty, or has a negative id")
    return token
