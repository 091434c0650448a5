"""Planning a load: which weight each entry of a file goes into, and the edit that it needs.

Nothing here changes a model. `edits.apply_edits` carries the plans out.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slicenn._core.axes import Order, permuted, permuted_elements, permuted_partition, transposition
from slicenn._core.elements import ArrayKey, Block, Indices, Shape, as_axis, as_indices
from slicenn._core.errors import SliceError, about, suggest
from slicenn._core.files.manifest import FileEntry, Manifest, damaged
from slicenn._core.model.editor import LeafWrite
from slicenn._core.model.edits import (
    REGION_BITS,
    TargetRegion,
    WeightEdit,
    WeightInfo,
    fits,
    is_float,
    steps_to,
)
from slicenn._core.model.weight import W
from slicenn._core.partition import REST, Partition
from slicenn._core.region import Resolved
from slicenn._core.selector import join

Paths = Mapping[str, str] | None  # saved paths to the model's, as `load_regions` takes them
Pair = tuple[FileEntry, WeightInfo[Any]]  # an entry of a file, and a weight that it loads into


class LoadPlan(NamedTuple):
    """Where a file's entries go, and the edits that put them there."""

    pairs: list[Pair]
    edits: list[WeightEdit]  # one for each pair, and then any for weights that the file lacks

    @property
    def adds_token_rows(self) -> bool:
        """Whether the load makes new regions in a token table."""
        planned = zip(self.pairs, self.edits, strict=False)
        return any(entry.roles and edit.steps for (entry, _), edit in planned)


def plan_load(manifest: Manifest, model: Sequence[WeightInfo[W]], paths: Paths = None) -> LoadPlan:
    """Check the file's paths, shapes and regions against the model, and plan each weight's edit."""
    pairs = pair_entries(manifest, model, paths)
    return LoadPlan(pairs, [plan_weight(manifest, entry, info) for entry, info in pairs])


def plan_weight(manifest: Manifest, entry: FileEntry, info: WeightInfo[W]) -> WeightEdit:
    """The edit of one weight whose regions keep the positions that they had in the file."""
    with about(info.paths[0]):
        sized = with_saved_shape(entry, info)
        order = checked_permutation(entry, sized)
        if not entry.regions and info.split is None:
            if permuted(entry.base, order) != sized.shape:
                raise wrong_shape(permuted(entry.base, order), info.shape)
            write = LeafWrite(REST, entry.key(REST), entry.saved[REST], order)
            return WeightEdit(info, [], [write], {}, None if sized is info else sized.shape)
        targets = {
            name: at_saved_position(entry, name, order)
            for name in regions_to_make(entry, sized, order)
        }
        return plan_regions(manifest, entry, info, targets)


def with_saved_shape(entry: FileEntry, info: WeightInfo[W]) -> WeightInfo[W]:
    """The weight with the file's shape, if the saved one was resized from the shape that it has.

    That happens when growth is merged. Otherwise this returns `info` itself.
    """
    order = axis_permutation(entry, info)
    if info.split or not entry.resized_from or permuted(entry.resized_from, order) != info.shape:
        return info
    return replace(info, shape=permuted(entry.base, order))


def checked_permutation(entry: FileEntry, info: WeightInfo[W]) -> Order:
    """The transposition from the file's axes to the model's. It raises unless the shapes fit.

    The model's weight may have grown already, by the file's entries or by others.
    """
    order = axis_permutation(entry, info)
    base, model_base = permuted(entry.base, order), info.split.base if info.split else info.shape
    ends = list(base)
    for _, axis, added in entry.growth:
        ends[order.index(axis)] += added
    if any(b > s or o > e for b, s, o, e in zip(base, info.shape, model_base, ends, strict=True)):
        raise wrong_shape(permuted(entry.resized_from or entry.base, order), info.shape)
    return order


def axis_permutation(entry: FileEntry, info: WeightInfo[W]) -> Order:
    """The transposition from the file's axes to the model's. Raises for another rank or kind."""
    if len(entry.base) != len(info.shape):
        raise wrong_shape(entry.base, info.shape)
    if is_float(entry.dtype) != is_float(info.dtype):
        raise SliceError(
            f"it is {info.dtype}, and {entry.dtype} in the file. Load before quantizing."
        )
    return transposition(entry.axis_order, info.axis_order, len(info.shape))


def at_saved_position(entry: FileEntry, name: str, order: Order) -> TargetRegion:
    """A saved region at its own position, in a weight whose axes are transposed by `order`."""
    elements, picks = permuted_elements(entry.regions[name], order)
    return TargetRegion(name, elements, () if picks is None else (picks,))


