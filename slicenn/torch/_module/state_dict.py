"""A split module's entries in `state_dict()`: the stock layer's keys, or one key for each leaf."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from slicenn._core.errors import SliceError, about
from slicenn.torch._compat.distributed import gathered, is_sharded, sharded_like
from slicenn.torch._compat.libraries import is_exporting_to_onnx
from slicenn.torch._module.installing import splits
from slicenn.torch._proxy.entry import StateDictEntry
from slicenn.torch._storage import flattened
from slicenn.torch._storage.assemble import assemble, dense
from slicenn.torch._storage.state import Leaves, SplitState
from slicenn.torch._transformers import callers
from slicenn.torch._transformers.unsaved import warn_if_unsaved

State = dict[str, Any]


def entries(
    module: nn.Module, own: State, destination: State, prefix: str, keep_vars: bool
) -> State:
    """Convert `own`, the entries that torch made for a module's parameters, to its format.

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
        return own
    if saving is None and module._slicenn_format == "regions":
        return own
    replacements: dict[str, State] = {}
    for name, split in splits(module).items():
        leaves, keys = split.leaves(module, name), [prefix + key for key in split.keys(name)]
        if split.quantization is not None:
            if saving == "export":
                raise SliceError(
                    f"{split.path}: it is quantized, so a stock checkpoint has no place for its "
                    "regions. Call merge() with requantize= first, or use save_regions()."
                )
            replacements[keys[0]] = {prefix + name: own[keys[0]]}
            continue
        whole, wide = split.tied_entry(leaves, destination), {}
        if whole is None:
            whole = _stock_entry(split, leaves, keep_vars, to_disk=saving is not None)
            split.note_entry(leaves, prefix + name, whole)
            # Copies, or a loop that averages into every entry would move these regions twice.
            wide = {key: own[key].clone() for key in keys if own[key].dtype != whole.dtype}
        replacements |= {key: {} for key in keys}
        replacements[keys[0]] = {prefix + name: whole, **({} if saving == "export" else wide)}
    converted: State = {}
    for key, value in own.items():
        converted |= replacements.get(key, {key: value})
    return converted


def _stock_entry(split: SplitState, leaves: Leaves, keep_vars: bool, to_disk: bool) -> Tensor:
    """The whole weight. It takes no memory if it can stand for the leaves."""
    with about(split.path):
        flattened.check_whole(split, leaves)
    first_leaf = leaves[0]
    if not is_sharded(first_leaf):
        if keep_vars:
            return assemble(split, leaves)
        if not (to_disk or first_leaf.is_meta or flattened.is_managed(first_leaf)):
            return StateDictEntry.of(split, leaves)
    parts = [gathered(leaf.detach()) for leaf in leaves]
    whole = dense(split.partition, parts, split.weight_dtype(leaves))
    if is_sharded(first_leaf):
        return sharded_like(whole, first_leaf)
    # So that the device holds only one assembled weight at a time.
    return whole.cpu() if to_disk and not whole.is_meta else whole
