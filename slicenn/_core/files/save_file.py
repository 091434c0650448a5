"""Saving, for any back end: what a file must hold, and how it describes that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from slicenn._core.elements import ArrayKey
from slicenn._core.errors import SliceError
from slicenn._core.files import encoding, fingerprint
from slicenn._core.files.encoding import FileOrStream
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model import base, refusals
from slicenn._core.model.difference import Difference, from_record
from slicenn._core.model.editor import Editor
from slicenn._core.model.edits import WeightInfo, describe
from slicenn._core.model.weight import Leaf, Values, W
from slicenn._core.partition import REST


class TokenMetadata(NamedTuple):
    """What a file of tokens says beyond a file of regions."""

    describe: Callable[[Any], WeightInfo[Any]]  # tells what a table is to its model
    with_tokens: Callable[[Manifest], Manifest]


def save(
    editor: Editor[W],
    file: FileOrStream,
    selectors: Sequence[str] = (),
    tokens: TokenMetadata | None = None,
) -> None:
    """Write the selected leaves, or without selectors all that the recorded base lacks.

    Selectors also bring the changed buffers of the selected leaves' modules.
    """
    if not encoding.is_stream(file, "write"):
        encoding.check_replaceable(encoding.as_path(file))
    index = editor.index
    index.check_enabled()
    selected = index.leaves(selectors) if selectors else []
    difference = from_record(index)
    leaves = _with_buffers(selected, difference) if selectors else difference.leaves
    if not leaves:
        raise SliceError(
            "there is nothing to save: the model has no region, and nothing in it is known to have "
            "changed. Split the model first, or pass selectors."
        )
    write(editor, file, leaves, difference, tokens)


def write(
    editor: Editor[W],
    file: FileOrStream,
    leaves: Sequence[Leaf[W]],
    difference: Difference[W],
    tokens: TokenMetadata | None = None,
) -> None:
    """Write these leaves, which may be none, and identify the base that `difference` is from."""
    index, info_of = editor.index, describe if tokens is None else tokens.describe
    for leaf in leaves:
        if leaf.name == REST and leaf.weight.packed:
            raise refusals.packed_rest_in_file(leaf.address)
    values = {leaf: _exported(editor, leaf) for leaf in leaves}
    buffers = set(index.buffers)
    flags: dict[W, dict[str, bool]] = {}
    for leaf in leaves:
        if leaf.weight not in buffers:
            flags.setdefault(leaf.weight, {})[leaf.name] = index.trains(leaf)
    entries = {w: _entry(info_of(w), saved, difference) for w, saved in flags.items()}
    for weight in _only_initialized(difference, list(entries)):
        entries[weight].optional = True
    fingerprint.add_fingerprints(index, entries)
    saved_buffers = [leaf.weight for leaf in leaves if leaf.weight in buffers]
    manifest = Manifest(
        tuple(entries.values()),
        tuple(buffer.path for buffer in saved_buffers),
        base=fingerprint.base_groups(index, {leaf.weight for leaf in leaves}, difference.tensors),
        resized_buffers=tuple(
            buffer.path
            for buffer in saved_buffers
            if base.was_resized(buffer) or difference.base_shape(buffer) != buffer.shape
        ),
    )
    tensors = {
        entries[leaf.weight].key(leaf.name) if leaf.weight in entries else leaf.address: array
        for leaf, array in values.items()
    }
    manifest = manifest if tokens is None else tokens.with_tokens(manifest)
    editor.on_first_rank(lambda: encoding.write(editor, file, manifest, tensors))
    editor.note_in_file(leaves)


def _entry(info: WeightInfo[W], saved: dict[str, bool], difference: Difference[W]) -> FileEntry:
    """A weight's entry. `saved` names the leaves that the file holds, with whether each trains."""
    weight, split, base_shape = info.weight, info.split, difference.base_shape(info.weight)
    return FileEntry(
        {name: part for name, part in split.elements.items() if name != REST} if split else {},
        split.growth if split else (),
        # With its stock paths too, an entry also loads into the model without its adapters.
        paths=tuple(dict.fromkeys([*info.paths, *map(difference.index.stock_path, info.paths)])),
        base=split.base if split else info.shape,
        dtype=info.dtype,
        saved=saved,
        axis_order=info.axis_order,
        roles=info.roles,
        token_axis=info.token_axis,
        overlay=bool(split and split.stays_overlay),
        own_dtype=tuple(name for name in saved if name in weight.region_dtypes),
        resized_from=base_shape if REST in saved and base_shape != weight.base_shape else None,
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


def _with_buffers(leaves: list[Leaf[W]], difference: Difference[W]) -> list[Leaf[W]]:
    modules = {id(owner.module) for leaf in leaves for owner in leaf.weight.owners}
    buffers = (buffer for buffer in difference.index.buffers if buffer in difference.tensors)
    beside = (b for b in buffers if any(id(owner.module) in modules for owner in b.owners))
    return leaves + [Leaf(buffer, None) for buffer in beside]


def _only_initialized(difference: Difference[W], weights: Sequence[W]) -> set[W]:
    """The unsplit weights that still have the random values that they were drawn with."""
    drawn = [
        weight
        for weight in weights
        if weight.split is None and weight in difference.drawn
        if (record := base.record_of(weight)) and record.checksums
    ]
    return set(drawn).difference(base.changed(difference.index, drawn))
