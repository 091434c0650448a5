"""What a file needs to know of a live model's weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from slicenn._core.elements import Shape
from slicenn._core.errors import about
from slicenn._core.files.manifest import dtype_code
from slicenn._core.model.weights import W, dtype_name
from slicenn._core.partition import Partition


@dataclass(frozen=True, eq=False)
class WeightInfo(Generic[W]):
    """One weight of a live model, split or not, as it is before a save or a load."""

    weight: W
    paths: tuple[str, ...]
    shape: Shape
    dtype: str  # as safetensors spells it: "F32", "BF16", ...
    split: Partition | None
    axis_order: str | None  # see `slicenn._core.axes`
    roles: tuple[str, ...] = ()  # what a table of tokens is to its model; see `contents.ROLES`
    token_axis: int | None = None  # the axis of such a table that token ids index
    overlay: bool = False  # whether its regions must be overlays

    @property
    def partition(self) -> Partition:
        return self.split or Partition.whole(self.shape).as_overlay(self.overlay)

    @property
    def row_count(self) -> int:
        """How many token ids a table has a row for."""
        return self.shape[self.token_axis or 0]


def describe(weight: W) -> WeightInfo[W]:
    with about(weight.path):
        shape = weight.shape
    return WeightInfo(
        weight,
        weight.paths,
        shape,
        dtype_code(dtype_name(weight.dtype)),
        weight.split_partition,
        weight.own_axis_order,
        overlay=weight.needs_overlay,
    )
