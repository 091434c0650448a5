"""Regions of linear layers as an exact LoRA.

A block's change is the product of that change and a one-hot matrix that puts it in its place, so
its rank is its shorter side.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError, about
from slicenn._core.tokenizer.aliases import Json
from slicenn.hf._model import settings
from slicenn.hf._model.running import Sample, inference
from slicenn.torch._compat.distributed import gathered, reshard
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._storage.state import splits
from slicenn.torch._surgery.weight_editor import Editor

_REMEDY = "Leave this layer out, or use save() or export_merged()."
# Their fused kernels take their layers' weights. A split weight turns those off, so no run tells.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or conv1d_class(type(module)) is not None


def obstacle(leaf: Leaf) -> str | None:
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
    paths: dict[nn.Module, str] = {}
    for owner in (owner for leaf in leaves for owner in leaf.weight.owners):
        paths.setdefault(owner.module, owner.module_path)
    return {path: layer for layer, path in paths.items()}


def check_applies(editor: Editor, layers: Mapping[str, nn.Module]) -> None:
    """Refuse the layers, given by path, whose output a LoRA would not reach or not reproduce.

    PEFT adds its product to the result of a layer's `forward`. That is skipped if the model reads
    `layer.weight` and makes the product itself, and wrong if `forward` is more than a linear map.
    """
    modules = editor.index.modules()
    split = {path: layer for path, layer in layers.items() if "weight" in splits(layer)}
    uses = {layer: set(splits(layer)["weight"].uses) for layer in split.values()}
    unclear = [layer for layer, kinds in uses.items() if kinds != {"forward"}]
    in_sample = _uses_in_a_sample(editor.index.model, unclear) if unclear else {}
    for path, layer in split.items():
        if in_sample.get(layer):
            is_bypassed = in_sample[layer] != {"forward"}
        else:  # a loss may have read the weight too, and a layer's own `forward` may
            is_read = "product" in uses[layer] or uses[layer] == {"other"}
            is_bypassed = is_read and not _overrides_forward(layer)
        if is_bypassed or isinstance(modules[path.rpartition(".")[0]], _FUSED):
            raise SliceError(
                f"{path}: the model reads its weight without calling it, so PEFT's LoRA would be "
                f"skipped. {_REMEDY}"
            )
        if _overrides_forward(layer) and not _is_linear_map(editor, layer):
            raise SliceError(
                f"{path}: a {type(layer).__name__} computes more than a linear map, so PEFT's LoRA "
                f"would give another result. {_REMEDY}"
            )


def _uses_in_a_sample(model: nn.Module, layers: list[nn.Module]) -> dict[nn.Module, set[str]]:
    """How one pass uses the layers' weights. What a layer itself does counts as "forward"."""
    marks = {layer: splits(layer)["weight"].uses for layer in layers}
    earlier, seen = {layer: set(marks[layer]) for layer in layers}, dict[nn.Module, set[str]]()

    def take_marks(layer: nn.Module, *_: object, is_own: bool = False) -> None:
        seen.setdefault(layer, set()).update({"forward"} if is_own else marks[layer])
        marks[layer].clear()

    with contextlib.ExitStack() as undo:
        undo.callback(reshard, model.modules())
        for layer in layers:
            marks[layer].clear()
            undo.callback(marks[layer].update, earlier[layer])
            undo.callback(take_marks, layer)
            undo.enter_context(layer.register_forward_pre_hook(take_marks))
            undo.enter_context(
                layer.register_forward_hook(functools.partial(take_marks, is_own=True))
            )
        _run_sample(model)
    return seen


def _run_sample(model: nn.Module) -> None:
    """Outside transformers, the sample is what the first layer takes. The model may reject it."""
    if (pretrained := settings.pretrained_model(model)) is not None:
        Sample.of(pretrained)
        return
    with contextlib.suppress(Exception), inference(model):
        first = next(m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding))
        is_lookup = isinstance(first, nn.Embedding)
        vectors = first.weight.new_zeros(1, 2, first.weight.shape[1])
        model(vectors[..., 0].long() if is_lookup else vectors)


def _overrides_forward(layer: nn.Module) -> bool:
    stock = ("torch.", "slicenn.", "bitsandbytes.")
    classes = (cls for cls in type(layer).__mro__ if not cls.__module__.startswith(stock))
    return any("forward" in vars(cls) for cls in classes) and not conv1d_class(type(layer))


@torch.no_grad()
def _is_linear_map(editor: Editor, layer: nn.Module) -> bool:
    weight, bias = editor.index.at(layer, "weight"), editor.index.at(layer, "bias")
    if weight is None or weight.packed:
        return True
    values = editor.values(weight)
    x = torch.randn(1, 4, values.shape[1], generator=torch.Generator().manual_seed(0)).to(values)
    expected = F.linear(x, values, None if bias is None else editor.values(bias)).float()
    try:
        actual = layer(x)
    except (TypeError, RuntimeError):  # it takes other arguments
        return False
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= 4 * torch.finfo(values.dtype).eps * expected.norm())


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
    ranks = {p: sum(min(r.array.shape) for r in regions[layer]) or 1 for p, layer in layers.items()}
    alpha = max(ranks.values())
    with_bias = any(leaf.weight.owners[0].name == "bias" for leaf in leaves)
    tensors = {}
    for path, layer in layers.items():
        weight = editor.index.at(layer, "weight")
        assert weight is not None
        with about(weight.path):
            pairs = [_factors(leaf, ranks[path] / alpha) for leaf in regions[layer]]
            outputs, inputs = weight.shape[:: -1 if _is_transposed(weight) else 1]
        # A layer that needs only to be a target gets zeros of rank one.
        a, b = zip(*pairs or [(torch.zeros(1, inputs), torch.zeros(outputs, 1))], strict=True)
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
