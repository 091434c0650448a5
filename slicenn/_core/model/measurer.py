"""`Measurer`: the interface for checksums and fingerprints, computed on a tensor's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import ArrayKey, Indices, Shape, mix
from slicenn._core.model.weight import HostArray, Values

# A checksum reads a tensor's bytes as 32-bit words, padded with zeros to whole rows of `ROW`. Each
# row becomes one word, `sum((word ^ (word >> 16)) * key)`, and that repeats until one word is left.
# Pickled models hold checksums, so the recipe must never change.
ROW = 1024
KEYS = (mix(np.arange(1, ROW + 1)) | np.uint64(1)).astype(np.uint32).view(np.int32)
SAMPLE_LIMIT = 60_000.0  # samples are clipped to what float16 can hold

_HOST_ROWS = 64  # at a time, so that they stay in the processor's cache


def reduce_on_host(data: NDArray[np.uint8]) -> NDArray[np.int32]:
    """One round of the checksum, for bytes in the host's memory: a word for each row.

    It runs in one thread. A framework's threads wait for each other after every small operation,
    which takes twenty times as long when other processes keep the cores busy.
    """
    step, words = 4 * ROW * _HOST_ROWS, []
    scratch = np.empty((_HOST_ROWS, ROW), np.int32)  # fresh memory would cost more than the sums
    for start in range(0, max(1, len(data)), step):
        part = data[start : start + step]
        if len(part) % (4 * ROW) or not len(part):
            part = np.concatenate([part, np.zeros(4 * ROW - len(part) % (4 * ROW), np.uint8)])
        rows = part.view(np.int32).reshape(-1, ROW)
        mixed = np.right_shift(rows, 16, out=scratch[: len(rows)])
        mixed ^= rows
        words.append(np.einsum("ij,j->i", mixed, KEYS))
    return np.concatenate(words)


class Measurer(Protocol):
    """A back end's arithmetic. Results stay on the device until `fetch` brings them all at once."""

    def checksum(self, values: Values, dtype: str | None = None, exact: bool = False) -> Values:
        """One int32: the checksum of `values`, cast to the dtype of that name if one is given.

        With `exact`, a cast that changes some value gives another checksum.
        """

    def signed_sums(
        self, values: Values, positions: tuple[Indices, ...], signs: NDArray[np.float32]
    ) -> Values:
        """The sum of each row of `values[positions] * signs`, then the sum of all its squares.

        The result is fp32. A complex element counts as the sum of its parts, NaN counts as zero,
        and other elements are clipped to `SAMPLE_LIMIT`.
        """

    def fetch(self, results: Sequence[Values]) -> list[HostArray]:
        """Results of one shape and dtype, in one transfer for each device."""

    def to_numpy(self, values: Values) -> HostArray:
        """The values on the host, with no loss of bits."""

    def assemble(self, shape: Shape, pieces: Sequence[tuple[ArrayKey, Values]]) -> Values:
        """Zeros like the first piece, with each piece written at its index."""

    def copy(self, values: Values, to_host: bool) -> Values:
        """A copy that later changes to `values` do not reach."""

    def agree(self, verdicts: list[bool]) -> list[bool]:
        """Broadcast rank 0's results of a comparison, so that all ranks gather alike."""
