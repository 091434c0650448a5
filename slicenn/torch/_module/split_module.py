"""Turning a module into an owner of split weights, and back.

The module stays the same object, with its hooks and its own `forward`. Only its class changes, to
a subclass with `SplitModule` in front.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model import classes
from slicenn._core.partition import REST
from slicenn.torch._compat import callers, internals, tying
from slicenn.torch._compat.distributed import NO_TENSOR_PARALLELISM, is_sharded
from slicenn.torch._compat.quantized import Torchao, quantization_of
from slicenn.torch._module import flattened, quantizing, state_dict, trainers
from slicenn.torch._module.forwards import forward_class
from slicenn.torch._module.unsaved import warn_if_unsaved
from slicenn.torch._proxy.weight import WeightProxy, weight_proxy
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, owned, take
from slicenn.torch._storage.state import Leaves, Slot, SplitState

# By id, the owners that are in the "regions" format, so that a split need not search for any.
in_regions_format: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


class SplitModule(nn.Module):
    """A module that may hold split weights. Each leaf is one of its own parameters."""

    # An instance replaces these; it never edits them, since shallow copies share them.
    _slicenn_slots: dict[str, Slot] = {}  # noqa: RUF012
    _slicenn_format = "dense"

    def __getattr__(self, name: str) -> Any:
        slot = self._slicenn_slots.get(name)
        if slot is None:
            return super().__getattr__(name)
        if internals.tracing():
            return assemble(slot.split, slot.values(self))
        if slot.keys[0] not in internals.own_parameters(self) and slot.keys[0] not in vars(self):
            raise AttributeError(name)  # DataParallel is still making this replica
        tying.intercept(WeightProxy, _check_tie, _tie)
        return weight_proxy(slot.split, slot.values(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._slicenn_slots:
            _assign(self, name, value)
        elif is_sharded(value) and self._slicenn_leaf_of(name):  # FSDP2 sets its shards this way
            internals.own_parameters(self)[name] = value
        else:
            flattened.note_set(self, name)
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        slot = self._slicenn_leaf_of(name) if is_sharded(param) else None
        if slot is not None:
            raise SliceError(f"{slot.split.path}: {NO_TENSOR_PARALLELISM}")
        super().register_parameter(name, param)

    def _slicenn_leaf_of(self, key: str) -> Slot | None:
        return next((slot for slot in self._slicenn_slots.values() if key in slot.keys), None)

    def __delattr__(self, name: str) -> None:
        if name in self._slicenn_slots:
            _store(self, name, None, {})
            return
        if self._slicenn_leaf_of(name):
            flattened.note_deleted(self)
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted([*super().__dir__(), *self._slicenn_slots])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_owner, (classes.importable_class(type(self)),), super().__reduce_ex__(2)[2]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._slicenn_format == "regions":
            set_format(self, "regions")
        _prime(self)

    def extra_repr(self) -> str:
        regions = (f"{n}=<{', '.join(s.split.names)}>" for n, s in self._slicenn_slots.items())
        return ", ".join(filter(None, [super().extra_repr(), *regions]))

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        # transformers' resizing sets the flag to what it reads, which would unfreeze `rest`.
        return self if callers.resizing_embeddings() else super().requires_grad_(requires_grad)

    def train(self, mode: bool = True) -> Any:
        if mode and not internals.tracing():
            trainers.check_running_trainer()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts and moves. A region that asked for a wider dtype keeps it."""
        wide: dict[int, torch.dtype] = {}
        unchanged = []
        for slot in self._slicenn_slots.values():
            split, leaves = slot.split, slot.leaves(self)
            if split.holes is not None:
                split.holes.forget()
            dtype = split.weight_dtype(leaves)
            split.dtype = fn(torch.empty(0, dtype=dtype, device=leaves[0].device)).dtype
            for name, leaf in zip(split.names, leaves, strict=True):
                if split.leaf_dtype(name, split.dtype) != split.dtype:
                    wide |= dict.fromkeys(
                        [id(leaf), id(leaf.grad)], split.leaf_dtype(name, split.dtype)
                    )
            if split.dtype != dtype and REST in split.names and not split.rest_changed(leaves[0]):
                unchanged.append(slot)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if id(tensor) in wide and converted.dtype != wide[id(tensor)]:
                return tensor.to(converted.device, wide[id(tensor)])
            return converted

        super()._apply(convert if wide else fn, recurse)
        for slot in unchanged:  # a cast is not training
            slot.split.origin = slot.split.rest.checksum(slot.leaves(self)[0])
        for slot in self._slicenn_slots.values():
            split, device = slot.split, slot.leaves(self)[0].device
            for name, values in split.initial_values.items():
                dtype = split.dtype if split.quantization is None else values.dtype
                split.initial_values[name] = values.to(
                    values.device if values.is_meta else device, dtype
                )
        _prime(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for slot in self._slicenn_slots.values() if callers.saving_an_adapter() else ():
            warn_if_unsaved(slot.split, slot.leaves(self))
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        destination.update(state_dict.entries(self, own, destination, prefix, keep_vars))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with state_dict.accepting_dense_keys(self):
            super()._load_from_state_dict(*args, **kwargs)
        _prime(self)


def slots(module: nn.Module) -> dict[str, Slot]:
    """The module's own split weights, by attribute name."""
    return module._slicenn_slots if isinstance(module, SplitModule) else {}


def install(module: nn.Module, name: str, split: SplitState, leaves: Leaves) -> None:
    """Make these leaves the module's weight `name`, in place of whatever was there."""
    if not isinstance(module, SplitModule):
        module.__class__ = _owner_class(module.__class__)  # type: ignore[arg-type]
    slot = Slot(name, split)
    _store(module, name, slot, dict(zip(slot.keys, leaves, strict=True)))
    _prime(module)


def install_plain(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Replace a split weight by an ordinary parameter."""
    _store(module, name, None, {name: parameter})


def release(module: nn.Module) -> None:
    """Give a module that has no split weight left its original class back."""
    if isinstance(module, SplitModule) and not slots(module):
        for attribute in ("_slicenn_slots", "_slicenn_format"):
            vars(module).pop(attribute, None)
        module.__class__ = classes.plain_class(type(module))
        in_regions_format.pop(id(module), None)
        if isinstance(module, nn.RNNBase):
            internals.refresh_flat_weights(module)


def set_format(owner: nn.Module, format: str) -> None:
    vars(owner)["_slicenn_format"] = format
    in_regions_format.pop(id(owner), None)
    if format == "regions":
        in_regions_format[id(owner)] = owner


def new_owner(cls: type) -> nn.Module:
    """An empty instance for pickle to fill. Pickles name this function, so it must stay."""
    return object.__new__(cls if issubclass(cls, SplitModule) else _owner_class(cls))  # type: ignore[arg-type]


@functools.cache
def _owner_class(plain: type) -> type[nn.Module]:
    return classes.owner_class(SplitModule, plain, forward_class(plain))


def _store(module: nn.Module, name: str, slot: Slot | None, parameters: dict[str, Tensor]) -> None:
    """Put `parameters` where the weight `name` stood, keeping the order of the others."""
    table, others = internals.own_parameters(module), dict(slots(module))
    if name in others:
        others[name].split.owners.pop(id(module), None)
    old = others.pop(name).keys if name in others else (name,)
    items = list(table.items())
    place = list(table).index(old[0]) if old[0] in table else len(items)
    gone = set(old)
    table.clear()
    table.update(
        [*items[:place], *parameters.items(), *[i for i in items[place:] if i[0] not in gone]]
    )
    vars(module)["_slicenn_slots"] = others if slot is None else others | {name: slot}
    if isinstance(module, nn.RNNBase):
        internals.refresh_flat_weights(module)


def _prime(module: nn.Module) -> None:
    for name, slot in slots(module).items():
        slot.split.owners[id(module)] = module
        tuned = getattr(type(module), "_slicenn_plans", ()) if name == "weight" else ()
        slot.split.prime((plans.assembly, *tuned), slot.leaves(module)[0].device)


def _assign(module: SplitModule, name: str, value: object) -> None:
    """`module.weight = value`, where the weight is split."""
    slot = slots(module)[name]
    split, leaves = slot.split, slot.leaves(module)
    if isinstance(value, WeightProxy) and value.is_whole:
        value.source.check_current()
        _tie(module, name, value)
    elif leaves[0].is_meta and isinstance(value, nn.Parameter) and value.shape == split.shape:
        split.dtype = value.dtype
        parts = (
            owned(take(split, value, n), value, split.leaf_dtype(n, value.dtype))
            for n in split.names
        )
        filled = [nn.Parameter(p, old.requires_grad) for p, old in zip(parts, leaves, strict=True)]
        for leaf in filled:
            vars(leaf).update(vars(value))
        split.origin = None
        split.note_loaded(filled)
        install(module, name, split, filled)
    elif isinstance(value, Tensor) and isinstance(quantization_of(module, name, value), Torchao):
        if repacked := quantizing.over_packed(split, leaves, value):
            install(module, name, *repacked)
            split.retired[id(leaves[0])] = leaves[0]
    else:
        raise SliceError(
            f"{split.path}: assigning to it would discard its regions. To set its values, use "
            "weight.copy_(values) under torch.no_grad(); to replace it, merge() first. For "
            "torch.func.functional_call, use the names from named_parameters()."
        )


def _check_tie(module: nn.Module, name: str, value: WeightProxy) -> None:
    if not value.is_whole or any(s.split is value.source.split for s in slots(module).values()):
        raise value.source.refusal(
            f"it cannot become the parameter {name!r} in this form. Use .detach().clone() for a "
            "separate copy, or merge() first."
        )
    value.source.check_current()


def _tie(module: nn.Module, name: str, value: WeightProxy) -> None:
    """Make `head.weight = embedding.weight` share the leaves."""
    install(module, name, value.source.split, value.source.leaves)
