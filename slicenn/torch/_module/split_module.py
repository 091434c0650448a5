"""`SplitModule`, and the functions that put a split weight into a module or take it out.

A module with split weights keeps its identity. Its class becomes a subclass of its own, with
`SplitModule` first in the method resolution order.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError, warn
from slicenn._core.model import classes
from slicenn._core.pickling import builds, reduced
from slicenn.torch._compat import ddp, distributed, dynamo, global_hooks, internals, quantized
from slicenn.torch._compat.distributed import NO_TENSOR_PARALLELISM, is_sharded
from slicenn.torch._module import quantizing, state_dict
from slicenn.torch._module.forwards import forward_class
from slicenn.torch._module.weights import record_loaded
from slicenn.torch._proxy.weight_proxy import WeightProxy, weight_proxy
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import as_own_tensor, assemble, take
from slicenn.torch._storage.state import SPLITS, Leaves, SplitState, splits
from slicenn.torch._transformers import beside_peft, callers

if TYPE_CHECKING:
    from typing_extensions import Self

Attribute = tuple[nn.Module, str]  # a module, and the name under which it has a weight
_WARNED = "_slicenn_warned_of_fsdp1"  # set on a module


class SplitModule(nn.Module):
    """A module that may hold split weights. Each leaf is one of its own parameters."""

    # An instance replaces these; it never edits them, since shallow copies share them.
    _slicenn_splits: Mapping[str, SplitState] = {}
    _slicenn_format = "dense"

    def __getattr__(self, name: str) -> Any:
        split = self._slicenn_splits.get(name)
        if split is None:
            return super().__getattr__(name)
        if internals.tracing():
            return dynamo.read_only(assemble(*split.in_use(self, name)))
        first_key = split.keys(name)[0]
        if first_key not in internals.own_parameters(self) and first_key not in vars(self):
            raise AttributeError(name)  # DataParallel is still making this replica
        global_hooks.intercept(WeightProxy, _check_tie, _tie)
        return weight_proxy(*split.in_use(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._slicenn_splits:
            _assign(self, name, value)
        elif is_sharded(value) and _split_with_leaf(self, name):  # FSDP2 sets its shards this way
            internals.own_parameters(self)[name] = value
        else:
            if name == distributed.ZERO_3_MARK and self._slicenn_format == "dense":
                warn(distributed.WHAT_FAILS[distributed.ZERO_3])  # it is taking the module now
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        split = _split_with_leaf(self, name) if is_sharded(param) else None
        if split is not None:
            raise SliceError(f"{split.path}: {NO_TENSOR_PARALLELISM}")
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name in self._slicenn_splits:
            apply([Change.of(self).with_weight(name, None, {})])
            return
        is_leaf = _split_with_leaf(self, name) and _WARNED not in vars(self)
        if is_leaf and distributed.flattened_by(getattr(self, name)) == distributed.FSDP1:
            vars(self)[_WARNED] = True  # FSDP1 deletes the leaves as it wraps the model
            warn(distributed.WHAT_FAILS[distributed.FSDP1])
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return sorted([*super().__dir__(), *self._slicenn_splits])

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls, state = classes.importable_class(type(self)), super().__reduce_ex__(2)[2]
        return *reduced("torch.module", cls), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        prepare(self)

    def extra_repr(self) -> str:
        regions = (f"{name}=<{', '.join(split.names)}>" for name, split in splits(self).items())
        return ", ".join(filter(None, [super().extra_repr(), *regions]))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        # transformers' resizing sets the flag to what it reads, which would unfreeze `rest`.
        return self if callers.resizing_embeddings() else super().requires_grad_(requires_grad)

    def train(self, mode: bool = True) -> Self:
        if mode and not internals.tracing() and (trainer := callers.running_trainer()):
            # A stock trainer comes here in a program that may never have imported `slicenn.hf`.
            from slicenn.hf._trainer.stock_checks import check_step

            check_step(trainer)
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Cast or move the module. A region that is stored wider than its weight stays so."""
        wide: dict[int, torch.dtype] = {}  # by the id of a leaf or of its gradient
        effects = {}
        for attribute, split in splits(self).items():
            leaves = split.leaves(self, attribute)
            before = split.weight_dtype(leaves)
            dtype, _ = effects[attribute] = _probe_conversion(fn, before, leaves[0].device)
            for name, leaf in zip(split.names, leaves, strict=True):
                if (leaf_dtype := split.leaf_dtype(name, dtype)) != dtype:
                    wide |= dict.fromkeys([id(leaf), id(leaf.grad)], leaf_dtype)

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if id(tensor) in wide and converted.dtype != wide[id(tensor)]:
                return tensor.to(converted.device, wide[id(tensor)])
            return converted

        super()._apply(convert if wide else fn, recurse)
        for attribute, split in splits(self).items():
            first_leaf, (dtype, keeps_values) = split.leaves(self, attribute)[0], effects[attribute]
            split.cast_to(dtype, first_leaf.device, keeps_values)
        prepare(self)
        return self

    def _save_to_state_dict(
        self, destination: state_dict.State, prefix: str, keep_vars: bool
    ) -> None:
        leaf_entries: state_dict.State = {}
        super()._save_to_state_dict(leaf_entries, prefix, keep_vars)
        destination.update(state_dict.entries(self, leaf_entries, destination, prefix, keep_vars))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with state_dict.accepting_dense_keys(self):
            super()._load_from_state_dict(*args, **kwargs)
        prepare(self)


