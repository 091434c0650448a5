"""`merge`, `unload` and `disabled`, for any back end. Each checks before it changes the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from slicenn._core.errors import SliceError, about
from slicenn._core.model import base
from slicenn._core.model.editor import Editor
from slicenn._core.model.model_index import ModelIndex, check_path
from slicenn._core.model.weight import Leaf, W, leaves_of
from slicenn._core.partition import REST
from slicenn._core.selector import flatten, select


def merge(editor: Editor[W], path: str | None, requantize: bool | None) -> None:
    """A path merges whole weights. Any other selector returns just its regions to `rest`."""
    index = editor.index
    whole, regions = (index.weights, {}) if path is None else _to_merge(index, path)
    joining = [weight for weight in whole if weight.split is not None]
    editor.check_changeable([*joining, *regions])
    planned = {weight: weight.partition.merged(names) for weight, names in regions.items()}
    staying = {weight for weight in index.weights if weight.split is not None}.difference(joining)
    still_split = {id(owner.module): owner.name for weight in staying for owner in weight.owners}
    for weight in (*joining, *regions):
        with about(weight.path):
            if weight.packed:
                other = still_split.get(id(weight.owners[0].module))
                _check_quantized_merge(weight in regions, requantize, other)
                editor.check_unpackable(weight, bool(requantize))
            with_state = _leaves_with_state(editor, weight, regions.get(weight))
            editor.optimizers.check_joinable(with_state)
    base.mark_unknown(filter(base.is_pending, joining))
    for weight in joining:
        editor.join(weight, bool(requantize))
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


def _check_quantized_merge(in_part: bool, requantize: bool | None, other: str | None) -> None:
    """`other` names a weight of the same layer that is to stay split."""
    if in_part:
        raise SliceError("it is quantized, so its regions merge only together. Give its path.")
    if not isinstance(requantize, bool):
        raise SliceError(
            "it is quantized, and its regions are floats. Pass requantize=False to make the whole "
            "layer floats, or requantize=True to pack the regions' values with some loss."
        )
    if other is not None and not requantize:
        raise SliceError(
            f"its layer would change class while {other!r} is still split. Give the layer's path."
        )


def _leaves_with_state(editor: Editor[W], weight: W, names: set[str] | None) -> list[Leaf[W]]:
    """The leaves whose optimizer state a merge joins. A frozen `rest` takes none."""
    leaves, trains = leaves_of(weight), editor.index.trains
    if not editor.optimizers.optimizers:
        return leaves[:1]
    if names is None:
        return editor.optimizers.active(leaves, trains)
    if leaves[0].name == REST and not trains(leaves[0]):
        return leaves[:1]
    return editor.optimizers.active([x for x in leaves if x.name in {REST, *names}], trains)


def unload(editor: Editor[W], selectors: Sequence[str]) -> None:
    index = editor.index
    regions, copied = _plan_undo(index, selectors, quick=False)
    planned = {}
    for weight, names in regions.items():
        with about(weight.path):
            planned[weight] = weight.partition.unloaded(names)
    # A weight that keeps some region keeps its `rest` too.
    copied = [t for t in copied if not (planned[t].is_split if t in planned else t.split)]
    copies = {tensor: base.copy_of(tensor) for tensor in copied}
    after = {weight: partition.shape for weight, partition in planned.items()}
    for weight in index.weights:
        if weight in copies and base.shape_of(weight) != after.get(weight, weight.shape):
            after[weight] = base.shape_of(weight)
    editor.check_changeable(list(after))
    fault = "the selectors pick only one of the two. Use one that covers both"
    index.check_biases_follow(after, fault)
    before = {weight: weight.shape for weight in after}
    for weight, partition in planned.items():
        editor.dissolve(weight, partition, restore=True)
    _release(editor, regions)
    for tensor, values in copies.items():
        editor.replace(tensor, values)
    base.drop_copies(set(copies).difference(index.buffers))
    editor.follow_sizes(before)


@contextmanager
def disabled(index: ModelIndex[W], selectors: Sequence[str]) -> Iterator[None]:
    regions, copied = _plan_undo(index, selectors, quick=True)
    not_swappable = [t for t in copied if t.split or t.is_sharded or t.shape != base.shape_of(t)]
    for tensor in base.changed(index, not_swappable, quick=True):
        raise SliceError(
            f"{tensor.path}: a file has changed it outside any region, and it is split, sharded or "
            "resized, so it cannot be disabled. Use unload(), or a second model."
        )
    before = {weight: weight.split.disabled for weight in regions}
    with ExitStack() as stack:
        for weight, names in regions.items():
            stack.callback(weight.disable, before[weight])
            weight.disable(before[weight] | names)
        for tensor in set(copied).difference(not_swappable):
            stack.enter_context(tensor.substituted(base.copy_of(tensor)))
        yield


def _plan_undo(
    index: ModelIndex[W], selectors: Sequence[str], quick: bool
) -> tuple[dict[W, set[str]], list[W]]:
    """The selected regions by weight, and the whole tensors to restore along with them.

    It raises if a region has no initial values, or if the base's values are lost anywhere else.
    """
    every_leaf = index.leaves()
    leaves = [] if selectors else every_leaf
    for selector in flatten(selectors):
        matches = select(every_leaf, [selector])
        if all(leaf.name == REST and base.copy_of(leaf.weight) is None for leaf in matches):
            raise SliceError(f"{selector!r} selects no region. Name one, or a path that has some.")
        leaves += matches
    regions = _by_weight(leaf for leaf in leaves if leaf.name != REST)
    for weight, names in regions.items():
        with about(weight.path):
            for name in sorted(names):
                weight.check_initial_values(name)
    uncopied = [t for t in index.tensors if base.copy_of(t) is None and not index.is_adapter(t)]
    for tensor in base.changed(index, uncopied, quick):
        raise SliceError(
            f"{tensor.path}: training or a merge has changed it outside any region, which cannot "
            "be undone. Load the base model again, and train only regions."
        )
    return regions, _tensors_to_restore(index, every_leaf, set(leaves))


def _tensors_to_restore(
    index: ModelIndex[W], every_leaf: Sequence[Leaf[W]], selected: set[Leaf[W]]
) -> list[W]:
    """Of the tensors whose base values were copied, those to restore with the selected leaves.

    A tensor is restored if it is selected, or if all the regions of the file that overwrote it are.
    Buffers are also restored when the model's last region goes.
    """
    staying = {leaf.name for leaf in every_leaf if leaf.name != REST and leaf not in selected}
    named, buffers = {leaf.weight for leaf in selected if leaf.name == REST}, set(index.buffers)
    to_restore = []
    for tensor in index.tensors:
        record = base.record_of(tensor)
        if record is not None and record.copy is not None:
            with_file = record.loaded_with and staying.isdisjoint(record.loaded_with)
            if tensor in named or with_file or (tensor in buffers and not staying):
                to_restore.append(tensor)
    return to_restore


def _by_weight(leaves: Iterable[Leaf[W]]) -> dict[W, set[str]]:
    names: dict[W, set[str]] = {}
    for leaf in leaves:
        names.setdefault(leaf.weight, set()).add(leaf.name)
    return names


def _release(editor: Editor[W], weights: Iterable[W]) -> None:
    for owner in (owner for weight in weights for owner in weight.owners):
        editor.release(owner.module)
