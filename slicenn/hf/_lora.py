"""Regions of linear layers as an exact LoRA.

A block's change is the product of that change and a one-hot matrix that puts it in its place, so
its rank is its shorter side.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError, about
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._io.store import Store
from slicenn.torch._module.weights import Leaf, Weight


def why_not(leaf: Leaf) -> str | None:
    """What keeps a region out of a LoRA, with the remedy."""
    weight, partition = leaf.weight, leaf.weight.partition
    if not all(
        isinstance(module, nn.Linear) or conv1d_class(type(module))
        for module, _, _ in weight.owners
    ) or {owner.name for owner in weight.owners} not in ({"weight"}, {"bias"}):
        return "it is no part of a linear layer. Use save_regions(), or merge()."
    if partition.growth:
        return "its layer has grown. Use save_regions(), or merge()."
    if len(weight.shape) == 2 and not isinstance(partition.elements[leaf.name], Block):
        return (
            "single elements have no low rank. Choose with unit='inputs' or 'outputs', or else "
            "use save_regions() or merge()."
        )
    return None


def adapter(store: Store, leaves: Sequence[Leaf]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the tensors by their keys within the base model."""
    factors: dict[str, list[tuple[Tensor, Tensor]]] = {}
    tensors, layers = {}, dict[str, Any]()
    for leaf in leaves:
        weight = leaf.weight
        with about(weight.path):
            pairs = [_factors(leaf)] if weight.owners[0].name == "weight" else []
        for module, _, path in {id(p.module): p for p in reversed(weight.owners)}.values():
            layers[path] = module
            factors.setdefault(path, []).extend(pairs)
    rank = max(1, *(sum(len(a) for a, _ in pairs) for pairs in factors.values()))
    with_bias = any(leaf.weight.owners[0].name == "bias" for leaf in leaves)
    for path, pairs in factors.items():
        own = store.index.at(layers[path], "weight")
        assert own is not None
        outputs, inputs = own.shape[::-1] if _is_transposed(own) else own.shape
        a = torch.cat([torch.zeros(0, inputs), *(a for a, _ in pairs)])
        b = torch.cat([torch.zeros(outputs, 0), *(b for _, b in pairs)], 1)
        tensors[f"{path}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"{path}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
        if with_bias and (bias := store.index.at(layers[path], "bias")) is not None:
            tensors[f"{path}.base_layer.bias"] = store.values(bias).to("cpu", copy=True)
    config = {
        "peft_type": "LORA",
        "target_modules": _targets(factors, store.index.modules()),
        "r": rank,
        "lora_alpha": rank,
        "bias": "lora_only" if with_bias else "none",
        "fan_in_fan_out": not any(isinstance(layer, nn.Linear) for layer in layers.values()),
    }
    return config, tensors


def _is_transposed(weight: Weight) -> bool:
    axes = {weight.out_axis(owner) for owner in weight.owners}
    if len(axes) > 1:
        raise SliceError("layers read it both ways round. Use save_regions(), or merge().")
    return axes == {1}


def _factors(leaf: Leaf) -> tuple[Tensor, Tensor]:
    """LoRA's `A` and `B` for one block."""
    weight, elements = leaf.weight, leaf.weight.partition.elements[leaf.name]
    assert isinstance(elements, Block)
    now, first = gathered(leaf.array.detach()).cpu(), weight.initial_values(leaf.name).cpu()
    dtype = torch.promote_types(now.dtype, torch.float32)
    change, way = now.to(dtype) - first.to(dtype), -1 if _is_transposed(weight) else 1
    change = change.t() if way < 0 else change
    outputs, inputs = weight.shape[::way]
    rows, columns = (torch.tensor(as_indices(axis)) for axis in elements.axes[::way])
    identity = torch.eye(min(change.shape), dtype=dtype)
    a, b = (change, identity) if len(rows) <= len(columns) else (identity, change)
    return (
        a.new_zeros(len(a), inputs).index_copy(1, columns, a),
        b.new_zeros(outputs, len(a)).index_copy(0, rows, b),
    )


def _targets(paths: Iterable[str], everything: Iterable[str]) -> list[str]:
    """The layers' last names, which servers expect, if no other module has one of those."""
    paths = set(paths)
    names = {path.rpartition(".")[2] for path in paths}
    named = {path for path in everything if path.rpartition(".")[2] in names}
    return sorted(names if named == paths else paths)
