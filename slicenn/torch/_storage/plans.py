"""The core's plans, with their indices as tensors on one device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from slicenn._core import plan as core
from slicenn._core.elements import Axis, Block, Elements, Indices, Shape, as_indices
from slicenn._core.partition import Partition

Flags = tuple[bool, ...] | None  # which leaves train, where the plan depends on it


@dataclass(frozen=True, eq=False)
class Span:
    """Positions along an axis: `length` of them from `start`, or else those in `index`."""

    start: int
    length: int
    index: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Stitch:
    """As the core's."""

    sizes: tuple[tuple[int, ...], ...]
    order: tuple[tuple[int, int], ...]
    gather: Tensor | None
    in_order: bool  # the parts are simply concatenated as they come


@dataclass(frozen=True, eq=False)
class Assembly:
    """Either a stitch along `axis`, or the flat offsets of every leaf but an overlay's `rest`."""

    axis: int | None
    stitch: Stitch | None
    offsets: tuple[tuple[Tensor, ...], ...]


@dataclass(frozen=True, eq=False)
class Term:
    """As the core's. A long span that has few gaps is also given as `runs`."""

    leaves: tuple[int, ...]
    outputs: Span | None
    inputs: Span | None
    runs: tuple[core.Run, ...] | None
    in_hole: bool


@dataclass(frozen=True, eq=False)
class Rows:
    """Points sorted by row: row `r` begins at `starts[r]`, and `order` sorts the leaf so."""

    order: Tensor | None  # None if it is sorted already
    rows: Tensor
    columns: Tensor
    starts: Tensor


@dataclass(frozen=True, eq=False)
class Scattered:
    leaf: int
    by_output: Rows
    by_input: Rows
    holes: Tensor | None  # its places in the flattened `rest`, if that has entries there


@dataclass(frozen=True, eq=False)
class Packing:
    """Taking `order` along the shared axis gives each term one of `spans`. `inverse` undoes it."""

    order: Tensor
    inverse: Tensor
    spans: tuple[Span, ...]


@dataclass(frozen=True, eq=False)
class Product:
    """`by_outputs` and `by_inputs` say that the terms share out that axis and nothing else."""

    terms: tuple[Term, ...]
    scattered: tuple[Scattered, ...]
    outputs: int
    inputs: int
    by_outputs: bool
    by_inputs: bool
    stitch: Stitch | None  # joins the terms' results when `by_outputs`
    packing: Packing | None


@dataclass(frozen=True, eq=False)
class Lookup:
    groups: tuple[tuple[int, ...], ...]
    table: Tensor
    host_table: Indices


@dataclass(frozen=True, eq=False)
class Patch:
    """Some leaves that lie over the `rest` of an overlay, joined along the axis that is cut."""

    leaves: tuple[int, ...]
    key: tuple[slice | Tensor, ...]  # of a block, in `rest`
    spans: tuple[Span | None, ...]  # of a block, for each axis
    axis: int | None  # set if it is whole slices along that axis
    index: Tensor | None  # those slices' positions, or the flat places of points
    points: Rows | None  # in a matrix, by its first axis


@dataclass(frozen=True, eq=False)
class Overlay:
    patches: tuple[Patch, ...]
    axis: int | None  # set if every patch is whole slices along that axis
    has_points: bool
    grown: tuple[tuple[int, int], ...]  # each grown leaf's number and axis
    probes: tuple[int, ...]  # the flat places of a few entries under the regions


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


def overlay(partition: Partition, device: torch.device, flags: Flags) -> Overlay:
    found, base = core.patches(partition, flags), partition.base
    patches = tuple(_patch(leaves, elements, base, device) for leaves, elements in found)
    axes = {patch.axis for patch in patches} or {0}
    grown = tuple((partition.names.index(name), axis) for name, axis, _ in partition.growth)
    ends = (sum(int(o.flat[end]) for o in c.offsets(base)) for _, c in found for end in (0, -1))
    has_points = any(not patch.spans for patch in patches)
    return Overlay(patches, axes.pop() if len(axes) == 1 else None, has_points, grown, tuple(ends))


