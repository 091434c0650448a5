"""Regions: selections that have no shape until a weight is split; and parsing their indices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NoReturn, Protocol, SupportsIndex

import numpy as np

from slicenn._core.elements import (
    Axis,
    Block,
    Elements,
    Grid,
    Indices,
    Mask,
    Points,
    Shape,
    as_axis,
    cover,
)
from slicenn._core.errors import SliceError
from slicenn._core.pickling import pickled_as


class Array(Protocol):
    """An array of NumPy, torch or MLX."""

    @property
    def shape(self) -> Sequence[int]: ...

    def tolist(self) -> object: ...


IndexLike = SupportsIndex | slice | Sequence[int] | Array  # as a user gives one
Index = int | slice | range | Indices | Mask  # once `parse_index` has checked it

_LONG = 2**16  # a longer range is not spelled out until it is known to fit
_ACCEPTED = "Use an integer, a slice, or a list, range or array of integers or booleans."


class Region:
    """An immutable selection of a weight's elements.

    Examples:
        >>> from slicenn import at
        >>> (at[[0, 2]] & at[:, 1:]).mask((3, 3)).astype(int)
        array([[0, 1, 1],
               [0, 0, 0],
               [0, 1, 1]])

    Make one with `at[...]` or `pattern(...)`, and combine them with `|`, `&` and `~`.
    """

    __array_ufunc__ = None  # makes NumPy hand `array & region` to `__rand__`

    def mask(self, shape: Sequence[int]) -> Mask:
        """A NumPy boolean array of `shape`, true where this region selects.

        Examples:
            >>> from slicenn import at
            >>> at[-2:].mask((4,))
            array([False, False,  True,  True])

        Raises:
            SliceError: If the region does not fit that shape.
        """
        return self._grid(tuple(int(size) for size in shape)).mask()

    def __or__(self, other: RegionLike) -> Region:
        return _Combination.of("|", self, as_region(other))

    def __and__(self, other: RegionLike) -> Region:
        return _Combination.of("&", self, as_region(other))

    def __ror__(self, other: RegionLike) -> Region:
        return as_region(other) | self

    def __rand__(self, other: RegionLike) -> Region:
        return as_region(other) & self

    def __invert__(self) -> Region:
        return _Complement(self)

    def __bool__(self) -> NoReturn:
        raise SliceError("a region has no truth value. Write |, & and ~ for 'or', 'and' and 'not'.")

    # A subclass defines one of these two, and inherits the other.

    def _elements(self, shape: Shape) -> Elements:
        return self._grid(shape).elements()

    def _grid(self, shape: Shape) -> Grid:
        return cover(shape, [self._elements(shape)])[0]


Key = IndexLike | EllipsisType | tuple[IndexLike | EllipsisType, ...]
# A region, or a bare slice, list, range or array that stands for `at[that]`.
RegionLike = Region | Key


@pickled_as("region.indexed")
@dataclass(frozen=True, eq=False, repr=False)
class Indexed(Region):
    before: tuple[Index, ...]
    after: tuple[Index, ...] | None  # what follows `...`, if it is there

    def _elements(self, shape: Shape) -> Elements:
        after = self.after or ()
        spare = len(shape) - len(self.before) - len(after)
        if spare < 0:
            raise SliceError(f"{self} has more axes than shape {shape}. Drop {-spare}.")
        indices = (*self.before, *[slice(None)] * spare, *after)
        return Block(tuple(resolve_index(i, shape[d], f"axis {d}") for d, i in enumerate(indices)))

    def __repr__(self) -> str:
        parts = [spell_index(index) for index in self.before]
        if self.after is not None:
            parts += ["...", *map(spell_index, self.after)]
        return f"at[{', '.join(parts)}]"


@pickled_as("region.masked")
@dataclass(frozen=True, eq=False, repr=False)
class _Masked(Region):
    selected: Mask

    def _grid(self, shape: Shape) -> Grid:
        if self.selected.shape != shape:
            raise SliceError(
                f"a mask of shape {self.selected.shape} does not fit shape {shape}. Give a mask "
                "of the full shape, or a 1-D one for a single axis."
            )
        return Grid.of_mask(self.selected)

    def __repr__(self) -> str:
        return f"at[<mask of shape {self.selected.shape}>]"


@pickled_as("region.combination")
@dataclass(frozen=True, eq=False, repr=False)
class _Combination(Region):
    symbol: str
    operands: tuple[Region, ...]

    @classmethod
    def of(cls, symbol: str, *regions: Region) -> Region:
        """Chains of one operator stay flat, so a union of thousands needs no recursion."""
        operands: list[Region] = []
        for region in regions:
            operands += (
                region.operands if isinstance(region, cls) and region.symbol == symbol else [region]
            )
        return cls(symbol, tuple(operands))

    def _grid(self, shape: Shape) -> Grid:
        operation = np.logical_or if self.symbol == "|" else np.logical_and
        grids = (operand._grid(shape) for operand in self.operands)
        return functools.reduce(lambda a, b: a.combined(b, operation), grids)

    def __repr__(self) -> str:
        return "(" + f" {self.symbol} ".join(map(repr, self.operands)) + ")"


@pickled_as("region.complement")
@dataclass(frozen=True, eq=False, repr=False)
class _Complement(Region):
    operand: Region

    def _grid(self, shape: Shape) -> Grid:
        return self.operand._grid(shape).inverted()

    def __repr__(self) -> str:
        return f"~{self.operand}"


@pickled_as("region.resolved")
@dataclass(frozen=True, eq=False)
class Resolved(Region):
    """A region whose elements are already known, such as one that was read from a file."""

    elements: Elements

    def _elements(self, shape: Shape) -> Elements:
        return self.elements.reframed(shape) if isinstance(self.elements, Points) else self.elements


@pickled_as("at")
class _At:
    """`at[...]` makes a region from NumPy-style indices. An integer keeps its axis.

    Examples:
        >>> from slicenn import at
        >>> at[-3:], at[:, ::2], at[[9, 5]]
        (at[-3:], at[:, ::2], at[[9, 5]])

    Raises:
        SliceError: For an index of another kind, or for two lists, which could mean a block or
            points.
    """

    __iter__ = None  # or Python would iterate through __getitem__ for ever

    def __getitem__(self, key: Key) -> Region:
        keys = (key or ([],)) if isinstance(key, tuple) else (key,)  # `tuple(ids)` may be empty
        if len(keys) == 1 and not isinstance(keys[0], (slice, int, range)) and keys[0] is not ...:
            array = as_array(keys[0])
            if array.ndim > 1 and array.dtype.kind == "b":
                return _Masked(array.astype(bool, copy=False))
        dots = [place for place, item in enumerate(keys) if item is ...]
        if len(dots) > 1:
            raise SliceError("at[...] holds '...' twice. Write it once, and ':' for single axes.")
        indices = tuple(parse_index(item) for item in keys if item is not ...)
        if sum(isinstance(index, (np.ndarray, range)) for index in indices) > 1:
            raise SliceError(
                "two lists in one at[...] could mean points or a block. For the block, write "
                "at[rows] & at[:, cols]. For the points, set mask[rows, cols] = True in a "
                "boolean array and write at[mask]."
            )
        return Indexed(indices[: dots[0]], indices[dots[0] :]) if dots else Indexed(indices, None)

    def __repr__(self) -> str:
        return "at"


at = _At()


def as_region(value: RegionLike) -> Region:
    if isinstance(value, Region):
        return value
    if isinstance(value, tuple) and len(value) > 1 and all(np.isscalar(item) for item in value):
        raise SliceError(
            f"the tuple {value} could mean rows or one element. Write {list(value)} for the "
            f"rows, or at{list(value)} for the element."
        )
    return at[value]


def resolve(region: RegionLike, shape: Shape) -> Elements:
    """The elements that `region` selects in a weight of `shape`. There must be some."""
    region = as_region(region)
    elements = region._elements(shape)
    if elements.size == 0:
        raise SliceError(f"{region} is empty in shape {shape}. Select at least one element.")
    return elements


def as_array(value: object) -> Indices | Mask:
    """A NumPy copy of a list, range, or NumPy, torch or MLX array of integers or booleans."""
    try:
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SliceError(f"cannot index with this {type(value).__name__}. {_ACCEPTED}") from error
    if array.dtype.kind == "b":
        return array.copy()
    if array.dtype.kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        # As int64 it would wrap around to a negative index, which counts from the end.
        raise SliceError(f"index {array.max()} is out of range for any axis. Correct it.")
    if array.dtype.kind in "iu" or array.size == 0:
        return array.astype(np.int64)
    kind = f"{array.dtype} values" if array.dtype.kind in "fc" else f"a {type(value).__name__}"
    if array.dtype.kind not in "fc" and isinstance(value, list | tuple):
        odd = next((item for item in value if not hasattr(item, "__index__")), value[0])
        kind += f" that holds {odd!r:.40}"
        if isinstance(odd, slice) or hasattr(odd, "mask"):
            raise SliceError(f"cannot index with {kind}. Join regions with |: at[:2] | at[5:].")
    raise SliceError(f"cannot index with {kind}. {_ACCEPTED}")


def parse_index(value: object) -> Index:
    """Check one index and copy it, so that later changes to the original have no effect."""
    if type(value) is int:  # spared NumPy, so that a compiler can trace `at[2]`
        return value
    if isinstance(value, slice):
        return _parse_slice(value)
    if isinstance(value, range) and value[_LONG:]:
        return value
    array = as_array(value)
    if array.ndim == 0:
        if array.dtype.kind == "b":
            raise SliceError(f"cannot index with a lone {value}. {_ACCEPTED}")
        return int(array)
    if array.ndim > 1:
        raise SliceError(
            f"an index for one axis must be 1-D, not of shape {array.shape}. Flatten it, or pass "
            "a boolean mask of the weight's full shape alone: at[mask]."
        )
    return array


def _parse_slice(value: slice) -> slice:
    try:
        parts = [
            p if p is None else operator.index(p) for p in (value.start, value.stop, value.step)
        ]
    except TypeError as error:
        raise SliceError(f"the bounds of {value} are not integers. Round them first.") from error
    if parts[2] == 0:
        raise SliceError("a slice's step is zero. Use a positive or negative step.")
    return slice(*parts)


def resolve_index(index: Index, size: int, axis: str) -> Axis:
    """The positions that `index` selects along an axis of that size, in the order given."""
    if isinstance(index, slice):
        backwards = (index.step or 1) < 0
        for bound, low in ((index.start, -size), (index.stop, -size - backwards)):
            if bound is not None and not low <= bound <= size:
                raise SliceError(
                    f"slice bound {bound} is out of range for {axis}, of size {size}. Correct it, "
                    "or leave it out to reach the end."
                )
        return as_axis(range(size)[index])
    if isinstance(index, range) and not all(-size <= end < size for end in (index[0], index[-1])):
        raise _outside(index[-1] if -size <= index[0] < size else index[0], size, axis)
    array = np.atleast_1d(index)
    if array.dtype.kind == "b":
        if len(array) != size:
            raise SliceError(
                f"{len(array)} booleans were given for {axis}, of size {size}. Give one for each "
                "position."
            )
        return as_axis(np.flatnonzero(array))
    outside = array[(array < -size) | (array >= size)]
    if len(outside):
        raise _outside(outside[0], size, axis)
    array = np.where(array < 0, array + size, array)
    values, counts = np.unique(array, return_counts=True)
    if len(values) < len(array):
        raise SliceError(
            f"index {values[counts > 1][0]} is a duplicate on {axis}. List each index once."
        )
    return as_axis(array)


def _outside(position: int, size: int, axis: str) -> SliceError:
    return SliceError(
        f"index {position} is out of range for {axis}, of size {size}. Correct it, or add entries "
        "with grow()."
    )


def spell_index(index: Index) -> str:
    """The index as a user would type it, shortened if it is a long array."""
    if isinstance(index, slice):
        bounds = ":".join("" if part is None else str(part) for part in (index.start, index.stop))
        return bounds if index.step is None else f"{bounds}:{index.step}"
    if isinstance(index, int | range):
        return str(index)
    return str(index.tolist()) if len(index) <= 8 else f"<{len(index)} {index.dtype}>"
