"""Set algebra on a weight's elements without a weight-sized mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from slicenn._core.elements import (
    Block,
    Elements,
    Indices,
    Mask,
    Points,
    Shape,
    as_axis,
    as_indices,
)


@dataclass(frozen=True, eq=False)
class Grid:
    """A compressed boolean mask: positions that behave alike along an axis share one class.

    Element `(i, j)` is selected when `table[classes[0][i], classes[1][j]]` is. So selecting three
    rows of an embedding matrix needs only a 2 x 1 table. Every class has at least one position.
    """

    classes: tuple[Indices, ...]
    table: Mask

    @classmethod
    def of_mask(cls, mask: Mask) -> Grid:
        return cls(tuple(np.arange(size) for size in mask.shape), mask)

    def mask(self) -> Mask:
        """The full-size boolean array."""
        return _expand(self.table, self.classes)

    def inverted(self) -> Grid:
        return Grid(self.classes, ~self.table)

    def combined(self, other: Grid, operation: Callable[[Mask, Mask], Mask]) -> Grid:
        """The elementwise `operation`, such as `np.logical_or`, of two grids of one shape."""
        classes, left, right = [], [], []
        for a, b, count in zip(self.classes, other.classes, other.table.shape, strict=True):
            pairs, joint = np.unique(a * count + b, return_inverse=True)
            classes.append(joint)
            left.append(pairs // count)
            right.append(pairs % count)
        table = operation(_expand(self.table, left), _expand(other.table, right))
        return Grid(tuple(classes), table)

    def block(self) -> Block | None:
        """The selection as an ascending block, if it is one."""
        dims = range(self.table.ndim)
        used = [self.table.any(axis=tuple(d for d in dims if d != dim)) for dim in dims]
        if np.count_nonzero(self.table) != np.prod([np.count_nonzero(u) for u in used]):
            return None
        pairs = zip(used, self.classes, strict=True)
        return Block(tuple(as_axis(np.flatnonzero(np.take(u, c))) for u, c in pairs))

    def elements(self) -> Elements:
        """The selection as a block if it is one, and otherwise as points."""
        block = self.block()
        if block is not None:
            return block
        mask = self.mask()
        return Points(np.flatnonzero(mask), mask.shape)


def cover(shape: Shape, pieces: Sequence[Elements]) -> tuple[Grid, int | None]:
    """The union of `pieces`, and the number of the first that overlaps an earlier one, if any.

    The work is linear in the number of pieces.
    """
    blocks = [piece for piece in pieces if isinstance(piece, Block)]
    if len(blocks) == len(pieces):
        classes = tuple(_classes(size, dim, blocks) for dim, size in enumerate(shape))
    else:
        classes = tuple(np.arange(size) for size in shape)
    table = np.zeros([int(c.max(initial=-1)) + 1 for c in classes], dtype=bool)
    clash = None
    for number, piece in enumerate(pieces):
        key = piece.key() if isinstance(piece, Points) else _table_key(piece, classes, table.shape)
        if clash is None and table[key].any():
            clash = number
        table[key] = True
    return Grid(classes, table), clash


def _classes(size: int, dim: int, blocks: Sequence[Block]) -> Indices:
    """Label the positions along `dim`, so that those in the same set of blocks share a label."""
    labels, count = np.zeros(size, dtype=np.int64), 1
    for block in blocks:
        if len(block.axes[dim]) < size:
            inside = as_indices(block.axes[dim])
            old, new = np.unique(labels[inside], return_inverse=True)
            labels[inside] = new + count
            count += len(old)
    return np.unique(labels, return_inverse=True)[1]


def _table_key(
    block: Block, classes: Sequence[Indices], counts: Shape
) -> tuple[slice | Indices, ...]:
    """The index of the cells of a grid's table that the block covers."""
    axes = (
        range(count) if len(axis) == len(labels) else as_axis(np.unique(labels[as_indices(axis)]))
        for axis, labels, count in zip(block.axes, classes, counts, strict=True)
    )
    return Block(tuple(axes)).key()


def _expand(table: Mask, picks: Sequence[Indices]) -> Mask:
    for dim, pick in enumerate(picks):
        table = table.take(pick, axis=dim)
    return table
