"""How a file identifies its base model, up to rounding or quantization.

A fingerprint takes some hundreds of elements, spread over a tensor, and adds them up in twelve sums
with pseudo-random signs. The distance between two tensors' sums then estimates the distance between
the tensors. Files hold these numbers, so the recipe must never change.

A weight that has regions in the file has its own fingerprint, of all that lies outside them. The
base's other tensors share one for each group of like paths, so the whole takes a kilobyte or two
however deep the model is.

The recipe: `mix(x)` is output number `x` of SplitMix64 from seed 0, and `sign(x)` is -1 if its top
bit is set, else 1. Of `n` elements, `c = min(n, 768)` are samples. Sample `j` is element
`(j * n + mix(j + 1) % n) // c` in row-major order, and goes into sum `j // ceil(c / 12)` with
`sign(j + 2**32)`. NaN counts as zero, a complex element as the sum of its parts, and any element is
clipped to 60,000 either way. In a group, a layer's axes are read in the order `OIDHW`, members are
counted in the order of the numbers in their paths, and member `m` adds its sum `k` with
`sign(12 * m + k + 2**33)`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slicenn._core.axes import Order, permuted, transposition
from slicenn._core.elements import (
    Block,
    Elements,
    Indices,
    Mask,
    Shape,
    as_indices,
    mix,
    random_signs,
)
from slicenn._core.errors import SliceError
from slicenn._core.files.load_plan import Pair, Paths, map_path
from slicenn._core.files.manifest import SUMS, FileEntry, Manifest
from slicenn._core.model import base
from slicenn._core.model.edits import WeightInfo
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import W, Weight, dtype_name
from slicenn._core.partition import REST
from slicenn._migrations import band_fingerprint

_REMEDY = "Load onto that base, or pass check_base=False."
_MAX_GROUPS = 16
_MAX_SAMPLES = 64 * SUMS  # of one tensor
# The relative distance that is allowed, by the fewest bits that either side stores a value in.
_TOLERANCES = {16: 0.01, 5: 0.15, 4: 0.4, 0: 0.9}
_FLOAT16_STEP, _FLOAT8_STEP = 2.0**-23, 2.0**-10  # what each may lose of a value, however small

Sums = NDArray[np.float64]  # the twelve signed sums, then the sum of squares. NaN where unknown


class Samples(NamedTuple):
    """Which elements of a tensor go into each sum. Each array has one row for each sum."""

    positions: tuple[Indices, ...]  # for each axis
    signs: NDArray[np.float32]  # zero for an element that does not count

    def transposed(self, order: Order) -> Samples:
        """The same elements of a tensor whose axes are in another order."""
        return self._replace(positions=permuted(self.positions, order))

    def within(self, regions: Sequence[Elements]) -> Mask:
        """Which of the samples lie in any of `regions`."""
        inside = np.zeros(self.signs.shape, bool)
        for elements in regions:
            inside |= _inside(self.positions, elements)
        return inside

    def without(self, dropped: Mask) -> Samples:
        if not dropped.any():
            return self
        positions = tuple(np.where(dropped, 0, axis) for axis in self.positions)
        return Samples(positions, np.where(dropped, np.float32(0), self.signs))


@functools.lru_cache(64)
def samples_for(shape: Shape) -> Samples:
    """All elements of a small tensor, or one from each of 768 equal stretches of a large one."""
    size = math.prod(shape)
    count = min(size, _MAX_SAMPLES)
    numbers, width = np.arange(count), -(-count // SUMS)
    offsets = (mix(numbers + 1) % np.uint64(size)).astype(np.int64)
    flat, signs = np.zeros(SUMS * width, np.int64), np.zeros(SUMS * width, np.float32)
    flat[:count], signs[:count] = (numbers * size + offsets) // count, random_signs(numbers + 2**32)
    positions = np.unravel_index(flat.reshape(SUMS, width), shape) if shape else ()
    return Samples(tuple(map(np.ascontiguousarray, positions)), signs.reshape(SUMS, width))


def combined(members: Sequence[Sums]) -> Sums:
    """The sums of several tensors together. Each gets other signs, so equal ones don't cancel."""
    stacked = np.array(members, np.float64)
    signs = random_signs(np.arange(len(members) * SUMS) + 2**33).reshape(-1, SUMS)
    return np.append((stacked[:, :SUMS] * signs).sum(0), stacked[:, SUMS].sum())


def fingerprint(sums: Sums, bits: int) -> list[float]:
    """The bits that each value is stored in, the norm, and the sums in thousandths of the norm."""
    norm = float(f"{math.sqrt(sums[SUMS]):.5g}")
    return [bits, norm, *(round(1000 * x / norm) if norm else 0 for x in sums[:SUMS])]


