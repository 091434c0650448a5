"""Turning a module into an owner of split weights, and back.

The module stays the same object, with its hooks and its own `forward`. Only its class changes, to
a subclass with `Owner` in front.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from slicenn._core.errors import SliceError
from slicenn._core.partition import REST
from slicenn.torch import _adapters, _internals, _state_dict
from slicenn.torch._assemble import assemble, owned, take
from slicenn.torch._distributed import NO_TENSOR_PARALLELISM, is_sharded
from slicenn.torch._forwards import forward_class
from slicenn.torch._handle import Handle, weight_handle
from slicenn.torch._layout import Layout, Leaves, Slot, checksum

_OWNER_CLASSES: dict[type, type[nn.Module]] = {}


class Owner(nn.Module):
    """A module that may hold split weights. Each leaf is one of its own parameters."""

    # An instance replaces these; it never edits them, since shallow copies share them.
    _slicenn_slots: dict[str, Slot] = {}  # noqa: RUF012
    _slicenn_format = "dense"

    def __getattr__(self, name: str) -> Any:
        slot = self._slicenn_slots.get(name)
        if slot is None:
            return super().__getattr__(name)
        if _internals.tracing():
            return assemble(slot.layout, slot.leaves(self))
        return weight_handle(slot.layout, slot.leaves(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._slicenn_slots:
            _assign(self, name, value)
        elif is_sharded(value) and self._slicenn_leaf_of(name):  # FSDP2 sets its shards this way
            _internals.own_parameters(self)[name] = value
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        slot = self._slicenn_leaf_of(name) if is_sharded(param) else None
        if slot is not None:
            raise SliceError(f"{slot.layout.path}: {NO_TENSOR_PARALLELISM}")
        super().register_parameter(name, param)

    def _slicenn_leaf_of(self, key: str) -> Slot | None:
        return next((slot for slot in self._slicenn_slots.values() if key in slot.keys), None)

    def __delattr__(self, name: str) -> None:
        if name in self._slicenn_slots:
            _store(self, name, None, {})
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted([*super().__dir__(), *self._slicenn_slots])

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls = type(self)  # pickle cannot find a class that `_owner_class` made
        importable = cls._slicenn_plain if "_slicenn_made" in vars(cls) else cls  # type: ignore[attr-defined]
        return new_owner, (importable,), super().__reduce_ex__(2)[2]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _prime(self)

    def extra_repr(self) -> str:
        regions = (f"{n}=<{', '.join(s.layout.names)}>" for n, s in self._slicenn_slots.items())
        return ", ".join(filter(None, [super().extra_repr(), *regions]))

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        # transformers' resizing sets the flag to what it reads, which would unfreeze `rest`.
        return self if _adapters.is_resizing() else super().requires_grad_(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Casts and moves. A region that asked for a wider dtype keeps it."""
        wide: dict[int, torch.dtype] = {}
        unchanged = []
        for slot in self._slicenn_slots.values():
            layout, leaves = slot.layout, slot.leaves(self)
            dtype = layout.weight_dtype(leaves)
            layout.dtype = fn(torch.empty(0, dtype=dtype, device=leaves[0].device)).dtype
            for name, leaf in zip(layout.names, leaves, strict=True):
                if layout.leaf_dtype(name, layout.dtype) != layout.dtype:
                    wide |= dict.fromkeys(
                        [id(leaf), id(leaf.grad)], layout.leaf_dtype(name, layout.dtype)
                    )
            if (
                layout.dtype != dtype
                and REST in layout.names
                and not layout.rest_changed(leaves[0])
            ):
                unchanged.append(slot)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if id(tensor) in wide and converted.dtype != wide[id(tensor)]:
                return tensor.to(converted.device, wide[id(tensor)])
            return converted

        super()._apply(convert if wide else fn, recurse)
        for slot in unchanged:  # a cast is not training
            slot.layout.origin = checksum(slot.leaves(self)[0])
        _prime(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _adapters.warn_if_left_out(self)
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        if self._slicenn_format == "dense":
            own = _state_dict.with_dense_keys(self, own, destination, prefix, keep_vars)
        destination.update(own)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with _state_dict.accepting_dense_keys(self):
            super()._load_from_state_dict(*args, **kwargs)
        _prime(self)


def slots(module: nn.Module) -> dict[str, Slot]:
    """The module's own split weights, by attribute name."""
    return module._slicenn_slots if isinstance(module, Owner) else {}


def install(module: nn.Module, name: str, layout: Layout, leaves: Leaves) -> None:
    """Make these leaves the module's weight `name`, in place of whatever was there."""
    _allow_tying()
    if not isinstance(module, Owner):
        module.__class__ = _owner_class(type(module))
    slot = Slot(name, layout)
    _store(module, name, slot, dict(zip(slot.keys, leaves, strict=True)))
    _prime(module)


def install_plain(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Replace a split weight by an ordinary parameter."""
    _store(module, name, None, {name: parameter})


def release(module: nn.Module) -> None:
    """Give a module that has no split weight left its original class back."""
    if isinstance(module, Owner) and not slots(module):
        for attribute in ("_slicenn_slots", "_slicenn_format"):
            vars(module).pop(attribute, None)
        module.__class__ = vars(type(module)).get("_slicenn_plain", type(module))
        if isinstance(module, nn.RNNBase):
            _internals.refresh_flat_weights(module)


def new_owner(cls: type[nn.Module]) -> nn.Module:
    """An empty instance for pickle to fill. Pickles name this function, so it must stay."""
    return object.__new__(cls if issubclass(cls, Owner) else _owner_class(cls))


def _owner_class(plain: type[nn.Module]) -> type[nn.Module]:
    if plain not in _OWNER_CLASSES:
        _OWNER_CLASSES[plain] = _make_owner_class(plain)
    return _OWNER_CLASSES[plain]


def _make_owner_class(plain: type[nn.Module]) -> type[nn.Module]:
    tuned = forward_class(plain)
    bases: tuple[type, ...] = (plain,)
    if tuned is not None:
        bases = (tuned,) if issubclass(tuned, plain) else (plain, tuned)
    # The names stay, because transformers and FSDP find layers by the name of their class.
    namespace = {key: getattr(plain, key) for key in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_slicenn_plain": plain, "_slicenn_made": True}
    return type(plain.__name__, (Owner, *bases), namespace)


def _store(module: nn.Module, name: str, slot: Slot | None, parameters: dict[str, Any]) -> None:
    """Put `parameters` where the weight `name` stood, keeping the order of the others."""
    table, others = _internals.own_parameters(module), dict(slots(module))
    old = others.pop(name).keys if name in others else (name,)
    items = list(table.items())
    place = list(table).index(old[0]) if old[0] in table else len(items)
    gone = set(old)
    table.clear()
    table.update(
        [*items[:place], *parameters.items(), *(i for i in items[place:] if i[0] not in gone)]
    )
    vars(module)["_slicenn_slots"] = others if slot is None else others | {name: slot}
    if isinstance(module, nn.RNNBase):
        _internals.refresh_flat_weights(module)


def _prime(module: nn.Module) -> None:
    for name, slot in slots(module).items():
        tuned = getattr(type(module), "_slicenn_plans", ()) if name == "weight" else ()
        slot.layout.prime(("assembly", *tuned), slot.leaves(module)[0].device)


def _assign(module: Owner, name: str, value: Any) -> None:
    """`module.weight = value`, where the weight is split."""
    slot = slots(module)[name]
    layout, leaves = slot.layout, slot.leaves(module)
    if isinstance(value, Handle) and value.is_whole:
        value.source.check_current()
        install(module, name, value.source.layout, value.source.leaves)
    elif leaves[0].is_meta and isinstance(value, nn.Parameter) and value.shape == layout.shape:
        layout.dtype = value.dtype
        parts = (
            owned(take(layout.partition, value, n), value, layout.leaf_dtype(n, value.dtype))
            for n in layout.names
        )
        filled = [nn.Parameter(p, old.requires_grad) for p, old in zip(parts, leaves, strict=True)]
        for leaf in filled:
            vars(leaf).update(vars(value))
        layout.origin = checksum(filled[0])
        install(module, name, layout, filled)
    else:
        raise SliceError(
            f"{layout.path}: assigning to it would discard its regions. To set its values, use "
            "weight.copy_(values) under torch.no_grad(); to replace it, merge() first. For "
            "torch.func.functional_call, use the names from named_parameters()."
        )


@functools.cache
def _allow_tying() -> None:
    register_module_parameter_registration_hook(_tie)


def _tie(module: nn.Module, name: str, value: Any) -> None:
    """Make `head.weight = embedding.weight` share the leaves, when only `embedding` is split."""
    if not isinstance(value, Handle):
        return
    if not value.is_whole or any(s.layout is value.source.layout for s in slots(module).values()):
        raise value.source.refusal(
            f"it cannot become the parameter {name!r} in this form. Use .detach().clone() for a "
            "separate copy, or merge() first."
        )
    value.source.check_current()
    install(module, name, value.source.layout, value.source.leaves)
    _internals.set_own_parameters(module, _SkipOneStore(module))


class _SkipOneStore:
    """Stands in for a parameter table while torch, after its hooks, stores the handle there."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.table = module, _internals.own_parameters(module)

    def __setitem__(self, name: str, value: Any) -> None:
        _internals.set_own_parameters(self.module, self.table)
