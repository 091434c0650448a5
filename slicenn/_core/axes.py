"""Axis letters: the same layer stores its weight's axes in one order in torch, and another in MLX.

Each axis has a letter: O for outputs (or an embedding's rows), I for inputs, and D, H
and W for a kernel. torch has `OI`, `OIHW` and, transposed, `IOHW`; transformers' `Conv1D` has `IO`;
MLX has `OI` and `OHWI`. Other parameters have none, and are never reordered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from slicenn._core.cells import Block, Cells, Indices, Points
from slicenn._core.partition import Growth, Partition

T = TypeVar("T")
Order = tuple[int, ...]  # as for `transpose`: the old axis that each new one is


def kernel(ndim: int) -> str:
    """The letters for the kernel of a weight with `ndim` axes: "", "W", "HW" or "DHW"."""
    return "DHW"[5 - ndim :]


def axis_order(source: str | None, target: str | None, ndim: int) -> Order:
    """The transposition that turns the letters `source` into `target`."""
    if source is None or target is None or sorted(source) != sorted(target):
        return tuple(range(ndim))
    return tuple(map(source.index, target))


def permuted(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def permuted_cells(cells: Cells, order: Order) -> tuple[Cells, Indices | None]:
    """The same elements in the transposed weight. For points, also how to reorder their leaf."""
    if isinstance(cells, Block):
        return Block(permuted(cells.axes, order)), None
    frame = permuted(cells.frame, order)
    flat = np.ravel_multi_index(permuted(cells.key(), order), frame)
    picks = np.argsort(flat, kind="stable")
    return Points(flat[picks], frame), picks


def permuted_partition(partition: Partition, order: Order) -> Partition:
    if order == tuple(sorted(order)):
        return partition
    return Partition(
        permuted(partition.base, order),
        permuted(partition.shape, order),
        {name: permuted_cells(cells, order)[0] for name, cells in partition.cells.items()},
        tuple(Growth(name, order.index(axis), added) for name, axis, added in partition.growth),
        partition.holed,
        partition.overlay,
    )
