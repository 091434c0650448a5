"""Saving and loading, for any back end. A load checks all, and only then changes the model."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from slicenn._core.errors import SliceError, about
from slicenn._core.files import container, manifest
from slicenn._core.files.loading import (
    Fill,
    Load,
    Paths,
    WeightInfo,
    describe,
    plan_load,
    plan_statistics,
    record_of,
)
from slicenn._core.files.manifest import File, FileOrStream, Manifest, Record, Token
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

    def check_fillable(self, weight: W) -> None:
        """Whether its leaves can take values."""

    def fill(self, leaf: Leaf[W], fill: Fill, values: Values) -> None:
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
    tokens: Callable[[Iterable[Record]], tuple[Token, ...]] | None = None,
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
    records = {weight: record_of(describe(weight), saved) for weight, saved in flags.items()}
    tensors = {records[leaf.weight].key(leaf.name): array for leaf, array in values.items()}
    found = None if tokens is None else tokens(records.values())
    contents = Manifest(tuple(records.values()), tuple(statistics), found)
    store.write(file, contents, statistics | tensors)
    store.note_in_file(chosen)


def load_regions(store: Store[W], file: File, paths: Paths, check_base: bool) -> None:
    found = manifest.read(file)
    loads = plan_load(found, list(map(describe, store.index.weights)), paths, check_base)
    load(store, file, found, loads, paths)
    tables = {path for record in found.weights if record.roles for path in record.paths}
    if found.tokens and any(each.steps and each.info.weight.path in tables for each in loads):
        warnings.warn(
            f"{file}: its tokens' rows are loaded, but load_regions() adds no token to a "
            "tokenizer. Use load_tokens().",
            stacklevel=4,
        )
    store.follow_sizes({each.info.weight: each.info.shape for each in loads})


def load(
    store: Store[W], file: File, found: Manifest, loads: Sequence[Load], paths: Paths = None
) -> None:
    """Make the last checks, read the tensors, and only then change the model."""
    kept = store.statistics()
    keys = plan_statistics(found, {path: tuple(a.shape) for path, (_, a) in kept.items()}, paths)
    check_loads(store, loads)
    tensors = store.read(file, found)
    run_loads(store, loads, tensors)
    for path, key in keys.items():
        store.set_statistic(kept[path][0], path.rpartition(".")[2], tensors[key])
    store.note_in_file(leaf_of(each.info.weight, f.name) for each in loads for f in each.fills)


def check_loads(store: Store[W], loads: Sequence[Load]) -> None:
    """The checks that need the modules themselves."""
    store.check_changeable([load.info.weight for load in loads if load.steps])
    for load in loads:
        weight = load.info.weight
        is_bias = any(owner.name == "bias" and weight.axis_order(owner) for owner in weight.owners)
        with about(weight.path):
            store.check_fillable(weight)
            if weight.packed and any(fill.name == REST for fill in load.fills):
                raise refusals.values_for_packed()
            for step in load.steps:
                store.check_partition(weight, step.after)
                if step.axis is not None and not is_bias:
                    check_resizable(store, weight, step.axis)
    shapes = {load.info.weight: load.steps[-1].after.shape for load in loads if load.steps}
    fault = "the file holds only one of the two. Save with a selector that covers both"
    store.index.check_biases_follow(shapes, fault)


def run_loads(store: Store[W], loads: Sequence[Load], tensors: Mapping[str, Values]) -> None:
    """Make the regions, then set values and flags. `check_loads` has passed."""
    flags: dict[Leaf[W], bool] = {}
    for load in loads:
        weight, mean = load.info.weight, None
        if any(fill.key is None for fill in load.fills):
            mean = store.mean(weight, load.info.token_axis or 0)
        for step in load.steps:
            _take_step(store, weight, step, load.dtypes)
        for fill in load.fills:
            leaf = leaf_of(weight, fill.name)
            store.fill(leaf, fill, mean if fill.key is None else tensors[fill.key])
            flags[leaf] = fill.trainable
            if fill.name == REST:
                weight.note_changed()
        for step in (step for step in load.steps if step.axis is not None):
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
