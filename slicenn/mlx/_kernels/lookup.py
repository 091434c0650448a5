"""An embedding lookup in a split embedding matrix, with no copy of the matrix."""

from __future__ import annotations

import math

import mlx.core as mx

from slicenn._core.partition import REST
from slicenn._core.plan import lookup_plan
from slicenn.mlx._kernels.linear import concatenated
from slicenn.mlx._storage.arrays import span
from slicenn.mlx._storage.assemble import assemble, interleaving
from slicenn.mlx._storage.state import SplitValues


def lookup(ids: mx.array, values: SplitValues) -> mx.array:
    """`weight[ids]` for a 2-D split weight.

    MLX reads whatever lies in memory for an id out of range, and a lazy graph cannot raise.
    Such an id gives a row of NaN here.
    """
    if not mx.issubdtype(ids.dtype, mx.integer):
        raise ValueError(f"{values.split.path}: ids must be integers, not {ids.dtype}.")
    partition, dtype = values.split.partition, values.dtype
    rows, ids = partition.shape[0], ids.astype(mx.int64)
    ids = mx.where(ids < 0, ids + rows, ids)
    safe = mx.clip(ids, 0, rows - 1)
    if partition.cut_axis == 0:
        out = _in_rows(safe, values, dtype)
    elif partition.axis == 1:
        out = interleaving(values.split)([leaf[safe].astype(dtype) for leaf in values.leaves], -1)
    elif partition.cut_axis == 1 and not partition.growth:
        out = _in_overlaid_columns(safe, values, dtype)
    else:
        out = assemble(values)[safe]
    return mx.where((safe == ids)[..., None], out, math.nan)


def _in_rows(ids: mx.array, values: SplitValues, dtype: mx.Dtype) -> mx.array:
    """Read every group of leaves for every id, then select, so that no shape depends on the ids."""
    partition = values.split.partition

    def build() -> tuple[tuple[tuple[int, ...], ...], mx.array]:
        plan = lookup_plan(partition, values.trainable)
        return plan.groups, mx.array(plan.table, mx.int32)

    groups, table = values.split.cached(("lookup", values.trainable), build)
    where = table[ids]
    group, row, out = where[..., 0], where[..., 1], None
    for number, leaves in enumerate(groups):
        hit = group == number
        if len(leaves) > 1:
            group_rows = concatenated(values, leaves, dtype)[row * hit]
        elif partition.names[leaves[0]] == REST:
            group_rows = values.rest.rows(row * hit)
        else:  # casting what was read is cheaper than casting the leaf
            group_rows = values.leaves[leaves[0]][row * hit].astype(dtype)
        out = group_rows if out is None else mx.where(hit[..., None], group_rows, out)
    assert out is not None
    return out


def _in_overlaid_columns(ids: mx.array, values: SplitValues, dtype: mx.Dtype) -> mx.array:
    """Read the rows of `rest`, and overwrite the columns that regions cover."""
    split = values.split
    spans = split.cached("columns", lambda: [span(axis) for axis in split.partition.leaf_axes[1:]])
    out = values.rest.rows(ids)
    for columns, leaf in zip(spans, values.leaves[1:], strict=True):
        out[..., columns] = leaf[ids].astype(dtype)
    return out
