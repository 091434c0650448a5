"""Reading the checksums that release 0.2 left on ordinary modules whose parameters it let train.

No code of slicenn's runs when such a module is unpickled, so they cannot be converted then.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np

from slicenn._core.model.weight import HostArray, Values, Weight

_KEY = "_slicenn_origins"  # by name: the base's checksum after each cast, or none if it had changed
_CHUNK, _ROW = 2**22, 2**10


def origins_of(weight: Weight) -> tuple[int, ...] | None:
    """The checksums that a parameter brought from a pickle of 0.2, or None if it brought none."""
    for module, name, _ in weight.owners:
        if name in vars(module).get(_KEY, ()):
            return vars(module)[_KEY][name]
    return None


def had_changed(weight: Weight, to_numpy: Callable[[Values], HostArray]) -> bool:
    """Whether a parameter that has such checksums differs from the base that it had there."""
    known = origins_of(weight)
    if not known:
        return True
    if weight.packed:  # it has been quantized since, so its values cannot be compared
        return False
    values = to_numpy(weight.rest_floats()).reshape(-1)
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    if not _checksums(values).isdisjoint(known):
        return False
    widened = values.dtype == np.float64 and np.array_equal(values.astype(np.float32), values)
    return not widened or _checksums(values.astype(np.float32)).isdisjoint(known)


def _checksums(values: HostArray) -> set[int]:
    """The checksums that the two back ends took of these flat values."""
    in_mlx, in_torch = zlib.crc32(values.tobytes()), 0
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        words, whole = chunk.view(np.int32).astype(np.int64), len(chunk) // _ROW * _ROW
        sums = np.concatenate([words[:whole].reshape(-1, _ROW).sum(1), words[whole:]])
        in_torch = zlib.crc32(sums.tobytes(), in_torch)
    return {in_mlx, in_torch}
