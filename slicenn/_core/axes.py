"""Axis order: the same layer stores its weight's axes in one order in torch, and another in MLX.

Each axis has a letter: O for outputs (or an embedding's rows), I for inputs, and D, H
and W for a kernel. torch has `OI`, `OIHW` and, transposed, `IOHW`; transformers' `Conv1D` has `IO`;
MLX has `OI` and `OHWI`. Other parameters have none, and are never reordered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from slicenn._core.elements import Block, Elements, Indices, Points
from slicenn._core.partition import Growth, Partition

T = TypeVar("T")
Order = tuple[int, ...]  # as for `transpose`: the old axis that each new one is


def kernel(ndim: int) -> str:
    """The letters for the kernel of a weight with `ndim` axes: "", "W", "HW" or "DHW"."""
    return "DHW"[5 - ndim :]


def transposition(source: str | None, target: str | None, ndim: int) -> Order:
    """The transposition that turns the axis order `source` into `target`."""
    if source is None or target is None or sorted(source) != sorted(target):
        return tuple(range(ndim))
    return tuple(map(source.index, target))


def permuted(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def permuted_elements(elements: Elements, order: Order) -> tuple[Elements, Indices | None]:
    """The same elements in the transposed weight. For points, also how to reorder their leaf."""
    if isinstance(elements, Block):
        return Block(permuted(elements.axes, order)), None
    frame = permuted(elements.frame, order)
    flat = np.ravel_multi_index(permuted(elements.key(), order), frame)
    picks = np.argsort(flat, kind="stable")
    return Points(flat[picks], frame), picks


def permuted_partition(partition: Partition, order: Order) -> Partition:
    if order == tuple(sorted(order)):
        return partition
    return Partition(
        permuted(partition.base, order),
        permuted(partition.shape, order),
        {
            name: permuted_elements(elements, order)[0]
            for name, elements in partition.elements.items()
        },
        tuple(Growth(name, order.index(axis), added) for name, axis, added in partition.growth),
        partition.is_overlay,
        partition.stays_overlay,
    )
