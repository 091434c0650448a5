"""Saving and loading, for any back end. A load checks all, and only then changes the model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from slicenn._core.errors import SliceError, about
from slicenn._core.files import container, manifest
from slicenn._core.files.loading import (
    LeafWrite,
    Paths,
    WeightEdit,
    WeightInfo,
    describe,
    entry_for,
    plan_load,
    plan_statistics,
)
from slicenn._core.files.manifest import File, FileEntry, FileOrStream, Manifest, Token
from slicenn._core.model import refusals
from slicenn._core.model.editor import Editor
from slicenn._core.model.index import ModelIndex
from slicenn._core.model.surgery import check_resizable
from slicenn._core.model.weights import Leaf, Module, Values, W, leaf_of
from slicenn._core.partition import REST
from slicenn._core.region import Resolved
from slicenn._core.steps import Step


class Store(Editor[W], Protocol[W]):
    """An editor that can also move values between a model and a file."""

    def statistics(self) -> Mapping[str, tuple[Module, Values]]:
        """The running statistics, each with its module, under every path that they have."""

    def set_statistic(self, module: Module, name: str, values: Values) -> None: ...

    def exported(self, leaf: Leaf[W]) -> Values:
        """A leaf's values for a file. It raises if a file cannot hold them."""

    def write(
        self, file: FileOrStream, contents: Manifest, tensors: Mapping[str, Values]
    ) -> None: ...

    def read(self, file: File, contents: Manifest) -> Mapping[str, Values]: ...

    def check_writable(self, weight: W) -> None:
        """Whether its leaves can take values."""

    def write_leaf(self, leaf: Leaf[W], write: LeafWrite, values: Values) -> None:
        """Do what `fill` says, with `values` as its tensor or mean."""

    def note_in_file(self, leaves: Iterable[Leaf[W]]) -> None:
        """These leaves have just been saved or loaded."""


def differing(index: ModelIndex[W]) -> list[Leaf[W]]:
    """The leaves that a save holds by default: all that may differ from the base."""
    return [
        leaf
        for leaf in index.leaves()
        if leaf.name != REST or index.trains(leaf) or leaf.weight.rest_changed()
    ]


def to_save(store: Store[W], selectors: Sequence[str]) -> list[Leaf[W]]:
    """The leaves for these selectors, where an empty file is more likely a slip than meant."""
    chosen = store.index.leaves(selectors) if selectors else differing(store.index)
    if not chosen and (selectors or not store.statistics()):
        raise SliceError(
            "there is nothing to save: no region, and nothing that trains. Split the model first, "
            "or pass selectors."
        )
    return chosen


def save(
    store: Store[W],
    file: FileOrStream,
    chosen: Sequence[Leaf[W]],
    everything: bool,
    describe: Callable[[W], WeightInfo[W]] = describe,
    tokens: Callable[[Iterable[FileEntry]], tuple[Token, ...]] | None = None,
) -> None:
    """Write `chosen`, with the running statistics of their modules, or of `everything`."""
    if not container.is_stream(file, "write"):
        manifest.as_path(file)
    store.index.check_enabled()
    for leaf in (leaf for leaf in chosen if leaf.name == REST and leaf.weight.packed):
        raise refusals.packed_rest_in_file(leaf.address)
    values = {leaf: store.exported(leaf) for leaf in chosen}
    flags: dict[W, dict[str, bool]] = {}
    for leaf in chosen:
        flags.setdefault(leaf.weight, {})[leaf.name] = store.index.trains(leaf)
    owners = {id(owner.module) for weight in flags for owner in weight.owners}
    unique: dict[tuple[int, str], tuple[str, Values]] = {}
    for path, (module, array) in store.statistics().items():
        if everything or id(module) in owners:
            unique.setdefault((id(module), path.rpartition(".")[2]), (path, array))
    statistics = dict(unique.values())
    entries = {weight: entry_for(describe(weight), saved) for weight, saved in flags.items()}
    tensors = {entries[leaf.weight].key(leaf.name): array for leaf, array in values.items()}
    found = None if tokens is None else tokens(entries.values())
    contents = Manifest(tuple(entries.values()), tuple(statistics), found)
    store.write(file, contents, statistics | tensors)
    store.note_in_file(chosen)