def install(owners: Iterable[Attribute], split: SplitState | None, leaves: Leaves) -> None:
    """Make these leaves the weight of each of `owners`. With no `split`, one ordinary parameter."""
    changes: dict[int, Change] = {}
    for module, name in owners:
        change = changes.get(id(module)) or Change.of(module)
        keys = (name,) if split is None else split.keys(name)
        change = change.with_weight(name, split, dict(zip(keys, leaves, strict=True)))
        changes[id(module)] = change._replace(cls=split_class(change.cls))
    apply(changes.values())


def release(module: nn.Module) -> None:
    """Give a module that has no split weight left its original class back.

    A quantized layer whose weight has been merged into floats becomes an `nn.Linear`.
    """
    if not isinstance(module, SplitModule) or splits(module):
        return
    cls = classes.plain_class(type(module))
    if quantized.was_unpacked(module):
        cls = quantized.become_floats(module, cls)
    for attribute in (SPLITS, beside_peft.FROZEN, "_slicenn_format"):
        vars(module).pop(attribute, None)
    if "forward" in vars(module):  # a wrapper may have kept the split class's, which reads this
        vars(module)[SPLITS] = {}
    apply([Change.of(module)._replace(cls=cls)])


def set_format(module: nn.Module, format: str) -> None:
    """Set the module's state dict format."""
    vars(module)["_slicenn_format"] = format


