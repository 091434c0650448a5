"""mlx-lm's LoRA layers on a model that also has regions: saving them, and loading them.

A LoRA on plain linear layers is written in PEFT's format, so that transformers opens the folder
too. Any other (DoRA, or one on experts or an embedding) is written in mlx-lm's own.
"""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from slicenn._core.errors import SliceError
from slicenn._core.folders.description import Adapter
from slicenn._core.folders.hub import (
    MLX_TENSORS,
    PEFT_CONFIG,
    PEFT_PREFIX,
    PEFT_TENSORS,
    failing_as,
)
from slicenn._core.tokenizer.aliases import Json
from slicenn.mlx._compat.internals import dropout_rate
from slicenn.mlx._module.weights import modules

_ARRAYS = ("lora_a", "lora_b", "m")  # an adapter layer's own; `m` is DoRA's
_FACTOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_[AB]\.weight")


def adapter_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The LoRA and DoRA layers, by path."""
    return {path: module for path, module in modules(model) if "lora_a" in module}


def without_adapters(node: Any) -> Any:
    """A model with each adapter layer replaced by the layer that it wraps. No array is copied."""
    if isinstance(node, nn.Module) and "lora_a" in node:
        return node["linear" if "linear" in node else "embedding"]
    if not isinstance(node, dict | list):  # a module is a dict of its children
        return node
    children = dict(node.items() if isinstance(node, dict) else enumerate(node))
    replaced = {k: new for k, old in children.items() if (new := without_adapters(old)) is not old}
    if not replaced:
        return node
    shallow = copy.copy(node)
    for key, child in replaced.items():
        shallow[key] = child
    return shallow


def save_adapter(layers: Mapping[str, nn.Module], folder: Path) -> None:
    if all(type(layer).__name__ == "LoRALinear" for layer in layers.values()):
        name, (config, arrays) = PEFT_TENSORS, _in_peft_format(layers)
    else:
        name, (config, arrays) = MLX_TENSORS, _in_mlx_lm_format(layers)
    mx.save_safetensors(str(folder / name), arrays)
    (folder / PEFT_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def load_adapter(model: nn.Module, folder: Path, adapters: Mapping[str, Adapter]) -> None:
    """Put a folder's active adapter on the model, from either format."""
    from mlx_lm.tuner.utils import load_adapters

    active = [adapter for adapter in adapters.values() if adapter.active]
    if len(active) != 1:
        raise _only_in_peft(f"it has {len(active)} active adapters")
    path = folder / active[0].folder
    with failing_as("its adapter is damaged, or does not fit the base"):
        if (path / MLX_TENSORS).is_file():
            load_adapters(model, str(path))
        else:
            _load_peft_lora(model, path)
    if not active[0].trainable:
        for layer in adapter_layers(model).values():
            layer.freeze(recurse=False)


def _in_peft_format(layers: Mapping[str, nn.Module]) -> tuple[Json, dict[str, mx.array]]:
    ranks = {path: _rank(layer) for path, layer in layers.items()}
    alphas = {path: layer.scale * ranks[path] for path, layer in layers.items()}
    first = next(iter(layers))
    config = {
        "peft_type": "LORA",
        "target_modules": list(layers),
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "lora_dropout": dropout_rate(layers[first].dropout),
        "rank_pattern": {path: rank for path, rank in ranks.items() if rank != ranks[first]},
        "alpha_pattern": {path: alpha for path, alpha in alphas.items() if alpha != alphas[first]},
    }
    arrays = {}
    for path, layer in layers.items():
        arrays[f"{PEFT_PREFIX}{path}.lora_A.weight"] = layer.lora_a.T
        arrays[f"{PEFT_PREFIX}{path}.lora_B.weight"] = layer.lora_b.T
    return config, arrays


def _in_mlx_lm_format(layers: Mapping[str, nn.Module]) -> tuple[Json, dict[str, mx.array]]:
    kinds = {("m" in x, _rank(x), x.scale, dropout_rate(x.dropout)) for x in layers.values()}
    if len(kinds) > 1:
        raise SliceError(
            "the adapter's layers differ in kind, rank, scale or dropout, which mlx-lm's format "
            "cannot record. Make them with one call of linear_to_lora_layers()."
        )
    is_dora, rank, scale, dropout = kinds.pop()
    config = {
        "fine_tune_type": "dora" if is_dora else "lora",
        "num_layers": 0,  # the keys are whole paths, so no block is matched by its own names
        "lora_parameters": {"rank": rank, "scale": scale, "dropout": dropout, "keys": list(layers)},
    }
    return config, {f"{p}.{n}": x[n] for p, x in layers.items() for n in _ARRAYS if n in x}


def _load_peft_lora(model: nn.Module, folder: Path) -> None:
    from mlx_lm.tuner.lora import LoRALinear

    config = json.loads((folder / PEFT_CONFIG).read_text(encoding="utf-8"))
    arrays = cast(dict[str, mx.array], mx.load(str(folder / PEFT_TENSORS)))
    factors = [_FACTOR.fullmatch(key) for key in arrays]
    variants = ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters")
    is_plain = config["peft_type"] == "LORA" and not any(map(config.get, variants))
    keeps_base = config.get("init_lora_weights") in (None, True, False, "gaussian")
    if not (is_plain and keeps_base and all(factors)):
        raise _only_in_peft("its adapter is no plain LoRA on linear layers")
    layers, adapted = dict(modules(model)), []
    for path in dict.fromkeys(match[1] for match in factors if match):
        a, b = (arrays[f"{PEFT_PREFIX}{path}.lora_{factor}.weight"].T for factor in "AB")
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
        rank = a.shape[1]
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        scale = next(alphas, config["lora_alpha"]) / divisor
        layer = LoRALinear.from_base(layers[path], rank, config.get("lora_dropout", 0.0), scale)
        if (a.shape, b.shape) != (layer.lora_a.shape, layer.lora_b.shape):
            raise ValueError(f"{path} has another shape")
        layer.lora_a, layer.lora_b = a, b
        mx.eval(a, b)
        adapted.append((path, layer))
    model.update_modules(tree_unflatten(adapted))


def _rank(layer: nn.Module) -> int:
    """`lora_a` is (inputs, rank), or (experts, rank, inputs) for a LoRA on experts."""
    return layer.lora_a.shape[1]


def _only_in_peft(cause: str) -> SliceError:
    return SliceError(
        f"{cause}, which mlx-lm cannot run. Merge it with `slicenn export`, and open the result "
        "with mlx_lm.load()."
    )
