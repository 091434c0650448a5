"""Giving a module split weights, and making it a stock module again.

The module stays the same object, with its own `__call__`. Only its class changes, to a subclass
with `SplitModule` in front. The leaves are its own parameters and it gains no child, so MLX's
`freeze`, `update` and `nn.quantize` all find it.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, SupportsIndex

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, about
from slicenn._core.model import base, classes, refusals
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.pickling import builds, reduced
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED, strip_quantization
from slicenn.mlx._module.checkpoints import wrap_saving_and_casting
from slicenn.mlx._module.flags import set_flags, stop_watching
from slicenn.mlx._module.forwards import forward_class
from slicenn.mlx._module.weights import ModelIndex
from slicenn.mlx._proxy.weight_proxy import PackedWeightOutline, WeightProxy
from slicenn.mlx._storage.arrays import Arrays, Location, can_train, dotted, get_at, owned, set_at
from slicenn.mlx._storage.rest import PackedRest
from slicenn.mlx._storage.state import SplitState, SplitValues, splits, update_split


class SplitModule(nn.Module):
    """A module that may hold split weights. Stock layers read them by key as well as attribute."""

    def __missing__(self, key: str) -> mx.array:
        if key not in splits(self):
            raise KeyError(key)
        return WeightProxy(self, key)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in splits(self)

    def get(self, key: str, default: object = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getattr__(self, key: str) -> Any:
        split = _split_at(self, key)
        if split is not None and split.quantized:
            return PackedWeightOutline(split.read(self))
        if split is not None and len(split.location) > 1:
            return _view(self, (key,))
        return super().__getattr__(key)

    def __setattr__(self, key: str, value: object) -> None:
        if _split_at(self, key) is None:
            super().__setattr__(key, value)
        else:
            self[key] = value

    def __setitem__(self, key: str, value: object) -> None:
        name, _, tag = key.partition(":")
        if name in splits(self):
            return self._slicenn_set_leaf(key, value) if tag else self._slicenn_assign(key, value)
        split = _split_at(self, key)
        if split is not None and super().__contains__(key):  # a copy is filled through here
            raise _would_discard(split)
        super().__setitem__(key, value)

    def _slicenn_set_leaf(self, key: str, value: object) -> None:
        old = dict.get(self, key)
        # mlx-lm's `save` frees each parameter by putting an empty array in its place.
        if old is not None and getattr(value, "shape", None) not in (old.shape, (0,)):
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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        cls = classes.importable_class(type(self))
        return *reduced("mlx.module", cls), vars(self), None, iter(self.items())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        wrap_saving_and_casting()
        set_flags(self)

    def _extra_repr(self) -> str:
        weights = [f"{name}=<{', '.join(s.partition.names)}>" for name, s in splits(self).items()]
        return ", ".join(filter(None, [super()._extra_repr(), *weights]))

    def _slicenn_assign(self, name: str, value: object) -> None:
        """Divide new values for a whole weight among its leaves."""
        split = splits(self)[name]
        if split.quantized or not isinstance(value, mx.array):
            raise _would_discard(split)
        if value.shape != split.partition.shape or not can_train(value):
            raise _would_discard(split)
        split.check_enabled()
        values = split.read(self)
        for region, leaf in values.from_stock({name: value}, values.regions()).leaves.items():
            set_at(self, split.locations[region], mx.contiguous(leaf))
        if split.dtype != dtype_name(value.dtype):
            update_split(self, dataclasses.replace(split, dtype=dtype_name(value.dtype)))


class Quantizable(SplitModule):
    """A split module whose stock class has `to_quantized`, which `nn.quantize` calls."""

    def to_quantized(self, *args: object, **kwargs: object) -> nn.Module:
        """A quantized layer in which `rest` is packed and the regions are still floats."""
        layer = super(Quantizable, _with_regions_disabled(self)).to_quantized(*args, **kwargs)  # type: ignore[misc]
        for name, split in splits(self).items():
            values = split.read(self)
            with about(split.path):
                if not isinstance(layer, QUANTIZED):
                    raise SliceError(
                        f"a {type(layer).__name__} cannot hold regions. merge() it first, or "
                        "leave it out with class_predicate."
                    )
                if name == "weight":
                    _install_packed(layer, values)
                else:
                    install(layer, dataclasses.replace(split), values.named(), values.frozen())
        base.hand_over(ModelIndex(self), ModelIndex(layer))
        return layer


def _with_regions_disabled(module: nn.Module) -> nn.Module:
    """A shallow copy of the module whose `weight` has its regions' initial values."""
    base = copy.copy(module)
    if "weight" in splits(module):
        splits(module)["weight"].check_enabled()
        split = dataclasses.replace(splits(module)["weight"])
        split.disabled = frozenset(split.partition.names) - {REST}
        update_split(base, split)
    return base


