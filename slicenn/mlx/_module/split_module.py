"""Turning a module into an owner of split weights, and back.

The module stays the same object, with its own `__call__`. Only its class changes, to a subclass
with `SplitModule` in front. The leaves are its own parameters and it gains no child, so MLX's
`freeze`, `update` and `nn.quantize` all find it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, about
from slicenn._core.model import classes
from slicenn._core.model.weights import dtype_name
from slicenn._core.partition import REST
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._compat.quantized import QUANTIZED
from slicenn.mlx._module import origins
from slicenn.mlx._module.checkpoints import follow_split_weights
from slicenn.mlx._module.flags import set_flags, stop_watching
from slicenn.mlx._module.forwards import forward_class
from slicenn.mlx._proxy.weight import Outline, WeightProxy
from slicenn.mlx._storage.arrays import checksum, owned
from slicenn.mlx._storage.rest import PackedRest
from slicenn.mlx._storage.routes import Route, dotted, fetch, store
from slicenn.mlx._storage.state import Parts, Passing, SplitState, amend, splits


class SplitModule(nn.Module):
    """A module that may hold split weights. Stock layers read them by key as well as attribute."""

    def __missing__(self, key: str) -> mx.array:
        if key not in splits(self):
            raise KeyError(key)
        return WeightProxy(self, key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in splits(self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, key: str) -> Any:
        if key in splits(self) and splits(self)[key].quantized:
            return Outline(splits(self)[key].read(self))
        if any(len(split.route) > 1 and split.route[0] == key for split in splits(self).values()):
            return _view(self, (key,))
        return super().__getattr__(key)

    def __setattr__(self, key: str, value: Any) -> None:
        if _split_at(self, key) is None:
            super().__setattr__(key, value)
        else:
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        old, split = dict.get(self, key), _split_at(self, key)
        if key in splits(self):
            return self._slicenn_assign(key, value)
        if old is not None and split is not None:
            raise _would_discard(split)
        if ":rest" in key and value is not old and key.partition(":")[0] in splits(self):
            splits(self)[key.partition(":")[0]].passing.verified = False
        # mlx-lm's `save` frees each parameter by putting an empty array in its place.
        if (
            old is not None
            and ":" in key
            and getattr(value, "shape", None) not in (old.shape, (0,))
        ):
            raise SliceError(  # `update` checks no shape, and a wrong one could broadcast
                f"{key}: this leaf has shape {old.shape}, and cannot take "
                f"{getattr(value, 'shape', type(value).__name__)}. Give it an array of its "
                "shape, or merge() first."
            )
        super().__setitem__(key, value)

    def __delattr__(self, key: str) -> None:
        split = _split_at(self, key)
        if split is not None:
            raise _would_discard(split)
        super().__delattr__(key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls = classes.importable_class(type(self))
        return new_owner, (cls,), vars(self), None, iter(self.items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        follow_split_weights()
        set_flags(self)

    def _extra_repr(self) -> str:
        own_splits = (
            f"{n}=<{', '.join(each.partition.names)}>" for n, each in splits(self).items()
        )
        return ", ".join(filter(None, [super()._extra_repr(), *own_splits]))

    def _slicenn_assign(self, name: str, value: Any) -> None:
        """Share new values for a whole weight among its leaves."""
        split = splits(self)[name]
        fits = isinstance(value, mx.array) and value.shape == split.partition.shape
        if split.quantized or not fits or not mx.issubdtype(value.dtype, mx.inexact):
            raise _would_discard(split)
        split.check_enabled()
        parts, split.passing.verified = split.read(self), False
        for region, leaf in parts.divided({name: value}, parts.regions())[0].items():
            store(self, split.routes[region], mx.contiguous(leaf))
        if split.dtype != dtype_name(value.dtype):
            amend(self, split, dtype=dtype_name(value.dtype))


class Quantizable(SplitModule):
    """An owner whose stock class has `to_quantized`, which `nn.quantize` calls."""

    def to_quantized(self, *args: Any, **kwargs: Any) -> nn.Module:
        """A quantized layer in which `rest` is packed and the regions are still floats."""
        own_splits = splits(self)
        with _as_the_base(self):
            layer = super().to_quantized(*args, **kwargs)  # type: ignore[misc]
        for name, split in own_splits.items():
            parts = split.read(self)
            leaves = parts.named()
            frozen = {region for region, on in zip(leaves, parts.trainable, strict=True) if not on}
            with about(split.path):
                if not isinstance(layer, QUANTIZED):
                    raise SliceError(
                        f"a {type(layer).__name__} cannot hold regions. merge() it first, or "
                        "leave it out with class_predicate."
                    )
                if name == "weight":
                    PackedRest.check(split.partition)
            if name == "weight":
                packed = PackedRest(split.partition, layer, layer["weight"])
                split = _packed_split(parts, packed)
                layer.update(packed.shortened(split.partition.base[0]))  # without grown rows
                leaves[REST] = layer["weight"]
            install(layer, split, leaves, frozen)
        return layer


@contextlib.contextmanager
def _as_the_base(module: nn.Module) -> Iterator[None]:
    """What is packed under a region must be its first values, if `unload` is to give the base."""
    split = splits(module).get("weight")
    if split is None:
        yield
        return
    split.check_enabled()
    split.passing.disabled = frozenset(split.initial_values)
    try:
        yield
    finally:
        split.passing.disabled = frozenset()


def _packed_split(parts: Parts, rest: PackedRest) -> SplitState:
    """The split of a weight whose `rest`, with its grown rows, has just been packed."""
    split, partition = parts.split, parts.split.partition
    first, rows = dict(split.initial_values), partition.base[0]
    for name in first.keys() & partition.carved_names:
        first[name] = owned(rest.read(partition.elements[name]))
    tail = rest.between(rows, rows + partition.taken)
    origin = None if parts.rest_changed() else checksum(rest.leaf[:rows])
    changes: dict[str, Any] = {"origin": origin, "initial_values": first, "tail": tail}
    return dataclasses.replace(split, quantized=True, passing=Passing(), **changes)


def _split_at(module: nn.Module, key: str) -> SplitState | None:
    """A split weight that is the module's attribute `key`, or lies inside it."""
    return next((split for split in splits(module).values() if split.route[0] == key), None)


