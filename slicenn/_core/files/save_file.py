"""Saving, for any back end: what a file must hold, and how it describes that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from slicenn._core.elements import ArrayKey
from slicenn._core.errors import SliceError
from slicenn._core.files import container, encoding, fingerprint
from slicenn._core.files.encoding import FileOrStream
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model import base, refusals
from slicenn._core.model.editor import Editor
from slicenn._core.model.edits import WeightInfo, describe
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import Leaf, Values, W, leaves_of
from slicenn._core.partition import REST

Adjust = Callable[[list[Leaf[W]]], list[Leaf[W]]]


def leaves_to_save(index: ModelIndex[W]) -> list[Leaf[W]]:
    """All that a fresh base model lacks: every region, and whatever has other values there.

    A buffer is given as an unsplit leaf. On a sharded model, every rank must call this.
    """
    return _differing(index, set(base.tensors_to_save(index)))


def save(
    editor: Editor[W],
    file: FileOrStream,
    selectors: Sequence[str] = (),
    *,
    adjust: Adjust[W] | None = None,
    describe: Callable[[W], WeightInfo[W]] = describe,
    with_tokens: Callable[[Manifest], Manifest] | None = None,
) -> None:
    """Write the selected leaves, or without selectors all that a fresh base model lacks.

    Args:
        editor: The model's.
        file: Where to write.
        selectors: They also bring the changed buffers of the selected leaves' modules.
        adjust: Given the leaves to save, it returns those to save instead, which may be none.
        describe: Tells what a weight is to its model, as the token verbs know of tables.
        with_tokens: Adds a tokenizer's tokens to the file's metadata.
    """
    if not container.is_stream(file, "write"):
        container.check_replaceable(encoding.as_path(file))
    index = editor.index
    index.check_enabled()
    selected = index.leaves(selectors) if selectors else []
    lacking = set(base.tensors_to_save(index))
    chosen = _with_buffers(index, selected, lacking) if selectors else _differing(index, lacking)
    if adjust is not None:
        chosen = adjust(chosen)
    elif not chosen:
        raise SliceError(
            "there is nothing to save: the model has no region, and nothing in it is known to have "
            "changed. Split the model first, or pass selectors."
        )
    for leaf in chosen:
        if leaf.name == REST and leaf.weight.packed:
            raise refusals.packed_rest_in_file(leaf.address)
    values = {leaf: _exported(editor, leaf) for leaf in chosen}
    buffers = set(index.buffers)
    flags: dict[W, dict[str, bool]] = {}
    for leaf in chosen:
        if leaf.weight not in buffers:
            flags.setdefault(leaf.weight, {})[leaf.name] = index.trains(leaf)
    entries = {weight: entry_for(describe(weight), saved) for weight, saved in flags.items()}
    optional = _only_initialized(index, list(entries))
    for weight, entry in entries.items():
        # With its stock paths too, an entry also loads into the model without its adapters.
        paths = tuple(dict.fromkeys([*entry.paths, *map(index.stock_path, entry.paths)]))
        entries[weight] = replace(entry, paths=paths, optional=weight in optional)
    saved_buffers = [leaf.weight for leaf in chosen if leaf.weight in buffers]
    contents = Manifest(
        tuple(fingerprint.with_fingerprints(index, entries)),
        tuple(buffer.path for buffer in saved_buffers),
        base=fingerprint.base_groups(index, {leaf.weight for leaf in chosen}, lacking),
        resized_buffers=tuple(buffer.path for buffer in saved_buffers if base.was_resized(buffer)),
    )
    tensors = {
        entries[leaf.weight].key(leaf.name) if leaf.weight in entries else leaf.address: array
        for leaf, array in values.items()
    }
    contents = contents if with_tokens is None else with_tokens(contents)
    editor.on_first_rank(lambda: encoding.write(editor, file, contents, tensors))
    editor.note_in_file(chosen)


def entry_for(info: WeightInfo[W], saved: Mapping[str, bool]) -> FileEntry:
    """A weight's entry. `saved` names the leaves that the file holds, with whether each trains."""
    weight, split = info.weight, info.split
    regions = {name: part for name, part in split.elements.items() if name != REST} if split else {}
    was_resized = REST in saved and base.shape_of(weight) != weight.base_shape
    return FileEntry(
        info.paths,
        split.base if split else info.shape,
        info.dtype,
        info.axis_order,
        regions,
        split.growth if split else (),
        saved,
        roles=info.roles,
        token_axis=info.token_axis,
        overlay=bool(split and split.stays_overlay),
        own_dtype=tuple(name for name in saved if name in weight.region_dtypes),
        resized_from=base.shape_of(weight) if was_resized else None,
    )


def _exported(editor: Editor[W], leaf: Leaf[W]) -> Values:
    """A leaf's tensor in the file. An overlay's `rest` has zeros under the regions there."""
    weight, values, measurer = leaf.weight, editor.values_to_save(leaf), editor.index.measurer
    if leaf.region != REST or not weight.partition.covering:
        return values
    pieces: list[tuple[ArrayKey, Values]] = [((slice(None),), measurer.copy(values, to_host=True))]
    for name in weight.partition.covering:
        elements = weight.partition.elements[name]
        pieces.append((elements.key(), editor.new_values(weight, elements.shape, values.dtype)))
    return measurer.assemble(weight.partition.base, pieces)


def _differing(index: ModelIndex[W], lacking: set[W]) -> list[Leaf[W]]:
    leaves = (leaf for tensor in index.tensors for leaf in leaves_of(tensor))
    return [leaf for leaf in leaves if leaf.name != REST or leaf.weight in lacking]


def _with_buffers(index: ModelIndex[W], leaves: list[Leaf[W]], lacking: set[W]) -> list[Leaf[W]]:
    modules = {id(owner.module) for leaf in leaves for owner in leaf.weight.owners}
    own = (b for b in index.buffers if any(id(owner.module) in modules for owner in b.owners))
    return leaves + [Leaf(buffer, None) for buffer in own if buffer in lacking]


def _only_initialized(index: ModelIndex[W], weights: Sequence[W]) -> set[W]:
    """The unsplit weights that still have the random values that they were drawn with."""
    drawn = [
        weight
        for weight in weights
        if weight.split is None and not index.is_adapter(weight)
        if (record := base.record_of(weight)) and record.checksums and not record.supplied
    ]
    return set(drawn).difference(base.changed(index, drawn))
