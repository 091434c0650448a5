"""Reading a file's metadata. Every field is checked, and no memory is allocated on its word."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import numpy as np
from safetensors import safe_open

from slicenn._core.elements import Axis, Block, Elements, Indices, Points, Shape, as_axis, slab
from slicenn._core.errors import SliceError, about
from slicenn._core.files.container import METADATA
from slicenn._core.files.manifest import (
    BANDS,
    NOTICE,
    SUMS,
    TOKEN_OPTIONS,
    VERSION,
    FileEntry,
    Fingerprint,
    Manifest,
    TensorGroup,
    TensorHeader,
    Token,
    damaged,
)
from slicenn._core.model.edits import is_float
from slicenn._core.partition import REST, Growth, check_name

_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|F8_E4M3|F8_E5M2|B?F16|F32|F64|C64")

Json = Any  # what `json.loads` gives


def parse(opened: safe_open) -> Manifest:
    """The metadata of an open safetensors file, checked against the shapes of its tensors."""
    return _Parser(opened).manifest()


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def _field(holder: Json, key: str, kind: type, *, optional: bool = False) -> Json:
    _require(type(holder) is dict, f"what should hold {key!r} is no object")
    value = holder.get(key)
    _require(type(value) is kind or (optional and value is None), f"{key!r} is no {kind.__name__}")
    return value


def _items(holder: Json, key: str, kind: type, *, optional: bool = False) -> tuple[Json, ...]:
    values = _field(holder, key, list, optional=optional) or ()
    _require(all(type(v) is kind for v in values), f"{key!r} is no list of {kind.__name__}")
    return tuple(values)


class _Parser:
    def __init__(self, opened: safe_open) -> None:
        self.opened = opened
        views = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        self.tensors = {
            k: TensorHeader(v.get_dtype(), tuple(v.get_shape())) for k, v in views.items()
        }
        self.unclaimed = set(self.tensors) - {NOTICE}

    def manifest(self) -> Manifest:
        text = (self.opened.metadata() or {}).get(METADATA)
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
        weights = tuple(self.entry(fields, version) for fields in _items(body, "weights", dict))
        buffers = _items(body, "buffers" if version >= 3 else "statistics", str)
        for key in buffers:
            self.claim(key)
        _require(not self.unclaimed, f"nothing describes {min(self.unclaimed, default='')!r}")
        tokens = None
        if "tokens" in body:
            tokens = tuple(map(_token, _items(body, "tokens", dict)))
            ids, contents = {t.id for t in tokens}, {t.content for t in tokens}
            _require(len(ids) == len(contents) == len(tokens), "it lists a token twice")
        groups = _field(body, "base", dict, optional=version < 3) or {}
        base = {name: _group(fields) for name, fields in groups.items()}
        base_tokens = _field(body, "base_tokens", int, optional=True)
        resized = _items(body, "resized_buffers", str, optional=True)
        return Manifest(weights, buffers, tokens, base, base_tokens, resized, version, self.tensors)

    def claim(self, key: str) -> TensorHeader:
        """Note that the metadata describes this tensor, which it must do exactly once."""
        _require(key in self.unclaimed, f"tensor {key!r} is missing, or is described twice")
        self.unclaimed.remove(key)
        dtype = self.tensors[key].dtype
        _require(_DTYPES.fullmatch(dtype), f"tensor {key!r} is {dtype}, which slicenn never writes")
        return self.tensors[key]

    def entry(self, fields: Json, version: int) -> FileEntry:
        paths, base = _items(fields, "paths", str), _items(fields, "shape", int)
        _require(paths, "a weight has no path")
        with about(paths[0]):
            _require(len(base) <= 32 and all(0 <= n < 2**50 for n in base), "its shape is absurd")
            _require(math.prod(base) < 2**50, "its shape is absurd")
            numbers = _field(fields, "fingerprint", list, optional=True)
            regions, growth = self.regions(_items(fields, "regions", dict), base)
            entry = FileEntry(
                paths,
                base,
                _field(fields, "dtype", str),
                _field(fields, "layout", str, optional=True),
                regions,
                growth,
                _field(fields, "trainable", dict),
                _fingerprint(numbers) if numbers is not None and version >= 3 else None,
                _items(fields, "roles", str, optional=True),
                _field(fields, "token_axis", int, optional=True),
                bool(_field(fields, "overlay", bool, optional=True)),
                _items(fields, "own_dtype", str, optional=True),
                _items(fields, "resized_from", int, optional=True) or None,
                bool(_field(fields, "optional", bool, optional=True)),
                numbers if version < 3 else None,
            )
            _check_optional_fields(entry)
            self.check_leaves(entry)
        return entry

    def regions(
        self, listed: tuple[Json, ...], base: Shape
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

    def axis(self, fields: Json, size: int) -> Axis:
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


def _check_optional_fields(entry: FileEntry) -> None:
    order, axes = entry.axis_order, len(entry.base)
    _require(order is None or len(set(order)) == len(order) == axes, "its axis order is wrong")
    _require(entry.token_axis in (None, *range(axes)), "its token axis is wrong")
    _require(not entry.roles or entry.token_axis is not None, "it has no token axis")
    _require(entry.fingerprint is None or entry.regions, "it has a fingerprint but no regions")
    if entry.resized_from is not None:
        _require(len(entry.resized_from) == axes and REST in entry.saved, "its resizing is wrong")
    if entry.band_fingerprint is not None:
        bands = entry.band_fingerprint
        _require(entry.regions and len(bands) == min(BANDS, entry.base[0]), "a band is missing")
        for band in bands:
            _numbers(band, 3)


def _numbers(listed: Json, count: int) -> list[Json]:
    is_list = type(listed) is list and len(listed) == count
    finite = is_list and all(type(x) in (int, float) and abs(x) < 1e100 for x in listed)
    _require(finite, f"a fingerprint is not made of {count} numbers")
    return listed


def _fingerprint(listed: Json) -> Fingerprint:
    bits, norm, *sums = _numbers(listed, 2 + SUMS)
    _require(bits >= 0 and norm >= 0, "a fingerprint has a negative size")
    return Fingerprint(bits, float(norm), tuple(map(float, sums)))


def _group(listed: Json) -> TensorGroup:
    members, elements, *others = _numbers(listed, 4 + SUMS)
    _require(members > 0 and elements > 0, "a group of the base is empty")
    return TensorGroup(members, elements, _fingerprint(others))


def _token(fields: Json) -> Token:
    parts = _items(fields, "parts", str) if "parts" in fields else None
    _require(parts is None or len(parts) in (0, 2), "a merge does not join two tokens")
    options = {key: _field(fields, key, bool) for key in TOKEN_OPTIONS if parts is None}
    score = _field(fields, "score", float) if "score" in fields else None
    _require(score is None or math.isfinite(score), "a token's score is not finite")
    token = Token(_field(fields, "id", int), _field(fields, "content", str), options, parts, score)
    _require(token.content and token.id >= 0, "a token is empty, or has a negative id")
    return token
