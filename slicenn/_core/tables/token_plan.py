"""Planning the load of a token file: which table each entry goes into, and at which ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from slicenn._core.axes import permuted
from slicenn._core.elements import Block, Indices, as_axis, as_indices, slab
from slicenn._core.errors import SliceError, about
from slicenn._core.files import load_plan
from slicenn._core.files.load_plan import LoadPlan, Pair
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model.edits import TargetRegion, WeightEdit
from slicenn._core.model.weight import W
from slicenn._core.partition import REST, check_name
from slicenn._core.tables import rows
from slicenn._core.tables.add import with_growth
from slicenn._core.tables.rows import Table, is_automatic
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer.additions import Additions, saved_additions, vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import Learned

# Prefixed to the role of a layer that PEFT's `modules_to_save` has replaced by a trainable copy.
ORIGINAL = "original "


def plan_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    manifest: Manifest,
    name: str | None,
    check_base: bool,
) -> tuple[LoadPlan, Additions, list[int]]:
    """Plan the loading of a token file. Tables are found by name or role, and rows by token.

    Returns:
        The changes to the model and to the tokenizer, and the ids that the file's rows will have.
    """
    from tokenizers import AddedToken

    if manifest.tokens is None:
        raise SliceError("the file has no tokens, as save_regions() wrote it. Use load_regions().")
    tokens = [
        AddedToken(t.content, **t.options)
        if t.parts is None
        else Learned(t.content, t.parts, t.score)
        for t in manifest.tokens
    ]
    known = vocabulary_of(tokenizer)
    additions = saved_additions(tokenizer, known, tokens)
    new_ids = dict(zip((token.id for token in manifest.tokens), additions.ids, strict=True))
    _check_new_ids(manifest, new_ids, check_base)
    names = _renaming(manifest, name)
    regions = {
        names.get(region, region): _renumbered(ids, new_ids)
        for entry in reversed(manifest.weights)
        for region, ids in row_regions(entry).items()
        if region in entry.saved
    }
    added_ids = {*tokenizer.added_tokens_decoder, *additions.ids}
    token_count = max([*known.values(), *additions.ids]) + 1

    weights = list(map(vocabulary.describe, vocabulary.editor.index.weights))
    pairs, edits = _pair_entries(manifest.weights, weights), []
    for entry, info in pairs:
        if entry.token_axis is None or info.token_axis is None:
            edits.append(load_plan.plan_weight(manifest, entry, info))
            continue
        with about(info.paths[0]):
            table = load_plan.with_saved_shape(entry, info)
            placed = _place_regions(entry, table, new_ids, names, token_count)
            edit = load_plan.plan_regions(manifest, entry, info, placed, added_ids)
        new = [name for name in placed if not info.split or name not in info.split.elements]
        edits.append(edit._replace(dtypes=rows.fp32_dtypes(info, new) | dict(edit.dtypes)))
    growing = [table for table in vocabulary.tables if table not in vocabulary.fixed_tables]
    unsaved = [table for table in growing if all(edit.info is not table for edit in edits)]
    edits += [_grow_unsaved_table(table, regions, token_count) for table in unsaved]
    _check_lengths([edit for edit in edits if edit.info in growing])

    regions = {region: ids for region, ids in regions.items() if not is_automatic(region)}
    if nameless := [region for region, ids in regions.items() if ids.min() >= token_count]:
        additions.warnings.append(
            f"the tokenizer has no tokens for the rows of region {nameless[0]!r}, and the file "
            "holds none. Load with the tokenizer that was used in training."
        )
    all_ids = list(dict.fromkeys(i for ids in regions.values() for i in ids.tolist()))
    return LoadPlan(pairs, with_growth(vocabulary, edits)), additions, all_ids


def row_regions(entry: FileEntry) -> dict[str, Indices]:
    """The ids of each region of a saved table that is whole rows."""
    regions = {n: rows.row_ids(e, entry.token_axis, entry.base) for n, e in entry.regions.items()}
    return {name: ids for name, ids in regions.items() if ids is not None}


def _renumbered(ids: Indices, new_ids: Mapping[int, int]) -> Indices:
    moved = np.array([new_ids.get(old, old) for old in ids.tolist()])
    if len(np.unique(moved)) < len(moved):
        raise SliceError("two saved rows would get one id. Load with the base's own tokenizer.")
    return moved


def _check_new_ids(manifest: Manifest, new_ids: Mapping[int, int], check_base: bool) -> None:
    """Refuse new ids that would put a token's row where it does not belong."""
    regions = (ids for entry in manifest.weights for ids in row_regions(entry).values())
    in_regions = {i for ids in regions for i in ids.tolist()}
    for token in manifest.tokens or ():
        if new_ids[token.id] == token.id:
            continue
        if check_base and new_ids[token.id] < (manifest.base_tokens or 0):
            raise SliceError(
                f"token {token.content!r} would get id {new_ids[token.id]}, whose row belongs to "
                "one of the base's own tokens. Load with the base's tokenizer, or pass "
                "check_base=False."
            )
        if token.id not in in_regions:
            raise SliceError(
                f"token {token.content!r} would get id {new_ids[token.id]}, but the file has its "
                f"row merged into the table at {token.id}. Load with the base's own tokenizer."
            )


