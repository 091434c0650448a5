"""What the pickles of releases 0.1 and 0.2 need in both back ends.

Release 0.2 also left checksums on ordinary modules whose parameters it let train. No code of
slicenn's runs when such a module is unpickled, so they are read when a verb first meets them.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from slicenn._core.model.weight import HostArray, Values, Weight
from slicenn._core.partition import REST, Partition

T = TypeVar("T")
State = dict[str, Any]  # an object's attributes, as an old release had them


def converted_partition(old: Partition) -> Partition:
    """A usable partition for one that a pickle has filled with the old attributes."""
    fields = vars(old)
    return Partition(
        fields["base"],
        fields["shape"],
        fields["cells"],
        fields["growth"],
        is_overlay=fields["holed"],
        stays_overlay=fields.get("overlay", False),
        taken=fields.get("taken", 0),
    )


def converting_state(instance: T, convert: Callable[[T, State], None]) -> T:
    """Have pickle give an empty instance's state to `convert`, in place of its `__setstate__`."""

    def set_state(state: State) -> None:
        del vars(instance)["__setstate__"]
        convert(instance, state)

    vars(instance)["__setstate__"] = set_state  # pickle looks the method up on the instance
    return instance


def rename_packed_rest(weight: Weight, given: dict[str, Values]) -> None:
    """Accept the key that slicenn 0.1 and 0.2 gave a quantized `rest` in MLX.

    The array is the same, but its digest was that of the block which the regions leave.
    """
    if not (weight.packed and REST in weight.partition.elements):
        return
    as_blocks = dataclasses.replace(weight.partition, stays_overlay=False).merged(())
    for path in weight.paths:
        old_key = f"{path}:{as_blocks.tags[REST]}"
        if old_key in given:
            given[f"{path}:{weight.partition.tags[REST]}"] = given.pop(old_key)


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
