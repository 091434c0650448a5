"""Indexing and copying MLX arrays, and finding them in a module's lists and dicts."""

from __future__ import annotations

from collections.abc import Iterator
from types import UnionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from slicenn._core.elements import Axis, Elements, Indices

Span = slice | mx.array  # positions along one axis
Arrays = dict[str, mx.array]


def as_index(key: tuple[slice | Indices, ...]) -> tuple[Span, ...]:
    """An index of slices and NumPy arrays, in the form that MLX accepts."""
    return tuple(part if isinstance(part, slice) else mx.array(part) for part in key)


def index(elements: Elements) -> tuple[Span, ...]:
    """The index that reads or writes these elements of an array."""
    return as_index(elements.key())


def span(axis: Axis | None) -> Span:
    """The index of these positions along one axis. None means all of them."""
    if axis is None:
        return slice(None)
    return slice(axis.start, axis.stop) if isinstance(axis, range) else mx.array(axis)


def owned(part: mx.array) -> mx.array:
    """`part`, evaluated into memory of its own. A slice would keep all of its source alive."""
    # `mx.contiguous` keeps a slice that is nearly all of its source, which costs next to nothing.
    part = mx.contiguous(part)
    mx.eval(part)
    return part


def refine(values: mx.array, exact: mx.array) -> mx.array:
    """`values` in the precision of `exact`, taken from `exact` wherever that rounds to them."""
    if exact.dtype.size <= values.dtype.size:
        return values
    return mx.where(exact.astype(values.dtype) == values, exact, values.astype(exact.dtype))


def can_train(array: mx.array) -> bool:
    """Whether the array holds floats or complex numbers."""
    return mx.issubdtype(array.dtype, mx.inexact)


def to_numpy(array: mx.array) -> NDArray[Any]:
    """The array for NumPy, which has no bfloat16, with no loss of bits."""
    return np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


# The dict keys and list positions that lead from a module to something that it holds.
Location = tuple[str | int, ...]


def dotted(location: Location) -> str:
    """The location as `parameters()` spells it, such as `stack.1`."""
    return ".".join(map(str, location))


def flat(tree: object) -> dict[str, mx.array]:
    """A tree's arrays by dotted path."""
    arrays: dict[str, mx.array] = {}
    tree_flatten(tree, destination=arrays)
    return arrays


def get_at(module: nn.Module, location: Location) -> Any:
    """The array, container or child module at `location`."""
    node = module
    for step in location:
        node = node[step]
    return node


def set_at(module: nn.Module, location: Location, value: mx.array | dict[str, mx.array]) -> None:
    """Replace what is at `location`, without a split module's checks on assignments."""
    if len(location) == 1:
        dict.__setitem__(module, location[0], value)
    else:
        get_at(module, location[:-1])[location[-1]] = value


def contents(
    holder: dict[str, Any] | list[Any], kind: type | UnionType, above: Location = ()
) -> Iterator[tuple[Location, Any]]:
    """A module's public members of type `kind`, also in its lists and dicts but not in children."""
    for step, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        is_array = type(value) is mx.array  # tested first: a weight may have thousands of leaves
        if (is_array and kind is not mx.array) or (not above and str(step).startswith("_")):
            continue
        if is_array or isinstance(value, kind):
            yield (*above, step), value
        if not is_array and isinstance(value, dict | list) and not isinstance(value, nn.Module):
            yield from contents(value, kind, (*above, step))
