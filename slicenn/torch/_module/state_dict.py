"""State dicts with the stock layer's keys, for modules whose parameters are leaves."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.partition import REST
from slicenn.torch._compat import callers, internals
from slicenn.torch._compat.distributed import gathered, is_sharded, sharded_like
from slicenn.torch._module import flattened
from slicenn.torch._storage.assemble import (
    assemble,
    can_be_whole,
    dense,
    filled,
    owned,
    refine,
    take,
)
from slicenn.torch._storage.state import Leaves, Slot, SplitState

State = dict[str, Any]


@dataclass
class _Trail:
    """What the state dict calls of one weight leave for the next, and for its tied owners."""

    saved: tuple[str, int, weakref.ref[Tensor]] | None = None  # key, first leaf's id, entry
    watched: tuple[Tensor, int] | None = None  # what shares that entry's version, and the version
    exposed: bool = False
    # The `missing` list, which is one object throughout a call, and the leaves that it loaded.
    loaded: tuple[list[str], list[weakref.ref[nn.Parameter]]] | None = None


_trails: weakref.WeakKeyDictionary[SplitState, _Trail] = weakref.WeakKeyDictionary()


def _trail(split: SplitState) -> _Trail:
    return _trails.setdefault(split, _Trail())


def entries(module: Any, own: State, destination: State, prefix: str, keep_vars: bool) -> State:
    """`own`, a module's entries, in the format that the caller needs, or else in the module's."""
    purpose, slots = callers.state_dict_purpose(), module._slicenn_slots.values()
    for slot in slots:
        slot.split.check_enabled()
    if _by_leaf(module, purpose):
        return own
    found = with_dense_keys(module, own, destination, prefix, keep_vars, purpose is not None)
    if purpose != "export":
        return found
    for slot in (slot for slot in slots if slot.split.quantization is not None):
        raise SliceError(
            f"{slot.split.path}: it is quantized, so a stock checkpoint has no place for its "
            "regions. Call merge() with requantize= first, or use save_regions()."
        )
    wide = {prefix + key for slot in slots for key in slot.keys}
    return {key: value for key, value in found.items() if key not in wide}


def _by_leaf(module: Any, purpose: callers.Purpose | None) -> bool:
    return purpose == "parameters" if purpose else module._slicenn_format == "regions"


def with_dense_keys(
    module: Any, own: State, destination: State, prefix: str, keep_vars: bool, for_disk: bool
) -> State:
    """`own`, a module's entries, with each split weight's leaves replaced by the whole weight.

    A leaf stored wider than its weight keeps its entry too, under the first owner. So does each
    region of a quantized weight, whose own entry is the packed base.
    """
    replacements: dict[str, State] = {}
    for name, slot in module._slicenn_slots.items():
        split, leaves = slot.split, slot.leaves(module)
        keys = [prefix + key for key in slot.keys]
        if split.quantization is not None:
            replacements[keys[0]] = {prefix + name: own[keys[0]]}
            continue
        whole = _already_saved(split, leaves, destination)
        wide = {}
        if whole is None:
            whole = _whole(split, leaves, keep_vars, for_disk)
            wide = {key: own[key] for key in keys if own[key].dtype != whole.dtype}
            _trail(split).saved = (prefix + name, id(leaves[0]), weakref.ref(whole))
            _watch_for_writes(split, whole)
        replacements |= {key: {} for key in keys} | {keys[0]: {prefix + name: whole, **wide}}
    return {
        k: v for key, value in own.items() for k, v in replacements.get(key, {key: value}).items()
    }


def _whole(split: SplitState, leaves: Leaves, keep_vars: bool, for_disk: bool) -> Tensor:
    with about(split.path):
        flattened.check_whole(split, leaves)
    if keep_vars and not is_sharded(leaves[0]):
        return assemble(split, leaves)
    if can_be_whole(split, leaves):
        _trail(split).exposed = True
        with torch.no_grad():
            return filled(split, leaves).data
    parts = [gathered(leaf.detach()) for leaf in leaves]
    whole = dense(split.partition, parts, split.weight_dtype(leaves))
    if is_sharded(leaves[0]):
        return sharded_like(whole, leaves[0])
    # What goes to disk need not wait on the device, beside a copy of every other split weight.
    return whole.cpu() if for_disk and not whole.is_meta else whole


def is_exposed(split: SplitState) -> bool:
    """Whether a state dict may share the memory of this overlay's `rest`."""
    return split in _trails and _trails[split].exposed


def _already_saved(split: SplitState, leaves: Leaves, destination: State) -> Tensor | None:
    """The tensor that a tied owner put in this state dict. transformers finds ties by identity."""
    key, leaf_id, saved = _trail(split).saved or ("", None, lambda: None)
    if leaf_id == id(leaves[0]) and key in destination and destination[key] is saved():
        return destination[key]
    return None


def _watch_for_writes(split: SplitState, whole: Tensor) -> None:
    """Warn if the previous dense copy was written to and never loaded, then watch this one."""
    trail = _trail(split)
    (watcher, version), trail.watched = trail.watched or (None, 0), None
    if watcher is not None and internals.version(watcher) != version:
        warnings.warn(
            f"{split.path}: its entry in an earlier state_dict() was written to, but that entry "
            "is a copy, so the model did not change. Call load_state_dict() after such a write, "
            "or set_state_dict_format(model, 'regions') for live entries.",
            stacklevel=2,
        )
    if type(whole) is Tensor and not whole.is_inference():
        watcher = whole.detach()  # shares the version counter, even once its memory is dropped
        watcher.data = whole.new_empty(0)
        trail.watched = (watcher, internals.version(watcher))


