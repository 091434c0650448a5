"""`snapshot`: did the right weights move?"""

from __future__ import annotations

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from slicenn._core.partition import REST
from slicenn._core.selector import Entry
from slicenn._core.snapshot import Part, Snapshot
from slicenn.mlx._assemble import Span, indices
from slicenn.mlx._packed import Packed
from slicenn.mlx._weights import Leaf, entries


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
    """

    def read() -> list[Entry[Part]]:
        return [Entry(entry.paths, entry.region, _part(entry.value)) for entry in entries(model)]

    return Snapshot(read, selectors, lambda values: values, _to_numpy)


class _PackedRows(NamedTuple):
    packed: Packed
    rows: Span
    shape: tuple[int, ...]


def _part(leaf: Leaf) -> Part:
    """Its arrays are new objects, which a write in place to the model's does not reach."""
    weight = leaf.weight
    partition = None if leaf.region is None else weight.partition
    if not weight.quantized or leaf.name != REST:
        return Part(partition, mx.array(leaf.array))
    parts = weight.parts
    assert parts.packed is not None
    arrays = {key: mx.array(array) for key, array in parts.packed.arrays.items()}
    rows, shape = indices(parts.layout)[REST][0], parts.layout.partition.cells[REST].shape
    return Part(partition, _PackedRows(Packed(arrays, parts.packed.options), rows, shape))


def _to_numpy(values: mx.array | _PackedRows) -> NDArray[Any]:
    array = values.packed.rows(values.rows) if isinstance(values, _PackedRows) else values
    return np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
