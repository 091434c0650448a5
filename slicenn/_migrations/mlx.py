"""Converts the split MLX modules and the optimizers in pickles of releases 0.1 and 0.2.

There, `rest` had zeros under the regions unless an overlay had been asked for. Release 0.2 kept a
copy of each region's initial values, which goes back under the region. Release 0.1 kept none, so
its regions cannot be disabled or unloaded.
"""

from __future__ import annotations

import zlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.model.base import record_migrated
from slicenn._core.model.weight import Owner
from slicenn._core.partition import REST, Partition
from slicenn._migrations.core import State, converted_partition, converting_state
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._module.split_module import empty_module
from slicenn.mlx._module.weights import Weight
from slicenn.mlx._storage.arrays import Arrays, Location, can_train, flat, get_at, index, set_at
from slicenn.mlx._storage.measuring import Measurer
from slicenn.mlx._storage.state import SplitState
from slicenn.mlx._training.groups import GroupedOptimizer, Member

__all__ = ["Grouped", "Layout", "Member", "new_owner"]


class Layout:
    """The old `SplitState`. A pickle sets these attributes."""

    path: str
    route: Location
    partition: Partition
    dtype: str
    stored: dict[str, str]  # the dtypes of the regions that were given one
    origin: int | None  # the checksum of the base's `rest`; None if it was known to differ
    quantized: bool
    first: Arrays = {}  # noqa: RUF012  # the regions' initial values
    tail: Arrays = {}  # noqa: RUF012  # the packed rows that a grown region took over


class Grouped(GroupedOptimizer):
    """The old `GroupedOptimizer`. It becomes one when a pickle gives it its state."""

    def __setstate__(self, state: State) -> None:
        vars(self).update({"vacant": {}} | state)
        # It knows a quantized `rest` by its old key: see `_rename_rest`.
        packed = {
            path.partition("@")[0]: path
            for path, array in flat(self._model.parameters()).items()
            if not can_train(array)
        }
        self._members = {
            packed.get(path.partition("@")[0], path): member
            for path, member in self._members.items()
        }
        self.__class__ = GroupedOptimizer  # type: ignore[assignment]


def new_owner(cls: type[nn.Module]) -> nn.Module:
    """An empty split module of class `cls`, for an old pickle to fill."""
    return converting_state(empty_module(cls), _set_state)


def _set_state(module: nn.Module, state: State) -> None:
    """Pickle has already given the module its items, among which are the leaves."""
    layouts: dict[str, Layout] = state.pop("_slicenn_layouts", {})
    splits = {name: _converted(layout) for name, layout in layouts.items()}
    vars(module).update(state)
    changed: dict[str, bool] = {}
    for name, split in splits.items():
        if split.quantized:
            _rename_rest(module, split)
        if REST in split.locations:
            layout, location = layouts[name], split.locations[REST]
            changed[name] = _crc(get_at(module, location)) != layout.origin
            _restore_covered(module, layout, split)
    module.__setstate__({"_slicenn_splits": splits})
    for name, has_changed in changed.items():
        weight = Weight(module, splits[name].location, [Owner(module, name, "")])
        record_migrated(Measurer(), weight, has_changed)


def _converted(layout: Layout) -> SplitState:
    partition = converted_partition(layout.partition)
    split = SplitState(
        layout.path,
        layout.route,
        partition.as_quantized() if layout.quantized else partition,
        layout.quantized,
        layout.dtype,
        layout.stored,
        without_initial_values=frozenset(partition.names) - {REST, *layout.first},
        taken_rows=dict(layout.tail),
    )
    covered = split.covered
    split.initial_values = {n: values for n, values in layout.first.items() if n not in covered}
    return split


def _rename_rest(module: nn.Module, split: SplitState) -> None:
    """Give a quantized `rest` an overlay's key. Its digest was that of what the regions leave."""
    new = split.keys[REST]
    name = new.partition("@")[0]
    items = {new if key.partition("@")[0] == name else key: x for key, x in module.items()}
    frozen_keys(module).difference_update(module.keys() - items.keys())
    dict.clear(module)
    dict.update(module, items)


def _crc(array: mx.array) -> int:
    return zlib.crc32(np.asarray(mx.contiguous(array).reshape(-1).view(mx.uint8)).data)


def _restore_covered(module: nn.Module, layout: Layout, split: SplitState) -> None:
    """Put the known initial values under their regions. A quantized `rest` never lost them."""
    known = [name for name in split.partition.covering if name in layout.first]
    if known and not split.quantized:
        rest = mx.array(get_at(module, split.locations[REST]))  # another module may hold the old
        for name in known:
            rest[index(split.partition.elements[name])] = layout.first[name].astype(rest.dtype)
        mx.eval(rest)
        set_at(module, split.locations[REST], rest)
