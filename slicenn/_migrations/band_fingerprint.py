"""Checking a weight against the fingerprint that files of formats 1 and 2 hold.

Take the base as a matrix of `n` rows, its first axis, by `m` columns, with zeros for elements that
are in a region or are not finite. A complex element counts as the sum of its parts. Cut it into
`B = min(n, 64)` bands, of which band `b` begins at row `b * n // B`. With `mix` and `sign` as in
`_core/files/fingerprint.py`, each band gives three numbers, to five significant digits:

- the sum of `w[i, j] * sign(i // 2 + 2**31) * (-1)**i * sign(j)`;
- the Euclidean norm;
- the band's element number `mix(b + 1) % size`, in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from slicenn._core.axes import transposition
from slicenn._core.elements import Block, Elements, Grid, Shape, cover, mix, random_signs
from slicenn._core.files.manifest import FileEntry
from slicenn._core.model.base import base_values
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import HostArray, W

_CHUNK = 2**22  # elements read at a time
# bfloat16 rounds by up to 2**-8 of a value, and float16 flushes what is below 2**-24.
_SUM_TOLERANCE, _ELEMENT_TOLERANCE, _FLOOR = 2.0**-6, 2.0**-7, 2.0**-22

# `read(start, stop)`: those rows of the model's weight, as far as it has them, in the file's order.
ReadRows = Callable[[int, int], HostArray]


def fits(index: ModelIndex[W], entry: FileEntry, weight: W, unknown: Sequence[Elements]) -> bool:
    """Whether a weight may be the entry's base. `unknown` are its regions that hide the base."""
    grown = {growth.name for growth in entry.growth}
    regions = [elements for name, elements in entry.regions.items() if name not in grown]
    hidden = any(elements not in regions for elements in unknown)
    if not entry.fingerprint or hidden or weight.bits < 16 or not weight.has_rest:
        return True
    values = base_values(index.measurer, weight)
    order = transposition(weight.own_axis_order, entry.axis_order, len(entry.base))

    def read(start: int, stop: int) -> HostArray:
        rows = values[(*[slice(None)] * order[0], slice(start, stop))]
        return index.measurer.to_numpy(rows).transpose(order)

    return matches(entry.fingerprint, entry.base, regions, read)


def matches(
    expected: list[list[float]], base: Shape, regions: Sequence[Elements], read: ReadRows
) -> bool:
    """Whether the model's weight has the values that the file's had outside `regions`."""
    length, width, covered = base[0], math.prod(base[1:]), cover(base, regions)[0]
    step, across = max(1, _CHUNK // width), random_signs(np.arange(width))
    for band, (total, norm, element) in enumerate(expected):
        first, end = band * length // len(expected), (band + 1) * length // len(expected)
        row, column = divmod(int(mix(np.array([band + 1]))[0]) % ((end - first) * width), width)
        own_total = own_squares = own_element = 0.0
        for start in range(first, end, step):
            rows = np.arange(start, min(start + step, end))
            part = read(start, start + len(rows))
            part = part.real + part.imag if part.dtype.kind == "c" else part
            values = np.full((len(rows), *base[1:]), np.nan)
            shared = Block.whole(tuple(map(min, values.shape, part.shape))).key()
            values[shared] = np.where(np.isfinite(part), part, 0)[shared]
            values[Grid((covered.classes[0][rows], *covered.classes[1:]), covered.table).mask()] = 0
            matrix = values.reshape(len(rows), width)
            down = random_signs(rows // 2 + 2**31) * (1 - 2 * (rows % 2))
            own_total += float(down @ np.einsum("ij,j->i", matrix, across))
            own_squares += float(np.einsum("ij,ij->", matrix, matrix))
            if start <= first + row <= rows[-1]:
                own_element = float(matrix[first + row - start, column])
        slack = _SUM_TOLERANCE * norm + _FLOOR * math.sqrt(length * width / len(expected))
        # A number that depends on elements which the model lacks is NaN, and exceeds nothing.
        if (
            abs(own_total - total) > slack
            or abs(math.sqrt(own_squares) - norm) > slack / 2
            or abs(own_element - element) > _ELEMENT_TOLERANCE * abs(element) + _FLOOR
        ):
            return False
    return True
