"""`F.embedding_bag` in a split table, with no copy of the table."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._kernels import lookup
from slicenn.torch._storage import plans
from slicenn.torch._storage.state import Leaves, SplitState


class Options(NamedTuple):
    """`F.embedding_bag`'s arguments after the weight."""

    offsets: Tensor | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    mode: str = "mean"
    sparse: bool = False
    per_sample_weights: Tensor | None = None
    include_last_offset: bool = False
    padding_idx: int | None = None


def embedding_bag(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> Tensor:
    """`F.embedding_bag` for a 2-D split weight. Bad arguments fail as they do there."""
    weights = options.per_sample_weights
    if ids.is_nested:
        options = options._replace(
            offsets=ids.offsets(),  # type: ignore[attr-defined]
            per_sample_weights=None if weights is None else weights.values(),
            include_last_offset=True,
        )
        return embedding_bag(ids.values(), split, leaves, options)
    if options.padding_idx is not None and options.padding_idx < 0:
        options = options._replace(padding_idx=options.padding_idx + split.shape[0])
    adds_up = options.mode == "sum" or (options.mode == "mean" and weights is None)
    if (
        adds_up
        and split.cut_axis == 0
        and ids.is_cpu  # finding the ids of each leaf would make a GPU wait
        and (weights is None or weights.shape == ids.shape)
        and options.max_norm is None
        and not (options.scale_grad_by_freq or internals.tracing())
    ):
        return _sum_over_leaves(ids, split, leaves, options)
    if options.sparse or options.scale_grad_by_freq or options.max_norm is not None:
        return _over_gathered_rows_untraced(ids, split, leaves, options)  # shapes follow the ids
    return _over_gathered_rows(ids, split, leaves, options)


def _sum_over_leaves(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> Tensor:
    """Sum each bag in each group of leaves, which is given only the ids that hit it."""
    plan = split.plan(plans.lookup_by_leaf if options.sparse else plans.lookup, leaves)
    assert plan is not None
    dtype, offsets, last = split.weight_dtype(leaves), options.offsets, options.include_last_offset
    is_padding = ids == (-1 if options.padding_idx is None else options.padding_idx)
    # A bag in this table of two rows is the count of its ids. The call also checks the offsets.
    counting = torch.tensor([[1.0], [0.0]], device=ids.device)
    counts = F.embedding_bag(
        is_padding.to(ids.dtype), counting, offsets, mode="sum", include_last_offset=last
    )
    if offsets is None:
        offsets, last = torch.arange(len(ids), device=ids.device) * ids.shape[1], False
    group, row = F.embedding(ids.reshape(-1), plan.table).unbind(-1)
    group = group.masked_fill(is_padding.reshape(-1), -1)
    total = None
    for number, positions in enumerate(plan.groups):
        table, hits = lookup.rows_of(leaves, positions, dtype), (group == number).nonzero()[:, 0]
        weights = options.per_sample_weights
        sums = F.embedding_bag(
            row.index_select(0, hits),
            table,
            torch.searchsorted(hits, offsets.long().contiguous()),
            mode="sum",
            sparse=options.sparse,
            per_sample_weights=None
            if weights is None
            else _sample_weights(weights, hits, table, dtype),
            include_last_offset=last,
        )
        total = sums if total is None else total + sums
    assert total is not None
    return (total / counts.clamp(min=1) if options.mode == "mean" else total).to(dtype)


def _sample_weights(weights: Tensor, hits: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """`per_sample_weights` at `hits`, in the dtype of the leaf that they are used with."""
    picked = weights.reshape(-1).index_select(0, hits)
    return picked if table.dtype == dtype else picked.to(table.dtype)


def _over_gathered_rows(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> Tensor:
    """Look the rows up as `nn.Embedding` does, and run the stock operation on that small table."""
    if options.scale_grad_by_freq:  # the stock operation has to see which ids are equal
        wanted, positions = ids.unique(return_inverse=True)
    else:
        wanted = ids.reshape(-1)
        positions = torch.arange(len(wanted), device=ids.device).view(ids.shape)
    if options.sparse and options.mode == "max":
        raise ValueError("max mode does not support sparse weights")
    padding = options.padding_idx
    reading = lookup.Options(padding, options.max_norm, options.norm_type, False, options.sparse)
    rows = lookup.lookup(wanted, split, leaves, reading)
    if padding is not None:  # one more row stands for all the padding
        positions, padding = positions.masked_fill(ids == padding, len(rows)), len(rows)
        rows = F.pad(rows, (0, 0, 0, 1))
    reducing = options._replace(max_norm=None, sparse=False, padding_idx=padding)
    return F.embedding_bag(positions, rows, *reducing)


_over_gathered_rows_untraced = internals.never_compiled(_over_gathered_rows)
