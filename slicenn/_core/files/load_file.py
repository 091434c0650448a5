"""Loading, for any back end. A load checks everything, and only then changes the model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence

from slicenn._core.elements import Block, Shape
from slicenn._core.errors import SliceError, about
from slicenn._core.files import encoding, identity
from slicenn._core.files.encoding import File
from slicenn._core.files.load_plan import REGION_BITS, LeafWrite, WeightEdit, plan_load
from slicenn._core.files.manifest import Manifest, dtype_code
from slicenn._core.files.pairing import Paths, paired_buffers
from slicenn._core.files.store import Store
from slicenn._core.model import base, refusals
from slicenn._core.model.editor import Editor
from slicenn._core.model.surgery import check_resizable
from slicenn._core.model.weight_info import describe
from slicenn._core.model.weights import Leaf, Values, W, dtype_name, leaf_of
from slicenn._core.partition import REST
from slicenn._core.region import Resolved
from slicenn._core.steps import Step


def load_regions(store: Store[W], file: File, paths: Paths, check_base: bool) -> None:
    found = encoding.read(file)
    edits = plan_load(found, list(map(describe, store.index.weights)), paths)
    load(store, file, found, edits, paths, check_base=check_base)
    tables = {path for entry in found.weights if entry.roles for path in entry.paths}
    if found.tokens and any(each.steps and each.info.weight.path in tables for each in edits):
        warnings.warn(
            f"{file}: its tokens' rows are loaded, but load_regions() adds no token to a "
            "tokenizer. Use load_tokens().",
            stacklevel=4,
        )
    store.follow_sizes({each.info.weight: each.info.shape for each in edits})


def load(
    store: Store[W],
    file: File,
    found: Manifest,
    edits: Sequence[WeightEdit],
    paths: Paths = None,
    *,
    check_base: bool = True,
    undoable: bool = True,
) -> None:
    """Make the last checks, read the file's tensors, and carry out the edits planned from it.

    If `undoable`, the whole tensors that it overwrites are first copied to the host for `unload`.
    """
    buffers = paired_buffers(found, store.index.buffers, paths)
    check_edits(store, edits)
    if check_base:
        pairs = [(edit.entry, edit.info) for edit in edits if edit.entry is not None]
        identity.check_base(store, found, pairs, paths)
    tensors = store.read(file, found)
    apply_edits(store, edits, tensors, buffers, undoable)
    store.note_in_file(leaf_of(edit.info.weight, w.name) for edit in edits for w in edit.writes)


def check_edits(store: Store[W], edits: Sequence[WeightEdit]) -> None:
    """Raise unless the model's modules can take these edits."""
    store.check_changeable([edit.info.weight for edit in edits if edit.steps or edit.resize])
    for edit in edits:
        weight = edit.info.weight
        is_bias = any(owner.name == "bias" and weight.axis_order(owner) for owner in weight.owners)
        with about(weight.path):
            store.check_writable(weight)
            if weight.packed and any(write.name == REST for write in edit.writes):
                raise refusals.values_for_packed()
            for step in edit.steps:
                store.check_partition(weight, step.after)
            for axis, (old, new) in enumerate(zip(edit.info.shape, edit.shape, strict=True)):
                if old != new and not is_bias:
                    check_resizable(store, weight, axis)
            if weight.is_sharded and _too_narrow(edit):
                raise SliceError("the file has a region in a wider dtype. Load before sharding.")
    shapes = {edit.info.weight: edit.shape for edit in edits}
    fault = "the file holds only one of the two. Save with a selector that covers both"
    store.index.check_biases_follow(shapes, fault)


def apply_edits(
    store: Store[W],
    edits: Sequence[WeightEdit],
    tensors: Mapping[str, Values],
    buffers: Mapping[W, str] | None = None,
    undoable: bool = True,
) -> None:
    """Make the regions, then set values and flags. `check_edits` has passed.

    `buffers` has the key in `tensors` of each buffer to set.
    """
    buffers = buffers or {}
    base.record(store.index)
    if undoable:
        whole = [e.info.weight for e in edits if any(write.name == REST for write in e.writes)]
        regions = {write.name for edit in edits for write in edit.writes} - {REST}
        base.keep_copies(store.index, [*whole, *buffers], sorted(regions))
    flags: dict[Leaf[W], bool] = {}
    for edit in edits:
        flags |= _apply(store, edit, tensors)
    for buffer, key in buffers.items():
        if buffer.shape == tuple(tensors[key].shape):
            write = LeafWrite(REST, key, False, tuple(range(len(buffer.shape))))
            store.write_leaf(Leaf(buffer, None), write, tensors[key])
        else:
            store.replace(buffer, tensors[key])
    store.set_trainable([x for x in flags if flags[x]], [x for x in flags if not flags[x]])


def _apply(store: Store[W], edit: WeightEdit, tensors: Mapping[str, Values]) -> dict[Leaf[W], bool]:
    """Carry out one edit. Returns whether each leaf that it wrote is to train."""
    weight, mean = edit.info.weight, None
    if any(write.key is None for write in edit.writes):
        mean = store.mean(weight, edit.info.token_axis or 0)
    for name in _too_narrow(edit):
        store.widen(Leaf(weight, name), store.dtypes[edit.dtypes[name]])
    if edit.resize is not None:
        _resize(store, weight, edit.resize)
    for step in edit.steps:
        _take_step(store, weight, step, edit.dtypes)
    for write in edit.writes:
        values = mean if write.key is None else tensors[write.key]
        store.write_leaf(leaf_of(weight, write.name), write, values)
    for step in edit.steps:
        if step.axis is not None:
            store.keep_as_initial_values(Leaf(weight, step.names[0]))
    return {leaf_of(weight, write.name): write.trainable for write in edit.writes}


def _too_narrow(edit: WeightEdit) -> list[str]:
    """The regions that the weight has already, in a dtype that would round the file's values."""
    found = []
    for name, wanted in edit.dtypes.items():
        if edit.entry is not None and edit.info.split and name in edit.info.split.elements:
            own = dtype_code(dtype_name(edit.info.weight.array(name).dtype))
            if REGION_BITS.get(own, 0) < REGION_BITS[wanted]:
                found.append(name)
    return found


def _resize(editor: Editor[W], weight: W, shape: Shape) -> None:
    """Crop an unsplit weight to `shape`, or pad it with zeros."""
    shared = Block.whole(tuple(map(min, weight.shape, shape))).key()
    values = editor.index.measurer.assemble(shape, [(shared, weight.rest_floats()[shared])])
    editor.replace(weight, values)


def _take_step(editor: Editor[W], weight: W, step: Step, codes: Mapping[str, str]) -> None:
    after, names, axis = step
    for code, run in itertools.groupby(names, codes.get):  # one split stores its regions alike
        dtype = None if code is None else editor.dtypes[code]
        if axis is None:
            regions = {name: Resolved(after.elements[name]) for name in run}
            before = weight.partition.as_overlay(after.stays_overlay)
            editor.carve(weight, before.carved(regions), dtype)
        else:
            stored = weight.dtype if dtype is None else dtype
            zeros = editor.new_values(weight, after.elements[names[0]].shape, stored)
            editor.append(weight, after, zeros, dtype)
