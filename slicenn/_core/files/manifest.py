"""A region file's metadata, and its JSON. `docs/files.md` specifies the format.

Decoding checks every field against the file's tensors, and allocates no memory on a field's word.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from safetensors import safe_open

from slicenn._core.elements import Axis, Block, Elements, Indices, Points, Shape, as_axis, slab
from slicenn._core.errors import SliceError, about
from slicenn._core.model.edits import is_float
from slicenn._core.partition import REST, Growth, check_name
from slicenn._core.selector import address

VERSION = 3  # the one that is written. Every earlier one is read too
TOKEN_OPTIONS = ("special", "normalized", "lstrip", "rstrip", "single_word")
# diffusers takes any file of one tensor for a textual inversion, with the key as its token. Given
# two, it refuses, and prints the keys. So such a file gets a second tensor, with this key.
NOTICE = "for load_tokens() of slicenn; export_textual_inversion() writes a file for diffusers"
SUMS = 12  # in a fingerprint
_BANDS = 64  # at most, in a fingerprint of formats 1 and 2
_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|F8_E4M3|F8_E5M2|B?F16|F32|F64|C64")
_MOST_ELEMENTS = 2**50

_Length: TypeAlias = Annotated[int, Meta(ge=0, lt=_MOST_ELEMENTS)]
_Finite: TypeAlias = Annotated[float, Meta(gt=-1e100, lt=1e100)]
T = TypeVar("T")


class _EntryFields(Struct, kw_only=True, omit_defaults=True, eq=False):
    """The fields that a `FileEntry` shares with its JSON."""

    paths: Annotated[tuple[str, ...], Meta(min_length=1)]  # one for each owner
    # The shape before any growth.
    base: Annotated[tuple[_Length, ...], Meta(max_length=32)] = msgspec.field(name="shape")
    dtype: str  # the weight's, as safetensors spells it
    # The leaves that have a tensor, and whether each is trainable.
    saved: Annotated[dict[str, bool], Meta(min_length=1)] = msgspec.field(name="trainable")
    axis_order: str | None = msgspec.field(default=None, name="layout")  # such as "OIHW"
    fingerprint: list[Any] | None = None  # of a `rest` that is left out. Formats 1 and 2 have bands
    roles: tuple[str, ...] = ()  # "embedding", "head" or "bias". A tied table has two
    token_axis: int | None = None  # the axis that token ids index
    overlay: bool = False
    own_dtype: tuple[str, ...] = ()  # the regions that keep their dtype when the model is cast
    resized_from: tuple[_Length, ...] | None = None  # its shape in the base model, if not `base`
    optional: bool = False  # it is only a random initialization, so a model may lack it

    def shared_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _EntryFields.__struct_fields__}


class FileEntry(_EntryFields):
    """What a file says of one weight. An unsplit weight has no regions: all of it is `rest`."""

    regions: Mapping[str, Elements]  # cut and grown, as they were made; `rest` is not among them
    growth: tuple[Growth, ...]

    def key(self, name: str) -> str:
        """The key of a leaf's tensor."""
        return address(self.paths[0], name if self.regions else None)


class Token(Struct, omit_defaults=True):
    """A token, with its id when the file was written. An added one has all of `TOKEN_OPTIONS`."""

    id: _Length
    content: Annotated[str, Meta(min_length=1)]
    special: bool | None = None
    normalized: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    single_word: bool | None = None
    parts: tuple[str, ...] | None = None  # of a learned one: the two that its merge joins, or none
    score: _Finite | None = None  # of one that a Unigram tokenizer learned

    @property
    def options(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in TOKEN_OPTIONS}


