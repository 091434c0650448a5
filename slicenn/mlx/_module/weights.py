"""A model's weights, each with all the paths that lead to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError
from slicenn._core.model import index as core_index
from slicenn._core.model import weights as core
from slicenn._core.model.weights import Floats, Owner, Reader, dtype_name
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._compat.quantized import QUANTIZED, Packed
from slicenn.mlx._module import origins
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._module.kinds import is_statistic, layer_axis_order
from slicenn.mlx._storage.arrays import can_train
from slicenn.mlx._storage.locations import Location, contents, dotted, flat, get_at, set_at
from slicenn.mlx._storage.state import SplitState, SplitValues, splits, update_split


@dataclass(eq=False)
class Weight(core.Weight):
    """A parameter of one module, split or not. MLX ties weights only by reusing a module."""

    module: nn.Module
    location: Location
    owners: list[Owner]

    @property
    def name(self) -> str:
        return self.owners[0].name

    @property
    def split(self) -> SplitState | None:
        return splits(self.module).get(self.name)

    @property
    def packed(self) -> bool:
        return self.name == "weight" and isinstance(self.module, QUANTIZED)

    @property
    def needs_overlay(self) -> bool:
        return self.packed

    @property
    def values(self) -> SplitValues:
        """Its leaves at this moment. An unsplit weight is all `rest`."""
        if self.split is not None:
            return self.split.read(self.module)
        partition, array, dtype = self.partition, self._whole, dtype_name(self.dtype)
        split = SplitState(self.path, self.location, partition, self.packed, dtype)
        trains = self.name not in frozen_keys(self.module)
        return SplitValues(split, [array], (trains,), split.storage(partition, self.module, array))

    parts = values  # the name by which `_io` and `lm` read it

    @property
    def _whole(self) -> mx.array:
        return get_at(self.module, self.location)

    @property
    def _unsplit(self) -> mx.array | Packed:
        return Packed.of(self.module, self._whole) if self.packed else self._whole

    @property
    def shape(self) -> Shape:
        return (self._unsplit if self.split is None else self.partition).shape

    @property
    def dtype(self) -> mx.Dtype:
        split = self.split
        if split is not None and not (split.region_dtypes or split.quantized):
            return self.array(split.partition.names[0]).dtype
        return (self._unsplit if split is None else self.values).dtype

    def location_of(self, name: str) -> Location:
        return self.location if self.split is None else self.split.locations[name]

    def array(self, name: str) -> mx.array:
        return get_at(self.module, self.location_of(name))

    def set(self, name: str, array: mx.array) -> None:
        """Give a leaf new values. The elements of `rest` that regions cover stay as they are."""
        if name == REST and self.split is not None:
            array = self.split.rest(self.module).with_values(array)
        self.substitute(name, array)

    def substitute(self, name: str, array: mx.array) -> None:
        """Put this very array in a leaf's position, as tracing a gradient needs."""
        set_at(self.module, self.location_of(name), array)

    def has_initial_values(self, name: str) -> bool:
        return self.split is not None and name not in self.split.without_initial_values

    def read_initial_values(self, name: str) -> mx.array:
        assert self.split is not None
        return self.split.initial_values_of(name, self.split.rest(self.module))

    def axis_order(self, owner: Owner) -> str | None:
        return layer_axis_order(self.module)

    def rest_changed(self, quick: bool = False) -> bool:
        try:
            if self.split is None:
                return origins.changed(self.module, self.name, self._whole)
            return self.values.rest_changed(quick)
        except ValueError:
            if quick:  # under `mx.compile`, arrays have no values to compare
                return False
            raise

    def note_origin(self) -> None:
        if self.split is None and can_train(self._whole):
            origins.note(self.module, self.name, self._whole)

    def note_changed(self) -> None:
        if self.split is None:
            origins.note_changed(self.module, self.name)
        else:
            update_split(self.module, replace(self.split, origin=None))

    def disable(self, names: frozenset[str]) -> None:
        self.values.split.disabled = names
        set_flags(self.module)

    def rest_reader(self) -> Reader | None:
        rest = self.values.rest.leaf

        def read(axis: int, start: int, stop: int) -> Floats:
            part = rest[(*[slice(None)] * axis, slice(start, stop))]
            part = part.real + part.imag if part.dtype == mx.complex64 else part
            return np.asarray(part.astype(mx.float32))

        return None if self.packed else read


Leaf = core.Leaf[Weight]


def own_key(leaf: Leaf) -> str:
    """A leaf's name within its module, as `parameters()` and `freeze()` spell it."""
    return dotted(leaf.weight.location_of(leaf.name))


def flat_keys(leaf: Leaf) -> list[str]:
    """A leaf's keys in the model's flattened `parameters()`."""
    return [join(owner.module_path, own_key(leaf)) for owner in leaf.weight.owners]


class ModelIndex(core_index.ModelIndex[Weight]):
    """A model's weights, or only those of the modules in `walked`.

    Running statistics, which MLX keeps among the parameters, are listed apart.
    """

    def __init__(
        self, model: nn.Module, walked: Iterable[tuple[str, nn.Module]] | None = None
    ) -> None:
        self._modules = dict(modules(model) if walked is None else walked)
        found = _weights(self._modules.items())
        self.statistics = [w for w in found if is_statistic(w.module, w.name)]
        super().__init__(model, [w for w in found if not is_statistic(w.module, w.name)])

    def modules(self) -> dict[str, nn.Module]:
        return self._modules

    @cached_property
    def _training(self) -> set[str]:
        return trainable_paths(self.model)

    def trains(self, leaf: Leaf) -> bool:
        """Whether it trained at the first call. Integers never do, even if they are unfrozen."""
        return not self._training.isdisjoint(flat_keys(leaf)) and can_train(leaf.array)

    def why_no_parameter(self, path: str) -> str | None:
        found = any(weight.path == path for weight in self.statistics)
        return "it is a running statistic, which never trains. Leave it out." if found else None


def modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths."""
    if not isinstance(model, nn.Module):
        raise SliceError(
            f"expected an mlx.nn.Module, not a {type(model).__name__}. For a bare array, use "
            "SlicedTensor; for a torch model, use slicenn.torch."
        )
    yield path, model
    for location, value in contents(model):
        if isinstance(value, nn.Module):
            yield from modules(value, join(path, dotted(location)))


def _weights(walked: Iterable[tuple[str, nn.Module]]) -> list[Weight]:
    """Every weight once, a module's own before its children's."""
    found: dict[tuple[int, Location], Weight] = {}
    for path, module in walked:
        weight_of_leaf = {
            leaf: split.location
            for split in splits(module).values()
            for leaf in split.locations.values()
        }
        arrays = [where for where, value in contents(module) if isinstance(value, mx.array)]
        for location in dict.fromkeys(weight_of_leaf.get(where, where) for where in arrays):
            weight = found.setdefault((id(module), location), Weight(module, location, []))
            weight.owners.append(Owner(module, dotted(location), path))
    return list(found.values())


def trainable_paths(model: nn.Module) -> set[str]:
    """The flattened keys of what trains. A module's own flags do not tell: a parent can hide it."""
    return set(flat(model.trainable_parameters()))
