"""Which of a file's entries goes into which of a model's weights, whatever the model's class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from slicenn._core.files.manifest import FileEntry
from slicenn._core.files.pairing import by_path, check_distinct, path_index
from slicenn._core.model.weight_info import WeightInfo

Table = WeightInfo[Any]
# Before a role, it marks the layer that an adapter has replaced by a copy of its own.
ORIGINAL = "original "


def pairs_of(entries: Sequence[FileEntry], model: Sequence[Table]) -> list[tuple[FileEntry, Table]]:
    """Pair each of a file's entries with the weight that it loads into.

    A token table is matched by its name, or else by its role; any other weight by its path.
    The model may lack a table, as an encoder lacks a head, and then has no use for its rows.
    """
    saved = [entry for entry in entries if entry.token_axis is not None]
    tables = [info for info in model if info.token_axis is not None]
    pairs = [(entry, table) for table in tables for entry in _entries_for(table, saved, tables)]
    index = path_index(model)
    for entry in entries:
        if entry.token_axis is None:
            pairs += [(entry, info) for info in by_path(entry, index)]
    check_distinct(pairs)
    return pairs


def _entries_for(
    table: Table, saved: Sequence[FileEntry], tables: Sequence[Table]
) -> list[FileEntry]:
    if not any(role.startswith(ORIGINAL) for role in table.roles):
        # A layer that has no copy stands for the copy that trained, not for the one it replaced.
        replaced = {ORIGINAL + role for entry in saved for role in entry.roles}
        saved = [entry for entry in saved if not (entry.roles and replaced >= set(entry.roles))]
    found = []
    for own in table.paths:
        ends = {r: max(_shared_end(own, path) for path in r.paths) for r in saved}
        longest = max(ends.values(), default=0)
        best = [entry for entry in ends if ends[entry] == longest]
        # An entry that another table fits better is that table's.
        if longest > 1 and len(best) == 1 and longest >= _best_fit(best[0], own, tables):
            found += best
    for role in table.roles:
        met = any(role in entry.roles for entry in found)
        if not met and not (found and role != "head"):
            plain = role.removeprefix(ORIGINAL)
            found += [r for r in saved if role in r.roles] or [r for r in saved if plain in r.roles]
    return list(dict.fromkeys(found))


def _best_fit(entry: FileEntry, own: str, tables: Sequence[Table]) -> int:
    """How well any table fits that path of the entry which is most like `own`."""
    path = max(entry.paths, key=lambda path: _shared_end(own, path))
    return max(_shared_end(path, other) for table in tables for other in table.paths)


def _shared_end(one: str, other: str) -> int:
    """How many last parts two paths have in common. Classes differ in the first ones."""
    parts = list(zip(one.split(".")[::-1], other.split(".")[::-1], strict=False))
    return next((count for count, (a, b) in enumerate(parts) if a != b), len(parts))
