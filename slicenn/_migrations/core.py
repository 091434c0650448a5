"""What the pickles of releases 0.1 and 0.2 need in both back ends.

Regions, patterns, summaries, `Block` and `Points` have the attributes that they had, so those
pickles fill today's classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from slicenn._core.elements import Block, Points
from slicenn._core.model.weight import Values, Weight
from slicenn._core.partition import REST, Partition
from slicenn._core.reports.summary import Row, Summary

__all__ = ["Block", "Points", "Row", "Summary"]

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
