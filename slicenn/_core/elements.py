"""The elements that a region selects in a weight of known shape: a block, or loose points."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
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
