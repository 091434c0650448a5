"""Telling whether two tensors hold the same values, up to rounding or quantization.

A fingerprint takes some hundreds of elements, spread over the tensor, and adds them up in twelve
sums with pseudo-random signs. The distance between two tensors' sums then estimates the distance
between the tensors. Files hold these numbers, so the recipe must never change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slicenn._core.axes import Order, permuted
from slicenn._core.elements import Block, Elements, Indices, Mask, Shape, as_indices, mix
from slicenn._core.files.manifest import SUMS, Fingerprint

_PER_SUM = 64
# The relative distance that is allowed, by the fewest bits that either side stores a value in.
_TOLERANCES = {16: 0.01, 5: 0.15, 4: 0.4, 0: 0.9}
# What a format may lose of any value, however small: float16's step, and float8's.
_FLOORS = {16: 2.0**-23, 8: 2.0**-10, 0: 2.0**-23}

Sums = NDArray[np.float64]  # the twelve signed sums, then the sum of squares. NaN where unknown


class Samples(NamedTuple):
    """Which elements of a tensor go into each sum. Each array has one row for each sum."""

    positions: tuple[Indices, ...]  # for each axis
    signs: NDArray[np.float32]  # zero for an element that does not count

    def transposed(self, order: Order) -> Samples:
        """The same elements of a tensor whose axes are in another order."""
        return self._replace(positions=permuted(self.positions, order))

    def within(self, regions: Sequence[Elements]) -> Mask:
        """Which of the samples lie in any of `regions`."""
        found = np.zeros(self.signs.shape, bool)
        for elements in regions:
            found |= _inside(self.positions, elements)
        return found

    def without(self, dropped: Mask) -> Samples:
        if not dropped.any():
            return self
        positions = tuple(np.where(dropped, 0, axis) for axis in self.positions)
        return Samples(positions, np.where(dropped, np.float32(0), self.signs))


@functools.lru_cache(64)
def samples_for(shape: Shape) -> Samples:
    """All elements of a small tensor, or one from each of 768 equal stretches of a large one."""
    size = math.prod(shape)
    count = min(size, SUMS * _PER_SUM)
    numbers, width = np.arange(count), -(-count // SUMS)
    offsets = (mix(numbers + 1) % np.uint64(size)).astype(np.int64)
    flat, signs = np.zeros(SUMS * width, np.int64), np.zeros(SUMS * width, np.float32)
    flat[:count], signs[:count] = (numbers * size + offsets) // count, random_signs(numbers + 2**32)
    positions = np.unravel_index(flat.reshape(SUMS, width), shape) if shape else ()
    return Samples(tuple(map(np.ascontiguousarray, positions)), signs.reshape(SUMS, width))


def combined(members: Sequence[Sums]) -> Sums:
    """The sums of several tensors together. Each has signs of its own, in case they are alike."""
    stacked = np.array(members, np.float64)
    signs = random_signs(np.arange(len(members) * SUMS) + 2**33).reshape(-1, SUMS)
    return np.append((stacked[:, :SUMS] * signs).sum(0), stacked[:, SUMS].sum())


def fingerprint(sums: Sums, bits: int) -> Fingerprint:
    norm = float(f"{math.sqrt(sums[SUMS]):.5g}")
    return Fingerprint(
        bits, norm, tuple(round(1000 * x / norm) if norm else 0 for x in sums[:SUMS])
    )


def matches(expected: Fingerprint, sums: Sums, bits: int, elements: int, members: int = 1) -> bool:
    """Whether `sums` could come from the values that `expected` did, stored in `bits` each."""
    fewest, both = min(bits, expected.bits), (bits, expected.bits)
    tolerance = next(value for least, value in _TOLERANCES.items() if fewest >= least)
    floor = max(_FLOORS.get(each, _FLOORS[0]) for each in both)
    limit = tolerance * expected.norm + floor * math.sqrt(min(elements, members * SUMS * _PER_SUM))
    gaps = sums[:SUMS] - np.array(expected.sums) * expected.norm / 1000
    # A norm that is unknown is NaN, which exceeds nothing.
    norm_gap = abs(math.sqrt(sums[SUMS]) - expected.norm)
    return not (math.sqrt(np.nansum(gaps**2)) > limit or norm_gap > limit)


def random_signs(numbers: Indices) -> NDArray[np.float64]:
    """1 or -1 for each number, the same everywhere and for good."""
    return 1.0 - 2.0 * (mix(numbers) >> np.uint64(63))


def _inside(positions: tuple[Indices, ...], elements: Elements) -> Mask:
    if isinstance(elements, Block):
        pairs = zip(positions, elements.axes, strict=True)
        return np.all([np.isin(own, as_indices(axis)) for own, axis in pairs], axis=0)
    framed = np.all([own < size for own, size in zip(positions, elements.frame, strict=True)], 0)
    flat = np.ravel_multi_index(positions, elements.frame, mode="clip")
    nearest = np.searchsorted(elements.flat, flat).clip(max=elements.size - 1)
    return framed & (elements.flat[nearest] == flat)
