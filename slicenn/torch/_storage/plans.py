"""Plans for the kernels: the core's plans, with their indices as tensors on one device.

A planner is a function of a partition, a device and the leaves' flags. Plans refer to a leaf by
its position in `partition.names`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from slicenn._core import plan as core
from slicenn._core.elements import (
    Axis,
    Block,
    Indices,
    Points,
    Shape,
    as_indices,
    only_cut_axis,
)
from slicenn._core.partition import Partition

Flags = tuple[bool, ...] | None  # which leaves train, where the plan depends on it
_MASK_DTYPES = (torch.bool, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class Span:
    """Positions along an axis: `length` of them from `start`, or else those in `index`."""

    start: int
    length: int
    index: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Stitch:
    """The core's `Stitch`, which explains the fields, with its index on a device."""

    sizes: tuple[tuple[int, ...], ...]
    order: tuple[tuple[int, int], ...]
    gather: Tensor | None
    in_order: bool  # the parts are simply concatenated as they come


@dataclass(frozen=True, eq=False)
class Assembly:
    """How to build the whole weight: by a stitch along `axis`, or else by the leaves' offsets.

    An overlay's `rest` has no offsets, since the assembly starts from it.
    """

    axis: int | None
    stitch: Stitch | None
    offsets: tuple[tuple[Tensor, ...], ...]


@dataclass(frozen=True, eq=False)
class Term:
    """One dense product: these `inputs` times these leaves give a share of these `outputs`.

    None means all positions. A long span that has few gaps is also given as `runs`.
    """

    leaves: tuple[int, ...]
    outputs: Span | None
    inputs: Span | None
    runs: tuple[core.Run, ...] | None


@dataclass(frozen=True, eq=False)
class Packing:
    """A permutation `order` that makes each term's positions one of `spans`; and its inverse."""

    order: Tensor
    inverse: Tensor
    spans: tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Product:
    """How to multiply by a weight that is cut into blocks."""

    terms: tuple[Term, ...]
    outputs: int
    inputs: int
    by_outputs: bool  # the terms share out the outputs, and each reads every input
    by_inputs: bool  # the reverse
    stitch: Stitch | None  # joins the terms' results when `by_outputs`
    packing: Packing | None


@dataclass(frozen=True, eq=False)
class Lookup:
    """Row `i` of a table is row `table[i, 1]` of the concatenated leaves `groups[table[i, 0]]`."""

    groups: tuple[tuple[int, ...], ...]
    table: Tensor
    host_table: Indices


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse matrix's indices in CSR form. Row `r` begins at `starts[r]`."""

    order: Tensor | None  # what sorts the leaf so; None if it is sorted already
    rows: Tensor
    columns: Tensor
    starts: Tensor


@dataclass(frozen=True, eq=False)
class ScatteredRegion:
    """A region of single elements that covers a matrix."""

    leaf: int
    offsets: Tensor  # in the flattened `rest`
    by_axis: tuple[SparseRows, SparseRows]  # of the matrix, and of its transpose


@dataclass(frozen=True, eq=False)
class CoveringBlock:
    """One or more regions that cover a block of `rest`. Several are concatenated."""

    leaves: tuple[int, ...]
    spans: tuple[Span | None, ...]  # for each axis; None if the block has all of it
    index: Tensor | None  # its positions along the overlay's axis, if there is one


@dataclass(frozen=True, eq=False)
class OverlayPlan:
    """Where an overlay's regions lie."""

    blocks: tuple[CoveringBlock, ...]
    scattered: tuple[ScatteredRegion, ...]
    axis: int | None  # set if every region is whole slices along that axis
    uncovered: dict[torch.dtype, Tensor]  # along that axis: 0 under a region, and 1 elsewhere
    grown: tuple[tuple[int, int], ...]  # each grown leaf's position and axis
    is_worth_correcting: bool
    only_columns: Tensor | None  # their positions, if one region of whole columns is all there is

    def zero_covered(self, x: Tensor) -> Tensor:
        """`x`, whose last axis is the overlay's `axis`, with zeros where a region lies."""
        dtype = x.dtype
        mask = self.uncovered[dtype if dtype in _MASK_DTYPES else torch.bool]
        # A product is quicker, but makes NaN of an infinity. fp16 overflows to those, and models
        # such as T5 recover by clamping them.
        return x * mask if dtype is not torch.float16 else x.where(self.uncovered[torch.bool], mask)

    def masks_on(self, device: torch.device) -> OverlayPlan:
        """This plan with `uncovered` on that device. A compiler may have been given the CPU's."""
        if self.uncovered[torch.bool].device == device:
            return self
        return replace(self, uncovered={d: mask.to(device) for d, mask in self.uncovered.items()})


P = TypeVar("P")
Planner = Callable[[Partition, torch.device, Flags], P]


