"""Slices of a split weight along its first axis: a chunk of a vocabulary, or one expert.

Reading a slice or multiplying by it touches only the leaves under it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn._core import plan as core
from slicenn._core.elements import Block, Elements, Indices, Points, as_axis, as_indices
from slicenn._core.partition import Partition
from slicenn.torch._kernels import linear
from slicenn.torch._kernels.products import Piece, sum_products
from slicenn.torch._storage.assemble import cat, restrict
from slicenn.torch._storage.plans import Flags, Span
from slicenn.torch._storage.state import Leaves, SplitState

T = TypeVar("T")

# A slice that is in more runs than this is copied, since each run takes an operation of its own.
_MOST_RUNS = 128

_shared: ContextVar[dict[object, object] | None] = ContextVar("shared", default=None)


@contextlib.contextmanager
def sharing_views() -> Iterator[None]:
    """A block, such as one call of a layer, in which all reads of a leaf share one autograd node.

    The derivative of `leaf[i]` is a tensor of the leaf's size. A loop over the experts would make
    one for each expert, where the derivative of `leaf.unbind()` makes one in all.
    """
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def is_sharing_views() -> bool:
    return _shared.get() is not None


def _memoized(purpose: str, leaves: Leaves, make: Callable[[], T]) -> T:
    """`make()`, which is called once for these leaves inside a `sharing_views` block."""
    made, key = _shared.get(), (purpose, *map(id, leaves))
    if made is None:
        return make()
    if key not in made:
        made[key] = (make(), leaves)  # the leaves are kept, so that their ids are not reused
    return cast(tuple[T, Leaves], made[key])[0]


def _shares_views(leaf: Tensor) -> bool:
    return leaf.requires_grad and torch.is_grad_enabled() and is_sharing_views()


def _row(leaf: Tensor, row: int) -> Tensor:
    return _memoized("rows", [leaf], leaf.unbind)[row] if _shares_views(leaf) else leaf[row]


def reaching_all_leaves(result: Tensor, leaves: Leaves) -> Tensor:
    """`result`, made to give a gradient of zeros to the trainable leaves that it did not read.

    A stock weight gets a gradient whichever rows were read, and DDP and FSDP2 need every rank to
    agree.
    """
    trainable = [leaf for leaf in leaves if leaf.requires_grad]
    if not (trainable and torch.is_grad_enabled()):
        return result
    nothing = _memoized("none", trainable, lambda: cat([x[:0].flatten() for x in trainable], 0))
    return result - nothing.sum().to(result.dtype)  # adding zero would turn -0.0 into 0.0


class Run(NamedTuple):
    """Consecutive rows of a slice that lie together in one leaf."""

    rows: Tensor  # a view of the leaf
    span: Span  # where they are in the slice


class _RunTable(NamedTuple):
    """Run `i` has the weight's rows from `starts[i]`, which are a leaf's rows from `inner[i]`."""

    starts: Indices  # ends with the number of rows
    leaves: Indices
    inner: Indices


def _run_table(partition: Partition, device: torch.device, flags: Flags) -> _RunTable:
    plan = core.lookup_plan(partition, bundle=False)
    group, row = plan.table.T
    starts = np.flatnonzero(np.r_[True, (np.diff(group) != 0) | (np.diff(row) != 1)])
    leaves = np.array([leaf for (leaf,) in plan.groups])[group[starts]]
    return _RunTable(np.r_[starts, len(row)], leaves, row[starts])


def runs(split: SplitState, leaves: Leaves, rows: range) -> list[Run] | None:
    """The runs that make up these rows. None if there are many, or the regions are not rows."""
    if split.cut_axis != 0:
        return None
    table = split.plan(_run_table, leaves)
    first, last = (table.starts.searchsorted([rows[0], rows[-1]], "right") - 1).tolist()
    if last - first >= _MOST_RUNS:
        return None
    leaf_runs = []
    for number in range(first, last + 1):
        begins, ends = table.starts[number : number + 2].tolist()
        start, length = max(begins, rows.start), min(ends, rows.stop) - max(begins, rows.start)
        leaf, inner = leaves[table.leaves[number]], int(table.inner[number]) + start - begins
        view = _row(leaf, inner)[None] if length == 1 else leaf.narrow(0, inner, length)
        leaf_runs.append(Run(view, Span(start - rows.start, length)))
    return leaf_runs


def read(split: SplitState, leaves: Leaves, rows: range, dtype: torch.dtype) -> Tensor:
    """A new tensor with `weight[rows].to(dtype)`."""
    weight_dtype = split.weight_dtype(leaves)  # a wider leaf is rounded to this first
    leaf_runs = runs(split, leaves, rows)
    if leaf_runs is not None and torch.is_grad_enabled():  # a recorded write costs a whole gradient
        parts = [view.to(weight_dtype).to(dtype) for view, _ in leaf_runs]
        return reaching_all_leaves(cat(parts, 0), leaves)
    out = leaves[0].new_empty((len(rows), *split.shape[1:]), dtype=dtype)
    if leaf_runs is not None:
        for view, span in leaf_runs:
            restrict(out, 0, span).copy_(view.to(weight_dtype))
        return out
    # An overlay's `rest` comes first, and the regions then overwrite it.
    for elements, leaf in zip(split.partition.elements.values(), leaves, strict=True):
        if part := _part_within(elements, rows):
            out[part[1].key()] = leaf[part[0]].to(weight_dtype).to(dtype)
    return reaching_all_leaves(out, leaves)


def _part_within(elements: Elements, rows: range) -> tuple[slice | Indices, Elements] | None:
    """An index for the part of a leaf that lies in these rows, and its elements in the slice."""
    if isinstance(elements, Points):
        size = math.prod(elements.frame[1:])
        start, stop = elements.flat.searchsorted([rows.start * size, rows.stop * size]).tolist()
        frame = (len(rows), *elements.frame[1:])
        points = Points(elements.flat[start:stop] - rows.start * size, frame)
        return (slice(start, stop), points) if stop > start else None
    positions = as_indices(elements.axes[0])
    inside = np.flatnonzero((positions >= rows.start) & (positions < rows.stop))
    if not len(inside):
        return None
    block = Block((as_axis(positions[inside] - rows.start), *elements.axes[1:]))
    return Block((as_axis(inside),)).key()[0], block


def rows_product(
    x: Tensor, split: SplitState, leaves: Leaves, rows: range, out_axis: int
) -> Tensor | None:
    """`F.linear` with some rows of a matrix that has its outputs along `out_axis`.

    None says to copy the rows.
    """
    leaf_runs, dtype = runs(split, leaves, rows), split.weight_dtype(leaves)
    if leaf_runs is None or (out_axis and x.shape[-1] != len(rows)):
        return None
    if len(leaf_runs) == 1:
        matrix = leaf_runs[0].rows.to(dtype)
        y = F.linear(x, matrix.t() if out_axis else matrix)
    elif out_axis == 0:
        y = cat([F.linear(x, view.to(dtype)) for view, _ in leaf_runs], -1)
    else:
        pieces = [Piece(view.to(dtype).t(), None, span) for view, span in leaf_runs]
        y = sum_products(x.to(linear.autocast_dtype(x, dtype) or x.dtype), pieces, split.shape[1])
    return reaching_all_leaves(y, leaves)


class _Entry(NamedTuple):
    """One matrix of a 3-D weight, as a split weight of its own."""

    split: SplitState
    # For each of its leaves: the position of the whole weight's leaf, and which row of that it is.
    # A region of single elements is cut into one piece for each matrix, and has their `sizes`.
    parts: Sequence[tuple[int, int, list[int] | None]]


def _entries(partition: Partition, device: torch.device, flags: Flags) -> dict[int, _Entry]:
    """An empty cache of `_Entry` by index, kept among the weight's plans."""
    return {}


