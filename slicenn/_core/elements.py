"""The elements that a region selects in a weight of known shape: a block, or loose points.

`Grid` does set algebra on them without a weight-sized mask.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slicenn._core.pickling import pickled_as

Shape = tuple[int, ...]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
# Positions along one axis, in the order that a leaf stores them.
# A consecutive ascending run is always a `range`.
Axis = range | Indices


def as_axis(positions: Sequence[int] | NDArray[np.integer]) -> Axis:
    """The canonical form of `positions`: a step-1 range if they are consecutive, else an array."""
    if isinstance(positions, range) and positions.step == 1:
        return positions
    array = np.array(positions, dtype=np.int64)
    if len(array) and (np.diff(array) == 1).all():
        return range(int(array[0]), int(array[-1]) + 1)
    return array


def as_indices(axis: Axis) -> Indices:
    if isinstance(axis, range):
        return np.arange(axis.start, axis.stop, dtype=np.int64)
    return axis


def is_whole(axis: Axis, size: int) -> bool:
    """Whether `axis` holds every position of an axis of that size, in order."""
    return isinstance(axis, range) and len(axis) == size


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


class _Comparable:
    """Two selections are equal if they hold the same elements, in the same order."""

    def _identity(self) -> bytes:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Comparable) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """Eight hex digits for the geometry. Checkpoint keys hold it, so it must never change."""
        return f"{zlib.crc32(self._identity()):08x}"


@pickled_as("block")
@dataclass(frozen=True, eq=False)
class Block(_Comparable):
    """A product of per-axis positions. Its leaf has one axis for each of the weight's."""

    axes: tuple[Axis, ...]

    @classmethod
    def whole(cls, shape: Shape) -> Block:
        return cls(tuple(range(size) for size in shape))

    @property
    def shape(self) -> Shape:
        return tuple(len(axis) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def cut_axes(self, shape: Shape) -> list[int]:
        """The axes along which this block is less than a weight of `shape`, or is reordered."""
        return [dim for dim, axis in enumerate(self.axes) if not is_whole(axis, shape[dim])]

    def key(self) -> tuple[slice | Indices, ...]:
        """The index that picks these elements from the whole weight, in NumPy, torch or MLX."""
        if sum(not isinstance(axis, range) for axis in self.axes) > 1:
            return np.ix_(*map(as_indices, self.axes))
        return tuple(slice(a.start, a.stop) if isinstance(a, range) else a for a in self.axes)

    def offsets(self, shape: Shape) -> tuple[Indices, ...]:
        """Arrays whose broadcast sum is each element's place in a flattened weight of `shape`."""
        steps = zip(self.axes, _strides(shape), strict=True)
        return np.ix_(*(as_indices(axis) * stride for axis, stride in steps))

    def describe(self, shape: Shape) -> str:
        spelled = (_describe_axis(axis, size) for axis, size in zip(self.axes, shape, strict=True))
        return f"[{', '.join(spelled)}]"

    def _identity(self) -> bytes:
        return b"".join(
            f"r{axis.start}:{axis.stop};".encode()
            if isinstance(axis, range)
            else f"i{len(axis)};".encode() + axis.astype("<i8").tobytes()
            for axis in self.axes
        )


@pickled_as("points")
@dataclass(frozen=True, eq=False)
class Points(_Comparable):
    """Elements that form no block. Its leaf is 1-D, in row-major order."""

    flat: Indices  # ascending places in a flattened array of shape `frame`
    frame: Shape

    @property
    def shape(self) -> Shape:
        return (len(self.flat),)

    @property
    def size(self) -> int:
        return len(self.flat)

    def key(self) -> tuple[Indices, ...]:
        """The index that picks these elements from the whole weight, in NumPy, torch or MLX."""
        return tuple(np.array(axis) for axis in np.unravel_index(self.flat, self.frame))

    def offsets(self, shape: Shape) -> tuple[Indices, ...]:
        """Each element's place in a flattened weight of `shape`, as a tuple like a block's."""
        return (self.reframed(shape).flat,)

    def reframed(self, shape: Shape) -> Points:
        """The same elements in a weight that has another size but still contains them."""
        if shape == self.frame:
            return self
        return Points(np.ravel_multi_index(self.key(), shape), shape)

    def describe(self, shape: Shape) -> str:
        return f"mask of {self.size:,}"

    def _identity(self) -> bytes:
        return f"p{self.frame};".encode() + self.flat.astype("<i8").tobytes()


Elements = Block | Points
# An index into an array, with one item for each axis, that NumPy, torch and MLX read alike.
ArrayKey = tuple[slice | Indices, ...]


def slab(shape: Shape, axis: int, positions: Axis) -> Block:
    """Whole rows, columns or the like: `positions` along `axis`, and all of each other axis."""
    return Block(tuple(positions if d == axis else range(n) for d, n in enumerate(shape)))


def only_cut_axis(regions: Iterable[Elements], shape: Shape) -> int | None:
    """The axis along which all these regions are whole slices of a weight, if there is one."""
    axes: set[int] = set()
    for elements in regions:
        if isinstance(elements, Points):
            return None
        axes.update(elements.cut_axes(shape))
    return None if len(axes) > 1 else min(axes, default=0)


def flat_places(elements: Elements, shape: Shape) -> Indices:
    """Each element's offset in a flattened weight of `shape`, as an array of the leaf's shape."""
    first, *others = elements.offsets(shape)
    return sum(others, first)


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


def mix(numbers: Indices) -> NDArray[np.uint64]:
    """Hash integers with SplitMix64's finalizer. Files depend on it, so it must never change."""
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _describe_axis(axis: Axis, size: int) -> str:
    if isinstance(axis, range):
        return ":" if len(axis) == size else f"{axis.start}:{axis.stop}"
    steps = np.diff(axis)
    if len(axis) <= 4:
        return str(axis.tolist())
    if steps[0] > 0 and (steps == steps[0]).all():
        return f"{axis[0]}:{axis[-1] + 1}:{steps[0]}"
    return f"{len(axis):,} of {size:,}"


def random_signs(numbers: Indices) -> NDArray[np.float64]:
    """A pseudorandom 1 or -1 for each number. Files depend on it, so it must never change."""
    return 1.0 - 2.0 * (mix(numbers) >> np.uint64(63))
