"""Operations on a few rows or columns, in the forms that MLX runs quickest."""

from __future__ import annotations

import mlx.core as mx

from slicenn.mlx._storage.arrays import Span
from slicenn.mlx._storage.state import SplitValues

_THIN = 128  # rows; transposing the product of a taller block would cost more than it saves


def concatenated(values: SplitValues, numbers: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """The leaves with these numbers as one array of `dtype`. A lone leaf is not copied."""
    cast = [values.leaves[number].astype(dtype) for number in numbers]
    return cast[0] if len(cast) == 1 else mx.concatenate(cast, values.split.partition.cut_axis)


def times_rows(x: mx.array, block: mx.array) -> mx.array:
    """`x @ block.T`. A block of few rows gets a contiguous gradient, which is quicker to step."""
    if len(block) > _THIN:
        return x @ block.T
    flat = x.reshape(-1, x.shape[-1])
    return (block @ flat.T).T.reshape(*x.shape[:-1], len(block))


def columns(array: mx.array, which: Span) -> mx.array:
    """`array[..., which]`. On a CPU, `take` is much quicker than indexing with an array."""
    return array[..., which] if isinstance(which, slice) else mx.take(array, which, -1)


def with_columns(array: mx.array, which: Span, values: mx.array) -> mx.array:
    """`array` with `values` in these columns. Assigning by an index array would have no `jvp`."""
    if isinstance(which, slice):
        array = mx.array(array)  # a new object, so that the caller's is not written to
        array[..., which] = values
        return array
    return mx.put_along_axis(array, mx.broadcast_to(which, values.shape), values, -1)
