"""Telling the rows that training never reached from the others, by their values alone.

Training pulls each token that it sees in a direction of its own. The others show in two ways:

- Every step pushes their rows in a head, or in a tied table, the same way. So they nearly coincide.
- Their rows in an untied embedding get no gradient. So they stay random, or decay towards zero.

The table is read in chunks, and each row is kept only as a *sketch*: a short projection that
preserves distances to within about a tenth. Time and memory are linear in the number of rows.
Where the signs are unclear, a row counts as trained.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import Indices

Floats: TypeAlias = NDArray[np.float32]
Mask: TypeAlias = NDArray[np.bool_]
ReadRows: TypeAlias = Callable[[Indices], Floats]  # a copy of a table's rows for these ids

_CHUNK = 2048  # rows that are read at once
_SKETCH_WIDTH = 96
_MAIN_DIRECTIONS = 32
_SORTINGS = 12

# Distances, as shares of the usual one from a row to its nearest neighbour. In the models of
# `benchmarks/untrained.py`, the closest words, such as "Tuesday" and "Wednesday", are above 0.2.
_EQUAL = 1e-5  # but for rounding
_SAME = 0.1  # two trained rows are never this close
_NEAR = 0.3  # two may be this close, but not a whole crowd with nothing around it
_CROWD = 16  # rows, which is more than the digits or the months
_MAX_CROWDS = 200  # that are looked at

_SHORT = 1 / 3  # of the usual length. Frequent tokens have short rows too, of about a half
# In standard deviations of what a random row would show.
_LEANS = 4.0  # a row that leans this far towards the table's main directions is not random
_RELATED = 5.2  # nor is one that has this cosine with any of `_MAX_COMPARED` others
_MAX_COMPARED = 2**15
_MAX_RANDOM = 2**12  # rows that are compared with those


def untrained_rows(read: ReadRows, count: int, added: Collection[int]) -> Mask:
    """Which of a table's `count` rows look untrained. `added` are the ids of added tokens."""
    if count < 2:
        return np.zeros(count, bool)
    random, read = np.random.default_rng(0), _with_zeros_for_nan(read)
    sketches, lengths, leanings = _measure(read, count, random)
    pairs = _close_pairs(sketches, random)
    nearest = np.full(count, np.inf, np.float32)
    np.minimum.at(nearest, pairs.earlier, pairs.distances)
    np.minimum.at(nearest, pairs.later, pairs.distances)
    usual = float(np.median(nearest))

    untrained = lengths <= _SAME * usual
    untrained |= _lengths(sketches) <= _SAME * usual  # at the mean, where new rows often start
    untrained[_coinciding(pairs, usual, added)] = True
    for crowd in _crowds(sketches, nearest, usual):
        untrained[crowd] = True
    aimless = leanings < _LEANS
    untrained |= aimless & (lengths < _SHORT * np.median(lengths))
    untrained[_unrelated(read, count, np.flatnonzero(aimless & ~untrained))] = True
    return untrained


def mean_row(read: ReadRows, ids: Indices) -> Floats:
    """The mean of these rows."""
    sums = [read(run).sum(0, dtype=np.float64) for run in _chunks(ids)]
    return np.asarray(np.sum(sums, axis=0) / len(ids), np.float32)


def _chunks(ids: Indices) -> Iterator[Indices]:
    """The ids in runs that are short enough to read at once."""
    return (ids[start : start + _CHUNK] for start in range(0, len(ids), _CHUNK))


def _with_zeros_for_nan(read: ReadRows) -> ReadRows:
    """A row that was never initialised may hold anything, and must not spoil the statistics."""

    def finite(ids: Indices) -> Floats:
        rows = read(ids)
        rows[~np.isfinite(_lengths(rows))] = 0
        return rows

    return finite