def _entry(split: SplitState, index: int) -> _Entry:
    """The matrix `weight[index]` as a 2-D split weight, and where its leaves lie."""
    shape, elements = split.shape[1:], dict[str, Elements]()
    parts: list[tuple[int, int, list[int] | None]] = []
    for position, (name, whole) in enumerate(split.partition.elements.items()):
        part = _part_within(whole, range(index, index + 1))
        if part and isinstance(whole, Points):
            elements[name] = Points(cast(Points, part[1]).flat, shape)
            bounds = whole.flat.searchsorted(np.arange(split.shape[0] + 1) * math.prod(shape))
            parts.append((position, index, np.diff(bounds).tolist()))
        elif part and isinstance(whole, Block):
            elements[name] = Block(whole.axes[1:])
            parts.append((position, cast(slice, part[0]).start, None))
    return _Entry(split.for_part(Partition(shape, shape, elements, (), split.is_overlay)), parts)


def entry_product(
    x: Tensor, split: SplitState, leaves: Leaves, index: int, bias: Tensor | None, out_axis: int
) -> Tensor | None:
    """`F.linear` with the matrix `weight[index]`. None says to copy the matrix."""
    dtype = split.weight_dtype(leaves)
    if leaf_runs := runs(split, leaves, range(index, index + 1)):
        matrix = leaf_runs[0].rows[0].to(dtype)
        return reaching_all_leaves(F.linear(x, matrix.t() if out_axis else matrix, bias), leaves)
    if split.partition.growth:
        return None
    # Regions that cut only a later axis are the same in every matrix.
    entries, key = split.plan(_entries, leaves), index if split.cut_axis is None else 0
    if key not in entries:
        entries[key] = _entry(split, key)
    entry_leaves = []
    for position, row, sizes in entries[key].parts:
        leaf, row = leaves[position], row + index - key
        part = _row(leaf, row) if sizes is None else _piece(leaf, sizes, row)
        entry_leaves.append(part if part.dtype == dtype else part.to(dtype))
    y = linear.linear(x, entries[key].split, entry_leaves, bias, out_axis)
    return y if len(entry_leaves) == len(leaves) else reaching_all_leaves(y, leaves)


def _piece(leaf: Tensor, sizes: list[int], number: int) -> Tensor:
    """Piece `number` of a leaf of single elements, which is cut into pieces of `sizes`."""
    if _shares_views(leaf):
        return _memoized("pieces", [leaf], lambda: leaf.split(sizes))[number]
    return leaf.narrow(0, sum(sizes[:number]), sizes[number])
