"""Between a model and a manifest: the records of a save, and the plan of a load.

Nothing here changes a model. `transfer.py` runs each `Load`: first the steps, then the fills.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from slicenn._core.axes import Order, permuted, permuted_elements, permuted_partition, transposition
from slicenn._core.elements import Block, Elements, Indices, Shape, as_axis, as_indices
from slicenn._core.errors import SliceError, about, suggest
from slicenn._core.files import fingerprint
from slicenn._core.files.manifest import FileEntry, Manifest, damaged, dtype_code, is_float
from slicenn._core.model.weights import Reader, W, dtype_name
from slicenn._core.partition import REST, Partition
from slicenn._core.region import Resolved
from slicenn._core.selector import join
from slicenn._core.steps import Step, fits, steps_to

T = TypeVar("T")
Paths = Mapping[str, str] | None


@dataclass(frozen=True, eq=False)
class WeightInfo(Generic[T]):
    """What a file needs to know of one weight of a live model, split or not."""

    weight: T
    paths: tuple[str, ...]
    shape: Shape
    dtype: str  # as safetensors spells it: "F32", "BF16", ...
    split: Partition | None
    axis_order: str | None  # see `slicenn._core.axes`
    # Opens the leaf of `rest`, or the unsplit weight. None exempts it from fingerprints.
    open_rest: Callable[[], Reader | None]
    roles: tuple[str, ...] = ()
    token_axis: int | None = None
    overlay: bool = False  # whether its regions must be overlays

    @property
    def partition(self) -> Partition:
        return self.split or Partition.whole(self.shape).as_overlay(self.overlay)


def describe(weight: W) -> WeightInfo[W]:
    first = weight.owners[0]
    with about(weight.path):
        shape = weight.shape
    axis_order = weight.axis_order(first) if first.name == "weight" else None
    axis_order = axis_order if axis_order and len(axis_order) == len(shape) else None
    dtype = dtype_code(dtype_name(weight.dtype))
    facts = (
        weight.paths,
        shape,
        dtype,
        weight.split_partition,
        axis_order,
        weight.rest_reader,
    )
    return WeightInfo(weight, *facts, overlay=weight.needs_overlay)


class LeafWrite(NamedTuple):
    """Set the leaf `name`: `leaf[into] = tensors[key].transpose(order)[pick]`.

    An unsplit weight's one leaf is named `rest`. With no `key`, every entry along the weight's
    token axis is the mean that the weight had before the steps.
    """

    name: str
    key: str | None
    trainable: bool
    order: Order = ()
    pick: tuple[Any, ...] = ()  # slices and NumPy arrays; empty for the whole
    into: tuple[Any, ...] = ()
    keep: tuple[Elements, ...] = ()  # elements of the leaf that stay as they are


class WeightEdit(NamedTuple):
    """What to do to one weight. A leaf that a step lengthens always has a fill."""

    info: WeightInfo[Any]
    steps: list[Step]
    writes: list[LeafWrite]
    dtypes: Mapping[str, str]  # the regions to store wider than the weight, if a step makes them


class TargetRegion(NamedTuple):
    """A saved region, where the model is to have it, and how to reorder its transposed tensor."""

    source: str | None  # its name in the file; None for rows that start as the mean
    elements: Elements
    pick: tuple[Any, ...] = ()


def entry_for(info: WeightInfo[Any], saved: Mapping[str, bool]) -> FileEntry:
    """`saved` names the leaves that the file is to hold, and says whether each is trainable."""
    split, mark = info.split, None
    if split and REST not in saved and (rest := _rest(info, tuple(range(len(info.shape))))):
        mark = fingerprint.fingerprint(rest)
    return FileEntry(
        info.paths,
        split.base if split else info.shape,
        info.dtype,
        info.axis_order,
        {name: elements for name, elements in split.elements.items() if name != REST}
        if split
        else {},
        split.growth if split else (),
        saved,
        mark,
        info.roles,
        info.token_axis,
        bool(split and split.stays_overlay),
    )


def plan_load(
    manifest: Manifest,
    model: Sequence[WeightInfo[Any]],
    paths: Paths = None,
    check_base: bool = True,
) -> list[WeightEdit]:
    """Check the file against the model, and say what to do to each weight that it names."""
    return [plan_weight(manifest, *pair, check_base) for pair in paired(manifest, model, paths)]


def paired(
    manifest: Manifest, model: Sequence[WeightInfo[Any]], paths: Paths
) -> list[tuple[FileEntry, WeightInfo[Any]]]:
    """Each record, with each weight that it loads into."""
    _check_paths(manifest, paths)
    index = path_index(model)
    pairs = [(r, info) for r in manifest.weights for info in by_path(r, index, paths)]
    check_distinct(pairs)
    return pairs


def plan_statistics(
    manifest: Manifest, shapes: Mapping[str, Shape], paths: Paths = None
) -> dict[str, str]:
    """The key that each running statistic loads from. `shapes` has the model's, by path."""
    found = {}
    for key in manifest.statistics:
        path, shape = _mapped(key, paths), manifest.tensors[key].shape
        if path not in shapes and key.endswith("num_batches_tracked"):
            continue  # MLX keeps no such count
        if path not in shapes:
            raise _absent(path, shapes)
        if shapes[path] != shape:
            raise SliceError(f"{path}: {_wrong_shape(shape, shapes[path])}")
        found[path] = key
    return found


