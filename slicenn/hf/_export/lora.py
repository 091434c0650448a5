"""Regions of linear layers as an exact LoRA.

A block's change is the product of that change and a one-hot matrix that puts it in its place, so
its rank is its shorter side.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError, about
from slicenn._core.tokenizer.aliases import Json
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._surgery.weight_editor import Editor


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(type(module)) is not None


def why_not(leaf: Leaf) -> str | None:
    """What keeps a region out of a LoRA, with the remedy."""
    weight, partition = leaf.weight, leaf.weight.partition
    names = {owner.name for owner in weight.owners}
    if names not in ({"weight"}, {"bias"}) or not all(is_linear(o.module) for o in weight.owners):
        return "it is no part of a linear layer. Use save(), or export_merged()."
    if partition.growth:
        return "its layer has grown. Use save(), or export_merged()."
    if len(weight.shape) == 2 and not isinstance(partition.elements[leaf.name], Block):
        return (
            "single elements have no low rank. Choose with unit='inputs' or 'outputs', or else "
            "use save() or export_merged()."
        )
    return None


def layers_of(leaves: Sequence[Leaf]) -> dict[str, nn.Module]:
    """The layers that own these leaves, each under its first path."""
    owners = (owner for leaf in leaves for owner in leaf.weight.owners)
    paths: dict[nn.Module, str] = {}
    for owner in owners:
        paths.setdefault(owner.module, owner.module_path)
    return {path: layer for layer, path in paths.items()}


def adapter(
    editor: Editor, layers: Mapping[str, nn.Module], leaves: Sequence[Leaf]
) -> tuple[Json, dict[str, Tensor]]:
    """The config and the tensors of a LoRA on `layers`, which makes the change of `leaves`.

    Each layer has its own rank, but all share one `lora_alpha`, because llama.cpp reads no
    `alpha_pattern`. The factors make up for the scale `lora_alpha / rank` that this gives.
    """
    regions: dict[nn.Module, list[Leaf]] = {layer: [] for layer in layers.values()}
    for leaf in leaves:
        for layer in {owner.module for owner in leaf.weight.owners if owner.name == "weight"}:
            regions[layer].append(leaf)
    ranks = {path: max(1, sum(map(_rank, regions[layer]))) for path, layer in layers.items()}
    alpha = max(ranks.values())
    with_bias = any(leaf.weight.owners[0].name == "bias" for leaf in leaves)
    tensors = {}
    for path, layer in layers.items():
        weight = editor.index.at(layer, "weight")
        assert weight is not None
        with about(weight.path):
            pairs = [_factors(leaf, ranks[path] / alpha) for leaf in regions[layer]]
            a, b = zip(*pairs or [_zero_factors(weight)], strict=True)
        tensors[f"{path}.lora_A.weight"] = torch.cat(a)
        tensors[f"{path}.lora_B.weight"] = torch.cat(b, 1)
        if with_bias and (bias := editor.index.at(layer, "bias")) is not None:
            tensors[f"{path}.base_layer.bias"] = editor.values(bias).to("cpu", copy=True)
    config = {
        "peft_type": "LORA",
        "target_modules": _targets(layers.keys(), editor.index.modules().keys()),
        "r": alpha,
        "lora_alpha": alpha,
        "rank_pattern": _rank_pattern(ranks, alpha),
        "bias": "lora_only" if with_bias else "none",
        "fan_in_fan_out": not any(isinstance(layer, nn.Linear) for layer in layers.values()),
    }
    return config, tensors


def _is_transposed(weight: Weight) -> bool:
    axes = {weight.out_axis(owner) for owner in weight.owners}
    if len(axes) > 1:
        raise SliceError("layers read it both ways round. Use save(), or export_merged().")
    return axes == {1}


def _rank(leaf: Leaf) -> int:
    return min(leaf.array.shape)


def _factors(leaf: Leaf, scale: float) -> tuple[Tensor, Tensor]:
    """LoRA's `A` and `B` for one block, whose product is `scale` times the block's change."""
    weight, elements = leaf.weight, leaf.weight.partition.elements[leaf.name]
    assert isinstance(elements, Block)
    now, initial = gathered(leaf.array.detach()).cpu(), weight.initial_values(leaf.name).cpu()
    dtype = torch.promote_types(now.dtype, torch.float32)
    change, step = (now.to(dtype) - initial.to(dtype)) * scale, -1 if _is_transposed(weight) else 1
    change = change.t() if step < 0 else change
    outputs, inputs = weight.shape[::step]
    rows, columns = (torch.tensor(as_indices(axis)) for axis in elements.axes[::step])
    identity = torch.eye(min(change.shape), dtype=dtype)
    a, b = (change, identity) if len(rows) <= len(columns) else (identity, change)
    return (
        a.new_zeros(len(a), inputs).index_copy(1, columns, a),
        b.new_zeros(outputs, len(a)).index_copy(0, rows, b),
    )


def _zero_factors(weight: Weight) -> tuple[Tensor, Tensor]:
    """Factors of rank one that change nothing, for a layer that needs only to be a target."""
    outputs, inputs = weight.shape[:: -1 if _is_transposed(weight) else 1]
    return torch.zeros(1, inputs), torch.zeros(outputs, 1)


def _targets(paths: Collection[str], everything: Collection[str]) -> list[str] | str:
    """PEFT's `target_modules` for exactly these paths. It matches a list by the ends of paths.

    Servers expect the layers' last names, so those come first, and a regular expression last.
    """
    for names in ({path.rpartition(".")[2] for path in paths}, set(paths)):
        if {path for path in everything if not names.isdisjoint(path_endings(path))} == set(paths):
            return sorted(names)
    return "|".join(map(re.escape, sorted(paths)))


def path_endings(path: str) -> list[str]:
    """Every name by which PEFT matches a module: "a.b.c", "b.c" and "c"."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _rank_pattern(ranks: Mapping[str, int], default: int) -> dict[str, int]:
    """PEFT's `rank_pattern`: by the layers' last names if those decide the rank, else by path."""
    by_name = {path.rpartition(".")[2]: rank for path, rank in ranks.items()}
    if all(by_name[path.rpartition(".")[2]] == rank for path, rank in ranks.items()):
        return {name: rank for name, rank in by_name.items() if rank != default}
    # PEFT takes the first key that a path ends with.
    return dict(sorted(ranks.items(), key=lambda item: -len(item[0])))
