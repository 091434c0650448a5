"""`F.embedding` and `F.embedding_bag` with a split embedding matrix, with no copy of the matrix."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, cat, dense, joined, overlaid, stitch, write
from slicenn.torch._storage.state import Leaves, SplitState


class Options(NamedTuple):
    """`F.embedding`'s arguments after the weight."""

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False


def lookup(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> Tensor:
    """`F.embedding` for a 2-D split weight. An id out of range fails as it does there."""
    if split.cut_axis == 0 and not ids.is_nested:
        if options.max_norm is not None or options.sparse:
            return _gathered_lookup_untraced(ids, split, leaves, options)
        tracing = internals.tracing() or ids.is_meta
        if not tracing and (ids.is_cpu or options.scale_grad_by_freq):
            return _gathered_lookup(ids, split, leaves, options)
        if not options.scale_grad_by_freq:
            return _masked_lookup(ids, split, leaves, options.padding_idx)
    if options.max_norm is not None:
        _renormalize(ids, split, leaves, options)
        options = options._replace(max_norm=None)
    if split.cut_axis != 1:
        # A gradient that is sparse cannot pass through the assembly.
        return F.embedding(ids, assemble(split, leaves), *options._replace(sparse=False))
    dtype = split.weight_dtype(leaves)
    parts = [F.embedding(ids, leaf, *options).to(dtype) for leaf in leaves]
    if split.is_overlay:
        plan = split.plan(plans.overlay, leaves)
        return cat([overlaid(parts, plan, -1), *(parts[number] for number, _ in plan.grown)], -1)
    joint = split.plan(plans.assembly, leaves).stitch
    assert joint is not None
    return stitch(parts, joint, -1)


def rows_of(leaves: Leaves, numbers: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Some leaves as one table. A lone leaf keeps its dtype: casting what is read is cheaper."""
    return leaves[numbers[0]] if len(numbers) == 1 else joined(leaves, numbers, 0, dtype)


def _masked_lookup(
    ids: Tensor, split: SplitState, leaves: Leaves, padding_idx: int | None
) -> Tensor:
    """Look every id up in every group of leaves, and select the right row.

    No shape depends on the ids, so a GPU never waits and a compiler can trace it.
    """
    plan = split.plan(plans.lookup, leaves)
    assert plan is not None
    dtype = split.weight_dtype(leaves)
    group, row = F.embedding(ids, plan.table.to(leaves[0].device)).unbind(-1)
    tables = [rows_of(leaves, numbers, dtype) for numbers in plan.groups]
    longest = max([len(table) for table in tables])
    rows = [row if len(table) == longest else row.clamp(max=len(table) - 1) for table in tables]
    out, *others = [F.embedding(*pair).to(dtype) for pair in zip(rows, tables, strict=True)]
    for number, group_rows in enumerate(others, 1):
        out = torch.where((group == number).unsqueeze(-1), group_rows, out)
    if padding_idx is None:
        return out
    return torch.where((ids == padding_idx % split.shape[0]).unsqueeze(-1), out.detach(), out)


def _gathered_lookup(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> Tensor:
    """Look up in each group of leaves only the ids whose rows it holds.

    A group that holds none of them still gets a gradient of zeros, as DDP needs.
    """
    # A sparse gradient, or a row that `max_norm` rescales, would not pass through a concatenation.
    needs_leaves = options.sparse or options.max_norm is not None
    plan = split.plan(plans.lookup_by_leaf if needs_leaves else plans.lookup, leaves)
    assert plan is not None
    dtype = split.weight_dtype(leaves)
    group, row = F.embedding(ids.reshape(-1), plan.table).unbind(-1)
    padding = (-1, -1) if options.padding_idx is None else plan.host_table[options.padding_idx]

    def read(number: int, rows: Tensor) -> Tensor:
        padding_idx = int(padding[1]) if padding[0] == number else None
        table = rows_of(leaves, plan.groups[number], dtype)
        return F.embedding(rows, table, padding_idx, *options[1:]).to(dtype)

    # The largest group makes the output, reading its first row for ids that belong elsewhere,
    # unless an option would notice those extra reads.
    counts_reads = needs_leaves or options.scale_grad_by_freq
    if counts_reads:
        out = torch.empty((len(row), leaves[0].shape[1]), dtype=dtype, device=leaves[0].device)
    else:
        out = read(0, row * (group == 0))
    for number in range(0 if counts_reads else 1, len(plan.groups)):
        hits = (group == number).nonzero().squeeze(1)
        out.index_copy_(0, hits, read(number, row.index_select(0, hits)))
    return out.view(*ids.shape, out.shape[1])


_gathered_lookup_untraced = internals.never_compiled(_gathered_lookup)


@internals.never_compiled
def _renormalize(ids: Tensor, split: SplitState, leaves: Leaves, options: Options) -> None:
    """Apply `max_norm` to rows that are spread over several leaves."""
    whole = dense(split.partition, split.floats(leaves), split.weight_dtype(leaves))
    F.embedding(ids, whole, max_norm=options.max_norm, norm_type=options.norm_type)
    write(split, leaves if split.quantization is None else [None, *leaves[1:]], whole)


class BagOptions(NamedTuple):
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


def embedding_bag(ids: Tensor, split: SplitState, leaves: Leaves, options: BagOptions) -> Tensor:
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


def _sum_over_leaves(ids: Tensor, split: SplitState, leaves: Leaves, options: BagOptions) -> Tensor:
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
        table, hits = rows_of(leaves, positions, dtype), (group == number).nonzero()[:, 0]
        if (weights := options.per_sample_weights) is not None:
            weights = weights.reshape(-1).index_select(0, hits)
            weights = weights if table.dtype == dtype else weights.to(table.dtype)
        sums = F.embedding_bag(
            row.index_select(0, hits),
            table,
            torch.searchsorted(hits, offsets.long().contiguous()),
            mode="sum",
            sparse=options.sparse,
            per_sample_weights=weights,
            include_last_offset=last,
        )
        total = sums if total is None else total + sums
    assert total is not None
    return (total / counts.clamp(min=1) if options.mode == "mean" else total).to(dtype)


def _over_gathered_rows(
    ids: Tensor, split: SplitState, leaves: Leaves, options: BagOptions
) -> Tensor:
    """Look the rows up as `nn.Embedding` does, and run the stock operation on that small table."""
    if options.scale_grad_by_freq:  # the stock operation has to see which ids are equal
        wanted, positions = ids.unique(return_inverse=True)
    else:
        wanted = ids.reshape(-1)
        positions = torch.arange(len(wanted), device=ids.device).view(ids.shape)
    if options.sparse and options.mode == "max":
        raise ValueError("max mode does not support sparse weights")
    padding = options.padding_idx
    reading = Options(padding, options.max_norm, options.norm_type, False, options.sparse)
    rows = lookup(wanted, split, leaves, reading)
    if padding is not None:  # one more row stands for all the padding
        positions, padding = positions.masked_fill(ids == padding, len(rows)), len(rows)
        rows = F.pad(rows, (0, 0, 0, 1))
    reducing = options._replace(max_norm=None, sparse=False, padding_idx=padding)
    return F.embedding_bag(positions, rows, *reducing)


_over_gathered_rows_untraced = internals.never_compiled(_over_gathered_rows)