def path_index(model: Sequence[WeightInfo[Any]]) -> dict[str, WeightInfo[Any]]:
    return {path: info for info in model for path in info.paths}


def by_path(
    entry: FileEntry, index: Mapping[str, WeightInfo[Any]], paths: Paths = None
) -> list[WeightInfo[Any]]:
    """The weights at the record's paths: several, if the model does not tie its owners."""
    wanted = [_mapped(path, paths) for path in entry.paths]
    found = list(dict.fromkeys(index[path] for path in wanted if path in index))
    if not found:
        raise _absent(wanted[0], index)
    return found


def check_distinct(pairs: Sequence[tuple[FileEntry, WeightInfo[Any]]]) -> None:
    seen: dict[WeightInfo[Any], FileEntry] = {}
    for entry, info in pairs:
        if seen.setdefault(info, entry) is not entry:
            raise SliceError(
                f"{info.paths[0]}: the file's {seen[info].paths[0]!r} and {entry.paths[0]!r} "
                "would both load into it. Load into a model that does not tie them."
            )


def plan_weight(
    manifest: Manifest, entry: FileEntry, info: WeightInfo[Any], check_base: bool
) -> WeightEdit:
    """The load of one weight whose regions keep the places that they had."""
    with about(info.paths[0]):
        order = fitting_order(entry, info)
        if not entry.regions and info.split is None:
            write = LeafWrite(REST, entry.key(REST), entry.saved[REST], order)
            return WeightEdit(info, [], [write], {})
        placed = {name: in_place(entry, name, order) for name in needed(entry, info, order)}
        return plan_placed(manifest, entry, info, placed, check_base)


def fitting_order(entry: FileEntry, info: WeightInfo[Any]) -> Order:
    """As `order_for`, where the model's shape must be that of the file's base, or grown from it."""
    order = order_for(entry, info)
    base, own = permuted(entry.base, order), info.split.base if info.split else info.shape
    ends = list(base)
    for _, axis, added in entry.growth:
        ends[order.index(axis)] += added
    # A model may already have some of the grown entries, or growth of its own.
    if any(b > s or o > e for b, s, o, e in zip(base, info.shape, own, ends, strict=True)):
        raise _wrong_shape(base, info.shape)
    return order


def order_for(entry: FileEntry, info: WeightInfo[Any]) -> Order:
    """The transposition from the file's axes to the model's, if the two weights are alike."""
    if len(entry.base) != len(info.shape):
        raise _wrong_shape(entry.base, info.shape)
    if is_float(entry.dtype) != is_float(info.dtype):
        raise SliceError(
            f"it is {info.dtype}, and {entry.dtype} in the file. Load before quantizing."
        )
    return transposition(entry.axis_order, info.axis_order, len(info.shape))


def in_place(entry: FileEntry, name: str, order: Order) -> TargetRegion:
    elements, picks = permuted_elements(entry.regions[name], order)
    return TargetRegion(name, elements, () if picks is None else (picks,))


def plan_placed(
    manifest: Manifest,
    entry: FileEntry,
    info: WeightInfo[Any],
    placed: Mapping[str, TargetRegion],
    check_base: bool,
    taken: Collection[int] = (),
) -> WeightEdit:
    """The load of one weight, with its regions named and placed as the caller decided.

    The caller has bounded the record's base by the model's shape. `taken` are the ids of added
    tokens, whose rows a saved `rest` leaves alone.
    """
    order = order_for(entry, info)
    saved = _saved_base(manifest, entry)
    start = info.partition.as_overlay(entry.overlay)
    steps = steps_to(start, {name: p.elements for name, p in placed.items()})
    if check_base:
        check_same_base(manifest, entry, info)
    writes, dtypes = [], dict[str, str]()
    for name, (source, elements, pick) in placed.items():
        if source is None:
            writes.append(LeafWrite(name, None, True))
        elif source in entry.saved:
            axes = order if isinstance(elements, Block) else (0,)
            writes.append(LeafWrite(name, entry.key(source), entry.saved[source], axes, pick))
            dtypes |= wide_dtype(manifest, entry, source, info, name)
    if REST in entry.saved:
        after = steps[-1].after if steps else info.partition
        pick, into = _rest_keys(permuted_partition(saved, order), after, info.token_axis, taken)
        covered = tuple(after.elements[name] for name in after.covering)
        key, trainable = entry.key(REST), entry.saved[REST]
        writes.append(LeafWrite(REST, key, trainable, order, pick, into, covered))
    return WeightEdit(info, steps, writes, dtypes)