def plan_regions(
    manifest: Manifest,
    entry: FileEntry,
    info: WeightInfo[W],
    targets: Mapping[str, TargetRegion],
    token_rows: Collection[int] = (),
) -> WeightEdit:
    """The edit of one weight, with its regions named and positioned as in `targets`.

    The caller has checked that the entry's base fits in the model's shape. `token_rows` are the ids
    of added tokens, whose rows a saved `rest` leaves alone.
    """
    order, sized = axis_permutation(entry, info), with_saved_shape(entry, info)
    saved = _saved_base(manifest, entry)
    start = sized.partition.as_overlay(entry.overlay)
    steps = steps_to(start, {name: target.elements for name, target in targets.items()})
    writes, dtypes = [], dict[str, str]()
    for name, (source, elements, pick) in targets.items():
        if source is None:
            writes.append(LeafWrite(name, None, True))
        elif source in entry.saved:
            axes = order if isinstance(elements, Block) else (0,)
            writes.append(LeafWrite(name, entry.key(source), entry.saved[source], axes, pick))
            if (dtype := region_dtype(manifest, entry, source, info)) is not None:
                dtypes[name] = dtype
    if REST in entry.saved:
        after = steps[-1].after if steps else sized.partition
        saved = permuted_partition(saved, order)
        pick, into = _rest_keys(saved, after, info.token_axis, token_rows)
        # Under an overlay's regions, a file has zeros and the model has their initial values.
        keep = tuple(after.elements[name] for name in after.covering)
        writes.append(LeafWrite(REST, entry.key(REST), entry.saved[REST], order, pick, into, keep))
    return WeightEdit(
        info, steps, writes, dtypes, None if sized is info else sized.shape, widen=True
    )


def region_dtype(
    manifest: Manifest, entry: FileEntry, name: str, info: WeightInfo[W]
) -> str | None:
    """The dtype to store a saved region in, so loading does not narrow it. None: the weight's."""
    dtype, _ = manifest.tensors[entry.key(name)]
    bits, weight_bits = REGION_BITS.get(dtype, 0), REGION_BITS.get(info.dtype, 0)
    if not bits or bits < weight_bits or info.dtype.startswith("C"):
        return None
    if dtype == info.dtype:
        return dtype if name in entry.own_dtype else None
    return dtype if bits > weight_bits else "F32"  # neither half precision holds the other


def regions_to_make(entry: FileEntry, info: WeightInfo[W], order: Order) -> list[str]:
    """The regions to make. Growth that the file has no values for is left out if it came last."""
    grown = [growth.name for growth in entry.growth]
    while grown and grown[-1] not in entry.saved:
        grown.pop()
    for name in grown:
        if name not in entry.saved and not fits(
            at_saved_position(entry, name, order).elements, info.shape
        ):
            raise SliceError(
                f"it had grown by region {name!r}, which the file does not hold. First load a "
                "file that does."
            )
    skipped = {growth.name for growth in entry.growth} - set(grown)
    return [name for name in entry.regions if name not in skipped]


def _saved_base(manifest: Manifest, entry: FileEntry) -> Partition:
    """The saved weight without its growth."""
    grown = {growth.name for growth in entry.growth}
    carved = {name: Resolved(c) for name, c in entry.regions.items() if name not in grown}
    try:
        saved = Partition.whole(entry.base).as_overlay(entry.overlay)
        saved = saved.carved(carved) if carved else saved
    except SliceError as error:
        raise damaged("its regions overlap") from error
    rest = saved.elements[REST].shape if REST in saved.elements else None
    if REST in entry.saved and manifest.tensors[entry.key(REST)][1] != rest:
        raise damaged(f"the tensor of 'rest' should have shape {rest}")
    return saved