@dataclass(frozen=True, eq=False)
class Manifest:
    """A file's metadata."""

    weights: tuple[FileEntry, ...]
    buffers: tuple[str, ...] = ()  # their paths, which are also their tensors' keys
    # The base model's other tensors, by their path with `*` for each number. Each group has the
    # count of its members, the count of their elements, and then the numbers of a fingerprint.
    base: dict[str, list[float]] = field(default_factory=dict)
    resized_buffers: tuple[str, ...] = ()  # those of `buffers` that the base has another shape for
    tokens: tuple[Token, ...] | None = None  # None unless `save_tokens` wrote the file
    base_tokens: int | None = None  # with `tokens`: how many ids the base's own tokens take up
    version: int = VERSION
    tensors: Mapping[str, tuple[str, Shape]] = field(default_factory=dict)  # each dtype and shape


class _JsonRegion(Struct, omit_defaults=True):
    """It has `axis` and `added` if it was grown, and otherwise `points` or `block`."""

    name: str
    axis: _Length | None = None
    added: Annotated[int, Meta(gt=0, lt=2**48)] | None = None
    points: str | None = None
    block: list[str | tuple[int, int]] | None = None


class _JsonEntry(_EntryFields):
    regions: list[_JsonRegion]


class _Versioned(Struct):
    version: Annotated[int, Meta(ge=1)]


class _JsonManifest(_Versioned, omit_defaults=True):
    weights: list[_JsonEntry]
    buffers: tuple[str, ...] | None = None
    base: dict[str, list[_Finite]] | None = None
    resized_buffers: tuple[str, ...] = ()
    tokens: tuple[Token, ...] | None = None
    base_tokens: int | None = None
    statistics: tuple[str, ...] = ()  # formats 1 and 2 call the buffers so


def damaged(cause: str) -> SliceError:
    return SliceError(f"the file is damaged: {cause}. Copy or save it again.")


def parse_json(text: str | bytes, kind: type[T], newest: int | None = None) -> T:
    """Parse JSON and check its types, after checking that its version is not above `newest`."""
    try:
        body = json.loads(text)  # msgspec's own parser refuses `Infinity`, which some configs have
    except (ValueError, RecursionError) as error:
        raise damaged(f"its metadata is not JSON ({error})") from error
    if newest is not None and (version := _typed(body, _Versioned).version) > newest:
        raise SliceError(
            f"it has format version {version}, and this slicenn reads up to {newest}. Upgrade "
            "slicenn."
        )
    return _typed(body, kind)


def encode(manifest: Manifest) -> tuple[str, dict[str, NDArray[np.integer]]]:
    """The manifest as JSON, and the regions' positions, as tensors that the JSON names."""
    indices: dict[str, NDArray[np.integer]] = {}

    def store(key: str, positions: Indices) -> str:
        indices[key] = positions.astype(np.int32 if positions.max() < 2**31 else np.int64)
        return key

    def region(entry: FileEntry, name: str) -> _JsonRegion:
        elements, key = entry.regions[name], entry.key(name)
        if isinstance(elements, Points):
            return _JsonRegion(name, points=store(f"{key}/points", elements.flat))
        block: list[str | tuple[int, int]] = [
            (axis.start, axis.stop) if isinstance(axis, range) else store(f"{key}/axis{d}", axis)
            for d, axis in enumerate(elements.axes)
        ]
        return _JsonRegion(name, block=block)

    fields = {name: v for name, v in vars(manifest).items() if name not in ("weights", "tensors")}
    body = _JsonManifest(weights=[], **fields)
    for entry in manifest.weights:
        grown = {growth.name: _JsonRegion(*growth) for growth in entry.growth}
        regions = [grown.get(name) or region(entry, name) for name in entry.regions]
        body.weights.append(_JsonEntry(regions, **entry.shared_fields()))
    return json.dumps(msgspec.to_builtins(body), separators=(",", ":")), indices


def decode(text: str, file: safe_open) -> Manifest:
    """The manifest of an open safetensors file, from its JSON."""
    body = parse_json(text, _JsonManifest, VERSION)
    decoder, entries = _Decoder(file, body.version), []
    for entry in body.weights:
        with about(entry.paths[0]):
            entries.append(decoder.entry(entry))
    buffers = body.buffers or body.statistics
    for key in buffers:
        decoder.claim(key)
    _require(not decoder.unclaimed, f"nothing describes {min(decoder.unclaimed, default='')!r}")
    _require(body.base is not None or body.version < 3, "it does not describe its base")
    for group in (body.base or {}).values():
        _check_fingerprint(group, counts=4)
    _check_tokens(body.tokens or ())
    others = body.resized_buffers, body.tokens, body.base_tokens, body.version
    return Manifest(tuple(entries), buffers, body.base or {}, *others, decoder.tensors)