def wide_dtype(
    manifest: Manifest, entry: FileEntry, source: str, info: WeightInfo[Any], name: str
) -> dict[str, str]:
    """`name` with the dtype of the saved region `source`, if that is wider than both weights."""
    dtype = manifest.tensors[entry.key(source)].dtype
    return {name: dtype} if dtype != entry.dtype and _bits(dtype) > _bits(info.dtype) else {}


def check_same_base(manifest: Manifest, entry: FileEntry, info: WeightInfo[Any]) -> None:
    if entry.fingerprint:
        rest = _rest(info, tuple(np.argsort(order_for(entry, info)).tolist()))
        if rest and not fingerprint.matches(entry.fingerprint, _saved_base(manifest, entry), rest):
            raise SliceError(
                "its values outside the saved regions differ from those of the base that the file "
                "was trained on. Load onto that base, or pass check_base=False."
            )


def needed(entry: FileEntry, info: WeightInfo[Any], order: Order) -> list[str]:
    """The regions to make. Growth that the file has no values for is left out if it came last."""
    grown = [growth.name for growth in entry.growth]
    while grown and grown[-1] not in entry.saved:
        grown.pop()
    for name in grown:
        if name not in entry.saved and not fits(in_place(entry, name, order).elements, info.shape):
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
    if REST in entry.saved and manifest.tensors[entry.key(REST)].shape != rest:
        raise damaged(f"the tensor of 'rest' should have shape {rest}")
    return saved


def _rest_keys(
    saved: Partition, after: Partition, token_axis: int | None, taken: Collection[int]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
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
    if (
        saved.is_overlay or after.is_overlay
    ):  # one may be an overlay of the same regions, and the other not
        same = all(saved.elements.get(name) == after.elements[name] for name in after.carved_names)
        if not same or saved.carved_names != after.carved_names or saved.base != after.base:
            raise refusal
        return target.key() if saved.is_overlay else (), source.key() if after.is_overlay else ()
    picks: list[Indices] = []
    places: list[Indices] = []
    for axis, (theirs, ours) in enumerate(zip(source.axes, target.axes, strict=True)):
        lost = set(np.setdiff1d(as_indices(theirs), as_indices(ours)).tolist())
        if lost.difference(taken if axis == token_axis else ()):
            raise refusal
        _, pick, place = np.intersect1d(as_indices(theirs), as_indices(ours), return_indices=True)
        picks.append(pick)
        places.append(place)
    return Block(tuple(map(as_axis, picks))).key(), Block(tuple(map(as_axis, places))).key()


def _rest(info: WeightInfo[Any], order: Order) -> fingerprint.RestRows | None:
    read = info.open_rest() if REST in info.partition.elements else None
    if read is None:
        return None
    return fingerprint.RestRows(
        permuted_partition(info.partition, order),
        lambda start, stop: read(order[0], start, stop).transpose(order),
    )


def _bits(dtype: str) -> int:
    """The width of a dtype that a region can be stored in; 0 for any other."""
    return {"F16": 16, "BF16": 16, "F32": 32, "F64": 64}.get(dtype, 0)


def _mapped(path: str, paths: Paths) -> str:
    """`path`, with its longest beginning that is a key of `paths` replaced."""
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        if paths and ".".join(parts[:depth]) in paths:
            return join(paths[".".join(parts[:depth])], ".".join(parts[depth:]))
    return path


def _check_paths(manifest: Manifest, paths: Paths) -> None:
    if paths is None:
        return
    if not isinstance(paths, Mapping) or not all(
        isinstance(text, str) for pair in paths.items() for text in pair
    ):
        raise SliceError(
            "paths must be a dict of saved path to this model's, as in {'fc': 'head'}."
        )
    known = [path for entry in manifest.weights for path in entry.paths] + [*manifest.statistics]
    for key in paths:
        if key and not any(f"{path}.".startswith(f"{key}.") for path in known):
            raise SliceError(f"paths: the file has nothing at {key!r}. {suggest(key, known)}")


def _absent(path: str, known: Collection[str]) -> SliceError:
    return SliceError(
        f"{path}: the file holds it, but the model does not. Load into the model that was saved, "
        f"map it with load_regions(paths=...), or save with selectors that leave it out. "
        f"{suggest(path, known)}"
    )


def _wrong_shape(saved: Shape, own: Shape) -> SliceError:
    return SliceError(
        f"its shape is {own}, and the file's base has {saved}. Load onto the base that the file "
        "was trained on."
    )
