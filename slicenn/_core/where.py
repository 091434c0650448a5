"""The `where` and `factor` arguments of the verbs that change a gradient."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

import numpy as np

from slicenn._core.elements import Indices, Mask, Shape
from slicenn._core.errors import SliceError, about
from slicenn._core.region import Indexed, Region, RegionLike, as_array, as_region

_REMEDY = "Give a region such as at[:, :2], or a boolean array such as `mask != 0`."


def where_mask(where: RegionLike, shape: Shape) -> Mask:
    """What `where` selects in an array of `shape`, as a mask that broadcasts to it.

    Booleans broadcast, and a bare slice or list of indices means `at[that]`. A back end keeps its
    own boolean arrays on their device, and passes only their shape, to `check_broadcast`.
    """
    if not isinstance(where, Region | slice):
        where = _booleans_or_indices(where, shape)
        if where.dtype.kind == "b":
            check_broadcast("where", where.shape, shape)
            return where.astype(bool, copy=False)
    with about("where"):
        grid = as_region(where)._grid(shape)
    mask = grid.table
    for dim, classes in enumerate(grid.classes):
        if mask.shape[dim] != 1:  # an axis that the region does not cut is left to broadcast
            mask = mask.take(classes, axis=dim)
    return mask


def plain_key(where: object, shape: Sequence[int]) -> tuple[int | slice, ...] | None:
    """An index for each axis, if `where` is just integers and forward slices, all in range.

    This uses no NumPy, so a compiler can trace it, even with sizes that vary. For anything else,
    errors included, ask `where_mask`.
    """
    if isinstance(where, slice):
        where = as_region(where)
    if not isinstance(where, Indexed):
        return None
    after = () if where.after is None else where.after
    spare = len(shape) - len(where.before) - len(after)
    if spare < 0:
        return None
    key: list[int | slice] = []
    for index, size in zip((*where.before, *[slice(None)] * spare, *after), shape, strict=True):
        if not isinstance(index, (int, slice)) or not _is_plain(index, size):
            return None
        key.append(index)
    return tuple(key)


def _is_plain(index: int | slice, size: int) -> bool:
    if isinstance(index, int):
        return -size <= index < size
    bounds = [bound for bound in (index.start, index.stop) if bound is not None]
    return (index.step is None or index.step > 0) and all(-size <= b <= size for b in bounds)


def _booleans_or_indices(where: object, shape: Shape) -> Indices | Mask:
    if isinstance(where, tuple):
        raise SliceError(f"where is a tuple, which could be a list or an index. {_REMEDY}")
    try:
        array = as_array(where)
    except SliceError as error:
        kind = getattr(where, "dtype", type(where).__name__)
        raise SliceError(f"where ({kind}) holds neither booleans nor indices. {_REMEDY}") from error
    like_mask = array.size > 1 and array.shape == shape[-1:] and np.isin(array, (0, 1)).all()
    if array.dtype.kind != "b" and (array.ndim != 1 or like_mask):
        raise SliceError(f"where holds integers, but not as a list of indices. {_REMEDY}")
    return array


def check_broadcast(name: str, given: Sequence[int], shape: Sequence[int]) -> None:
    """Require the argument `name` to broadcast to `shape` without enlarging it."""
    fits = len(given) <= len(shape)
    for size, full in zip(given[::-1], shape[::-1], strict=False):
        fits = fits and (size == full or size == 1)
    if not fits:
        raise SliceError(
            f"{name} has shape {tuple(given)}, which does not broadcast to x's {tuple(shape)}. "
            f"Shapes are matched from the last axis; add axes of size 1, as in {name}[..., None]."
        )


def check_factor(factor: object) -> None:
    """Require a finite real number. A back end checks its own arrays."""
    if not isinstance(factor, numbers.Real) or not -math.inf < float(factor) < math.inf:
        raise SliceError(f"factor is {factor!r}. Give a finite real number, such as 0.1 or -1.")
