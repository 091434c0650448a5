"""A few numbers that tell whether two weights are the same, up to half-precision rounding.

The first axis is cut into bands. Each gives a sum with pseudo-random signs, a norm and one
element. A band can be compared on its own, so a model whose other regions cover part of the
weight is still checked on the remainder. Files hold these numbers: the recipe must never change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import Block, Indices, Mask, Shape, as_axis, as_indices, mix
from slicenn._core.grid import Grid, cover
from slicenn._core.model.weights import Floats
from slicenn._core.partition import REST, Partition

Fingerprint = list[list[float]]  # for each band: signed sum, norm, one element

BANDS = 64
_CHUNK = 2**22  # elements read at a time
# bfloat16 rounds by up to 2**-8 of a value, and float16 flushes what is below 2**-24.
_SUM_TOLERANCE, _ELEMENT_TOLERANCE, _FLOOR = 2.0**-6, 2.0**-7, 2.0**-22


class RestRows(NamedTuple):
    """A weight's `rest`: `rows(start, stop)` gives those entries of its leaf's first axis."""

    partition: Partition
    rows: Callable[[int, int], Floats]


def fingerprint(rest: RestRows) -> Fingerprint:
    """The fingerprint of the weight's base shape, with zeros in place of its regions."""
    return [[float(f"{x:.5g}") for x in band] for band in _measure(rest.partition, rest)]


def matches(expected: Fingerprint, saved: Partition, rest: RestRows) -> bool:
    """Whether `rest` has the values of the `rest` of `saved`, wherever both hold an element."""
    count = math.prod(saved.base) / len(expected)
    for (total, norm, element), found in zip(expected, _measure(saved, rest), strict=True):
        slack = _SUM_TOLERANCE * norm + _FLOOR * math.sqrt(count)
        limits = (slack, slack / 2, _ELEMENT_TOLERANCE * abs(element) + _FLOOR)
        # A number that cannot be compared is NaN, which exceeds nothing.
        if (np.abs(np.subtract(found, (total, norm, element))) > limits).any():
            return False
    return True


def _measure(saved: Partition, rest: RestRows) -> Iterator[tuple[float, float, float]]:
    base = saved.base
    length, width = base[0], math.prod(base[1:])
    bands, step = min(BANDS, length), max(1, _CHUNK // width)
    wanted, held = _in_rest(saved, base), _in_rest(rest.partition, base)
    lacking = wanted.combined(held, lambda a, b: a & ~b)
    unwanted = wanted.inverted()
    across = _signs(np.arange(width))
    for band in range(bands):
        first, end = band * length // bands, (band + 1) * length // bands
        row, column = divmod(int(mix(np.array([band + 1]))[0]) % ((end - first) * width), width)
        total = squares = element = 0.0
        for start in range(first, end, step):
            rows = np.arange(start, min(start + step, end))
            values = _dense_rows(rest, base, rows)
            for grid, value in ((unwanted, 0.0), (lacking, np.nan)):
                mask = _mask_rows(grid, rows)
                if mask is not None:
                    values[mask] = value
            values = values.reshape(len(rows), width)
            # Neighbouring rows have opposite signs, so that like rounding errors cancel.
            down = _signs(rows // 2 + 2**31) * (1 - 2 * (rows % 2))
            total += float(down @ np.einsum("ij,j->i", values, across))
            squares += float(np.einsum("ij,ij->", values, values))
            if start <= first + row <= rows[-1]:
                element = float(values[first + row - start, column])
        yield total, math.sqrt(squares), element


def _in_rest(partition: Partition, frame: Shape) -> Grid:
    """Which elements of a weight of shape `frame` are in this partition's `rest`."""
    named = [partition.elements[name] for name in partition.carved_names]
    free = cover(partition.base, named)[0].inverted()
    # One more class on each axis, which selects nothing, is for positions beyond the base.
    classes = tuple(
        np.pad(labels[:size], (0, max(0, size - len(labels))), constant_values=count)
        for labels, size, count in zip(free.classes, frame, free.table.shape, strict=True)
    )
    return Grid(classes, np.pad(free.table, (0, 1)))


def _mask_rows(grid: Grid, rows: Indices) -> Mask | None:
    """The grid's mask for these rows, or None if it selects nothing in them."""
    used = [np.unique(grid.classes[0][rows]), *map(np.unique, grid.classes[1:])]
    if not grid.table[np.ix_(*used)].any():
        return None
    return Grid((grid.classes[0][rows], *grid.classes[1:]), grid.table).mask()


def _dense_rows(rest: RestRows, frame: Shape, rows: Indices) -> NDArray[np.float64]:
    """These consecutive rows of a weight of shape `frame`, with zeros where `rest` has none."""
    values = np.zeros((len(rows), *frame[1:]))
    block = rest.partition.elements[REST]
    assert isinstance(block, Block)
    own, *others = map(as_indices, block.axes)
    start, stop = np.searchsorted(own, [rows[0], rows[-1] + 1]).tolist()
    others = [axis[axis < size] for axis, size in zip(others, frame[1:], strict=True)]
    places = Block(tuple(map(as_axis, [own[start:stop] - rows[0], *others])))
    if places.size:
        part = rest.rows(start, stop)[Block.whole(places.shape).key()]
        finite = np.isfinite(part)
        values[places.key()] = part if finite.all() else np.where(finite, part, 0)
    return values


def _signs(numbers: Indices) -> NDArray[np.float64]:
    return 1.0 - 2.0 * (mix(numbers) >> np.uint64(63))