def _renaming(manifest: Manifest, name: str | None) -> dict[str, str]:
    """The file's one token region mapped to `name`, if the caller gave one."""
    if name is None:
        return {}
    check_name(name)
    tables = [entry for entry in manifest.weights if entry.token_axis is not None]
    regions = {n for entry in tables for n in entry.saved if n != REST and not is_automatic(n)}
    if len(regions) != 1:
        raise SliceError(
            f"name={name!r} renames one region, and the file's tables have {len(regions)}. Leave "
            "it out, or save each region in a file of its own."
        )
    return {regions.pop(): name}


def _place_regions(
    entry: FileEntry,
    table: Table,
    new_ids: Mapping[int, int],
    names: Mapping[str, str],
    token_count: int,
) -> dict[str, TargetRegion]:
    """Where each saved region goes in the table, with its rows at their tokens' new ids."""
    order, axis = load_plan.axis_permutation(entry, table), table.token_axis
    assert axis is not None
    saved, size = permuted(entry.base, order), table.shape[axis]
    # Rows of the saved base that the table lacks can only be added tokens'.
    beyond = saved[axis] - size
    if (
        order[axis] != entry.token_axis
        or any(a != b for d, (a, b) in enumerate(zip(saved, table.shape, strict=True)) if d != axis)
        or beyond > sum(size <= row < saved[axis] for row in new_ids)
    ):
        raise load_plan.wrong_shape(saved, table.shape)
    grown, row_ids, placed = {growth.name for growth in entry.growth}, row_regions(entry), {}
    for source in entry.regions:
        name = names.get(source, source)
        if source in row_ids and source in entry.saved:
            placed[name] = _place_rows(table, name, source, _renumbered(row_ids[source], new_ids))
        elif source not in row_ids and (source in entry.saved or source not in grown):
            placed[name] = load_plan.at_saved_position(entry, source, order)
    gap = rows.gap_region(table, [target.elements for target in placed.values()], token_count)
    return {name: TargetRegion(None, elements) for name, elements in gap.items()} | placed


def _place_rows(table: Table, name: str, source: str | None, ids: Indices) -> TargetRegion:
    """The region `name` of these ids, and the order in which to take the saved rows for it."""
    axis, existing = table.token_axis, table.partition.elements.get(name)
    assert axis is not None
    wanted = np.sort(ids) if ids.max() >= table.shape[axis] else ids
    if existing is not None:
        wanted = as_indices(existing.axes[axis]) if isinstance(existing, Block) else ids[:0]
        if not np.array_equal(np.sort(wanted), np.sort(ids)):
            raise SliceError(
                f"its region {name!r} holds other rows than the file's. Pass name= to give the "
                "file's region another name."
            )
    ascending = np.argsort(ids)
    pick = as_axis(ascending[np.searchsorted(ids[ascending], wanted)])
    shape = (*table.shape[:axis], len(ids), *table.shape[axis + 1 :])
    return TargetRegion(
        source, slab(table.shape, axis, as_axis(wanted)), slab(shape, axis, pick).key()
    )


