"""Converts the split torch modules in pickles of releases 0.1 and 0.2.

There, the elements of `rest` that a region covers held zeros or stale trained values. Release 0.2
kept a copy of each region's initial values, which goes back under the region. Release 0.1 kept
none, so its regions cannot be disabled or unloaded.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from slicenn._core.model.base import record_migrated
from slicenn._core.model.weight import Owner
from slicenn._core.partition import REST, Partition
from slicenn._migrations.core import State, converted_partition, converting_state
from slicenn.torch._compat import internals
from slicenn.torch._compat.quantized import Quantization
from slicenn.torch._module.split_module import empty_module
from slicenn.torch._module.weights import Weight
from slicenn.torch._storage.measuring import Measurer
from slicenn.torch._storage.state import SPLITS, InitialValues, SplitState

__all__ = ["Layout", "Slot", "new_owner"]


class Layout:
    """The old `SplitState`, which tied modules share. A pickle sets these attributes."""

    path: str
    partition: Partition
    dtype: torch.dtype
    stored: dict[str, torch.dtype]  # of the regions that are stored wider than the weight
    origin: int | None  # the checksum of the base's `rest`; None if the weight was on `meta`
    first: dict[str, Tensor] = {}  # noqa: RUF012  # initial values; on `meta` until a load
    format: Quantization | None = None

    @cached_property
    def split(self) -> SplitState:
        partition = converted_partition(self.partition)
        initial_values: InitialValues = {
            name: None if name in partition.covering else values
            for name, values in self.first.items()
            if not values.is_meta
        }
        return SplitState(
            self.path,
            partition,
            self.dtype,
            self.stored,
            initial_values,
            self.format,
            awaits_values=self.origin is None or len(initial_values) < len(self.first),
        )


class Slot:
    """One module's hold on a `Layout`."""

    layout: Layout
    keys: tuple[str, ...]  # the parameter names of the leaves, `rest` first


def new_owner(cls: type) -> nn.Module:
    """An empty split module of class `cls`, for an old pickle to fill."""
    return converting_state(empty_module(cls), _set_state)


def _set_state(module: nn.Module, state: State) -> None:
    slots: dict[str, Slot] = state.pop("_slicenn_slots", {})
    changed: dict[str, bool] = {}
    for name, slot in slots.items():
        layout, rest = slot.layout, state[internals.PARAMETERS][slot.keys[0]]
        if rest.is_meta:
            layout.split.cast_to(layout.dtype, rest.device, keeps_values=False)
        elif REST in layout.split.names and layout.origin is not None:
            changed[name] = _has_changed(layout, rest)
            _restore_covered(layout, rest)
    state[SPLITS] = {name: slot.layout.split for name, slot in slots.items()}
    module.__setstate__(state)
    for name, has_changed in changed.items():
        record_migrated(Measurer(), Weight([Owner(module, name, "")]), has_changed)


def _has_changed(layout: Layout, rest: Tensor) -> bool:
    """Whether `rest` has lost its old checksum, which was taken with zeros under the regions."""
    if layout.format is not None:
        return _crc(layout.format.packed_bits(rest)) != layout.origin
    values, partition = rest.detach().clone(), layout.split.partition
    for name in partition.covering:
        values[partition.elements[name].key()] = 0
    if _crc(values) == layout.origin:
        return False
    # Someone may have widened the leaf through its `.data`, which is no change.
    halves: Sequence[torch.dtype] = (torch.bfloat16, torch.float16)
    return values.dtype != torch.float32 or not any(
        torch.equal(half.float(), values) and _crc(half) == layout.origin
        for half in map(values.to, halves)
    )


def _crc(values: Tensor) -> int:
    bits = values.cpu().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(np.from_dlpack(bits).data)  # `.numpy()` would pin the storage's size


def _restore_covered(layout: Layout, rest: nn.Parameter) -> None:
    """Put the known initial values under their regions. A quantized `rest` never lost them.

    The parameter stays, since an optimizer may hold it, but it gets new memory: the old may be a
    mapped file, a caller's buffer, or shared with another tensor.
    """
    split = layout.split
    known = [name for name in split.partition.covering if name in split.initial_values]
    if known and layout.format is None:
        values = rest.detach().clone()
        for name in known:
            values[split.partition.elements[name].key()] = layout.first[name].to(values)
        rest.data = values
