"""An embedding lookup in a split table, with no copy of the table."""

from __future__ import annotations

import math

import mlx.core as mx

from slicenn._core.partition import REST
from slicenn._core.plan import lookup_plan
from slicenn.mlx._kernels.linear import bundle
from slicenn.mlx._storage.assemble import assemble, indices, joint
from slicenn.mlx._storage.state import Parts


def lookup(ids: mx.array, parts: Parts) -> mx.array:
    """`weight[ids]` for a 2-D split weight.

    MLX reads whatever lies in memory for an id out of range, and a lazy graph cannot raise.
    Such an id gives a row of NaN here.
    """
    if not mx.issubdtype(ids.dtype, mx.integer):
        raise ValueError(f"{parts.split.path}: ids must be integers, not {ids.dtype}.")
    partition, dtype = parts.split.partition, parts.dtype
    rows, ids = partition.shape[0], ids.astype(mx.int64)
    ids = mx.where(ids < 0, ids + rows, ids)
    safe = mx.clip(ids, 0, rows - 1)
    over_rest = partition.is_overlay or parts.rest.spans_base
    if partition.cut_axis == 0:
        found = _by_rows(safe, parts, dtype)
    elif partition.cut_axis == 1 and over_rest and not partition.growth:
        found = parts.rest.rows(safe)
        for name, leaf in parts.regions().items():
            found[..., indices(parts.split)[name][1]] = leaf[safe].astype(dtype)
    elif partition.axis == 1 and not over_rest:
        found = joint(parts.split)([leaf[safe].astype(dtype) for leaf in parts.leaves], -1)
    else:
        found = assemble(parts)[safe]
    return mx.where((safe == ids)[..., None], found, math.nan)


def _by_rows(ids: mx.array, parts: Parts, dtype: mx.Dtype) -> mx.array:
    """Read every group of leaves for every id, and select. No shape depends on the data."""
    partition, rest = parts.split.partition, parts.rest

    def build() -> tuple[tuple[tuple[int, ...], ...], mx.array]:
        plan = lookup_plan(partition, parts.trainable, bundle=not rest.spans_base)
        return plan.groups, mx.array(plan.table, mx.int32)

    groups, table = parts.split.cached(("lookup", parts.trainable), build)
    where = table[ids]
    group, row, out = where[..., 0], where[..., 1], None
    for number, numbers in enumerate(groups):
        hit = group == number
        if rest.spans_base and partition.names[numbers[0]] == REST:
            found = rest.rows(ids * hit)
        elif len(numbers) == 1:  # casting what was read is cheaper than casting the leaf
            found = parts.leaves[numbers[0]][row * hit].astype(dtype)
        else:
            found = bundle(parts, numbers, dtype)[row * hit]
        out = found if out is None else mx.where(hit[..., None], found, out)
    assert out is not None
    return out
