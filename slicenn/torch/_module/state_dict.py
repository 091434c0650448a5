"""Saving and loading a split module's `state_dict()`, with stock keys or a key for each leaf."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.partition import REST
from slicenn._migrations.zeroed_rest import with_initial_values
from slicenn.torch._compat import distributed
from slicenn.torch._compat.distributed import gathered, is_sharded, sharded_like
from slicenn.torch._compat.libraries import is_exporting_to_onnx
from slicenn.torch._module.weights import record_loaded
from slicenn.torch._proxy.proxy import Proxy
from slicenn.torch._proxy.weight_proxy import StateDictEntry
from slicenn.torch._storage.assemble import as_own_tensor, assemble, dense, refine, take
from slicenn.torch._storage.state import Leaves, SplitState, splits
from slicenn.torch._transformers import callers
from slicenn.torch._transformers.beside_peft import warn_if_unsaved

State = dict[str, Any]


def entries(
    module: nn.Module, leaf_entries: State, destination: State, prefix: str, keep_vars: bool
) -> State:
    """Convert the entries that torch made for a module's parameters to the module's format.

    In the dense format, a weight's leaves give way to one entry under the stock key. A region
    that this entry cannot hold exactly keeps its own entry too: one that is stored wider, or one
    over a quantized weight, whose stock entry is the packed base.
    """
    for_adapter = callers.saving_an_adapter()
    for name, split in splits(module).items():
        split.check_enabled()
        if for_adapter:
            warn_if_unsaved(split, split.leaves(module, name))
    saving = None if for_adapter else callers.saving_a_model()
    if saving == "parameters" or is_exporting_to_onnx():  # its keys must name parameters too
        return leaf_entries
    if saving is None and module._slicenn_format == "regions":
        return leaf_entries
    replacements: dict[str, State] = {}
    for name, split in splits(module).items():
        leaves, keys = split.leaves(module, name), [prefix + key for key in split.keys(name)]
        if split.quantization is not None:
            if saving == "export":
                raise SliceError(
                    f"{split.path}: it is quantized, so a stock checkpoint has no place for its "
                    "regions. Call merge() with requantize= first, or use save_regions()."
                )
            replacements[keys[0]] = {prefix + name: leaf_entries[keys[0]]}
            continue
        whole, wide = split.tied_entry(leaves, destination), {}
        if whole is None:
            whole = _stock_entry(split, leaves, keep_vars, to_disk=saving is not None)
            split.note_entry(leaves, prefix + name, whole)
            # Copies, or a loop that averages into every entry would move these regions twice.
            wider = (key for key in keys if leaf_entries[key].dtype != whole.dtype)
            wide = {key: leaf_entries[key].clone() for key in wider}
        replacements |= {key: {} for key in keys}
        replacements[keys[0]] = {prefix + name: whole, **({} if saving == "export" else wide)}
    converted: State = {}
    for key, value in leaf_entries.items():
        converted |= replacements.get(key, {key: value})
    return converted


def _stock_entry(split: SplitState, leaves: Leaves, keep_vars: bool, to_disk: bool) -> Tensor:
    """The dense entry: a proxy that takes no memory where that is safe, or else a copy."""
    with about(split.path):
        split.check_whole(leaves)
    first_leaf = leaves[0]
    if not is_sharded(first_leaf):
        if keep_vars:
            return assemble(split, leaves)
        if not (to_disk or first_leaf.is_meta or distributed.flattened_by(first_leaf)):
            return StateDictEntry.of(split, leaves)
    parts = [gathered(leaf.detach()) for leaf in leaves]
    whole = dense(split.partition, parts, split.weight_dtype(leaves))
    if is_sharded(first_leaf):
        return sharded_like(whole, first_leaf)
    # So that the device holds only one assembled weight at a time.
    return whole.cpu() if to_disk and not whole.is_meta else whole


@contextmanager
def accepting_dense_keys(module: nn.Module) -> Iterator[None]:
    """While torch loads this module, turn dense entries into the leaves' entries that it expects.

    That is done by the last pre-hook, so the user's own hooks see the stock keys.
    """
    loads: list[_WeightLoad] = []

    def hook(_: nn.Module, state: State, prefix: str, metadata: State, *report: Any) -> None:
        _strict, missing, _unexpected, errors = report
        for name in splits(module):
            loads.append(_WeightLoad(module, name, prefix, missing))
            loads[-1].prepare(state, metadata.get("assign_to_params_buffers", False), errors)

    with module.register_load_state_dict_pre_hook(hook):
        yield
    for load in loads:
        load.finish()


class _WeightLoad:
    """The loading of one split weight into one module."""

    def __init__(self, module: nn.Module, name: str, prefix: str, missing: list[str]) -> None:
        self.module, self.name, self.split = module, name, splits(module)[name]
        self.dense_key = prefix + name
        self.keys = [prefix + key for key in self.split.keys(name)]
        self.missing = missing  # torch's list of missing keys, which is one object for a whole call
        self.is_complete = True
        self.to_reset: list[str] = []  # the regions that take the packed values under them
        self.report_as: list[str] | None = None  # in place of the leaves' keys, if they are missing

    @property
    def leaves(self) -> list[nn.Parameter]:
        return self.split.leaves(self.module, self.name)

    @torch.no_grad()
    def prepare(self, state: State, assign: bool, errors: list[str]) -> None:
        """Give `state` an entry for each leaf, if it has the weight in any form."""
        split, is_dense = self.split, self.module._slicenn_format == "dense"
        split.check_enabled()
        if is_dense:
            self._check_not_dropped(state)
        whole = state.pop(self.dense_key, None)
        if whole is None:
            self._check_leaf_entries(state)
            self.is_complete = all(key in state for key in self.keys)
            if self.is_complete:
                key = self.keys[0]
                state[key] = with_initial_values(split, state[key], self.leaves[0])
            elif is_dense:
                self.report_as = [self.dense_key]
        elif split.quantization is not None:
            self._check_leaf_entries(state)
            state[self.keys[0]] = whole
            for name in split.partition.covering:
                position = split.positions[name]
                if self.keys[position] not in state:
                    self.to_reset.append(name)
                    state[self.keys[position]] = self.leaves[position]  # until `finish`
        elif getattr(whole, "shape", None) != split.shape:
            self.is_complete, self.report_as = False, []
            errors.append(
                f"size mismatch for {self.dense_key}: the checkpoint has shape "
                f"{tuple(getattr(whole, 'shape', ()))}, and the model {split.shape}."
            )
        else:
            whole = whole.value() if isinstance(whole, Proxy) else gathered(whole)
            state.update(zip(self.keys, self._split_dense_entry(whole, state, assign), strict=True))

    @torch.no_grad()
    def finish(self) -> None:
        """Complete the load once torch has set the leaves."""
        split, leaves = self.split, self.leaves
        if self.report_as is not None:
            keys = set(self.keys)
            self.missing[:] = [key for key in self.missing if key not in keys] + self.report_as
        if not self.is_complete:
            return
        split.last_load = (self.missing, list(map(weakref.ref, leaves)))
        awaited = split.awaits_values
        split.note_loaded(leaves)
        if awaited:
            record_loaded(self.module, self.name)
        for name in self.to_reset:
            under = take(split, split.rest_floats(leaves[0]), name)
            leaves[split.positions[name]].copy_(under)

    def _split_dense_entry(self, whole: Tensor, state: State, assign: bool) -> list[Tensor]:
        """Each leaf's share of the dense entry. A leaf's own entry only adds precision."""
        split, leaves, tied = self.split, self.leaves, self._loaded_by_a_tied_module()
        parts = []
        for position, (name, key) in enumerate(zip(split.names, self.keys, strict=True)):
            part = take(split, whole, name)
            exact = state.get(key, tied[position] if tied else None)
            if exact is not None and exact.shape == part.shape and exact.itemsize > part.itemsize:
                part = refine(part, gathered(exact))
            if name == REST and split.is_overlay:
                old = tied[0] if tied else leaves[0]
                part = part if old.is_meta else split.keep_covered(part, gathered(old))
            if assign and part.shape != whole.shape:
                part = as_own_tensor(part, whole, split.leaf_dtype(name, whole.dtype))
            elif assign:
                part = part.to(split.leaf_dtype(name, whole.dtype))
            parts.append(sharded_like(part, leaves[position]))
        if assign:
            split.dtype = whole.dtype
            if tied and not whole.is_meta and all(map(_are_equal, parts, tied)):
                return list(tied)
        return parts

    def _loaded_by_a_tied_module(self) -> list[nn.Parameter]:
        """The leaves that this call of `load_state_dict` has already loaded for a tied module."""
        call, references = self.split.last_load or (None, [])
        leaves = [reference() for reference in references] if call is self.missing else []
        return [leaf for leaf in leaves if leaf is not None]

    def _check_leaf_entries(self, state: State) -> None:
        """Refuse leaf keys whose digests differ from this model's."""
        known, start = set(self.keys), f"{self.dense_key}:"
        unknown = [key for key in state if key.startswith(start) and key not in known]
        if unknown:
            raise SliceError(
                f"{self.dense_key}: the checkpoint's leaves ({listing(unknown)}) hold other "
                "elements than this model's. Split the model as it was when saved, or save in "
                "the 'dense' format, which loads into any split."
            )

    def _check_not_dropped(self, state: State) -> None:
        """Refuse a state dict in which `set_model_state_dict` has put the model's own leaves.

        It broadcasts and prefixes only the keys that name parameters. It would drop a dense key,
        and load each leaf from itself.
        """
        pairs = zip(self.keys, self.leaves, strict=True)
        if not distributed.is_distributed() or any(state.get(k) is not x for k, x in pairs):
            return
        if distributed.on_every_rank(self.dense_key in state, self.leaves[0]):
            return
        if callers.saving_a_model() != "parameters":  # accelerate's checkpoints have no dense key
            raise SliceError(
                f"{self.dense_key}: set_model_state_dict() cannot broadcast a dense key, or pass "
                "it through a wrapper. Call set_state_dict_format(model, 'regions') before saving "
                "and loading."
            )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and torch.equal(gathered(a), gathered(b))
