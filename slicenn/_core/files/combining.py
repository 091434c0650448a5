"""Loading several files at once, each with a strength: `base + sum(strength * (saved - base))`."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import Block, Elements, flat_places
from slicenn._core.errors import SliceError, about
from slicenn._core.files import container, loading, manifest, transfer
from slicenn._core.files.loading import LeafWrite, Paths, WeightEdit, WeightInfo
from slicenn._core.files.manifest import File, FileEntry, FileOrStream, Manifest
from slicenn._core.grid import cover
from slicenn._core.model.weights import Values, W
from slicenn._core.partition import REST
from slicenn._core.steps import steps_to

# One file, or several with their strengths. A mapping's key type is invariant.
Files = FileOrStream | Mapping[str, float] | Mapping[Path, float] | Mapping[FileOrStream, float]


class _Source(NamedTuple):
    """What one file holds for one weight."""

    strength: float
    contents: Manifest
    entry: FileEntry
    tensors: Mapping[str, Values]


class _Piece(NamedTuple):
    """One saved leaf, with its axes in the model's order."""

    strength: float
    elements: Elements
    values: NDArray[Any]
    trainable: bool


def load_regions(store: transfer.Store[W], given: Files, paths: Paths, check_base: bool) -> None:
    with ExitStack() as stack:

        def as_path(file: Any) -> File:
            if container.is_stream(file, "read"):
                return stack.enter_context(container.spooled(file, "read"))
            return manifest.located(file)

        if isinstance(given, Mapping):
            _combine(store, [(as_path(f), s) for f, s in given.items()], paths, check_base)
        else:
            transfer.load_regions(store, as_path(given), paths, check_base)


def _combine(
    store: transfer.Store[W], files: Sequence[tuple[File, float]], paths: Paths, check_base: bool
) -> None:
    if not files or not all(isinstance(s, numbers.Real) and math.isfinite(s) for _, s in files):
        raise SliceError("give each file a finite strength, as in {'a.safetensors': 0.5}.")
    infos, kept = list(map(loading.describe, store.index.weights)), store.statistics()
    shapes = {path: tuple(array.shape) for path, (_, array) in kept.items()}
    sources: dict[WeightInfo[W], list[_Source]] = {}
    statistics: dict[str, Values] = {}
    for each, strength in files:
        found = manifest.read(each)
        pairs, tensors = loading.paired(found, infos, paths), store.read(each, found)
        for entry, info in pairs:
            sources.setdefault(info, []).append(_Source(float(strength), found, entry, tensors))
        keys = loading.plan_statistics(found, shapes, paths)
        statistics |= {path: tensors[key] for path, key in keys.items()}
    edits, combined = [], dict[str, Values]()
    for info, found_in in sources.items():
        with about(info.paths[0]):
            edits.append(_plan(store, info, found_in, check_base, combined))
    transfer.check_edits(store, edits)
    transfer.apply_edits(store, edits, combined)
    for path, values in statistics.items():
        store.set_statistic(kept[path][0], path.rpartition(".")[2], values)
    store.follow_sizes({edit.info.weight: edit.info.shape for edit in edits})


def _plan(
    store: transfer.Store[W],
    info: WeightInfo[W],
    sources: Sequence[_Source],
    check_base: bool,
    tensors: dict[str, Values],
) -> WeightEdit:
    """The load of one weight. What its fills read is added to `tensors`."""
    pieces: dict[str, list[_Piece]] = {}
    grown, dtypes = set[str](), dict[str, str]()
    for strength, contents, entry, saved in sources:
        order = loading.fitting_order(entry, info)
        if check_base:
            loading.check_same_base(contents, entry, info)
        grown.update(growth.name for growth in entry.growth)
        for name in (n for n in (REST, *loading.needed(entry, info, order)) if n in entry.saved):
            whole = loading.TargetRegion(name, Block.whole(info.shape))
            _, elements, pick = whole if name == REST else loading.in_place(entry, name, order)
            if name != REST:
                dtypes |= loading.wide_dtype(contents, entry, name, info, name)
            values = store.to_numpy(saved[entry.key(name)])
            values = (values.transpose(order) if isinstance(elements, Block) else values)[pick]
            pieces.setdefault(name, []).append(
                _Piece(strength, elements, values, entry.saved[name])
            )
    if REST in pieces and (info.split or any(source.entry.regions for source in sources)):
        raise SliceError(
            "a file holds its 'rest', which cannot be combined with regions. Save the regions "
            "alone, or load that file by itself."
        )
    united = {name: _united(info, name, found, name in grown) for name, found in pieces.items()}
    start = info.partition.as_overlay(any(source.entry.overlay for source in sources))
    steps = steps_to(start, {name: elements for name, elements in united.items() if name != REST})
    writes = []
    for name, found in pieces.items():
        key, elements = f"{info.paths[0]}:{name}", united[name]
        total = found[-1].values if name in grown else _sum(store, info, name, elements, found)
        tensors[key] = store.from_numpy(total)
        writes.append(
            LeafWrite(name, key, any(p.trainable for p in found), tuple(range(total.ndim)))
        )
    return WeightEdit(info, steps, writes, dtypes)


def _united(info: WeightInfo[W], name: str, pieces: Sequence[_Piece], grown: bool) -> Elements:
    if all(piece.elements == pieces[0].elements for piece in pieces):
        if grown and any(not np.array_equal(p.values, pieces[0].values) for p in pieces):
            warnings.warn(
                f"{info.paths[0]}: several files hold the grown region {name!r}, which has no "
                "base to combine them over. The last file's values are loaded.",
                stacklevel=2,
            )
        return pieces[0].elements
    if grown:
        raise SliceError(f"the files grew it differently as {name!r}. Load them one by one.")
    return cover(info.shape, [piece.elements for piece in pieces])[0].elements()


def _sum(
    store: transfer.Store[W],
    info: WeightInfo[W],
    name: str,
    elements: Elements,
    pieces: Sequence[_Piece],
) -> NDArray[Any]:
    weight = info.weight
    if name != REST and name in info.partition.elements:
        base = store.to_numpy(weight.initial_values(name))
    elif name == REST and weight.rest_changed():
        raise SliceError("it has changed, so its base is lost. Load into a fresh model.")
    else:
        base = store.to_numpy(store.values(weight))[elements.key()]
    base = base.astype(np.result_type(base, np.float64)).ravel()
    total, places = base.copy(), flat_places(elements, info.shape).ravel()
    ascending = np.argsort(places)
    for strength, own, values, _ in pieces:
        wanted = flat_places(own, info.shape).ravel()
        inside = ascending[np.searchsorted(places, wanted, sorter=ascending)]
        total[inside] += strength * (values.ravel() - base[inside])
    return total.reshape(elements.shape)
