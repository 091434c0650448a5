"""`merge`, `unload` and `disabled`, for any back end. Each checks all, then changes the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from slicenn._core.errors import SliceError, about
from slicenn._core.model.editor import Editor
from slicenn._core.model.index import ModelIndex, check_path
from slicenn._core.model.weights import Leaf, W, leaves_of
from slicenn._core.partition import REST
from slicenn._core.selector import flatten


def merge(editor: Editor[W], path: str | None, requantize: bool | None) -> None:
    """A path merges whole weights. Any other selector returns just its regions to `rest`."""
    index, editor.requantize = editor.index, requantize
    whole, regions = (index.weights, {}) if path is None else _to_merge(index, path)
    joining = [weight for weight in whole if weight.split is not None]
    editor.check_changeable([*joining, *regions])
    planned = {weight: weight.partition.merged(names) for weight, names in regions.items()}
    for weight in (*joining, *regions):
        with about(weight.path):
            if weight.packed:
                _check_packed(editor, weight, weight in regions, joining)
            editor.optimizers.check_joinable(_sharing_state(editor, weight, regions.get(weight)))
    for weight in joining:
        editor.join(weight)
    for weight, after in planned.items():
        editor.dissolve(weight, after, restore=False)
    _release(editor, [*whole, *regions])


def _to_merge(index: ModelIndex[W], path: str) -> tuple[list[W], dict[W, set[str]]]:
    """The weights to merge whole, and the regions to merge of others."""
    check_path(path)
    try:
        return index.beneath(path), {}
    except SliceError:
        chosen = _by_weight(index.leaves([path]))
    # A packed `rest` cannot take values, so with its last region such a weight merges whole.
    whole = [w for w, names in chosen.items() if names | {REST} >= set(w.partition.names)]
    whole = [w for w in whole if w.packed or REST in chosen[w]]
    if any(REST in names and weight not in whole for weight, names in chosen.items()):
        raise SliceError(f"{path!r} selects 'rest'. Name the regions to merge, or a path.")
    return whole, {weight: names for weight, names in chosen.items() if weight not in whole}


def _check_packed(editor: Editor[W], weight: W, in_part: bool, joining: Sequence[W]) -> None:
    if in_part:
        raise SliceError("it is quantized, so its regions merge only together. Give its path.")
    if not isinstance(editor.requantize, bool):
        raise SliceError(
            "it is quantized, and its regions are floats. Pass requantize=False to make the whole "
            "layer floats, or requantize=True to pack the regions' values with some loss."
        )
    editor.check_unpackable(weight, joining)


def _sharing_state(editor: Editor[W], weight: W, names: set[str] | None) -> list[Leaf[W]]:
    """The leaves whose optimizer state is to be joined. A frozen `rest` takes none."""
    leaves, trains = leaves_of(weight), editor.index.trains
    if not editor.optimizers.optimizers:
        return leaves[:1]
    if names is None:
        return editor.optimizers.active(leaves, trains)
    if leaves[0].name == REST and not trains(leaves[0]):
        return leaves[:1]
    return editor.optimizers.active([x for x in leaves if x.name in {REST, *names}], trains)


def unload(editor: Editor[W], selectors: Sequence[str]) -> None:
    index, regions = editor.index, _undoable(editor.index, selectors, quick=False)
    editor.check_changeable(list(regions))
    planned, shapes = {}, {weight: weight.shape for weight in regions}
    for weight, names in regions.items():
        with about(weight.path):
            planned[weight] = weight.partition.unloaded(names)
    index.check_biases_follow(
        {weight: after.shape for weight, after in planned.items()},
        "the selectors pick only one of the two. Use one that covers both",
    )
    for weight, after in planned.items():
        editor.dissolve(weight, after, restore=True)
    _release(editor, regions)
    editor.follow_sizes(shapes)


@contextmanager
def disabled(index: ModelIndex[W], selectors: Sequence[str]) -> Iterator[None]:
    regions = _undoable(index, selectors, quick=True)
    before = {weight: weight.split.disabled for weight in regions}
    try:
        for weight, names in regions.items():
            weight.disable(before[weight] | names)
        yield
    finally:
        for weight, names in before.items():
            weight.disable(names)


def _undoable(index: ModelIndex[W], selectors: Sequence[str], quick: bool) -> dict[W, set[str]]:
    """The selected regions. Each must have initial values, and nothing else may have changed."""
    leaves = [] if selectors else index.leaves()
    for selector in flatten(selectors):
        found = index.leaves([selector])
        if all(leaf.name == REST for leaf in found):
            raise SliceError(f"{selector!r} selects no region. Name one, or a path that has some.")
        leaves += found
    regions = _by_weight(leaf for leaf in leaves if leaf.name != REST)
    for weight, names in regions.items():
        with about(weight.path):
            for name in sorted(names):
                weight.check_initial_values(name)
    for weight in index.weights:
        if not index.is_adapter(weight) and weight.rest_changed(quick):
            raise SliceError(
                f"{weight.path}: training, a merge or a file has changed it outside any region, "
                "which cannot be undone. Load the base model again, and train only regions."
            )
    return regions


def _by_weight(leaves: Iterable[Leaf[W]]) -> dict[W, set[str]]:
    found: dict[W, set[str]] = {}
    for leaf in leaves:
        found.setdefault(leaf.weight, set()).add(leaf.name)
    return found


def _release(editor: Editor[W], weights: Iterable[W]) -> None:
    for owner in (owner for weight in weights for owner in weight.owners):
        editor.release(owner.module)
