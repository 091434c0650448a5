"""An export's `config.json` and `generation_config.json`: the checkpoint's, with what changed.

Other programs read these files by the keys that the model's makers wrote. transformers renames
some of those as it loads them, so a config that it has saved can mislead such a program.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from slicenn._core.folders.checkpoint import CONFIG
from slicenn._core.folders.config_diff import diff_config, with_flat_rope
from slicenn._core.model.weight import dtype_name
from slicenn._core.tokenizer.aliases import Json
from slicenn.hf._export.stock_weights import empty_model
from slicenn.hf._model import settings

_GENERATION, _TIE = "generation_config.json", "tie_word_embeddings"


class Storage(NamedTuple):
    """What a config says of the files of weights."""

    dtype: torch.dtype
    architecture: str | None  # None keeps the checkpoint's
    is_untied: bool  # a server that read a tie would skip the head

    def applied_to(self, fields: Json) -> Json:
        name = dtype_name(self.dtype)
        if not {"dtype", "torch_dtype"} & fields.keys() and name != "float32":
            fields["dtype"] = name
        for section in _sections(fields):
            section.pop("quantization_config", None)
            section |= {key: name for key in ("dtype", "torch_dtype") if section.get(key)}
        for section in (fields, fields.get("text_config") or {}) if self.is_untied else ():
            section[_TIE] = False
        if self.architecture is not None:
            fields["architectures"] = [self.architecture]
        return with_flat_rope(fields)


def write_configs(
    model: PreTrainedModel,
    generation: GenerationConfig | None,
    source: Path | None,
    folder: Path,
    storage: Storage,
) -> None:
    """Write the configs of a stock model. `source` is the checkpoint's folder, if it has one."""
    _, stock_generation = settings.stock_settings(type(model.config), source)
    generation_changes = diff_config(stock_generation, generation.to_dict() if generation else {})
    if generation is not None and generation_changes:
        fields = json.loads(generation.to_json_string())
        if source is not None and (source / _GENERATION).is_file():
            fields = json.loads((source / _GENERATION).read_bytes()) | generation_changes
        fields.pop("_from_model_config", None)  # else transformers derives it from the config
        _write(folder / _GENERATION, fields)
    if source is not None:
        fields, config = json.loads((source / CONFIG).read_bytes()), model.config.to_dict()
        section = _section_for(model.config, fields)
        # transformers 5 drops these from a config, but older checkpoints have them there.
        section |= {k: v for k, v in generation_changes.items() if k in section and k not in config}
        _apply(diff_config(_as_built(model, source), config), section, model.config)
        _write(folder / CONFIG, storage.applied_to(fields))
        misread = _sections(diff_config(_as_built(model, folder), config))
        if all(key == _TIE or isinstance(v, dict) for part in misread for key, v in part.items()):
            return
    # There is no checkpoint, or its spelling cannot express the changes.
    fields = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    _write(folder / CONFIG, storage.applied_to(fields))


def says_untied(source: Path | None) -> bool:
    return source is not None and json.loads((source / CONFIG).read_bytes()).get(_TIE) is False


def _apply(changes: Json, fields: Json, config: PretrainedConfig) -> None:
    """Set each changed value under every name that `fields` has for it."""
    for name, value in changes.items():
        inner = getattr(config, name, None)
        if isinstance(inner, PretrainedConfig) and isinstance(fields.get(name), dict):
            _apply(value, fields[name], inner)
        elif name == "rope_parameters" and name not in fields:
            flat = with_flat_rope({"model_type": config.model_type, name: value})
            fields |= {"rope_scaling": None} if fields.get("rope_scaling") else {}
            fields |= {key: flat[key] for key in flat.keys() - {name, "model_type"}}
        else:
            spellings = [key for key in fields if config.attribute_map.get(key, key) == name]
            fields |= dict.fromkeys(spellings or [name], value)
    if "id2label" in changes and "num_labels" in fields:
        fields["num_labels"] = config.num_labels


def _section_for(config: PretrainedConfig, fields: Json) -> Json:
    """The model may be one part of the checkpoint, as CLIP's text model is."""
    matches = (s for s in _sections(fields) if s.get("model_type") == config.model_type)
    return next(matches, None) or fields.get(config.base_config_key) or fields


def _sections(fields: Json) -> list[Json]:
    """A config and all the dicts that are nested in it."""
    inner = (value for value in fields.values() if isinstance(value, dict))
    return [fields, *(section for value in inner for section in _sections(value))]


def _as_built(model: PreTrainedModel, folder: Path) -> Json:
    """The folder's config as a model of this class holds it. Some classes set fields of it."""
    config = type(model.config).from_pretrained(folder)
    with contextlib.suppress(Exception):  # the class may need a field that the user passed
        config = empty_model(type(model), config).config
    return config.to_dict()


def _write(file: Path, fields: Json) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
