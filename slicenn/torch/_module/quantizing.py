"""torchao's `quantize_` on a split layer: `rest` is packed, and the regions stay floats."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from slicenn._core.elements import Block
from slicenn._core.errors import SliceError, warn
from slicenn._core.model.base import changed, mark_changed
from slicenn._core.partition import REST
from slicenn.torch._compat.quantized import Torchao
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._storage.assemble import dense
from slicenn.torch._storage.state import Leaves, SplitState, splits


def over_packed(module: nn.Module, attribute: str, packed: Any) -> tuple[SplitState, Leaves] | None:
    """The state and leaves of a split weight whose `rest` becomes torchao's tensor `packed`.

    torchao made `packed` from the whole assembled weight. If the weight cannot be quantized, this
    warns and returns None, since an error would leave a model half quantized.
    """
    split = splits(module)[attribute]
    leaves, quantization, partition = split.leaves(module, attribute), Torchao(), split.partition
    obstacle = _obstacle(split, packed, quantization)
    if obstacle is not None:
        warn(
            f"{split.path}: it was left as it is, and not quantized, since {obstacle} Quantize "
            "the model first, or merge() it."
        )
        return None
    named = dict(zip(split.names, leaves, strict=True))
    base = Block.whole(partition.base)
    with torch.no_grad():
        initial = {name: split.read_initial_values(name, leaves) for name in split.initial_values}
        trained = any(
            name not in initial or not torch.equal(initial[name].to(named[name]), named[name])
            for name in partition.carved_names
        )
        index = ModelIndex(module)
        weights = [weight for weight in index.weights if weight.split is split]
        is_base = not changed(index, weights)
        if quantization.can_pack(packed) and (trained or partition.growth):
            # Pack the base as it would be packed without its regions.
            parts = [initial.get(name, leaf) for name, leaf in named.items()]
            packed = quantization.pack(dense(partition, parts, packed.dtype)[base.key()], packed)
        else:
            is_base &= not trained
    if not is_base:  # once it is packed, no comparison could tell
        mark_changed(*weights)
    rest = nn.Parameter(packed, requires_grad=False)
    after = replace(partition.as_quantized(), taken=0)
    kept = split.initial_values | dict.fromkeys(after.covering)
    made = SplitState(split.path, after, packed.dtype, split.region_dtypes, kept, quantization)
    return made, [rest, *leaves[1:]]


def _obstacle(split: SplitState, packed: Any, quantization: Torchao) -> str | None:
    """Why the weight cannot be quantized, as the end of a sentence, or None if it can."""
    split.check_enabled()
    try:
        quantization.check(packed)
    except SliceError:
        return f"regions cannot lie over this {type(packed).__name__}."
    if len(split.modules) > 1:
        return "another layer shares its regions."
    if REST not in split.names or split.quantization is not None:
        return "it has no 'rest' of floats."
    if tuple(packed.shape) != split.shape or (
        split.base != split.shape and not quantization.can_pack(packed)
    ):
        return "it has grown."
    return None