def matches(expected: list[float], sums: Sums, bits: int, samples: float) -> bool:
    """Whether `sums` of so many samples could come from `expected`'s values, in `bits` bits."""
    saved_bits, norm, *saved_sums = expected
    fewest = min(bits, saved_bits)
    tolerance = next(value for least, value in _TOLERANCES.items() if fewest >= least)
    floor = _FLOAT8_STEP if 8 in (bits, saved_bits) else _FLOAT16_STEP
    limit = tolerance * norm + floor * math.sqrt(samples)
    gaps = sums[:SUMS] - np.array(saved_sums) * norm / 1000
    # A norm that is unknown is NaN, which exceeds nothing.
    return not (math.sqrt(np.nansum(gaps**2)) > limit or abs(math.sqrt(sums[SUMS]) - norm) > limit)


def _inside(positions: tuple[Indices, ...], elements: Elements) -> Mask:
    if isinstance(elements, Block):
        pairs = zip(positions, elements.axes, strict=True)
        return np.all(
            [np.isin(coordinates, as_indices(axis)) for coordinates, axis in pairs], axis=0
        )
    framed = np.all(
        [coordinates < size for coordinates, size in zip(positions, elements.frame, strict=True)], 0
    )
    flat = np.ravel_multi_index(positions, elements.frame, mode="clip")
    nearest = np.searchsorted(elements.flat, flat).clip(max=elements.size - 1)
    return framed & (elements.flat[nearest] == flat)


def add_fingerprints(index: ModelIndex[W], entries: Mapping[W, FileEntry]) -> None:
    """Give each entry a fingerprint of its `rest`, if the file leaves that out."""
    weights = [w for w, entry in entries.items() if REST not in entry.saved and w.has_rest]
    measured = _measure(index, [(weight, _outside_regions(entries[weight])) for weight in weights])
    for weight, sums in zip(weights, measured, strict=True):
        entries[weight].fingerprint = fingerprint(sums, weight.bits)


def base_groups(
    index: ModelIndex[W], in_file: Collection[W], not_in_base: Collection[W]
) -> dict[str, list[float]]:
    """The largest groups of the tensors that the file leaves out.

    A group is skipped if one of its members is in `not_in_base`, such as a new, random head.
    """
    groups = _grouped(
        (index.stock_path(t.path), t) for t in _base_tensors(index) if t not in in_file
    )
    usable = {
        name: members
        for name, members in groups.items()
        if all(_is_readable(t) and t not in not_in_base for t in members)
    }
    sizes = {name: _element_count(members) for name, members in usable.items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_MAX_GROUPS]
    result = {}
    for name, sums in _group_sums(index, {name: usable[name] for name in largest}).items():
        bits = min(t.bits for t in usable[name])
        result[name] = [len(usable[name]), sizes[name], *fingerprint(sums, bits)]
    return result


def check_base(
    index: ModelIndex[W], manifest: Manifest, pairs: Sequence[Pair], paths: Paths
) -> None:
    """Raise unless the model is the file's base. `pairs` say where the file's entries load."""
    if manifest.version >= 3:
        _check_rests(index, pairs)
        _check_groups(index, manifest, pairs, paths)
        return
    for entry, info in pairs:
        if not band_fingerprint.fits(index, entry, info.weight, _unknown_regions(info.weight)):
            raise _wrong_base(info)


def _check_rests(index: ModelIndex[W], pairs: Sequence[Pair]) -> None:
    """Raise if a split weight differs, outside its saved regions, from the file's base."""
    checks = []
    for entry, info in pairs:
        weight, shape = info.weight, info.weight.base_shape
        if entry.fingerprint is not None and weight.has_rest:
            order = transposition(entry.axis_order, info.axis_order, len(shape))
            samples = _outside_regions(entry).transposed(order)
            unknown = samples.within(_unknown_regions(weight))
            for positions, size in zip(samples.positions, shape, strict=True):
                unknown |= positions >= size
            spoiled = (unknown & (samples.signs != 0)).any(1)
            checks.append((entry.fingerprint, info, samples.without(unknown), spoiled))
    measured = _measure(index, [(info.weight, samples) for _, info, samples, _ in checks])
    for (expected, info, _, spoiled), sums in zip(checks, measured, strict=True):
        sums[np.append(spoiled, spoiled.any())] = np.nan
        if not matches(expected, sums, info.weight.bits, min(math.prod(info.shape), _MAX_SAMPLES)):
            raise _wrong_base(info)


