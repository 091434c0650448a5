"""A model's weights, each with all the paths that lead to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError
from slicenn._core.model import index as core_index
from slicenn._core.model import weights as core
from slicenn._core.model.weights import Floats, Owner, Reader, dtype_name
from slicenn._core.selector import join
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._compat.quantized import QUANTIZED, Packed
from slicenn.mlx._module import origins
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._module.kinds import is_statistic, layer_axis_order
from slicenn.mlx._storage.arrays import can_train
from slicenn.mlx._storage.routes import Route, contents, dotted, fetch, flat, store
from slicenn.mlx._storage.state import Parts, SplitState, amend, splits, switched_off


@dataclass(eq=False)
class Weight(core.Weight):
    """MLX ties weights only by using one module in several places, so there is one owner."""

    module: nn.Module
    route: Route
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
    def parts(self) -> Parts:
        """An unsplit weight is all `rest`."""
        if self.split is not None:
            return self.split.read(self.module)
        partition, array, dtype = self.partition, self._whole, dtype_name(self.dtype)
        split = SplitState(self.path, self.route, partition, dtype, {}, None, self.packed)
        trains = self.name not in frozen_keys(self.module)
        return Parts(split, [array], (trains,), split.storage(partition, self.module, array))

    @property
    def _whole(self) -> mx.array:
        return fetch(self.module, self.route)

    @property
    def _unsplit(self) -> mx.array | Packed:
        return Packed.of(self.module, self._whole) if self.packed else self._whole

    @property
    def shape(self) -> Shape:
        return (self._unsplit if self.split is None else self.partition).shape

    @property
    def dtype(self) -> mx.Dtype:
        split = self.split
        if split is not None and not (split.stored or split.quantized):
            return self.array(split.partition.names[0]).dtype
        return (self._unsplit if split is None else self.parts).dtype

    def route_of(self, name: str) -> Route:
        return self.route if self.split is None else self.split.routes[name]

    def array(self, name: str) -> mx.array:
        return fetch(self.module, self.route_of(name))

    def set(self, name: str, array: mx.array) -> None:
        store(self.module, self.route_of(name), array)

    def axis_order(self, owner: Owner) -> str | None:
        return layer_axis_order(self.module)

    def rest_changed(self, quick: bool = False) -> bool:
        try:
            if self.split is None:
                return origins.changed(self.module, self.name, self._whole)
            return self.parts.rest_changed(quick)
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
            amend(self.module, self.split, origin=None)

    def disable(self, names: frozenset[str]) -> None:
        split = self.parts.split
        split.passing.disabled = names
        (switched_off.add if names else switched_off.discard)(split.passing)
        set_flags(self.module)

    def rest_reader(self) -> Reader | None:
        rest = self.parts.rest.leaf

        def read(axis: int, start: int, stop: int) -> Floats:
            part = rest[(*[slice(None)] * axis, slice(start, stop))]
            part = part.real + part.imag if part.dtype == mx.complex64 else part
            return np.asarray(part.astype(mx.float32))

        return None if self.packed else read


Leaf = core.Leaf[Weight]


def own_key(leaf: Leaf) -> str:
    """Its name within its owner, as `parameters()` and `freeze()` spell it."""
    return dotted(leaf.weight.route_of(leaf.name))


def flat_keys(leaf: Leaf) -> list[str]:
    """Its keys in the model's flattened `parameters()`."""
    return [join(owner.module_path, own_key(leaf)) for owner in leaf.weight.owners]


class ModelIndex(core_index.ModelIndex[Weight]):
    """With `walked`, it holds only those modules' weights. Running statistics are kept apart."""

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
        """As of the first call. MLX's `unfreeze()` also wakes integers, which cannot."""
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
    for route, value in contents(model):
        if isinstance(value, nn.Module):
            yield from modules(value, join(path, dotted(route)))


def _weights(walked: Iterable[tuple[str, nn.Module]]) -> list[Weight]:
    """Every weight once, a module's own before its children's."""
    found: dict[tuple[int, Route], Weight] = {}
    for path, module in walked:
        own_splits = {
            r: each.route for each in splits(module).values() for r in each.routes.values()
        }
        routes = [
            own_splits.get(r, r) for r, value in contents(module) if isinstance(value, mx.array)
        ]
        for route in dict.fromkeys(routes):
            weight = found.setdefault((id(module), route), Weight(module, route, []))
            weight.owners.append(Owner(module, dotted(route), path))
    return list(found.values())


def trainable_paths(model: nn.Module) -> set[str]:
    """The flattened keys of what trains. A module's own flags do not tell: a parent can hide it."""
    return set(flat(model.trainable_parameters()))
