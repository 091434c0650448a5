"""A transformers model's base, config and generation config: recording them, and restoring them."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from slicenn._core.folders import checkpoint, config_diff
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.model.weight import dtype_name
from slicenn._core.tokenizer.aliases import Json
from slicenn.torch._module.weights import ModelIndex, Weight, modules
from slicenn.torch._transformers.pretrained import changed_config, float_dtype
from slicenn.torch._transformers.pretrained import checkpoint_of as checkpoint_of
from slicenn.torch._transformers.pretrained import model_class as model_class

DTYPES = ("float16", "bfloat16", "float32", "float64")  # that a model can be loaded or exported in


def pretrained_model(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model that `model` is, or that it only wraps.

    DDP, `torch.compile` and PEFT wrap one, and so does a `SentenceTransformer` that has just one.
    """
    inner = dict(modules(model))[pretrained_path(model)]
    return inner if isinstance(inner, PreTrainedModel) else None


def pretrained_path(model: nn.Module) -> str:
    """The path of `pretrained_model` in `model`. It is empty outside a `SentenceTransformer`."""
    encoder = sentence_model(model)
    paths = [] if encoder is None else modules(encoder)
    inner = [path for path, module in paths if isinstance(module, PreTrainedModel)]
    return inner[0] if inner and all(f"{p}.".startswith(f"{inner[0]}.") for p in inner) else ""


def sentence_model(model: nn.Module) -> nn.Sequential | None:
    """The `SentenceTransformer`, or other model of its library, that `model` is or only wraps."""
    for path, module in modules(model):
        if path:
            break
        packages = (cls.__module__.partition(".")[0] for cls in type(module).__mro__)
        if isinstance(module, nn.Sequential) and "sentence_transformers" in packages:
            return module
    return None


def model_dtype(model: PreTrainedModel) -> torch.dtype:
    return float_dtype(ModelIndex(model).weights)


def source_of(model: PreTrainedModel) -> Checkpoint:
    """The model's checkpoint, or for a trimmed model, the one that it was cut from."""
    return checkpoint.trimmed_from(model) or checkpoint_of(model)


def base_of(model: PreTrainedModel, weights: Iterable[Weight] | None = None) -> Base:
    """Where a model was loaded from, and how."""
    # A class from a repository's own code is found again through the auto class that loaded it.
    cls = model_class(model)
    is_remote = cls.__module__.startswith("transformers_modules")
    auto_class = auto_class_for(cls.__name__, model.config) if is_remote else None
    return Base(
        *checkpoint_of(model)[:4],
        class_name=auto_class or cls.__name__,
        dtype=dtype_name(model_dtype(model) if weights is None else float_dtype(weights)),
        quantization=config_diff.as_json(model.config.to_dict()).get("quantization_config"),
    )


def auto_class_for(class_name: str, config: PretrainedConfig) -> str | None:
    """The auto class that leads to a class in a repository's own code."""
    targets = getattr(config, "auto_map", {}).items()
    return next((auto for auto, to in targets if str(to).endswith(f".{class_name}")), None)


def stock_end_token(model: PreTrainedModel) -> str | None:
    """The end token of the base's tokenizer, if its config can be read."""
    folder = checkpoint_of(model).folder
    if folder is None:
        return None
    try:
        token = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
    except (OSError, ValueError, KeyError):
        return None
    return token.get("content") if isinstance(token, dict) else token


def generation_config_of(
    model: PreTrainedModel, new_end_token: int | None
) -> GenerationConfig | None:
    """A copy of the model's generation config, which also stops at `new_end_token`."""
    generation = copy.deepcopy(getattr(model, "generation_config", None))
    if generation is not None:
        generation._from_model_config = False  # else transformers derives it anew from the config
        ends = as_ids(generation.eos_token_id)
        if new_end_token is not None and new_end_token not in ends:
            generation.eos_token_id = [new_end_token, *ends]
    return generation


def restore(model: PreTrainedModel, description: Description, given: Collection[str]) -> None:
    """Set the saved changes on the config and the generation config of a loaded model.

    The fields that the user has `given` a value stay as they are.
    """
    changes = {name: value for name, value in description.config.items() if name not in given}
    _copy_fields(changed_config(model.config, changes), model.config, changes)
    generation = getattr(model, "generation_config", None)
    if generation is not None and description.generation_config:
        fields = config_diff.apply_diff(generation.to_dict(), description.generation_config)
        model.generation_config = GenerationConfig.from_dict(fields | {"_from_model_config": False})


def stock_settings(config_class: type[PretrainedConfig], folder: Path | None) -> tuple[Json, Json]:
    """The base's config and generation config. Without its files, every field counts as changed."""
    if folder is None:
        return {}, {}
    try:
        config = config_class.from_pretrained(folder)
        if (folder / "generation_config.json").is_file():
            generation = GenerationConfig.from_pretrained(folder)
        else:
            fields = json.loads((folder / "config.json").read_text(encoding="utf-8"))
            generation = GenerationConfig.from_dict(fields)
    except (OSError, ValueError):
        return {}, {}
    return config.to_dict(), generation.to_dict()


def _copy_fields(source: PretrainedConfig, target: PretrainedConfig, fields: Json) -> None:
    """Copy in place, since the model's modules hold `target` and the configs nested in it."""
    for name, inner in config_diff.settings(fields).items():
        value = getattr(source, name, None)
        if isinstance(value, PretrainedConfig):
            _copy_fields(value, getattr(target, name), inner)
        elif name in vars(source):
            setattr(target, name, value)
