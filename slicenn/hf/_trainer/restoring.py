"""Giving a model the regions and values of a checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.elements import Block, Elements
from slicenn._core.errors import SliceError, about
from slicenn._core.files import encoding, load_file
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.files.load_plan import LoadPlan, pair_entries, plan_load
from slicenn._core.files.manifest import Manifest
from slicenn._core.model import base
from slicenn._core.model.edits import describe
from slicenn._core.partition import REST
from slicenn._core.tables import token_files
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._compat.distributed import sharded_like
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight
from slicenn.torch._surgery.weight_editor import Editor


class BaseValues:
    """The base model's values that a run overwrites, kept for going back to its best checkpoint.

    A checkpoint holds only what differed from the base when it was written. So it lacks a weight
    that was unfrozen later, or that a region was later merged into.
    """

    def __init__(self) -> None:
        # By a weight's path, copies on the host of its parts as they first were, oldest first.
        self._parts: dict[str, dict[str, tuple[Elements, Tensor]]] = {}

    @torch.no_grad()
    def keep(self, index: ModelIndex, changing: Collection[Tensor]) -> None:
        """Copy each region's initial values, and each weight whose `rest` is among `changing`."""
        on_host = functools.partial(index.measurer.copy, to_host=True)
        for weight in index.weights:
            if weight.packed or not weight.has_rest or index.is_adapter(weight):
                continue
            parts = self._parts.get(weight.path, {})
            for name in weight.partition.carved_names:
                elements = weight.partition.elements[name]
                if elements.digest not in parts and weight.has_initial_values(name):
                    parts[elements.digest] = elements, on_host(weight.read_initial_values(name))
            if weight.first_leaf in changing and REST not in parts:
                values = base.base_values(index.measurer, weight)
                parts[REST] = Block.whole(tuple(values.shape)), on_host(values)
            if parts:
                self._parts[weight.path] = parts

    @torch.no_grad()
    def put_back(self, index: ModelIndex, weights: Iterable[Weight]) -> None:
        """Give the `rest` of these weights the base's values again."""
        for weight in base.changed(index, [w for w in weights if w.path in self._parts]):
            whole = base.base_values(index.measurer, weight).clone()
            for elements, values in reversed(self._parts[weight.path].values()):
                whole[elements.key()] = values.to(whole)
            rest = whole[weight.partition.elements[REST].key()]
            weight.first_leaf.copy_(sharded_like(rest, weight.first_leaf))


def restore_values(model: nn.Module, checkpoint: Path) -> None:
    """Load a checkpoint whose regions the model has already."""
    editor, (file, manifest) = Editor(model), _open(checkpoint)
    plan = plan_load(manifest, list(map(describe, editor.index.weights)))
    for edit in plan.edits:
        if edit.steps:
            raise SliceError(
                f"{edit.info.paths[0]}: the checkpoint has region {edit.steps[0].names[0]!r}, "
                "which the model and its optimizer lack. Add it before making the Trainer."
            )
    load_file.load(editor, file, manifest, plan, undoable=False)


def resume(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase | None,
    checkpoint: Path,
    had: Collection[str],
    base_values: BaseValues | None,
) -> None:
    """Load a checkpoint into a model as it was made for that run, whatever became of its regions.

    Args:
        model: The model. It gains the regions that the run added, and loses those that it merged.
        tokenizer: It gains the tokens that the run added.
        checkpoint: The folder.
        had: The addresses of all the regions that the run has had.
        base_values: If given, it first keeps the frozen weights that the checkpoint overwrites.
    """
    editor, (file, manifest) = Editor(model), _open(checkpoint)
    absent = _absent_regions(editor, manifest)
    for leaf in absent:
        if leaf.address not in had and leaf.array.requires_grad:
            raise SliceError(
                f"{leaf.address}: it trains, and the checkpoint's run never had it. To start from "
                "the checkpoint's values, load them with load_regions(), and do not resume."
            )
    planned = _remove(editor, [leaf for leaf in absent if leaf.address in had], manifest)
    if base_values is not None:
        whole = (info.weight.first_leaf for entry, info in planned.pairs if REST in entry.saved)
        base_values.keep(editor.index, {rest for rest in whole if not rest.requires_grad})
    if planned.adds_token_rows and manifest.tokens and tokenizer is not None:
        token_files.load_tokens(Vocabulary(model, tokenizer), tokenizer, file, None, True)
    else:
        load_file.load(Editor(model), file, manifest, check_base=True, undoable=False)


def go_back(model: nn.Module, checkpoint: Path, base_values: BaseValues) -> None:
    """Make a model what it was at an earlier checkpoint of its run.

    Growth that came later stays, with its initial values, since a tokenizer may name those rows.
    """
    editor, (file, manifest) = Editor(model), _open(checkpoint)
    absent = _absent_regions(editor, manifest)
    grown = [leaf for leaf in absent if leaf.name not in leaf.weight.partition.carved_names]
    planned = _remove(editor, [leaf for leaf in absent if leaf not in grown], manifest)
    with torch.no_grad():
        for leaf in grown:
            leaf.array.copy_(leaf.weight.initial_values(leaf.name))
    whole = {info.weight for entry, info in planned.pairs if REST in entry.saved}
    base_values.put_back(editor.index, [w for w in editor.index.weights if w not in whole])
    load_file.load(Editor(model), file, manifest, check_base=False, undoable=False)


def _open(checkpoint: Path) -> tuple[Path, Manifest]:
    file = checkpoint / IN_FOLDER
    if not file.is_file():
        raise SliceError(
            f"{checkpoint}: it has no {IN_FOLDER}, so the regions cannot be restored. Use a "
            "checkpoint that was written under with_regions() or with RegionsCallback."
        )
    return file, encoding.read(file)


def _absent_regions(editor: Editor, manifest: Manifest) -> list[Leaf]:
    """The model's regions that the file lacks, or has at other elements."""
    pairs = pair_entries(manifest, list(map(describe, editor.index.weights)), None)
    saved = {info.weight: entry.regions for entry, info in pairs}
    return [
        leaf
        for leaf in editor.index.leaves()
        if leaf.name != REST
        if saved.get(leaf.weight, {}).get(leaf.name) != leaf.weight.partition.elements[leaf.name]
    ]


def _remove(editor: Editor, regions: Iterable[Leaf], manifest: Manifest) -> LoadPlan:
    """Take these regions away, once it is sure that the file then loads. Returns that plan."""
    gone: dict[Weight, set[str]] = {}
    for leaf in regions:
        gone.setdefault(leaf.weight, set()).add(leaf.name)
    infos, smaller = {weight: describe(weight) for weight in editor.index.weights}, {}
    for weight, names in gone.items():
        with about(weight.path):
            after = smaller[weight] = weight.partition.unloaded(names)
        split = after if after.is_split else None
        infos[weight] = dataclasses.replace(infos[weight], shape=after.shape, split=split)
    plan = plan_load(manifest, list(infos.values()))
    if smaller:
        editor.check_changeable(list(smaller))
    shapes = {weight: weight.shape for weight in smaller}
    for weight, after in smaller.items():
        editor.dissolve(weight, after, restore=all(map(weight.has_initial_values, gone[weight])))
    for owner in (owner for weight in smaller for owner in weight.owners):
        editor.release(owner.module)
    editor.follow_sizes(shapes)
    return plan