def assembly(partition: Partition, device: torch.device, flags: Flags) -> Assembly:
    if partition.axis is not None:
        return Assembly(partition.axis, _stitch(partition.leaf_axes, device), ())
    placed = list(partition.elements.values())[partition.is_overlay :]
    offsets = (
        tuple(_tensor(o, device) for o in elements.offsets(partition.shape)) for elements in placed
    )
    return Assembly(None, None, tuple(offsets))


def overlay(partition: Partition, device: torch.device, flags: Flags) -> OverlayPlan:
    groups, base = core.covering_groups(partition, flags), partition.base
    axis = only_cut_axis([elements for _, elements in groups], base)
    blocks, scattered = [], []
    uncovered = np.ones(base[axis or 0], bool)
    for leaves, elements in groups:
        if isinstance(elements, Block):
            cut = elements.cut_axes(base)
            spans = (_span(a if d in cut else None, device) for d, a in enumerate(elements.axes))
            index = None
            if axis is not None:
                index = _tensor(as_indices(elements.axes[axis]), device)
                uncovered[as_indices(elements.axes[axis])] = False
            blocks.append(CoveringBlock(leaves, tuple(spans), index))
        elif len(base) == 2:
            scattered.append(_scattered_region(leaves[0], elements, base, device))
    mask = torch.from_numpy(uncovered).to(device)
    # Multiplying by booleans is slower, since it casts them first.
    masks = {dtype: mask.to(dtype) for dtype in _MASK_DTYPES}
    grown = tuple((partition.names.index(name), along) for name, along, _ in partition.growth)
    is_small = core.is_worth_correcting(partition)
    only_columns = blocks[0].index if axis == 1 and len(partition.names) == 2 else None
    return OverlayPlan(tuple(blocks), tuple(scattered), axis, masks, grown, is_small, only_columns)


def _scattered_region(
    leaf: int, points: Points, base: Shape, device: torch.device
) -> ScatteredRegion:
    rows, columns = points.key()
    by_axis = (
        _sparse_rows(rows, columns, base[0], device),
        _sparse_rows(columns, rows, base[1], device),
    )
    return ScatteredRegion(leaf, _tensor(points.offsets(base)[0], device), by_axis)


def product(
    partition: Partition, device: torch.device, flags: Flags, out_axis: int = 0
) -> Product | None:
    """The product with a weight that has its outputs on `out_axis`. None says to assemble it."""
    plan = core.product_plan(partition, out_axis, flags, device.type != "cpu")
    if plan is None:
        return None
    outputs, inputs = partition.shape[out_axis], partition.shape[1 - out_axis]
    terms, axes = [], []
    for term in plan:
        cut = [axis for axis in (term.outputs, term.inputs) if axis is not None]
        axes.append(cut[0] if cut else range(partition.shape[partition.axis or 0]))
        runs = core.long_runs(cut[0]) if len(cut) == 1 and not isinstance(cut[0], range) else None
        spans = _span(term.outputs, device), _span(term.inputs, device)
        terms.append(Term(term.leaves, *spans, runs))
    by_outputs, by_inputs = partition.axis == out_axis, partition.axis == 1 - out_axis
    stitch = _stitch(axes, device) if by_outputs else None
    packing = _packing(axes, device) if by_outputs or by_inputs else None
    return Product(tuple(terms), outputs, inputs, by_outputs, by_inputs, stitch, packing)


def transposed_product(partition: Partition, device: torch.device, flags: Flags) -> Product | None:
    return product(partition, device, flags, out_axis=1)


def lookup(
    partition: Partition, device: torch.device, flags: Flags, bundle: bool = True
) -> Lookup | None:
    if partition.cut_axis != 0:
        return None
    plan = core.lookup_plan(partition, flags, bundle=bundle)
    return Lookup(plan.groups, _tensor(plan.table, device), plan.table)


def lookup_by_leaf(partition: Partition, device: torch.device, flags: Flags) -> Lookup | None:
    """A lookup plan that concatenates no leaves."""
    return lookup(partition, device, flags, bundle=False)


def _tensor(array: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def _span(axis: Axis | None, device: torch.device) -> Span | None:
    if axis is None:
        return None
    if isinstance(axis, range):
        return Span(axis.start, len(axis))
    return Span(0, len(axis), _tensor(axis, device))


def _stitch(axes: Sequence[Axis], device: torch.device) -> Stitch:
    plan = core.stitch_plan(axes)
    gather = None if plan.gather is None else _tensor(plan.gather, device)
    return Stitch(plan.sizes, plan.order, gather, plan.order == tuple(enumerate([0] * len(axes))))


def _packing(axes: list[Axis], device: torch.device) -> Packing | None:
    packing = core.packing(axes)
    if packing is None:
        return None
    spans = tuple(Span(positions.start, len(positions)) for positions in packing[2])
    return Packing(_tensor(packing[0], device), _tensor(packing[1], device), spans)


def _sparse_rows(rows: Indices, columns: Indices, count: int, device: torch.device) -> SparseRows:
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(count))
    indices = (_tensor(array, device) for array in (rows[order], columns[order], starts))
    return SparseRows(None if (np.diff(rows) >= 0).all() else _tensor(order, device), *indices)
