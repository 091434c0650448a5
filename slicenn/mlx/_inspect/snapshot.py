"""`snapshot`: did the right weights move?"""

from __future__ import annotations

import copy
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model.weight import HostArray
from slicenn._core.partition import REST
from slicenn._core.pickling import pickled_as
from slicenn._core.reports.snapshot import Packed, Part, Snapshot, take_snapshot
from slicenn._core.selector import Entry
from slicenn.mlx._module.weights import Leaf, ModelIndex
from slicenn.mlx._storage.arrays import to_numpy


def snapshot(model: nn.Module, *selectors: str) -> Snapshot:
    """Remember the values of the selected leaves, or of all, to compare with later.

    Examples:
        >>> from slicenn.mlx import SlicedTensor, at, snapshot
        >>> vector = SlicedTensor(mx.zeros(4), {"first": at[0]})
        >>> before = snapshot(vector)
        >>> vector.weight[0] = 2.0
        >>> before.moved()
        {'weight:first': 2.0}
        >>> before.assert_unchanged("rest")

    It shares memory with each leaf until that leaf changes, so frozen ones cost nothing. Packed
    rows are compared by the floats that they stand for.

    Raises:
        SliceError: If a selector matches nothing.
    """
    return take_snapshot(_LeafReader(model), selectors)


@pickled_as("mlx.snapshot_reader")
@dataclass(frozen=True)
class _LeafReader:
    model: nn.Module

    def read(self) -> list[Entry[Part]]:
        return [Entry(x.paths, x.region, _part(x)) for x in ModelIndex(self.model).leaves()]

    def copy(self, array: mx.array | Packed) -> mx.array | Packed:
        return array  # `read` has made a new object

    def to_numpy(self, array: mx.array) -> HostArray:
        return to_numpy(array)


def _part(leaf: Leaf) -> Part:
    """A leaf's values as new array objects, which a later write in place does not reach."""
    weight = leaf.weight
    if weight.packed and leaf.name == REST:
        rest = copy.deepcopy(weight.values.rest)
        return Part(
            weight.split_partition,
            Packed(rest.floats, weight.partition.elements[REST].shape),
        )
    return Part(weight.split_partition, mx.array(leaf.array))
