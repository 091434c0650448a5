"""The regions that hold tokens' rows in a model's tables.

A *table* is a weight that token ids index: an embedding, an output head or a head's bias.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from slicenn._core.elements import (
    Block,
    Elements,
    Indices,
    Shape,
    as_axis,
    as_indices,
    is_whole,
    slab,
)
from slicenn._core.errors import SliceError, about
from slicenn._core.model.editor import LeafWrite
from slicenn._core.model.edits import WeightEdit, WeightInfo, steps_to
from slicenn._core.partition import REST, check_name
from slicenn._core.region import IndexLike, parse_index, resolve_index

Table = WeightInfo[Any]


def is_automatic(name: str) -> bool:
    """Whether slicenn adds this region by itself.

    A gap has the rows of tokens that a tokenizer had beyond the end of the table. A tail has the
    rows that a model keeps after its last token.
    """
    return re.fullmatch(r"(gap|tail)\d+", name) is not None


def existing_ids(ids: IndexLike, size: int) -> list[int]:
    """Check an integer, list, range or array of ids against a table's size, and return a list."""
    try:
        index = parse_index(ids)
    except SliceError as error:
        raise SliceError("tokens must be a list of strings, or of integers.") from error
    if not isinstance(index, slice):
        outside = [i for i in np.atleast_1d(index).tolist() if not -size <= i < size]
        if outside:
            raise SliceError(
                f"id {outside[0]} is out of range for a table of {size} rows. Use add_tokens() "
                "for new tokens, with a tokenizer that does not have them yet or one that does."
            )
    resolved = as_indices(resolve_index(index, size, "the vocabulary")).tolist()
    if not resolved:
        raise SliceError("tokens is empty. Give at least one.")
    return resolved


def plan_rows(table: Table, name: str, ids: Sequence[int], *, start_as_mean: bool) -> WeightEdit:
    """Make the rows `ids` of a table the region `name`."""
    with about(table.paths[0]):
        check_name(name)
        assert table.token_axis is not None
        elements = slab(table.shape, table.token_axis, as_axis(ids))
        if start_as_mean and any(map(_is_tail, table.partition.names)):
            raise SliceError(
                "the model keeps rows of its own after the last token, which have moved once "
                "already. Add all tokens in one call, or merge() first."
            )
        return plan_regions(table, {name: elements}, min(ids), start_as_mean=start_as_mean)


def plan_regions(
    table: Table, regions: dict[str, Elements], token_count: int, *, start_as_mean: bool
) -> WeightEdit:
    """Make these regions of a table, and a gap region before them if they need one."""
    regions = gap_region(table, regions.values(), token_count) | regions
    writes = [LeafWrite(name, None, True) for name in regions] if start_as_mean else []
    return WeightEdit(
        table, steps_to(table.partition, regions), writes, fp32_dtypes(table, regions)
    )


def with_tail(edit: WeightEdit, start: int, stop: int) -> WeightEdit:
    """Extend an edit so that the table ends at `stop`, with a tail region from row `start` on."""
    table, name = edit.info, f"tail{start}"
    with about(table.paths[0]):
        elements = slab(table.shape, table.token_axis or 0, range(start, stop))
        steps = steps_to(edit.steps[-1].after if edit.steps else table.partition, {name: elements})
    writes = [*edit.writes, LeafWrite(name, None, True)]
    dtypes = {**fp32_dtypes(table, [name]), **edit.dtypes}
    return edit._replace(steps=edit.steps + steps, writes=writes, dtypes=dtypes)


def token_regions(table: Table) -> dict[str, Indices]:
    """The ids of each region of whole rows that a user made."""
    elements = {n: c for n, c in table.partition.elements.items() if n != REST}
    regions = {n: row_ids(c, table.token_axis, table.shape) for n, c in elements.items()}
    return {n: ids for n, ids in regions.items() if ids is not None and not is_automatic(n)}


def length(edit: WeightEdit) -> int:
    """How many rows a table has after the edit."""
    assert edit.info.token_axis is not None
    return edit.shape[edit.info.token_axis]


def size_after(edits: Iterable[WeightEdit]) -> int:
    """How many ids every table needs rows for, to hold the regions that these edits make."""
    size = 0
    for edit in edits:
        axis = edit.info.token_axis
        if axis is not None and edit.resize is not None:
            size = max(size, edit.resize[axis])
        for after, names, _ in edit.steps:
            for name in names:
                ids = None if _is_tail(name) else row_ids(after.elements[name], axis, after.shape)
                size = size if ids is None else max(size, int(ids.max()) + 1)
    return size


def row_ids(elements: Elements, axis: int | None, shape: Shape) -> Indices | None:
    """The ids of a region that is whole rows of a table; None for any other."""
    if axis is None or not isinstance(elements, Block):
        return None
    sizes = enumerate(zip(elements.axes, shape, strict=True))
    whole = all(d == axis or (is_whole(a, size) and a[0] == 0) for d, (a, size) in sizes)
    return as_indices(elements.axes[axis]) if whole else None


def gap_region(table: Table, regions: Iterable[Elements], token_count: int) -> dict[str, Elements]:
    """A gap region for the ids between the table's end and `regions`, if all have tokens."""
    axis = table.token_axis
    assert axis is not None
    size = table.shape[axis]
    runs = [as_indices(elements.axes[axis]) for elements in regions if isinstance(elements, Block)]
    start = min((int(run.min()) for run in runs if run.max() >= size), default=size)
    if not size < start <= token_count:
        return {}
    return {f"gap{size}": slab(table.shape, axis, range(size, start))}


def fp32_dtypes(table: Table, names: Iterable[str]) -> dict[str, str]:
    """fp32 for these regions, now and after a cast: half precision rounds small updates away."""
    return {} if table.dtype == "F64" else dict.fromkeys(names, "F32")


def _is_tail(name: str) -> bool:
    return is_automatic(name) and name.startswith("tail")
