"""Plans: how a back end joins leaves, multiplies by them and looks rows up in them.

A plan is chosen from the geometry alone. Leaves are numbered as in `Partition.names`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slicenn._core.elements import (
    Axis,
    Block,
    Elements,
    Indices,
    Points,
    as_axis,
    as_indices,
    is_whole,
    slab,
)
from slicenn._core.partition import Partition

# Joining by slices beats a gather while there are at most this many more slices than parts.
_SPARE_RUNS = 32
# A product of its own pays for a run of about this length; shorter ones are gathered.
_LONG_RUN = 512
# Leaves thinner than these are concatenated, once there are more than FEW_LEAVES of them.
_THIN_FOR_PRODUCT = 32
_THIN_FOR_LOOKUP = _THIN_ON_A_GPU = 1024
FEW_LEAVES = 4
# From these shares of the weight on, assembling it is cheaper than correcting its product.
_MOST_IN_BLOCKS = 1 / 2
_MOST_IN_POINTS = 1 / 8


class Run(NamedTuple):
    """`length` consecutive positions: from `inner` in a leaf, and from `outer` in the weight."""

    inner: int
    outer: int
    length: int


def runs(axis: Axis, most: int) -> tuple[Run, ...] | None:
    """The consecutive runs of `axis`, or None if there are more than `most`."""
    if isinstance(axis, range):
        return (Run(0, axis.start, len(axis)),)
    starts = [0, *(np.flatnonzero(np.diff(axis) != 1) + 1).tolist()]
    if len(starts) > most:
        return None
    ends = [*starts[1:], len(axis)]
    return tuple(Run(a, int(axis[a]), b - a) for a, b in zip(starts, ends, strict=True))


def long_runs(axis: Axis) -> tuple[Run, ...] | None:
    """The runs of `axis` if they are long enough, on average, to be multiplied one by one."""
    return runs(axis, len(axis) // _LONG_RUN)


@dataclass(frozen=True, eq=False)
class Stitch:
    """How to interleave parts that each hold some positions of one axis.

    Cut part `i` into pieces of `sizes[i]`, and concatenate the pieces `(part, piece)` of `order`.
    Then, if there is a `gather`, take those positions of the result.
    """

    sizes: tuple[tuple[int, ...], ...]
    order: tuple[tuple[int, int], ...]
    gather: Indices | None


def stitch_plan(axes: Sequence[Axis]) -> Stitch:
    ranges = [axis for axis in axes if isinstance(axis, range)]
    if len(ranges) == len(axes):
        order = np.argsort([axis.start for axis in ranges]).tolist()
        return Stitch(tuple(zip(map(len, axes))), tuple(zip(order, itertools.repeat(0))), None)
    most = len(axes) + _SPARE_RUNS
    cut = [runs(axis, most) or () for axis in axes]
    if all(cut) and sum(map(len, cut)) <= most:
        pieces = sorted((r.outer, i, j) for i, part in enumerate(cut) for j, r in enumerate(part))
        sizes = tuple(tuple(run.length for run in part) for part in cut)
        return Stitch(sizes, tuple((i, j) for _, i, j in pieces), None)
    gather = np.argsort(np.concatenate([as_indices(axis) for axis in axes]), kind="stable")
    return Stitch(tuple((len(a),) for a in axes), tuple((i, 0) for i in range(len(axes))), gather)


def packing(axes: Sequence[Axis]) -> tuple[Indices, Indices, list[range]] | None:
    """A permutation of an axis that makes each part contiguous, for parts in many short runs.

    Returns the permutation, its inverse and each part's range; or None if most positions lie in
    long runs, so that gathering the few others is cheaper.
    """
    short = sum(len(axis) for axis in axes if not long_runs(axis))
    if 2 * short <= sum(map(len, axes)):
        return None
    order = np.concatenate([as_indices(axis) for axis in axes])
    ends = np.cumsum([len(axis) for axis in axes]).tolist()
    return order, np.argsort(order), [range(e - len(a), e) for a, e in zip(axes, ends, strict=True)]


def tiles(partition: Partition) -> tuple[list[int], list[int]] | None:
    """The leaves' order and sizes, if concatenating them along one axis gives the weight.

    None if it does not, or if many leaves are thin, since those are quicker in bundles.
    """
    if partition.axis is None:
        return None
    axes = partition.leaf_axes
    thin = (axis for axis in axes if len(axis) < _THIN_FOR_PRODUCT)
    many_are_thin = any(itertools.islice(map(len, thin), FEW_LEAVES, None))
    if many_are_thin or not all(isinstance(axis, range) for axis in axes):
        return None
    order = sorted(range(len(axes)), key=lambda number: axes[number][0])
    return order, [len(axes[number]) for number in order]


@dataclass(frozen=True, eq=False)
class Term:
    """One dense product: these `inputs` times a block give a share of these `outputs`.

    The block is the `leaves` concatenated along the partition's axis. None means all positions.
    """

    leaves: tuple[int, ...]
    outputs: Axis | None
    inputs: Axis | None


def product_plan(
    partition: Partition,
    out_axis: int = 0,
    trainable: Sequence[bool] | None = None,
    gpu: bool = False,
) -> tuple[Term, ...] | None:
    """Terms that sum to the product with a weight, whose first two axes are outputs and inputs.

    Only a weight whose leaves are all blocks has a plan, and an overlay has none. A weight with
    more axes, such as a convolution's, must be cut along one of the first two. On a `gpu`, more
    leaves are concatenated, since launching a product for each would cost more.
    """
    shape, in_axis = partition.shape, 1 - out_axis
    thin = _THIN_ON_A_GPU if gpu else _THIN_FOR_PRODUCT

    def term(leaves: tuple[int, ...], axes: Sequence[Axis]) -> Term:
        cut = [None if is_whole(axes[d], shape[d]) else axes[d] for d in (out_axis, in_axis)]
        return Term(leaves, *cut)

    if len(shape) >= 2 and partition.axis in (0, 1):
        terms = (
            term(leaves, [axis if d == partition.axis else range(shape[d]) for d in (0, 1)])
            for leaves, axis in _bundles(partition, thin, trainable)
        )
        return tuple(terms)
    blocks = [part for part in partition.elements.values() if isinstance(part, Block)]
    if len(shape) != 2 or partition.is_overlay or len(blocks) < len(partition.elements):
        return None
    return tuple(term((i,), block.axes) for i, block in enumerate(blocks))


def is_worth_correcting(partition: Partition) -> bool:
    """Whether an overlay's regions are small enough to correct the base's product with.

    The alternative is to assemble the weight.
    """
    regions = [partition.elements[name] for name in partition.covering]
    size, covered = math.prod(partition.shape), sum(region.size for region in regions)
    points = sum(region.size for region in regions if isinstance(region, Points))
    return covered <= _MOST_IN_BLOCKS * size and points < _MOST_IN_POINTS * size


@dataclass(frozen=True, eq=False)
class Lookup:
    """Where each row of a table cut by rows is stored.

    Each of `groups` is some leaves to concatenate, the largest group first. Row `i` of the weight
    is row `table[i, 1]` of group `table[i, 0]`.
    """

    groups: tuple[tuple[int, ...], ...]
    table: Indices


def lookup_plan(
    partition: Partition, trainable: Sequence[bool] | None = None, *, bundle: bool = True
) -> Lookup:
    assert partition.cut_axis == 0
    bundles = _bundles(partition, _THIN_FOR_LOOKUP if bundle else 0, trainable)
    # An overlay's `rest` comes first, so that the regions replace the rows that they cover.
    bundles.sort(key=lambda b: (not partition.is_overlay or b[0] != (0,), -len(b[1])))
    table = np.empty((partition.shape[0], 2), dtype=np.int64)
    for number, (_, rows) in enumerate(bundles):
        table[as_indices(rows)] = np.stack([np.full(len(rows), number), np.arange(len(rows))], 1)
    return Lookup(tuple(leaves for leaves, _ in bundles), table)


def covering_groups(
    partition: Partition, trainable: Sequence[bool] | None = None
) -> list[tuple[tuple[int, ...], Elements]]:
    """The regions that cover an overlay's `rest`: leaves to concatenate, and their elements.

    Many regions along one axis make two groups, the frozen and the trainable ones.
    """
    covering = set(partition.covering)
    numbers = [number for number, name in enumerate(partition.names) if name in covering]
    elements, axis = list(partition.elements.values()), partition.cut_axis
    if axis is None or len(numbers) <= FEW_LEAVES:
        return [((number,), elements[number]) for number in numbers]
    axes = partition.leaf_axes
    shares = ([i for i in numbers if (trainable is None or trainable[i]) == on] for on in (0, 1))
    return [
        (tuple(share), slab(partition.base, axis, _joined([axes[i] for i in share])))
        for share in shares
        if share
    ]


def _bundles(
    partition: Partition, thin: int, trainable: Sequence[bool] | None
) -> list[tuple[tuple[int, ...], Axis]]:
    """Groups of leaves to concatenate, each with its positions along the cut axis.

    Leaves narrower than `thin` form two groups, the frozen and the trainable, so that the frozen
    need no gradient. Any other leaf is a group of its own.
    """
    axes = partition.leaf_axes
    small = [i for i, axis in enumerate(axes) if len(axis) < thin and i >= partition.is_overlay]
    if len(small) <= FEW_LEAVES:
        small = []
    alone = sorted(set(range(len(axes))).difference(small))
    bundles: list[tuple[tuple[int, ...], Axis]] = [((i,), axes[i]) for i in alone]
    small.sort(key=lambda i: axes[i][0])
    for flag in (False, True):
        leaves = tuple(i for i in small if (trainable is None or trainable[i]) == flag)
        if leaves:
            bundles.append((leaves, _joined([axes[i] for i in leaves])))
    return bundles


def _joined(axes: Sequence[Axis]) -> Axis:
    return as_axis(np.fromiter(itertools.chain.from_iterable(axes), np.int64))