def _grow_unsaved_table(table: Table, regions: dict[str, Indices], token_count: int) -> WeightEdit:
    """Give a table that the file does not hold a row for each new token, starting as its mean."""
    with about(table.paths[0]):
        beyond = {name: ids for name, ids in regions.items() if ids.max() >= table.row_count}
        placed = {n: _place_rows(table, n, None, ids).elements for n, ids in beyond.items()}
        return rows.plan_regions(table, placed, token_count, start_as_mean=True)


def _check_lengths(edits: Sequence[WeightEdit]) -> None:
    shortest = min(edits, key=rows.length)
    if rows.length(shortest) < rows.size_after(edits):
        raise SliceError(
            f"{shortest.info.paths[0]}: the file lacks some of its new rows. Save with a selector "
            "that covers the embedding, head and bias, such as the region's name."
        )


def _pair_entries(entries: Sequence[FileEntry], model: Sequence[Table]) -> list[Pair]:
    """Pair each of a file's entries with the weight that it loads into.

    A token table is matched by its name, or else by its role; any other weight by its path.
    The model may lack a table, as an encoder lacks a head, and then has no use for its rows.
    """
    saved = [entry for entry in entries if entry.token_axis is not None]
    tables = [info for info in model if info.token_axis is not None]
    pairs = [(entry, table) for table in tables for entry in _entries_for(table, saved, tables)]
    index = load_plan.path_index(model)
    for entry in entries:
        if entry.token_axis is None:
            pairs += [(entry, info) for info in load_plan.weights_for_entry(entry, index)]
    load_plan.check_distinct(pairs)
    return pairs


def _entries_for(
    table: Table, saved: Sequence[FileEntry], tables: Sequence[Table]
) -> list[FileEntry]:
    """The saved entries that load into a table: by the end of their path, or else by role."""
    if not any(role.startswith(ORIGINAL) for role in table.roles):
        # A layer that has no copy stands for the copy that trained, not for the one it replaced.
        replaced = {ORIGINAL + role for entry in saved for role in entry.roles}
        saved = [entry for entry in saved if not (entry.roles and replaced >= set(entry.roles))]
    matches = []
    for model_path in table.paths:
        ends = {r: max(_common_suffix(model_path, path) for path in r.paths) for r in saved}
        longest = max(ends.values(), default=0)
        best = [entry for entry in ends if ends[entry] == longest]
        # An entry that another table fits better is that table's.
        if longest > 1 and len(best) == 1 and longest >= _best_fit(best[0], model_path, tables):
            matches += best
    for role in table.roles:
        met = any(role in entry.roles for entry in matches)
        if not met and not (matches and role != "head"):
            plain = role.removeprefix(ORIGINAL)
            matches += [r for r in saved if role in r.roles] or [
                r for r in saved if plain in r.roles
            ]
    return list(dict.fromkeys(matches))


def _best_fit(entry: FileEntry, model_path: str, tables: Sequence[Table]) -> int:
    """How well any table fits that path of the entry which is most like `model_path`."""
    path = max(entry.paths, key=lambda path: _common_suffix(model_path, path))
    return max(_common_suffix(path, other) for table in tables for other in table.paths)


def _common_suffix(one: str, other: str) -> int:
    """How many last parts two paths have in common. Classes differ in the first ones."""
    parts = list(zip(one.split(".")[::-1], other.split(".")[::-1], strict=False))
    return next((count for count, (a, b) in enumerate(parts) if a != b), len(parts))
