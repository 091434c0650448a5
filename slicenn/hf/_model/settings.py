"""A transformers model's base, config and generation config: recording them, and restoring them."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from slicenn._core.folders import checkpoint, config_diff
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.model.weight import dtype_name
from slicenn._core.tokenizer.aliases import Json
from slicenn.torch._module.weights import ModelIndex, modules


def pretrained_model(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model that `model` is, or that it only wraps.

    DDP, `torch.compile` and PEFT wrap one, and so does a `SentenceTransformer` that has just one.
    """
    path = pretrained_path(model)
    at_path = (module for module_path, module in modules(model) if module_path == path)
    return next((module for module in at_path if isinstance(module, PreTrainedModel)), None)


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


def model_class(model: PreTrainedModel) -> type[PreTrainedModel]:
    """The class that the model was built as. FSDP2 and splitting swap it for a subclass."""
    own = (cls for cls in type(model).__mro__ if "_slicenn_made" not in vars(cls))
    made = (cls for cls in own if not cls.__module__.startswith("torch."))
    return next(cls for cls in made if issubclass(cls, PreTrainedModel))


def model_dtype(model: PreTrainedModel) -> torch.dtype:
    """The dtype of the first float weight. `model.dtype` may be that of a region stored in fp32."""
    dtypes = (weight.dtype for weight in ModelIndex(model).weights if not weight.packed)
    return next((dtype for dtype in dtypes if dtype.is_floating_point), model.dtype)


def checkpoint_of(model: PreTrainedModel, **where: Any) -> Checkpoint:
    """Where a model was loaded from. `where` are options of `from_pretrained` that say so."""
    commit = getattr(model.config, "_commit_hash", None)  # only transformers 4 keeps it
    where["revision"] = where.get("revision") or commit
    return checkpoint.identify(model, model.name_or_path, model.config.model_type, **where)


def source_of(model: PreTrainedModel) -> Checkpoint:
    """The model's checkpoint, or for a trimmed model, the one that it was cut from."""
    return checkpoint.trimmed_from(model) or checkpoint_of(model)


def base_of(model: PreTrainedModel) -> Base:
    """Where a model was loaded from, and how."""
    name, revision, subfolder, variant, _ = checkpoint_of(model)
    # A class from a repository's own code is found again through the auto class that loaded it.
    cls = model_class(model)
    is_remote = cls.__module__.startswith("transformers_modules")
    auto_class = getattr(model, "_auto_class", None) if is_remote else None
    return Base(
        name,
        revision,
        subfolder=subfolder,
        variant=variant,
        class_name=auto_class or cls.__name__,
        dtype=dtype_name(model_dtype(model)),
        quantization=config_diff.as_json(model.config.to_dict()).get("quantization_config"),
    )


def describe(model: nn.Module, new_end_token: int | None) -> Description:
    """A model's base, and how its config and generation config differ from the base's."""
    pretrained = pretrained_model(model)
    if pretrained is None:
        return Description(Base(class_name=type(model).__name__))
    base = base_of(pretrained)
    stock, stock_generation = stock_settings(
        type(pretrained.config), checkpoint_of(pretrained).folder
    )
    generation = generation_config_of(pretrained, new_end_token)
    return Description(
        base,
        config_diff.diff_config(stock, pretrained.config.to_dict()),
        {}
        if generation is None
        else config_diff.diff_config(stock_generation, generation.to_dict()),
    )


def stock_vocab_size(model: PreTrainedModel) -> int | None:
    """The `vocab_size` of the model's base, if its config can be read."""
    stock, _ = stock_settings(type(model.config), checkpoint_of(model).folder)
    return (stock.get("text_config") or stock).get("vocab_size")


def stock_end_token(model: PreTrainedModel) -> str | None:
    """The end token of the base's tokenizer, if its config can be read."""
    folder = checkpoint_of(model).folder
    if folder is None or not (file := folder / "tokenizer_config.json").is_file():
        return None
    token = json.loads(file.read_text(encoding="utf-8")).get("eos_token")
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


def config_to_build(
    stock: PretrainedConfig, changes: Json, grown: Mapping[int, int]
) -> PretrainedConfig:
    """The base's config with the saved changes, but with the sizes from before any growth.

    `grown` maps the length of each axis that the regions grow to the length that it starts with.
    """
    vocab_size = getattr(stock.get_text_config(), "vocab_size", None)
    wanted = _before_growth(config_diff.without_vocabulary_changes(changes, vocab_size), grown)
    return _changed_config(stock, wanted) if wanted else stock


def restore(model: PreTrainedModel, description: Description, given: Collection[str]) -> None:
    """Set the saved changes on the config and the generation config of a loaded model.

    The fields that the user has `given` a value stay as they are.
    """
    changes = {name: value for name, value in description.config.items() if name not in given}
    _copy_fields(_changed_config(model.config, changes), model.config, changes)
    generation = getattr(model, "generation_config", None)
    if generation is not None and description.generation_config:
        fields = config_diff.apply_diff(generation.to_dict(), description.generation_config)
        model.generation_config = GenerationConfig.from_dict(fields | {"_from_model_config": False})


def stock_settings(config_class: type[PretrainedConfig], folder: Path | None) -> tuple[Json, Json]:
    """The base's config and generation config. Without its files, every field counts as changed."""
    if folder is None or not (folder / "config.json").is_file():
        return {}, {}
    config = config_class.from_pretrained(folder)
    if (folder / "generation_config.json").is_file():
        generation = GenerationConfig.from_pretrained(folder)
    else:
        fields = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        generation = GenerationConfig.from_dict(fields)
    return config.to_dict(), generation.to_dict()


def _changed_config(config: PretrainedConfig, changes: Json) -> PretrainedConfig:
    return type(config).from_dict(
        config_diff.apply_diff(config_diff.as_json(config.to_dict()), changes)
    )


def _before_growth(changes: Json, grown: Mapping[int, int]) -> Json:
    found = dict(changes)
    for name, value in changes.items():
        if name == "id2label" and len(value) in grown:
            found[name] = dict(list(value.items())[: grown[len(value)]])
            found["label2id"] = {label: int(number) for number, label in found[name].items()}
        elif name.endswith("_config") and isinstance(value, dict):
            found[name] = _before_growth(value, grown)
        elif type(value) is int:
            found[name] = grown.get(value, value)
    return found


def _copy_fields(source: PretrainedConfig, target: PretrainedConfig, fields: Json) -> None:
    """Copy in place, since the model's modules hold `target` and the configs nested in it."""
    for name, inner in config_diff.settings(fields).items():
        value = getattr(source, name, None)
        if isinstance(value, PretrainedConfig):
            _copy_fields(value, getattr(target, name), inner)
        elif name in vars(source):
            setattr(target, name, value)
