"""Loading several files at once, each with a strength: `base + sum(strength * (saved - base))`."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slicenn._core.elements import Block, Elements, cover, flat_places
from slicenn._core.errors import SliceError, about, warn
from slicenn._core.files import encoding, fingerprint, load_plan
from slicenn._core.files.encoding import File
from slicenn._core.files.load_plan import Paths
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model import base
from slicenn._core.model.editor import Editor, LeafWrite
from slicenn._core.model.edits import (
    TargetRegion,
    WeightEdit,
    WeightInfo,
    apply_edits,
    check_edits,
    describe,
    steps_to,
)
from slicenn._core.model.weight import HostArray, Values, W
from slicenn._core.partition import REST


class _Source(NamedTuple):
    """What one file holds for one weight."""

    strength: float
    manifest: Manifest
    entry: FileEntry
    tensors: Mapping[str, Values]


class _Piece(NamedTuple):
    """One saved leaf, with its axes in the model's order."""

    strength: float
    elements: Elements
    values: HostArray
    trainable: bool


def load_mixture(
    editor: Editor[W], files: Sequence[tuple[File, float]], paths: Paths, check_base: bool
) -> None:
    if not files or not all(isinstance(s, numbers.Real) and math.isfinite(s) for _, s in files):
        raise SliceError("give each file a finite strength, as in {'a.safetensors': 0.5}.")
    infos = list(map(describe, editor.index.weights))
    sources: dict[WeightInfo[W], list[_Source]] = {}
    combined: dict[str, Values] = {}
    buffers: dict[W, str] = {}
    checks = []
    for file, strength in files:
        manifest = encoding.read(file)
        pairs = load_plan.pair_entries(manifest, infos, paths)
        tensors = editor.read_tensors(os.fspath(file))
        checks.append((manifest, pairs))
        for entry, info in pairs:
            sources.setdefault(info, []).append(_Source(float(strength), manifest, entry, tensors))
        for buffer, key in load_plan.pair_buffers(manifest, editor.index.buffers, paths).items():
            buffers[buffer], combined[buffer.path] = buffer.path, tensors[key]
    edits = []
    for info, weight_sources in sources.items():
        with about(info.paths[0]):
            edits.append(_plan(editor, info, weight_sources, combined))
    check_edits(editor, edits)
    if check_base:
        for manifest, pairs in checks:
            fingerprint.check_base(editor.index, manifest, pairs, paths)
    apply_edits(editor, edits, combined, buffers)
    editor.follow_sizes({edit.info.weight: edit.info.shape for edit in edits})


def _plan(
    editor: Editor[W], info: WeightInfo[W], sources: Sequence[_Source], tensors: dict[str, Values]
) -> WeightEdit:
    """The edit of one weight. The values that it writes are added to `tensors`."""
    pieces: dict[str, list[_Piece]] = {}
    grown, dtypes = set[str](), dict[str, str]()
    for strength, manifest, entry, saved in sources:
        order = load_plan.checked_permutation(entry, info)
        grown.update(growth.name for growth in entry.growth)
        if REST in entry.saved and (info.split or any(s.entry.regions for s in sources)):
            raise SliceError(
                "a file holds its 'rest', which cannot be combined with regions. Save the regions "
                "alone, or load that file by itself."
            )
        regions = load_plan.regions_to_make(entry, info, order)
        for name in filter(entry.saved.__contains__, (REST, *regions)):
            _, elements, pick = TargetRegion(name, Block.whole(info.shape))
            if name != REST:
                _, elements, pick = load_plan.at_saved_position(entry, name, order)
                if dtype := load_plan.region_dtype(manifest, entry, name, info):
                    dtypes[name] = dtype
            values = editor.to_numpy(saved[entry.key(name)])
            values = (values.transpose(order) if isinstance(elements, Block) else values)[pick]
            piece = _Piece(strength, elements, values, entry.saved[name])
            pieces.setdefault(name, []).append(piece)
    united = {name: _union(info, name, parts, name in grown) for name, parts in pieces.items()}
    start = info.partition.as_overlay(any(source.entry.overlay for source in sources))
    steps = steps_to(start, {name: elements for name, elements in united.items() if name != REST})
    writes = []
    for name, parts in pieces.items():
        key, total = f"{info.paths[0]}:{name}", parts[-1].values
        if name not in grown:
            total = _weighted_sum(editor, info, name, united[name], parts)
        tensors[key] = editor.from_numpy(total)
        trainable = any(piece.trainable for piece in parts)
        writes.append(LeafWrite(name, key, trainable, tuple(range(total.ndim))))
    return WeightEdit(info, steps, writes, dtypes, widen=True)


def _union(info: WeightInfo[W], name: str, pieces: Sequence[_Piece], grown: bool) -> Elements:
    """The elements that any of the files has in its region `name`."""
    if all(piece.elements == pieces[0].elements for piece in pieces):
        if grown and any(not np.array_equal(p.values, pieces[0].values) for p in pieces):
            warn(
                f"{info.paths[0]}: several files hold the grown region {name!r}, which has no "
                "base to combine them over. The last file's values are loaded."
            )
        return pieces[0].elements
    if grown:
        raise SliceError(f"the files grew it differently as {name!r}. Load them one by one.")
    return cover(info.shape, [piece.elements for piece in pieces])[0].elements()


def _weighted_sum(
    editor: Editor[W], info: WeightInfo[W], name: str, elements: Elements, pieces: Sequence[_Piece]
) -> HostArray:
    """`base + sum(strength * (saved - base))`, as the leaf of `elements`."""
    start = editor.to_numpy(_base_values(editor, info.weight, name, elements))
    start = start.astype(np.result_type(start, np.float64)).ravel()
    total, places = start.copy(), flat_places(elements, info.shape).ravel()
    ascending = np.argsort(places)
    for strength, piece_elements, values, _ in pieces:
        wanted = flat_places(piece_elements, info.shape).ravel()
        inside = ascending[np.searchsorted(places, wanted, sorter=ascending)]
        total[inside] += strength * (values.ravel() - start[inside])
    return total.reshape(elements.shape)


def _base_values(editor: Editor[W], weight: W, name: str, elements: Elements) -> Values | HostArray:
    """The base model's values for a leaf."""
    if name != REST and weight.split is not None and name in weight.partition.elements:
        return weight.initial_values(name)
    if name == REST and (copy := base.copy_of(weight)) is not None:
        return copy
    if name == REST and base.changed(editor.index, [weight]):
        raise SliceError("it has changed, so its base is lost. Load into a fresh model.")
    return editor.to_numpy(editor.values(weight))[elements.key()]