@contextmanager
def accepting_dense_keys(module: Any) -> Iterator[None]:
    """While torch loads this module, turn dense entries into the leaves' entries that it expects.

    That is done by the last pre-hook, so the user's own hooks see the stock keys.
    """
    loads: list[_Load] = []

    def hook(_: nn.Module, state: State, prefix: str, metadata: State, *report: Any) -> None:
        _strict, missing, _unexpected, errors = report
        for name, slot in module._slicenn_slots.items():
            loads.append(_Load(module, slot, prefix, name, missing))
            loads[-1].prepare(state, metadata.get("assign_to_params_buffers", False), errors)

    with module.register_load_state_dict_pre_hook(hook):
        yield
    for load in loads:
        load.finish()


class _Load:
    """The loading of one split weight into one owner."""

    def __init__(self, module: Any, slot: Slot, prefix: str, name: str, missing: list[str]) -> None:
        self.module, self.slot, self.split, self.missing = module, slot, slot.split, missing
        self.dense_key, self.keys = prefix + name, [prefix + key for key in slot.keys]
        self.found = True
        self.from_rest: list[str] = []  # regions that take the packed values under them
        self.report_as: list[str] | None = None  # in place of the leaves' keys, if they are missing

    def prepare(self, state: State, assign: bool, errors: list[str]) -> None:
        self.split.check_enabled()
        self._check_distributed_checkpoint(state)
        if self.split.holes is not None:
            self.split.holes.forget()
        whole = state.pop(self.dense_key, None)
        if whole is not None and self.split.quantization is not None:
            self._check_geometry(state)
            state[self.keys[0]] = whole
            named = dict(zip(self.split.names, self.keys, strict=True))
            self.from_rest = [n for n in self.split.partition.covering if named[n] not in state]
            leaves = dict(zip(self.split.names, self.slot.leaves(self.module), strict=True))
            state.update({named[name]: leaves[name] for name in self.from_rest})  # until `finish`
            return
        if whole is None:
            self._check_geometry(state)
            self.found = all(key in state for key in self.keys)
            if not self.found and self.module._slicenn_format == "dense":
                self.report_as = [self.dense_key]
        elif getattr(whole, "shape", None) != self.split.shape:
            self.found, self.report_as = False, []
            errors.append(
                f"size mismatch for {self.dense_key}: the checkpoint has shape "
                f"{tuple(getattr(whole, 'shape', ()))}, and the model {self.split.shape}."
            )
        else:
            with torch.no_grad():
                state.update(zip(self.keys, self._parts(whole, state, assign), strict=True))

    def finish(self) -> None:
        split, keys = self.split, set(self.keys)
        if self.report_as is not None:
            self.missing[:] = [key for key in self.missing if key not in keys] + self.report_as
        if self.found:
            trail, leaves = _trail(split), self.slot.leaves(self.module)
            trail.watched, trail.loaded = None, (self.missing, list(map(weakref.ref, leaves)))
            split.note_loaded(leaves)
            with torch.no_grad():
                for name in self.from_rest:
                    leaves[split.numbers[name]].copy_(split.initial_values[name])

    def _parts(self, whole: Tensor, state: State, assign: bool) -> list[Tensor]:
        """Each leaf's values. The dense entry wins; a wide entry only adds bits that it lacks."""
        split, tied = self.split, self._loaded_by_a_tied_owner()
        leaves, whole, parts = self.slot.leaves(self.module), gathered(whole), []
        if can_be_whole(split, leaves) and internals.share_storage(whole, leaves[0]):
            filled(split, leaves)  # a stock entry that shares its memory is always up to date
            split.holes.forget()  # type: ignore[union-attr]
        for number, (name, key) in enumerate(zip(split.names, self.keys, strict=True)):
            part = take(split, whole, name)
            exact = state.get(key, tied[number] if tied else None)
            if exact is not None and exact.shape == part.shape and exact.itemsize > part.itemsize:
                part = refine(part, gathered(exact))
            if assign:
                as_it_is = name == REST and split.holes is not None and part.shape == whole.shape
                part = part if as_it_is else owned(part, whole, split.leaf_dtype(name, whole.dtype))
            parts.append(sharded_like(part, leaves[number]))
        if assign:
            split.dtype = whole.dtype
            if (
                tied
                and not whole.is_meta
                and all(
                    a.device == b.device and torch.equal(gathered(a), gathered(b))
                    for a, b in zip(parts, tied, strict=True)
                )
            ):
                return list(tied)
        return parts

    def _loaded_by_a_tied_owner(self) -> list[nn.Parameter]:
        call, leaves = _trail(self.split).loaded or (None, [])
        return [leaf for ref in leaves if call is self.missing and (leaf := ref()) is not None]

    def _check_distributed_checkpoint(self, state: State) -> None:
        """`set_model_state_dict` broadcasts and prefixes only the keys that name parameters."""
        options = callers.checkpoint_options()
        if options is None or _by_leaf(self.module, callers.state_dict_purpose()):
            return
        wrapped = not {"module", "_orig_mod"}.isdisjoint(self.dense_key.split("."))
        if options.broadcast_from_rank0 or (wrapped and self.dense_key not in state):
            raise SliceError(
                f"{self.dense_key}: set_model_state_dict() cannot broadcast a dense key, or pass "
                "it through a wrapper. Call set_state_dict_format(model, 'regions') before saving "
                "and loading."
            )

    def _check_geometry(self, state: State) -> None:
        known = set(self.keys)
        strangers = [
            key for key in state if key.startswith(f"{self.dense_key}:") and key not in known
        ]
        if strangers:
            raise SliceError(
                f"{self.dense_key}: the checkpoint's leaves ({listing(strangers)}) hold other "
                "elements than this model's. Split the model as it was when saved, or save in "
                "the 'dense' format, which loads into any split."
            )