def _check_groups(
    index: ModelIndex[W], manifest: Manifest, pairs: Sequence[Pair], paths: Paths
) -> None:
    """Raise if the tensors that the file leaves out differ from those of the file's base."""
    renamed = paths or _prefixes(pairs)
    back = {model_path: saved for saved, model_path in renamed.items()}
    in_file = {path for entry in manifest.weights for path in entry.paths} | {*manifest.buffers}
    named = []
    for tensor in _base_tensors(index):
        model_paths = map(index.stock_path, tensor.paths)
        saved = [
            path
            for model_path in model_paths
            if map_path(path := map_path(model_path, back), renamed) == model_path
        ]
        known = [path for path in saved if _group_name(path) in manifest.base]
        if known and in_file.isdisjoint(saved):
            named.append((known[0], tensor))
    groups = _grouped(named)
    counts = {name: int(manifest.base[name][0]) for name in groups}
    repeated = [name for name in groups if counts[name] > 1]
    # Something may wrap or replace some layers of a group, so one group's count proves nothing.
    if repeated and not paths and all(len(groups[name]) != counts[name] for name in repeated):
        raise SliceError(
            f"{repeated[0]}: the model has {len(groups[repeated[0]])} of these, and the base that "
            f"the file was trained on has {counts[repeated[0]]}. {_REMEDY}"
        )
    comparable = {
        name: members
        for name, members in groups.items()
        if len(members) == counts[name]
        if all(_is_readable(t) and base.comes_from_checkpoint(index, t) for t in members)
        # A single tensor may have been resized.
        if counts[name] > 1 or _element_count(members) == manifest.base[name][1]
    }
    for name, sums in _group_sums(index, comparable).items():
        members, (count, elements, *expected) = comparable[name], manifest.base[name]
        bits, samples = min(t.bits for t in members), min(elements, count * _MAX_SAMPLES)
        # What training or another file has changed here says nothing of the base.
        if not matches(expected, sums, bits, samples) and not base.changed(index, members):
            raise SliceError(
                f"{name}: its values differ from those of the base that the file was trained on. "
                f"{_REMEDY}"
            )


def _prefixes(pairs: Sequence[Pair]) -> dict[str, str]:
    """The saved prefix to the model's, if another model class puts the embedding elsewhere."""
    for entry, info in pairs:
        saved, current = entry.paths[0].split("."), info.paths[0].split(".")
        if "embedding" in entry.roles and set(entry.paths).isdisjoint(info.paths):
            while saved and current and saved[-1] == current[-1]:
                del saved[-1], current[-1]
            return {".".join(saved): ".".join(current)}
    return {}


def _base_tensors(index: ModelIndex[W]) -> list[W]:
    """The float tensors that identify the base: not adapters, nor a quantizer's scales."""
    return [
        tensor
        for tensor in index.tensors
        if dtype_name(tensor.dtype).startswith(("float", "bfloat", "complex"))
        if not index.is_adapter(tensor)
        and (tensor.packed or not index.is_part_of_quantized(tensor))
    ]


def _group_name(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def _grouped(named: Iterable[tuple[str, W]]) -> dict[str, list[W]]:
    """Tensors by the group of their paths, each group in the order of the numbers in them."""
    groups: dict[str, list[W]] = {}
    ordered = sorted(named, key=lambda item: [int(p) for p in item[0].split(".") if p.isdecimal()])
    for path, tensor in ordered:
        groups.setdefault(_group_name(path), []).append(tensor)
    return groups


def _element_count(members: Iterable[Weight]) -> int:
    return sum(math.prod(tensor.base_shape) for tensor in members)


def _is_readable(tensor: Weight) -> bool:
    """Whether all of a tensor's base values are at hand."""
    known = tensor.has_values and tensor.has_rest and not _unknown_regions(tensor)
    return known and tensor.size > 0


def _unknown_regions(weight: Weight) -> list[Elements]:
    """The regions cut from the weight whose initial values are not known."""
    if weight.split is None:
        return []
    partition = weight.partition
    return [
        partition.elements[name]
        for name in partition.carved_names
        if not (partition.is_overlay or weight.has_initial_values(name))
    ]


def _outside_regions(entry: FileEntry) -> Samples:
    samples, grown = samples_for(entry.base), {growth.name for growth in entry.growth}
    return samples.without(samples.within([e for n, e in entry.regions.items() if n not in grown]))


def _group_sums(index: ModelIndex[W], groups: Mapping[str, Sequence[W]]) -> dict[str, Sums]:
    def samples(tensor: W) -> Samples:
        """Both back ends must sample the same elements, so outputs come first and then inputs."""
        shape, layout = tensor.base_shape, tensor.own_axis_order
        common = layout and "".join(sorted(layout, key="OIDHW".find))
        common_shape = permuted(shape, transposition(layout, common, len(shape)))
        return samples_for(common_shape).transposed(transposition(common, layout, len(shape)))

    sums = iter(_measure(index, [(t, samples(t)) for members in groups.values() for t in members]))
    return {name: combined([next(sums) for _ in members]) for name, members in groups.items()}


def _measure(index: ModelIndex[W], wanted: Iterable[tuple[W, Samples]]) -> list[Sums]:
    measurer = index.measurer
    results = [
        measurer.signed_sums(base.base_values(measurer, t), *samples) for t, samples in wanted
    ]
    return [sums.astype(np.float64).reshape(SUMS + 1) for sums in measurer.fetch(results)]


def _wrong_base(info: WeightInfo[W]) -> SliceError:
    return SliceError(
        f"{info.paths[0]}: its values outside the saved regions differ from those of the base that "
        f"the file was trained on. {_REMEDY}"
    )
