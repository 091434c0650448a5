"""A model's weights, each with all the paths that lead to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import Entry, join
from slicenn.mlx._layout import Layout, Parts, can_train, dtype_name, layouts
from slicenn.mlx._packed import QUANTIZED, Packed
from slicenn.mlx._roles import is_statistic
from slicenn.mlx._routes import Route, contents, dotted, fetch, flat


class Place(NamedTuple):
    module: nn.Module
    name: str
    module_path: str

    @property
    def path(self) -> str:
        return join(self.module_path, self.name)


@dataclass(eq=False)
class Weight:
    """A parameter, split or not. It reads its owner each time, so it keeps no memory alive.

    MLX ties weights only by using one module in several places, so there is one owner.
    """

    module: nn.Module
    route: Route
    places: list[Place]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def path(self) -> str:
        return self.places[0].path

    @property
    def layout(self) -> Layout | None:
        """None if the weight is not split."""
        return layouts(self.module).get(self.name)

    @property
    def quantized(self) -> bool:
        return self.name == "weight" and isinstance(self.module, QUANTIZED)

    @property
    def parts(self) -> Parts:
        """An unsplit weight is all `rest`."""
        if self.layout is not None:
            return self.layout.read(self.module)
        array = fetch(self.module, self.route)
        packed = Packed.of(self.module, array) if self.quantized else None
        whole = array if packed is None else packed
        partition, dtype = Partition.whole(whole.shape), dtype_name(whole.dtype)
        layout = Layout(self.path, self.route, partition, dtype, {}, None, self.quantized)
        return Parts(layout, [array], (self.name not in self.module._no_grad,), packed)

    @property
    def partition(self) -> Partition:
        return self.parts.layout.partition

    @property
    def leaves(self) -> list[Leaf]:
        """In the order of `partition.names`. An unsplit weight is its own one leaf."""
        layout = self.layout
        if layout is None:
            return [Leaf(self, None, self.route)]
        return [Leaf(self, name, layout.routes[name]) for name in layout.partition.names]


class Leaf(NamedTuple):
    weight: Weight
    region: str | None
    route: Route

    @property
    def name(self) -> str:
        """Its name in the weight's partition."""
        return self.region or REST

    @property
    def key(self) -> str:
        return dotted(self.route)

    @property
    def paths(self) -> list[str]:
        """Its keys in the model's flattened `parameters()`."""
        return [join(place.module_path, self.key) for place in self.weight.places]

    @property
    def array(self) -> mx.array:
        return fetch(self.weight.module, self.route)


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


def weights(model: nn.Module, statistics: bool = False) -> list[Weight]:
    """Every weight once, a module's own before its children's. `statistics` includes those too."""
    found: dict[tuple[int, Route], Weight] = {}
    for path, module in modules(model):
        split = {
            r: layout.route for layout in layouts(module).values() for r in layout.routes.values()
        }
        arrays = (route for route, value in contents(module) if isinstance(value, mx.array))
        for route in dict.fromkeys(split.get(route, route) for route in arrays):
            if statistics or not is_statistic(module, dotted(route)):
                weight = found.setdefault((id(module), route), Weight(module, route, []))
                weight.places.append(Place(module, dotted(route), path))
    return list(found.values())


def entries(model: nn.Module) -> list[Entry[Leaf]]:
    """Every leaf and unsplit parameter once, ready for selectors."""
    return [
        Entry(tuple(place.path for place in weight.places), leaf.region, leaf)
        for weight in weights(model)
        for leaf in weight.leaves
    ]


def trains(leaf: Leaf, paths: set[str]) -> bool:
    """`paths` is from `trainable_paths`. MLX's `unfreeze()` also wakes integers, which cannot."""
    return not paths.isdisjoint(leaf.paths) and can_train(leaf.array)


def trainable_paths(model: nn.Module) -> set[str]:
    """The flattened keys of what trains. A module's own flags do not tell: a parent can hide it."""
    return set(flat(model.trainable_parameters()))