class _Decoder:
    """Checks what types cannot say: that the fields agree with each other and with the tensors."""

    def __init__(self, file: safe_open, version: int) -> None:
        self.file, self.version = file, version
        views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        self.tensors = {key: (v.get_dtype(), tuple(v.get_shape())) for key, v in views.items()}
        self.unclaimed = set(self.tensors) - {NOTICE}

    def claim(self, key: str) -> tuple[str, Shape]:
        """Note that the metadata describes this tensor, which it must do exactly once."""
        _require(key in self.unclaimed, f"tensor {key!r} is missing, or is described twice")
        self.unclaimed.remove(key)
        dtype, shape = self.tensors[key]
        _require(_DTYPES.fullmatch(dtype), f"tensor {key!r} is {dtype}, which slicenn never writes")
        return dtype, shape

    def entry(self, listed: _JsonEntry) -> FileEntry:
        _check_axes(listed)
        regions, growth = self.regions(listed.regions, listed.base)
        entry = FileEntry(regions, growth, **listed.shared_fields())
        if entry.fingerprint is not None:
            _require(regions, "it has a fingerprint but no regions")
            if self.version >= 3:
                _check_fingerprint(_typed(entry.fingerprint, list[_Finite]), counts=2)
            else:
                bands = _typed(entry.fingerprint, list[tuple[_Finite, _Finite, _Finite]])
                _require(len(bands) == min(_BANDS, entry.base[0]), "a band is missing")
        for name, trainable in entry.saved.items():
            _require(name == REST or name in regions, f"it has no region {name!r}")
            dtype, shape = self.claim(entry.key(name))
            _require(is_float(dtype) == is_float(entry.dtype), f"{name!r} is {dtype}")
            _require(is_float(dtype) or not (trainable or regions), f"{name!r} is {dtype}")
            # A split weight's `rest` waits for the load's plan, since its shape takes memory.
            if name != REST or not regions:
                claimed = entry.base if name == REST else regions[name].shape
                _require(shape == claimed, f"{name!r} should have shape {claimed}, not {shape}")
        return entry

    def regions(
        self, listed: list[_JsonRegion], base: Shape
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


def _typed(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise damaged(f"its metadata is wrong ({error})") from error


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise damaged(cause)


def _check_axes(entry: _JsonEntry) -> None:
    order, axes = entry.axis_order, len(entry.base)
    _require(math.prod(entry.base) < _MOST_ELEMENTS, "its shape is absurd")
    _require(order is None or len(set(order)) == len(order) == axes, "its axis order is wrong")
    _require(entry.token_axis in (None, *range(axes)), "its token axis is wrong")
    _require(not entry.roles or entry.token_axis is not None, "it has no token axis")
    if entry.resized_from is not None:
        _require(len(entry.resized_from) == axes, "its first shape has other axes")
        _require(REST in entry.saved, "it was resized, but its values are missing")


def _check_fingerprint(numbers: list[float], counts: int) -> None:
    """Before the sums come so many numbers that cannot be negative."""
    _require(len(numbers) == counts + SUMS and min(numbers[:counts]) >= 0, "a fingerprint is wrong")


def _check_tokens(tokens: tuple[Token, ...]) -> None:
    for token in tokens:
        is_complete = token.parts is not None or None not in token.options.values()
        _require(is_complete, "an added token lacks an option")
        _require(len(token.parts or ()) in (0, 2), "a merge does not join two tokens")
    ids, contents = {token.id for token in tokens}, {token.content for token in tokens}
    _require(len(ids) == len(contents) == len(tokens), "it lists a token twice")