def load_regions(store: Store[W], file: File, paths: Paths, check_base: bool) -> None:
    found = manifest.read(file)
    edits = plan_load(found, list(map(describe, store.index.weights)), paths, check_base)
    load(store, file, found, edits, paths)
    tables = {path for entry in found.weights if entry.roles for path in entry.paths}
    if found.tokens and any(each.steps and each.info.weight.path in tables for each in edits):
        warnings.warn(
            f"{file}: its tokens' rows are loaded, but load_regions() adds no token to a "
            "tokenizer. Use load_tokens().",
            stacklevel=4,
        )
    store.follow_sizes({each.info.weight: each.info.shape for each in edits})


def load(
    store: Store[W], file: File, found: Manifest, edits: Sequence[WeightEdit], paths: Paths = None
) -> None:
    """Make the last checks, read the tensors, and only then change the model."""
    kept = store.statistics()
    keys = plan_statistics(found, {path: tuple(a.shape) for path, (_, a) in kept.items()}, paths)
    check_edits(store, edits)
    tensors = store.read(file, found)
    apply_edits(store, edits, tensors)
    for path, key in keys.items():
        store.set_statistic(kept[path][0], path.rpartition(".")[2], tensors[key])
    store.note_in_file(leaf_of(each.info.weight, f.name) for each in edits for f in each.writes)


def check_edits(store: Store[W], edits: Sequence[WeightEdit]) -> None:
    """The checks that need the modules themselves."""
    store.check_changeable([edit.info.weight for edit in edits if edit.steps])
    for edit in edits:
        weight = edit.info.weight
        is_bias = any(owner.name == "bias" and weight.axis_order(owner) for owner in weight.owners)
        with about(weight.path):
            store.check_writable(weight)
            if weight.packed and any(write.name == REST for write in edit.writes):
                raise refusals.values_for_packed()
            for step in edit.steps:
                store.check_partition(weight, step.after)
                if step.axis is not None and not is_bias:
                    check_resizable(store, weight, step.axis)
    shapes = {edit.info.weight: edit.steps[-1].after.shape for edit in edits if edit.steps}
    fault = "the file holds only one of the two. Save with a selector that covers both"
    store.index.check_biases_follow(shapes, fault)


def apply_edits(
    store: Store[W], edits: Sequence[WeightEdit], tensors: Mapping[str, Values]
) -> None:
    """Make the regions, then set values and flags. `check_loads` has passed."""
    flags: dict[Leaf[W], bool] = {}
    for edit in edits:
        weight, mean = edit.info.weight, None
        if any(write.key is None for write in edit.writes):
            mean = store.mean(weight, edit.info.token_axis or 0)
        for step in edit.steps:
            _take_step(store, weight, step, edit.dtypes)
        for write in edit.writes:
            leaf = leaf_of(weight, write.name)
            store.write_leaf(leaf, write, mean if write.key is None else tensors[write.key])
            flags[leaf] = write.trainable
            if write.name == REST:
                weight.note_changed()
        for step in (step for step in edit.steps if step.axis is not None):
            store.remember(Leaf(weight, step.names[0]))
    store.set_trainable([x for x in flags if flags[x]], [x for x in flags if not flags[x]])


def _take_step(editor: Editor[W], weight: W, step: Step, codes: Mapping[str, str]) -> None:
    after, names, axis = step
    for code, run in itertools.groupby(names, codes.get):  # one carving stores its regions alike
        dtype = None if code is None else editor.dtypes[code]
        if axis is None:
            regions = {name: Resolved(after.elements[name]) for name in run}
            editor.carve(
                weight, weight.partition.as_overlay(after.stays_overlay).carved(regions), dtype
            )
        else:
            stored = weight.dtype if dtype is None else dtype
            zeros = editor.new_values(weight, after.elements[names[0]].shape, stored)
            editor.append(weight, after, zeros, dtype)