@contextlib.contextmanager
def using_regions_format(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A block in which these modules' state dicts have a key for each leaf, and no dense one."""
    with contextlib.ExitStack() as stack:
        for module in filter(splits, modules):
            stack.callback(set_format, module, vars(module).get("_slicenn_format", "dense"))
            set_format(module, "regions")
        yield


@builds("torch.module")
def empty_module(cls: type) -> nn.Module:
    """An instance of the split form of `cls`, for pickle to fill."""
    return object.__new__(split_class(cls))


@functools.cache
def split_class(cls: type) -> type[nn.Module]:
    """The class of a module of class `cls` while it has split weights."""
    if issubclass(cls, SplitModule):
        return cls
    return classes.split_module_class(SplitModule, cls, forward_class(cls))


def _split_with_leaf(module: nn.Module, key: str) -> SplitState | None:
    """The split weight that has a leaf of this parameter name, if there is one."""
    return next((split for name, split in splits(module).items() if key in split.keys(name)), None)


def _probe_conversion(
    fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device
) -> tuple[torch.dtype, bool]:
    """Run `Module._apply`'s `fn` on an empty tensor: the new dtype, and whether values survive.

    They do if the result depends on the argument, which that of `to_empty` does not.
    """
    with torch.inference_mode(False), torch.enable_grad():
        result = fn(torch.empty(0, dtype=dtype, device=device, requires_grad=True))
    return result.dtype, result.requires_grad and not result.is_meta


def _assign(module: SplitModule, name: str, value: object) -> None:
    """`module.weight = value`, where the weight is split."""
    split = splits(module)[name]
    leaves = split.leaves(module, name)
    if isinstance(value, WeightProxy) and value.is_whole:
        value.source.check_current()
        _tie(module, name, value)
    elif leaves[0].is_meta and isinstance(value, nn.Parameter) and value.shape == split.shape:
        install([(module, name)], split, _materialized_leaves(split, leaves, value))
        record_loaded(module, name)
    elif isinstance(value, Tensor) and quantized.is_torchao(value):
        if repacked := quantizing.over_packed(module, name, value):
            install([(module, name)], *repacked)
            split.replaced[id(leaves[0])] = leaves[0]
    else:
        raise SliceError(
            f"{split.path}: assigning to it would discard its regions. To set its values, use "
            "weight.copy_(values) under torch.no_grad(); to replace it, merge() first. For "
            "torch.func.functional_call, use the names from named_parameters()."
        )


def _materialized_leaves(
    split: SplitState, on_meta: Leaves, whole: nn.Parameter
) -> list[nn.Parameter]:
    """Real leaves for a weight on the meta device, to which a loader has assigned `whole`."""
    split.dtype, leaves = whole.dtype, []
    for name, old in zip(split.names, on_meta, strict=True):
        part = as_own_tensor(take(split, whole, name), whole, split.leaf_dtype(name, whole.dtype))
        leaves.append(nn.Parameter(part, old.requires_grad))
        vars(leaves[-1]).update(vars(whole))
    split.awaits_values = True
    split.note_loaded(leaves)
    return leaves


def _check_tie(module: nn.Module, name: str, value: WeightProxy) -> None:
    """Raise unless `module.name = value` can tie the module to that split weight."""
    if not value.is_whole or value.source.split in splits(module).values():
        raise value.source.refusal(
            f"it cannot become the parameter {name!r} in this form. Use .detach().clone() for a "
            "separate copy, or merge() first."
        )
    value.source.check_current()


def _tie(module: nn.Module, name: str, value: WeightProxy) -> None:
    """Make `head.weight = embedding.weight` share the leaves."""
    value.source.split.check_enabled()
    install([(module, name)], value.source.split, value.source.leaves)


class Change(NamedTuple):
    """A module's next class, parameters and split weights, for `apply` to set at once."""

    module: nn.Module
    cls: type
    parameters: dict[str, Tensor | None]
    splits: Mapping[str, SplitState]

    @classmethod
    def of(cls, module: nn.Module) -> Change:
        """A change that leaves the module as it is."""
        return cls(module, type(module), dict(internals.own_parameters(module)), splits(module))

    def with_weight(
        self, name: str, split: SplitState | None, parameters: Mapping[str, Tensor]
    ) -> Change:
        """This change, with `parameters` where the weight `name` stood among the others."""
        old_keys = self.splits[name].keys(name) if name in self.splits else (name,)
        items, gone = list(self.parameters.items()), set(old_keys)
        start = next((i for i, (key, _) in enumerate(items) if key in gone), len(items))
        later = [(key, value) for key, value in items[start:] if key not in gone]
        others = {other: state for other, state in self.splits.items() if other != name}
        return self._replace(
            parameters=dict([*items[:start], *parameters.items(), *later]),
            splits=others if split is None else others | {name: split},
        )


def apply(changes: Iterable[Change]) -> None:
    """Make the changes: all of them or, if a signal such as Ctrl-C comes first, none."""
    changes = list(changes)
    steps: list[Callable[[], object]] = []
    for module, cls, parameters, new_splits in changes:
        attributes = {internals.PARAMETERS: parameters, **_rebound_forwards(module, cls)}
        if new_splits or SPLITS in vars(module):
            attributes[SPLITS] = new_splits
        steps.append(functools.partial(object.__setattr__, module, "__class__", cls))
        steps.append(functools.partial(vars(module).update, attributes))
    ddp.note_change()
    # Python handles signals only between bytecodes, and these calls run none.
    list(map(operator.methodcaller("__call__"), steps))
    for change in changes:
        prepare(change.module)
        if isinstance(change.module, nn.RNNBase):
            internals.refresh_flat_weights(change.module)


def prepare(module: nn.Module) -> None:
    """Register the module with its split weights, and build the plans that it will need."""
    for name, split in splits(module).items():
        split.modules[id(module)] = module
        planners = getattr(type(module), "_slicenn_planners", ()) if name == "weight" else ()
        split.prepare_plans((plans.assembly, *planners), split.leaves(module, name)[0].device)


def _rebound_forwards(module: nn.Module, cls: type) -> dict[str, object]:
    """The new class's `forward`, for each attribute in which the module keeps its old one.

    accelerate's hooks keep the bound method, which would otherwise outlive the class.
    """
    return {
        name: MethodType(cls.forward, module)  # type: ignore[attr-defined]
        for name, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    }
