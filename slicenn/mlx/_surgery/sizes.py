"""Keeping a model's record of its vocabulary true when its tables change length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import mlx.nn as nn

from slicenn._core.elements import Shape
from slicenn.mlx._module.kinds import EMBEDDINGS
from slicenn.mlx._module.weights import ModelIndex, Weight


def follow(model: nn.Module, before: Mapping[Weight, Shape]) -> None:
    """These weights had those shapes. A size follows once no embedding has the old one."""
    tables = (weight for weight in before if isinstance(weight.module, EMBEDDINGS))
    lengths = {before[w][0]: w.shape[0] for w in tables if before[w][0] != w.shape[0]}
    if lengths and any(_vocabulary_sizes([model])):
        index = ModelIndex(model)
        left = {w.shape[0] for w in index.weights if isinstance(w.module, EMBEDDINGS)}
        for old in lengths.keys() - left:
            set_vocabulary_size(index.modules().values(), old, lengths[old])


def set_vocabulary_size(modules: Iterable[nn.Module], old: int, new: int) -> None:
    for settings, name in _vocabulary_sizes(modules):
        if settings[name] == old:
            settings[name] = new


def _vocabulary_sizes(modules: Iterable[nn.Module]) -> Iterator[tuple[dict[Any, Any], Any]]:
    for settings in (found for module in modules for found in settings_of(module)):
        names = (k for k, v in list(settings.items()) if "vocab_size" in str(k) and type(v) is int)
        yield from ((settings, name) for name in names)


def settings_of(holder: object) -> Iterator[dict[Any, Any]]:
    """A module's plain attributes, and those of its `args`, with the configs nested in them."""
    if isinstance(holder, nn.Module) or dataclasses.is_dataclass(holder):
        holder = vars(holder)
    if isinstance(holder, dict):
        yield holder
        for name, value in list(holder.items()):
            if not str(name).startswith("_"):
                yield from settings_of(value)
