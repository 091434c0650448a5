"""The configs of transformers' and diffusers' models: their sizes, and empty models from them."""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from slicenn._core.model.classes import plain_class
from slicenn.torch._compat.libraries import ancestor

if TYPE_CHECKING:
    from transformers import BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

Field = tuple[str, ...]  # the attribute names from a config, through nested ones, to one size
Sizes = Mapping[Field, int]


class Config(ABC):
    """The config of one model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.cls: type[PreTrainedModel] = plain_class(type(model))

    @abstractmethod
    def sizes(self) -> Sizes:
        """Every field of the config that holds an integer."""

    @abstractmethod
    def set(self, sizes: Sizes) -> None: ...

    @abstractmethod
    def _build(self, sizes: Sizes) -> nn.Module: ...

    def empty_model(self, sizes: Sizes) -> nn.Module | None:
        """The model that the config gives with these sizes, on `meta`. None if that fails."""
        try:
            with torch.device("meta"), torch.random.fork_rng([]), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the user has had them once
                return self._build(sizes)
        except Exception:  # whatever a class raises that needs more, or checks its sizes
            return None


class _Transformers(Config):
    def sizes(self) -> Sizes:
        sizes: dict[Field, int] = {}
        for keys, config in nested(self.model.config):
            sizes |= {(*keys, name): v for name, v in vars(config).items() if type(v) is int}
            if getattr(config, "id2label", None):
                sizes[(*keys, "num_labels")] = len(config.id2label)
        return sizes

    def set(self, sizes: Sizes) -> None:
        """Set the sizes, also in the copies of the config that inner models may hold."""
        by_keys, before = dict(nested(self.model.config)), self.sizes()
        held = [vars(module).get("config") for module in self.model.modules()]
        for field, size in sizes.items():
            config, name = by_keys[field[:-1]], field[-1]
            alike = (c for c in held if type(c) is type(config))
            copies = [c for c in alike if getattr(c, name, None) == before[field]]
            for target in {id(c): c for c in (config, *copies)}.values():
                _set(target, name, size)

    def _build(self, sizes: Sizes) -> nn.Module:
        config = copy.deepcopy(self.model.config)
        by_keys = dict(nested(config))
        for field, size in sizes.items():
            _set(by_keys[field[:-1]], field[-1], size)
        for inner in by_keys.values():  # `save_pretrained` leaves the dtype's name in its place
            if isinstance(getattr(inner, "dtype", None), str):
                inner.dtype = getattr(torch, inner.dtype)
        return self.cls(config)


def nested(config: PretrainedConfig, keys: Field = ()) -> Iterator[tuple[Field, PretrainedConfig]]:
    """A transformers config and all that are nested in it."""
    yield keys, config
    for name, value in vars(config).items():
        if type(value).__name__.endswith("Config") and hasattr(value, "sub_configs"):
            yield from nested(value, (*keys, name))


def _set(config: PretrainedConfig, name: str, size: int) -> None:
    if name != "num_labels":
        setattr(config, name, size)
        return
    # Setting `num_labels` would drop the labels' names.
    config.id2label = {i: config.id2label.get(i, f"LABEL_{i}") for i in range(size)}
    config.label2id = {label: i for i, label in config.id2label.items()}


class _Diffusers(Config):
    def sizes(self) -> Sizes:
        return {(name,): value for name, value in self.model.config.items() if type(value) is int}

    def set(self, sizes: Sizes) -> None:
        self.model.register_to_config(**self._changes(sizes))

    def _build(self, sizes: Sizes) -> nn.Module:
        return self.cls.from_config({**self.model.config, **self._changes(sizes)})

    def _changes(self, sizes: Sizes) -> dict[str, object]:
        """The fields to set. A config ignores any that it lists as having their defaults."""
        changes = {name: size for (name,), size in sizes.items()}
        defaults = self.model.config.get("_use_default_values", ())
        return {**changes, "_use_default_values": [n for n in defaults if n not in changes]}


def config_of(module: nn.Module) -> Config | None:
    if ancestor(type(module), "transformers", "PreTrainedModel"):
        return _Transformers(module)
    return _Diffusers(module) if ancestor(type(module), "diffusers", "ConfigMixin") else None


def forget_quantization(module: PreTrainedModel) -> None:
    """Have a model that holds only floats now save and load as such."""
    quantizer = vars(module).get("hf_quantizer")
    if hasattr(quantizer, "remove_quantization_config"):
        quantizer.remove_quantization_config(module)
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            vars(module).pop(flag, None)


def note_floats(module: PreTrainedModel, paths: Iterable[str]) -> None:
    """Have a model that bitsandbytes still quantizes elsewhere load these layers as floats."""
    quantizer = vars(module).get("hf_quantizer")
    if quantizer is None or not isinstance(config_of(module), _Transformers):
        return
    # Other models may share this config.
    packing: BitsAndBytesConfig = copy.copy(getattr(module.config, "quantization_config", None))
    if hasattr(packing, "llm_int8_skip_modules"):
        # A list replaces the default one, which the quantizer has worked out.
        skipped = {*quantizer.modules_to_not_convert, *(packing.llm_int8_skip_modules or ())}
        packing.llm_int8_skip_modules = sorted(skipped.union(paths))
        module.config.quantization_config = packing