def _would_discard(split: SplitState) -> SliceError:
    fitting = f"assign a floating-point array of shape {split.partition.shape} to it"
    return SliceError(
        f"{split.path}: this would discard its regions. To set its values, "
        f"{'write to its leaves' if split.quantized or len(split.route) > 1 else fitting}; to "
        "replace it, merge() first."
    )


def _view(module: nn.Module, route: Route) -> Any:
    """A read-only copy of a list or dict, in which split weights are whole again."""
    if dotted(route) in splits(module):
        return WeightProxy(module, dotted(route))
    value = fetch(module, route)
    if isinstance(value, list):
        return tuple(_view(module, (*route, place)) for place in range(len(value)))
    if isinstance(value, dict) and not isinstance(value, nn.Module):
        return MappingProxyType({key: _view(module, (*route, key)) for key in value})
    return value


def install(
    module: nn.Module, split: SplitState, leaves: Mapping[str, mx.array], frozen: set[str]
) -> None:
    """Make `leaves` the weight at `split.route`, with the regions in `frozen` frozen."""
    follow_split_weights()
    if not isinstance(module, SplitModule):
        module.__class__ = _owner_class(type(module))
    gone = _replace(module, split.route, split, {split.routes[n]: leaves[n] for n in split.routes})
    set_flags(module, gone, [split.keys[name] for name in frozen])
    origins.forget(module, dotted(split.route))


def install_plain(module: nn.Module, route: Route, array: mx.array, frozen: bool) -> None:
    """Replace a split weight by an ordinary parameter."""
    gone = _replace(module, route, None, {route: array})
    set_flags(module, gone, [dotted(route)] if frozen else [])


def release(module: nn.Module) -> None:
    """Give a module that has no split weight left its original class back."""
    if isinstance(module, SplitModule) and not splits(module):
        vars(module).pop("_slicenn_splits", None)
        module.__class__ = classes.plain_class(type(module))
        if not frozen_keys(
            module
        ):  # else a step compiled before the split could be mistaken for it
            stop_watching(module)


def new_owner(cls: type[nn.Module]) -> nn.Module:
    """An empty instance for pickle to fill. Pickles name this function, so it must stay."""
    return dict.__new__(cls if issubclass(cls, SplitModule) else _owner_class(cls))


@functools.cache
def _owner_class(plain: type) -> type[nn.Module]:
    front = Quantizable if hasattr(plain, "to_quantized") else SplitModule
    return classes.owner_class(front, plain, forward_class(plain))


def _replace(
    module: nn.Module, route: Route, split: SplitState | None, arrays: dict[Route, mx.array]
) -> list[str]:
    """Put `arrays` where the weight stood, keeping the order of the rest. Returns the old keys."""
    name, others = dotted(route), dict(splits(module))
    gone = list(others.pop(name).keys.values()) if name in others else [name]
    by_key = {place[-1]: array for place, array in arrays.items()}
    if len(route) > 1:
        store(module, route, arrays[route] if split is None else by_key)
    else:
        items, place, old = list(module.items()), list(module).index(gone[0]), set(gone)
        dict.clear(module)
        later = [item for item in items[place:] if item[0] not in old]
        dict.update(module, [*items[:place], *by_key.items(), *later])
    vars(module)["_slicenn_splits"] = others if split is None else others | {name: split}
    return [*gone, name]
