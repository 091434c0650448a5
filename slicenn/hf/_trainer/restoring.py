"""Giving a model the regions and values of a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError, about
from slicenn._core.files import encoding, load_file
from slicenn._core.files.load_plan import LoadPlan, pair_entries, plan_load
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model.edits import WeightInfo, describe
from slicenn._core.model.weight import leaves_of
from slicenn._core.partition import REST, Partition
from slicenn._core.tables import token_files
from slicenn.hf._model.tables import Vocabulary
from slicenn.hf._trainer.base_values import BaseValues
from slicenn.hf._trainer.checkpoint_files import FILE
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._surgery.weight_editor import Editor


def restore_values(model: nn.Module, checkpoint: Path) -> None:
    """Load a checkpoint whose regions the model has already."""
    file, manifest = _open(checkpoint)
    editor = Editor(model)
    plan = _plan(editor, manifest, {})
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
    file, manifest = _open(checkpoint)
    editor = Editor(model)
    absent = _absent_regions(editor, manifest)
    for leaf in absent:
        if leaf.address not in had and leaf.array.requires_grad:
            raise SliceError(
                f"{leaf.address}: it trains, and the checkpoint's run never had it. To start from "
                "the checkpoint's values, load them with load_regions(), and do not resume."
            )
    smaller = _without([leaf for leaf in absent if leaf.address in had])
    planned = _plan(editor, manifest, smaller)
    if base_values is not None:
        whole = [
            e.info.weight for e in planned.edits if any(write.name == REST for write in e.writes)
        ]
        frozen = {weight.first_leaf for weight in whole if not weight.first_leaf.requires_grad}
        base_values.keep(editor.index, frozen)
    _shrink(editor, smaller)
    if planned.adds_token_rows and manifest.tokens and tokenizer is not None:
        token_files.load_tokens(Vocabulary(model, tokenizer), tokenizer, file, None, True)
    else:
        load_file.load(Editor(model), file, manifest, check_base=True, undoable=False)


def go_back(model: nn.Module, checkpoint: Path, base_values: BaseValues) -> None:
    """Make a model what it was at an earlier checkpoint of its run.

    Growth that came later stays, with its initial values, since a tokenizer may name those rows.
    """
    file, manifest = _open(checkpoint)
    editor = Editor(model)
    absent = _absent_regions(editor, manifest)
    grown = [leaf for leaf in absent if leaf.name not in leaf.weight.partition.carved_names]
    smaller = _without([leaf for leaf in absent if leaf not in grown])
    _plan(editor, manifest, smaller)
    _shrink(editor, smaller)
    with torch.no_grad():
        for leaf in grown:
            leaf.array.copy_(leaf.weight.initial_values(leaf.name))
    entries = _entries(editor, manifest)
    not_in_file = [
        w for w in editor.index.weights if w not in entries or REST not in entries[w].saved
    ]
    base_values.put_back(editor.index, not_in_file)
    load_file.load(Editor(model), file, manifest, check_base=False, undoable=False)


def _open(checkpoint: Path) -> tuple[Path, Manifest]:
    file = checkpoint / FILE
    if not file.is_file():
        raise SliceError(
            f"{checkpoint}: it has no {FILE}, so the regions cannot be restored. Use a checkpoint "
            "that was written under with_regions() or with RegionsCallback."
        )
    return file, encoding.read(file)


def _entries(editor: Editor, manifest: Manifest) -> dict[Weight, FileEntry]:
    pairs = pair_entries(manifest, list(map(describe, editor.index.weights)), None)
    return {info.weight: entry for entry, info in pairs}


def _absent_regions(editor: Editor, manifest: Manifest) -> list[Leaf]:
    """The model's regions that the file lacks, or has at other elements."""
    entries, absent = _entries(editor, manifest), []
    for weight in editor.index.weights:
        saved = entries[weight].regions if weight in entries else {}
        for leaf in leaves_of(weight):
            if leaf.name != REST and saved.get(leaf.name) != weight.partition.elements[leaf.name]:
                absent.append(leaf)
    return absent


def _without(regions: Collection[Leaf]) -> dict[Weight, Partition]:
    """The partition that each weight has left once these regions are gone."""
    names: dict[Weight, set[str]] = {}
    for leaf in regions:
        names.setdefault(leaf.weight, set()).add(leaf.name)
    smaller = {}
    for weight, gone in names.items():
        with about(weight.path):
            smaller[weight] = weight.partition.unloaded(gone)
    return smaller


def _plan(editor: Editor, manifest: Manifest, smaller: Mapping[Weight, Partition]) -> LoadPlan:
    """Plan the load as if the `smaller` partitions were in place, or raise if it does not fit."""

    def described(weight: Weight) -> WeightInfo[Weight]:
        info, after = describe(weight), smaller.get(weight)
        if after is None:
            return info
        return dataclasses.replace(info, shape=after.shape, split=after if after.is_split else None)

    return plan_load(manifest, list(map(described, editor.index.weights)))


def _shrink(editor: Editor, smaller: Mapping[Weight, Partition]) -> None:
    if not smaller:
        return
    editor.check_changeable(list(smaller))
    shapes = {weight: weight.shape for weight in smaller}
    for weight, after in smaller.items():
        gone = set(weight.partition.names).difference(after.names)
        editor.dissolve(weight, after, restore=all(map(weight.has_initial_values, gone)))
    for owner in (owner for weight in smaller for owner in weight.owners):
        editor.release(owner.module)
    editor.follow_sizes(shapes)