def _measure(
    read: ReadRows, count: int, random: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Each row's sketch, less their mean; its length; and its leaning to the main directions."""
    sample = _units(read(np.sort(random.permutation(count)[:_CHUNK])))
    width = sample.shape[1]
    mixing = _orthonormal(random.standard_normal((width, _SKETCH_WIDTH), np.float32))
    mixing *= np.sqrt(width / mixing.shape[1])
    directions = min(_MAIN_DIRECTIONS, max(1, width // 8))
    main = random.standard_normal((width, directions), np.float32)
    for _ in range(4):  # power iteration
        main = _orthonormal(sample.T @ (sample @ main))

    sketches = np.empty((count, mixing.shape[1]), np.float32)
    lengths, along_main = np.empty((2, count), np.float32)
    for ids in _chunks(np.arange(count)):
        rows = read(ids)
        sketches[ids] = rows @ mixing
        lengths[ids], along_main[ids] = _lengths(rows), _lengths(rows @ main)
    sketches -= sketches.mean(0, dtype=np.float64)
    # For a random row this is a chi-squared over its mean, whose cube root is close to normal.
    share = (along_main / np.maximum(lengths, 1e-12)) ** 2 * width / directions
    return sketches, lengths, (np.cbrt(share) - 1) / (2 / (9 * directions)) ** 0.5


class _Pairs(NamedTuple):
    """Pairs of rows, each as its lower id, its higher id and the distance between the two."""

    earlier: NDArray[np.int32]
    later: NDArray[np.int32]
    distances: Floats


def _close_pairs(sketches: Floats, random: np.random.Generator) -> _Pairs:
    """A few pairs for each row, which all but surely include one with any row very close to it.

    Rows are sorted by the sides of 32 random planes that they lie on, which tends to put close
    rows next to each other. Neighbours in any of several such sortings are a pair.
    """
    earlier, later, distances = [], [], []
    for _ in range(_SORTINGS):
        sides = sketches @ random.standard_normal((sketches.shape[1], 32), np.float32) > 0
        order = np.argsort(np.packbits(sides, axis=1).view(np.uint32)[:, 0], kind="stable")
        for one, next_one in zip(_chunks(order[:-1]), _chunks(order[1:]), strict=True):
            earlier.append(np.minimum(one, next_one, dtype=np.int32))
            later.append(np.maximum(one, next_one, dtype=np.int32))
            distances.append(_lengths(sketches[one] - sketches[next_one]))
    return _Pairs(np.concatenate(earlier), np.concatenate(later), np.concatenate(distances))


def _coinciding(pairs: _Pairs, usual: float, added: Collection[int]) -> NDArray[np.int32]:
    """The rows that nearly coincide with another, except those that a later row is a copy of."""
    earlier, later, distances = (column[pairs.distances <= _SAME * usual] for column in pairs)
    is_copy = (distances <= _EQUAL * usual) | np.isin(later, list(added))
    is_original = is_copy & ~np.isin(earlier, list(added))
    return np.concatenate([earlier[~is_original], later])


def _crowds(sketches: Floats, nearest: Floats, usual: float) -> Iterator[Indices]:
    """Groups of rows that differ only by what is left of their random start.

    They all lie about equally far from their centre, and further than that from each other. Trained
    rows that are close, such as those of years, form chains instead, and thin out gradually.
    """
    seeds = np.flatnonzero((nearest > _SAME * usual) & (nearest <= _NEAR * usual))
    seeds = seeds[np.argsort(nearest[seeds], kind="stable")]
    close = sketches[nearest <= _NEAR * usual]
    squares = _lengths(sketches) ** 2
    for _ in range(_MAX_CROWDS):
        if not len(seeds):
            return
        seed = sketches[seeds[0]]
        seeds = seeds[_lengths(sketches[seeds] - seed) > _NEAR * usual]
        around = close[_lengths(close - seed) <= _NEAR * usual]
        if len(around) >= _CROWD:
            centre = np.median(around, axis=0)
            radius = np.median(_lengths(around - centre))
            squared_distances = squares - 2 * (sketches @ centre) + centre @ centre
            crowd = np.flatnonzero(squared_distances <= (1.4 * radius) ** 2)
            with_fringe = np.count_nonzero(squared_distances <= (1.8 * radius) ** 2)
            stands_apart = len(crowd) >= max(_CROWD, 0.75 * with_fringe)
            if stands_apart and np.median(nearest[crowd]) > radius > _EQUAL * usual:
                yield crowd


def _unrelated(read: ReadRows, count: int, ids: Indices) -> Indices:
    """Those of `ids` that resemble no other row, in a table where every trained row does."""
    if not 0 < len(ids) <= min(_MAX_RANDOM, count // 4):
        return ids[:0]
    rows = _units(read(ids))
    closest = np.zeros(len(ids), np.float32)
    for others in _chunks(np.arange(min(count, _MAX_COMPARED))):
        cosines = rows @ _units(read(others)).T
        cosines[ids[:, None] == others] = 0
        closest = np.maximum(closest, cosines.max(1) * rows.shape[1] ** 0.5)
        undecided = closest < _RELATED + 1
        ids, rows, closest = ids[undecided], rows[undecided], closest[undecided]
        if not len(ids):
            break
    # If many rows only just have a relative, those that have none are merely rare tokens.
    unrelated = ids[closest < _RELATED]
    return unrelated if len(unrelated) >= 0.75 * len(ids) else ids[:0]


def _lengths(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _units(rows: Floats) -> Floats:
    return rows / _lengths(rows).clip(min=1e-12)[:, None]


def _orthonormal(columns: Floats) -> Floats:
    return np.linalg.qr(columns)[0]
