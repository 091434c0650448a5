"""Checksums and fingerprints of arrays, computed on MLX's default device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import ArrayKey, Indices, Shape
from slicenn._core.model.measurer import KEYS, ROW, SAMPLE_LIMIT, reduce_on_host
from slicenn._core.model.weight import HostArray
from slicenn.mlx._storage.arrays import as_index, to_numpy

_CHUNK = 2**22  # elements at a time, so that a cast is never made of a whole weight


class Measurer:
    """MLX's side of `slicenn._core.model.measurer`.

    Each result is evaluated at once. Left lazy, it would keep its temporary arrays alive.
    """

    def __init__(self) -> None:
        self._keys = mx.array(KEYS)

    def checksum(self, values: mx.array, dtype: str | None = None, exact: bool = False) -> mx.array:
        words, inexact = [], mx.array(False)
        for chunk in _chunks(values, is_cast=dtype is not None):
            cast = chunk if dtype is None else chunk.astype(getattr(mx, dtype))
            if exact:
                inexact |= (cast.astype(chunk.dtype) != chunk).any()
            words.append(self._reduce(cast))
            mx.eval(words[-1], inexact)
        total = mx.concatenate(words)
        while total.size > 1:
            total = self._reduce(total)
        return _evaluated(total[0] + inexact)

    def _reduce(self, flat: mx.array) -> mx.array:
        """One word for each row of `ROW` words in the array's bytes."""
        data = flat.view(mx.uint8)
        if mx.default_device() != mx.cpu:
            return self._reduce_on_device(data)
        return mx.array(reduce_on_host(np.ascontiguousarray(data)))

    def _reduce_on_device(self, data: mx.array) -> mx.array:
        if data.size % (4 * ROW) or not data.size:
            data = mx.concatenate([data, mx.zeros(4 * ROW - data.size % (4 * ROW), mx.uint8)])
        words = data.view(mx.int32).reshape(-1, ROW)
        return ((words ^ (words >> 16)) * self._keys).sum(1)

    def signed_sums(
        self, values: mx.array, positions: tuple[Indices, ...], signs: NDArray[np.float32]
    ) -> mx.array:
        picked = values[as_index(positions)] if positions else values
        picked = picked.real + picked.imag if picked.dtype == mx.complex64 else picked
        picked = mx.clip(mx.nan_to_num(picked.astype(mx.float32)), -SAMPLE_LIMIT, SAMPLE_LIMIT)
        terms = picked * mx.array(signs)
        return _evaluated(mx.concatenate([terms.sum(1), terms.square().sum()[None]]))

    def fetch(self, results: Sequence[mx.array]) -> list[HostArray]:
        return [np.array(result) for result in results]

    def to_numpy(self, values: mx.array) -> HostArray:
        return to_numpy(mx.array(values))

    def assemble(self, shape: Shape, pieces: Sequence[tuple[ArrayKey, mx.array]]) -> mx.array:
        whole = mx.zeros(shape, pieces[0][1].dtype)
        for key, piece in pieces:
            whole[as_index(key)] = piece.astype(whole.dtype)
        return whole

    def copy(self, values: mx.array, to_host: bool) -> mx.array:
        return _evaluated(mx.array(values))  # the two share memory until one is written to

    def agree(self, verdicts: list[bool]) -> list[bool]:
        return verdicts


class Identity:
    """Compares equal only for the same array object, which it refers to weakly."""

    def __init__(self, array: mx.array) -> None:
        self._array = weakref.ref(array)

    def __eq__(self, other: object) -> bool:
        array = self._array()
        return array is not None and isinstance(other, Identity) and other._array() is array

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # a copied model has other arrays, and must unpickle without slicenn


def _chunks(values: mx.array, is_cast: bool) -> Iterator[mx.array]:
    """The array in pieces of whole rows. A cast makes a copy, so its pieces are a small share."""
    flat, least = values.reshape(-1), 4 * ROW
    size = min(_CHUNK, max(1, flat.size // 8 // least) * least) if is_cast else _CHUNK
    for number in range(max(1, math.ceil(flat.size / size))):
        yield flat[number * size : (number + 1) * size]


def _evaluated(array: mx.array) -> mx.array:
    mx.eval(array)
    return array