def _install_packed(layer: nn.Module, values: SplitValues) -> None:
    """Overlay the regions in `values` on a stock layer that was quantized from their base."""
    old, partition = values.split, values.split.partition.as_quantized()
    refusals.check_packable(partition)
    rest = layer["weight"]
    taken_rows: Arrays = {}
    if partition.growth:  # the packed matrix has the grown rows too
        packed = PackedRest(partition, layer, rest)
        rest, companions, later_rows = packed.take_rows(partition.base[0])
        layer.update(companions)
        if partition.taken:
            taken_rows = {key: owned(rows[: partition.taken]) for key, rows in later_rows.items()}
    grown = old.initial_values.keys() - set(partition.carved_names)
    split = dataclasses.replace(
        old,
        partition=partition,
        quantized=True,
        initial_values={name: old.initial_values[name] for name in grown},
        taken_rows=taken_rows,
    )
    install(layer, split, values.named() | {REST: rest}, values.frozen())


def _split_at(module: nn.Module, key: str) -> SplitState | None:
    """A split weight that is the module's attribute `key`, or lies inside it."""
    return next((split for split in splits(module).values() if split.location[0] == key), None)


def _would_discard(split: SplitState) -> SliceError:
    """The error for replacing or deleting a split weight."""
    fitting = f"assign a floating-point array of shape {split.partition.shape} to it"
    return SliceError(
        f"{split.path}: this would discard its regions. To set its values, "
        f"{'write to its leaves' if split.quantized or len(split.location) > 1 else fitting}; to "
        "replace it, merge() first."
    )


def _view(module: nn.Module, location: Location) -> object:
    """A read-only copy of a list or dict, in which split weights are whole again."""
    if dotted(location) in splits(module):
        return WeightProxy(module, dotted(location))
    value = get_at(module, location)
    if isinstance(value, list):
        return tuple(_view(module, (*location, position)) for position in range(len(value)))
    if isinstance(value, dict) and not isinstance(value, nn.Module):
        return MappingProxyType({key: _view(module, (*location, key)) for key in value})
    return value


def install(
    module: nn.Module, split: SplitState, leaves: Mapping[str, mx.array], frozen: set[str]
) -> None:
    """Make `leaves` the weight at `split.location`, with the regions in `frozen` frozen."""
    wrap_saving_and_casting()
    if not isinstance(module, SplitModule):
        module.__class__ = _split_class(type(module))
    arrays = {location: leaves[name] for name, location in split.locations.items()}
    old_keys = _replace(module, split.location, split, arrays)
    set_flags(module, old_keys, [split.keys[name] for name in frozen])


def install_plain(module: nn.Module, location: Location, array: mx.array, frozen: bool) -> None:
    """Replace a split weight by an ordinary parameter."""
    old_keys = _replace(module, location, None, {location: array})
    set_flags(module, old_keys, [dotted(location)] if frozen else [])


def release(module: nn.Module) -> None:
    """Give a module that has no split weight left its original class back."""
    if isinstance(module, SplitModule) and not splits(module):
        vars(module).pop("_slicenn_splits", None)
        module.__class__ = classes.plain_class(type(module))
        # With frozen keys and no mark, it could be given a step that was compiled before the split.
        if not frozen_keys(module):
            stop_watching(module)


def become_floats(module: nn.Module) -> None:
    """Make a split quantized layer a layer of floats. The caller then installs the weight."""
    set_flags(module, COMPANIONS)
    module.__class__ = _split_class(strip_quantization(module))


@builds("mlx.module")
def empty_module(cls: type[nn.Module]) -> nn.Module:
    """An instance of the split form of `cls`, for pickle to fill."""
    return dict.__new__(cls if issubclass(cls, SplitModule) else _split_class(cls))


@functools.cache
def _split_class(plain: type) -> type[nn.Module]:
    """The subclass that a module of class `plain` has while it holds split weights."""
    front = Quantizable if hasattr(plain, "to_quantized") else SplitModule
    return classes.split_module_class(front, plain, forward_class(plain))


def _replace(
    module: nn.Module,
    location: Location,
    split: SplitState | None,
    arrays: dict[Location, mx.array],
) -> list[str]:
    """Put `arrays` where the weight stood, in the same order of keys. Returns the old keys."""
    name, others = dotted(location), dict(splits(module))
    old_keys = list(others.pop(name).keys.values()) if name in others else [name]
    by_key = {str(where[-1]): array for where, array in arrays.items()}
    if len(location) > 1:
        set_at(module, location, arrays[location] if split is None else by_key)
    else:
        items, position, old = list(module.items()), list(module).index(old_keys[0]), set(old_keys)
        dict.clear(module)
        later = [item for item in items[position:] if item[0] not in old]
        dict.update(module, [*items[:position], *by_key.items(), *later])
    vars(module)["_slicenn_splits"] = others if split is None else others | {name: split}
    return [*old_keys, name]
