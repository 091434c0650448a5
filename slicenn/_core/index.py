"""Parsing the index of one axis, as given to `at[...]` or `Pattern.at`, into positions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Protocol, SupportsIndex

import numpy as np

from slicenn._core.elements import Axis, Indices, Mask, as_axis
from slicenn._core.errors import SliceError


class Array(Protocol):
    """An array of NumPy, torch or MLX."""

    @property
    def shape(self) -> Sequence[int]: ...

    def tolist(self) -> object: ...


IndexLike = SupportsIndex | slice | Sequence[int] | Array  # as a user gives one
Index = int | slice | range | Indices | Mask  # once `parse_index` has checked it

_LONG = 2**16  # a longer range is not spelled out until it is known to fit
_ACCEPTED = "Use an integer, a slice, or a list, range or array of integers or booleans."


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