def _patch(leaves: tuple[int, ...], elements: Elements, base: Shape, device: torch.device) -> Patch:
    if not isinstance(elements, Block):
        where = elements.key()
        points = _rows(where[0], where[1], base[0], device) if len(base) == 2 else None
        return Patch(leaves, (), (), None, _tensor(elements.offsets(base)[0], device), points)
    key = tuple(k if isinstance(k, slice) else _tensor(k, device) for k in elements.key())
    cut = elements.cut_axes(base)
    spans = tuple(_span(a if d in cut else None, device) for d, a in enumerate(elements.axes))
    if len(cut) != 1:
        return Patch(leaves, key, spans, None, None, None)
    return Patch(
        leaves, key, spans, cut[0], _tensor(as_indices(elements.axes[cut[0]]), device), None
    )


def product(partition: Partition, device: torch.device, flags: Flags) -> Product | None:
    """For a weight that has its outputs on axis 0."""
    return _product(partition, 0, device, flags)


def transposed_product(partition: Partition, device: torch.device, flags: Flags) -> Product | None:
    return _product(partition, 1, device, flags)


def lookup(partition: Partition, device: torch.device, flags: Flags) -> Lookup | None:
    return _lookup(partition, device, flags, bundle=True)


def lookup_by_leaf(partition: Partition, device: torch.device, flags: Flags) -> Lookup | None:
    """With one group for each leaf."""
    return _lookup(partition, device, flags, bundle=False)


def _lookup(
    partition: Partition, device: torch.device, flags: Flags, bundle: bool
) -> Lookup | None:
    if partition.cut_axis != 0:
        return None
    plan = core.lookup_plan(partition, flags, bundle=bundle)
    return Lookup(plan.groups, _tensor(plan.table, device), plan.table)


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


def _product(
    partition: Partition, out_axis: int, device: torch.device, flags: Flags
) -> Product | None:
    overlaid = partition.stays_overlay and partition.is_overlay
    plan = None if overlaid else core.product_plan(partition, out_axis, flags, device.type != "cpu")
    if plan is None:
        return None
    outputs, inputs = partition.shape[out_axis], partition.shape[1 - out_axis]
    holes = set(partition.covering)
    terms, axes, elements = [], [], list(partition.elements.values())
    for term in plan.terms:
        cut = [axis for axis in (term.outputs, term.inputs) if axis is not None]
        axes.append(cut[0] if cut else range(partition.shape[partition.axis or 0]))
        runs = core.long_runs(cut[0]) if len(cut) == 1 and not isinstance(cut[0], range) else None
        spans = _span(term.outputs, device), _span(term.inputs, device)
        terms.append(Term(term.leaves, *spans, runs, partition.names[term.leaves[0]] in holes))
    scattered = (
        Scattered(
            points.leaf,
            _rows(points.outputs, points.inputs, outputs, device),
            _rows(points.inputs, points.outputs, inputs, device),
            _tensor(elements[points.leaf].offsets(partition.base)[0], device) if holes else None,
        )
        for points in plan.scattered
    )
    by_outputs, by_inputs = partition.axis == out_axis, partition.axis == 1 - out_axis
    stitch = _stitch(axes, device) if by_outputs else None
    packing = _packing(axes, device) if by_outputs or by_inputs else None
    return Product(
        tuple(terms), tuple(scattered), outputs, inputs, by_outputs, by_inputs, stitch, packing
    )


def _packing(axes: list[Axis], device: torch.device) -> Packing | None:
    found = core.packing(axes)
    if found is None:
        return None
    spans = tuple(Span(positions.start, len(positions)) for positions in found[2])
    return Packing(_tensor(found[0], device), _tensor(found[1], device), spans)


def _rows(rows: Indices, columns: Indices, count: int, device: torch.device) -> Rows:
    order = np.argsort(rows, kind="stable")
    starts = np.searchsorted(rows[order], np.arange(count))
    indices = (_tensor(array, device) for array in (rows[order], columns[order], starts))
    return Rows(None if (np.diff(rows) >= 0).all() else _tensor(order, device), *indices)
