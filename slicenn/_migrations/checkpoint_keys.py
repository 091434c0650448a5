"""Converts the keys of old checkpoints."""

from __future__ import annotations

import dataclasses

from slicenn._core.model.weight import Values, Weight
from slicenn._core.partition import REST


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