def _rest_keys(
    saved: Partition, after: Partition, token_axis: int | None, token_rows: Collection[int]
) -> tuple[ArrayKey, ArrayKey]:
    """The part of a saved `rest` to copy, and where it goes in the model's."""
    source, target = saved.elements[REST], after.elements.get(REST)
    if target is not None and saved.digest(REST) == after.digest(REST):
        return (), ()
    refusal = SliceError(
        "the file holds values for elements that this model keeps in other regions. Load the "
        "file first, or merge() those regions."
    )
    if not (isinstance(source, Block) and isinstance(target, Block)):
        raise refusal
    if saved.is_overlay or after.is_overlay:
        # One may be an overlay of the same regions, and the other cut into blocks.
        same = all(saved.elements.get(name) == after.elements[name] for name in after.carved_names)
        if not same or saved.carved_names != after.carved_names or saved.base != after.base:
            raise refusal
        return target.key() if saved.is_overlay else (), source.key() if after.is_overlay else ()
    picks: list[Indices] = []
    places: list[Indices] = []
    for axis, (saved_axis, model_axis) in enumerate(zip(source.axes, target.axes, strict=True)):
        lost = set(np.setdiff1d(as_indices(saved_axis), as_indices(model_axis)).tolist())
        if lost.difference(token_rows if axis == token_axis else ()):
            raise refusal
        _, pick, place = np.intersect1d(
            as_indices(saved_axis), as_indices(model_axis), return_indices=True
        )
        picks.append(pick)
        places.append(place)
    return Block(tuple(map(as_axis, picks))).key(), Block(tuple(map(as_axis, places))).key()


def pair_entries(manifest: Manifest, model: Sequence[WeightInfo[W]], paths: Paths) -> list[Pair]:
    """Each entry of the file, with each weight that it loads into."""
    _check_paths(manifest, paths)
    index = path_index(model)
    pairs = [
        (entry, info)
        for entry in manifest.weights
        for info in weights_for_entry(entry, index, paths)
    ]
    check_distinct(pairs)
    return pairs


def pair_buffers(manifest: Manifest, buffers: Sequence[W], paths: Paths) -> dict[W, str]:
    """The model's buffers that the file holds, each with its tensor's key."""
    index, keys = {path: buffer for buffer in buffers for path in buffer.paths}, {}
    for key in manifest.buffers:
        path, (_, shape) = map_path(key, paths), manifest.tensors[key]
        if path not in index and key.endswith("num_batches_tracked"):
            continue  # MLX keeps no such count
        if path not in index:
            raise _absent(path, index)
        if index[path].shape != shape and key not in manifest.resized_buffers:
            raise SliceError(f"{path}: {wrong_shape(shape, index[path].shape)}")
        keys[index[path]] = key
    return keys


def path_index(model: Sequence[WeightInfo[W]]) -> dict[str, WeightInfo[W]]:
    return {path: info for info in model for path in info.paths}


def weights_for_entry(
    entry: FileEntry, index: Mapping[str, WeightInfo[W]], paths: Paths = None
) -> list[WeightInfo[W]]:
    """The weights at an entry's paths: several, if the model does not tie what the file did."""
    wanted = [map_path(path, paths) for path in entry.paths]
    weights = list(dict.fromkeys(index[path] for path in wanted if path in index))
    if not weights and not entry.optional:
        raise _absent(wanted[0], index)
    return weights


def check_distinct(pairs: Sequence[Pair]) -> None:
    """Raise if two entries would load into one weight."""
    seen: dict[object, FileEntry] = {}
    for entry, info in pairs:
        if seen.setdefault(info, entry) is not entry:
            raise SliceError(
                f"{info.paths[0]}: the file's {seen[info].paths[0]!r} and {entry.paths[0]!r} "
                "would both load into it. Load into a model that does not tie them."
            )


def map_path(path: str, paths: Paths) -> str:
    """`path`, with its longest beginning that is a key of `paths` replaced."""
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        if paths and ".".join(parts[:depth]) in paths:
            return join(paths[".".join(parts[:depth])], ".".join(parts[depth:]))
    return path


def wrong_shape(saved: Shape, current: Shape) -> SliceError:
    return SliceError(
        f"its shape is {current}, and the file's base has {saved}. Load onto the base that the "
        "file was trained on."
    )


def _check_paths(manifest: Manifest, paths: Paths) -> None:
    if paths is None:
        return
    if not isinstance(paths, Mapping) or not all(
        isinstance(text, str) for pair in paths.items() for text in pair
    ):
        raise SliceError(
            "paths must be a dict of saved path to this model's, as in {'fc': 'head'}."
        )
    known = [path for entry in manifest.weights for path in entry.paths] + [*manifest.buffers]
    for key in paths:
        if key and not any(f"{path}.".startswith(f"{key}.") for path in known):
            raise SliceError(f"paths: the file has nothing at {key!r}. {suggest(key, known)}")


def _absent(path: str, known: Collection[str]) -> SliceError:
    return SliceError(
        f"{path}: the file holds it, but the model does not. Load into the model that was saved, "
        f"map it with load_regions(paths=...), or save with selectors that leave it out. "
        f"{suggest(path, known)}"
    )
