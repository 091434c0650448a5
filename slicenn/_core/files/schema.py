"""A region file's metadata as JSON. `docs/files.md` specifies the format.

Decoding checks every field against the file's tensors, and allocates no memory on a field's word.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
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

IndexArrays: TypeAlias = dict[str, NDArray[np.integer]]  # regions' positions, by tensor key

_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|F8_E4M3|F8_E5M2|B?F16|F32|F64|C64")
_MOST_ELEMENTS = 2**50
_Length: TypeAlias = Annotated[int, Meta(ge=0, lt=_MOST_ELEMENTS)]
_Finite: TypeAlias = Annotated[float, Meta(gt=-1e100, lt=1e100)]
_Fingerprint: TypeAlias = Annotated[list[_Finite], Meta(min_length=2 + SUMS, max_length=2 + SUMS)]
_Band: TypeAlias = Annotated[list[_Finite], Meta(min_length=3, max_length=3)]


class _Region(Struct, omit_defaults=True):
    """It has `axis` and `added` if it was grown, and otherwise `points` or `block`."""

    name: str
    axis: _Length | None = None
    added: Annotated[int, Meta(gt=0, lt=2**48)] | None = None
    points: str | None = None
    block: list[str | tuple[int, int]] | None = None


class _Weight(Struct, omit_defaults=True):
    paths: Annotated[tuple[str, ...], Meta(min_length=1)]
    shape: Annotated[tuple[_Length, ...], Meta(max_length=32)]
    dtype: str
    regions: list[_Region]
    trainable: Annotated[dict[str, bool], Meta(min_length=1)]
    layout: str | None = None
    fingerprint: list[object] | None = None  # `_Fingerprint`, or in formats 1 and 2 `_Band`s
    roles: tuple[str, ...] | None = None
    token_axis: int | None = None
    overlay: bool | None = None
    own_dtype: tuple[str, ...] | None = None
    resized_from: tuple[_Length, ...] | None = None
    optional: bool | None = None


class _Token(Struct, omit_defaults=True):
    """An added token has the five options, and a learned one has `parts`."""

    id: _Length
    content: Annotated[str, Meta(min_length=1)]
    special: bool | None = None
    normalized: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    single_word: bool | None = None
    parts: tuple[str, ...] | None = None
    score: _Finite | None = None


class _Versioned(Struct):
    version: Annotated[int, Meta(ge=1)]


class _Metadata(_Versioned, omit_defaults=True):
    weights: list[_Weight]
    buffers: tuple[str, ...] | None = None
    statistics: tuple[str, ...] | None = None  # formats 1 and 2 call the buffers so
    base: dict[str, list[_Finite]] | None = None
    tokens: list[_Token] | None = None
    base_tokens: int | None = None
    resized_buffers: tuple[str, ...] | None = None


def encode(manifest: Manifest) -> tuple[str, IndexArrays]:
    """The manifest as JSON, and the index tensors that the JSON refers to."""
    indices: IndexArrays = {}
    metadata = _Metadata(
        VERSION,
        [_encode_entry(entry, indices) for entry in manifest.weights],
        manifest.buffers,
        base={
            name: [members, elements, bits, norm, *sums]
            for name, (members, elements, (bits, norm, sums)) in manifest.base.items()
        },
        base_tokens=manifest.base_tokens,
        resized_buffers=manifest.resized_buffers or None,
    )
    if manifest.tokens is not None:
        metadata.tokens = [
            _Token(token.id, token.content, **token.options, parts=token.parts, score=token.score)
            for token in manifest.tokens
        ]
    return json.dumps(msgspec.to_builtins(metadata), separators=(",", ":")), indices


def decode(file: safe_open) -> Manifest:
    """The manifest of an open safetensors file."""
    text = (file.metadata() or {}).get(METADATA)
    if text is None:
        raise SliceError(
            "it is a safetensors file, but not one that save_regions() or save_tokens() wrote. Use "
            "load_state_dict() for a checkpoint, or import_peft() for an adapter."
        )
    try:
        body = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged("its metadata is not JSON") from error
    try:
        if (version := msgspec.convert(body, _Versioned).version) > VERSION:
            raise SliceError(
                f"it has format version {version}, and this slicenn reads up to {VERSION}. Upgrade "
                "slicenn."
            )
        return _Decoder(file, version).manifest(msgspec.convert(body, _Metadata))
    except msgspec.ValidationError as error:
        raise damaged(f"its metadata is wrong ({error})") from error


def _encode_entry(entry: FileEntry, indices: IndexArrays) -> _Weight:
    def store(key: str, positions: Indices) -> str:
        indices[key] = positions.astype(np.int32 if positions.max() < 2**31 else np.int64)
        return key

    grown = {name: _Region(name, axis, added) for name, axis, added in entry.growth}
    regions = []
    for name, elements in entry.regions.items():
        key = entry.key(name)
        if name in grown:
            regions.append(grown[name])
        elif isinstance(elements, Points):
            regions.append(_Region(name, points=store(f"{key}/points", elements.flat)))
        else:
            block: list[str | tuple[int, int]] = [
                (axis.start, axis.stop)
                if isinstance(axis, range)
                else store(f"{key}/axis{d}", axis)
                for d, axis in enumerate(elements.axes)
            ]
            regions.append(_Region(name, block=block))
    mark = entry.fingerprint
    return _Weight(
        entry.paths,
        tuple(entry.base),
        entry.dtype,
        regions,
        dict(entry.saved),
        entry.axis_order,
        None if mark is None else [mark.bits, mark.norm, *mark.sums],
        entry.roles or None,
        entry.token_axis,
        entry.overlay or None,
        entry.own_dtype or None,
        entry.resized_from and tuple(entry.resized_from),
        entry.optional or None,
    )


class _Decoder:
    """Checks what types cannot say: that the fields agree with each other and with the tensors."""

    def __init__(self, file: safe_open, version: int) -> None:
        self.file, self.version = file, version
        views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        self.tensors = {
            key: TensorHeader(view.get_dtype(), tuple(view.get_shape()))
            for key, view in views.items()
        }
        self.unclaimed = set(self.tensors) - {NOTICE}

    def manifest(self, metadata: _Metadata) -> Manifest:
        entries = []
        for weight in metadata.weights:
            with about(weight.paths[0]):
                entries.append(self.entry(weight))
        buffers = metadata.buffers or metadata.statistics or ()
        for key in buffers:
            self.claim(key)
        _require(not self.unclaimed, f"nothing describes {min(self.unclaimed, default='')!r}")
        _require(metadata.base is not None or self.version < 3, "it does not describe its base")
        return Manifest(
            tuple(entries),
            buffers,
            None if metadata.tokens is None else _tokens(metadata.tokens),
            {name: _group(numbers) for name, numbers in (metadata.base or {}).items()},
            metadata.base_tokens,
            metadata.resized_buffers or (),
            self.version,
            self.tensors,
        )

    def claim(self, key: str) -> TensorHeader:
        """Note that the metadata describes this tensor, which it must do exactly once."""
        _require(key in self.unclaimed, f"tensor {key!r} is missing, or is described twice")
        self.unclaimed.remove(key)
        dtype = self.tensors[key].dtype
        _require(_DTYPES.fullmatch(dtype), f"tensor {key!r} is {dtype}, which slicenn never writes")
        return self.tensors[key]

    def entry(self, weight: _Weight) -> FileEntry:
        _check_axes(weight)
        regions, growth = self.regions(weight.regions, weight.shape)
        fingerprint = bands = None
        if weight.fingerprint is not None:
            _require(regions, "it has a fingerprint but no regions")
            if self.version >= 3:
                fingerprint = _fingerprint(weight.fingerprint)
            else:
                bands = msgspec.convert(weight.fingerprint, list[_Band])
                _require(len(bands) == min(BANDS, weight.shape[0]), "a band is missing")
        entry = FileEntry(
            weight.paths,
            weight.shape,
            weight.dtype,
            weight.layout,
            regions,
            growth,
            weight.trainable,
            fingerprint,
            weight.roles or (),
            weight.token_axis,
            bool(weight.overlay),
            weight.own_dtype or (),
            weight.resized_from or None,
            bool(weight.optional),
            bands,
        )
        self.check_leaves(entry)
        return entry

    def regions(
        self, listed: list[_Region], base: Shape
    ) -> tuple[dict[str, Elements], tuple[Growth, ...]]:
        regions: dict[str, Elements] = {}
        growth, shape = [], list(base)
        for region in listed:
            name, axis, added = region.name, region.axis, region.added
            check_name(name)
            _require(name not in regions, f"it lists region {name!r} twice")
            _require(base and all(base), "it has regions but no elements")
            if added is not None and axis is not None and axis < len(base):
                regions[name] = slab(tuple(shape), axis, range(shape[axis], shape[axis] + added))
                growth.append(Growth(name, axis, added))
                shape[axis] += added
            elif region.points is not None:
                flat = self.positions(region.points, math.prod(base))
                _require((np.diff(flat) > 0).all(), f"the points of {name!r} do not ascend")
                regions[name] = Points(flat, base)
            else:
                axes = region.block or []
                _require(len(axes) == len(base), f"{name!r} has the wrong number of axes")
                regions[name] = Block(tuple(map(self.axis, axes, base)))
        return regions, tuple(growth)

    def axis(self, index: str | tuple[int, int], size: int) -> Axis:
        if isinstance(index, str):
            return as_axis(self.positions(index, size))
        _require(0 <= index[0] < index[1] <= size, f"range {index} is not within size {size}")
        return range(*index)

    def positions(self, key: str, size: int) -> Indices:
        dtype, shape = self.claim(key)
        _require(dtype in ("I32", "I64") and len(shape) == 1 and shape[0], f"{key!r} is no index")
        array = self.file.get_tensor(key).astype(np.int64)
        _require(array.min() >= 0 and array.max() < size, f"{key!r} is not within size {size}")
        _require(len(np.unique(array)) == len(array), f"{key!r} repeats a position")
        return array

    def check_leaves(self, entry: FileEntry) -> None:
        """A split weight's `rest` waits for the load's plan, since its shape takes memory."""
        for name, trainable in entry.saved.items():
            _require(name == REST or name in entry.regions, f"it has no region {name!r}")
            dtype, shape = self.claim(entry.key(name))
            _require(is_float(dtype) == is_float(entry.dtype), f"{name!r} is {dtype}")
            _require(is_float(dtype) or not (trainable or entry.regions), f"{name!r} is {dtype}")
            if name != REST or not entry.regions:
                claimed = entry.base if name == REST else entry.regions[name].shape
                _require(shape == claimed, f"{name!r} should have shape {claimed}, not {shape}")


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def _check_axes(weight: _Weight) -> None:
    order, axes = weight.layout, len(weight.shape)
    _require(math.prod(weight.shape) < _MOST_ELEMENTS, "its shape is absurd")
    _require(order is None or len(set(order)) == len(order) == axes, "its axis order is wrong")
    _require(weight.token_axis in (None, *range(axes)), "its token axis is wrong")
    _require(not weight.roles or weight.token_axis is not None, "it has no token axis")
    if weight.resized_from:
        _require(len(weight.resized_from) == axes, "its first shape has other axes")
        _require(REST in weight.trainable, "it was resized, but its values are missing")


def _fingerprint(listed: Sequence[object]) -> Fingerprint:
    bits, norm, *sums = msgspec.convert(listed, _Fingerprint)
    _require(bits >= 0 and norm >= 0, "a fingerprint has a negative size")
    return Fingerprint(int(bits), norm, tuple(sums))


def _group(numbers: list[float]) -> TensorGroup:
    fingerprint = _fingerprint(numbers[2:])
    _require(min(numbers[:2]) >= 1, "a group of the base is empty")
    return TensorGroup(int(numbers[0]), int(numbers[1]), fingerprint)


def _tokens(listed: list[_Token]) -> tuple[Token, ...]:
    tokens = []
    for token in listed:
        options = {name: getattr(token, name) for name in TOKEN_OPTIONS if token.parts is None}
        _require(None not in options.values(), "an added token lacks an option")
        _require(len(token.parts or ()) in (0, 2), "a merge does not join two tokens")
        tokens.append(Token(token.id, token.content, options, token.parts, token.score))
    ids, contents = {token.id for token in tokens}, {token.content for token in tokens}
    _require(len(ids) == len(contents) == len(tokens), "it lists a token twice")
    return tuple(tokens)
