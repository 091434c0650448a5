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
from slicenn.torch._storage.assemble import cat, restrict, with_zero_gradients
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


def _once(purpose: str, leaves: Leaves, make: Callable[[], T]) -> T:
    """`make()`, which is called once for these leaves inside a `sharing_views` block."""
    made, key = _shared.get(), (purpose, *map(id, leaves))
    if made is None:
        return make()
    if key not in made:
        made[key] = (make(), leaves)  # the leaves are kept, so that their ids stay theirs
    return cast(tuple[T, Leaves], made[key])[0]


def _shares_views(leaf: Tensor) -> bool:
    return leaf.requires_grad and torch.is_grad_enabled() and is_sharing_views()


def _row(leaf: Tensor, row: int) -> Tensor:
    return _once("rows", [leaf], leaf.unbind)[row] if _shares_views(leaf) else leaf[row]


def reaching_all_leaves(result: Tensor, leaves: Leaves) -> Tensor:
    """`result`, made to give a gradient of zeros to the trainable leaves that it did not read."""
    trainable = [leaf for leaf in leaves if leaf.requires_grad]
    if not (trainable and torch.is_grad_enabled()):
        return result
    nothing = _once("none", trainable, lambda: cat([leaf[:0].flatten() for leaf in trainable], 0))
    return with_zero_gradients(result, [nothing])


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
    found = []
    for number in range(first, last + 1):
        begins, ends = table.starts[number : number + 2].tolist()
        start, length = max(begins, rows.start), min(ends, rows.stop) - max(begins, rows.start)
        leaf, inner = leaves[table.leaves[number]], int(table.inner[number]) + start - begins
        view = _row(leaf, inner)[None] if length == 1 else leaf.narrow(0, inner, length)
        found.append(Run(view, Span(start - rows.start, length)))
    return found


def read(split: SplitState, leaves: Leaves, rows: range, dtype: torch.dtype) -> Tensor:
    """A new tensor with `weight[rows].to(dtype)`."""
    own = split.weight_dtype(leaves)  # a leaf that is stored wider is rounded to this first
    found = runs(split, leaves, rows)
    if found is not None and torch.is_grad_enabled():  # a recorded write costs a whole gradient
        return reaching_all_leaves(cat([view.to(own).to(dtype) for view, _ in found], 0), leaves)
    out = leaves[0].new_empty((len(rows), *split.shape[1:]), dtype=dtype)
    if found is not None:
        for view, span in found:
            restrict(out, 0, span).copy_(view.to(own))
        return out
    # An overlay's `rest` comes first, and the regions then overwrite it.
    for elements, leaf in zip(split.partition.elements.values(), leaves, strict=True):
        if part := _part_within(elements, rows):
            out[part[1].key()] = leaf[part[0]].to(own).to(dtype)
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
    found, dtype = runs(split, leaves, rows), split.weight_dtype(leaves)
    if found is None or (out_axis and x.shape[-1] != len(rows)):
        return None
    if len(found) == 1:
        matrix = found[0].rows.to(dtype)
        y = F.linear(x, matrix.t() if out_axis else matrix)
    elif out_axis == 0:
        y = cat([F.linear(x, view.to(dtype)) for view, _ in found], -1)
    else:
        pieces = [Piece(view.to(dtype).t(), None, span) for view, span in found]
        y = sum_products(x.to(linear.autocast_dtype(x, dtype) or x.dtype), pieces, split.shape[1])
    return reaching_all_leaves(y, leaves)


class _Entry(NamedTuple):
    """One matrix of a 3-D weight, as a split weight of its own."""

    split: SplitState
    # For each of its leaves: the position of the whole weight's leaf, and which row of that it is.
    # A region of single elements is cut into one piece for each matrix, and has their `sizes`.
    parts: Sequence[tuple[int, int, list[int] | None]]


def _entries(partition: Partition, device: torch.device, flags: Flags) -> dict[int, _Entry]:
    """A plan that fills up as the weight's matrices are first used."""
    return {}


def _entry(split: SplitState, index: int) -> _Entry:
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
    if found := runs(split, leaves, range(index, index + 1)):
        matrix = found[0].rows[0].to(dtype)
        return reaching_all_leaves(F.linear(x, matrix.t() if out_axis else matrix, bias), leaves)
    if split.partition.growth:
        return None
    # Regions that cut only a later axis are the same in every matrix.
    entries, key = split.plan(_entries, leaves), index if split.cut_axis is None else 0
    if key not in entries:
        entries[key] = _entry(split, key)
    own = []
    for position, row, sizes in entries[key].parts:
        leaf, row = leaves[position], row + index - key
        part = _row(leaf, row) if sizes is None else _piece(leaf, sizes, row)
        own.append(part if part.dtype == dtype else part.to(dtype))
    y = linear.linear(x, entries[key].split, own, bias, out_axis)
    return y if len(own) == len(leaves) else reaching_all_leaves(y, leaves)


def _piece(leaf: Tensor, sizes: list[int], number: int) -> Tensor:
    if _shares_views(leaf):
        return _once("pieces", [leaf], lambda: leaf.split(sizes))[number]
    return leaf.narrow(0, sum(sizes[:number]), sizes[number])
