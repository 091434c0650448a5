"""Updating a model's `vocab_size` settings when its embedding matrices change length."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import mlx.nn as nn

from slicenn._core.architectures import is_vocab_size_field
from slicenn._core.elements import Shape
from slicenn.mlx._module.weights import EMBEDDINGS, ModelIndex, Weight

Settings = dict[object, object]  # the attributes of a module or config, or a dict among them


def follow(
    model: nn.Module, before: Mapping[Weight, Shape], keep: Callable[[Settings], None]
) -> None:
    """Update `vocab_size` settings after the weights in `before` have changed from those shapes.

    A setting changes only once no embedding has the old length. `keep` is given each dict first.
    """
    tables = (weight for weight in before if isinstance(weight.module, EMBEDDINGS))
    lengths = {before[w][0]: w.shape[0] for w in tables if before[w][0] != w.shape[0]}
    if lengths and any(_vocabulary_sizes([model])):
        index = ModelIndex(model)
        for settings, _ in _vocabulary_sizes(index.modules().values()):
            keep(settings)
        in_use = {w.shape[0] for w in index.weights if isinstance(w.module, EMBEDDINGS)}
        for old in lengths.keys() - in_use:
            set_vocabulary_size(index.modules().values(), old, lengths[old])


def set_vocabulary_size(modules: Iterable[nn.Module], old: int, new: int) -> None:
    """Set each `vocab_size` of these modules and their configs that is `old` to `new`."""
    for settings, name in _vocabulary_sizes(modules):
        if settings[name] == old:
            settings[name] = new


def _vocabulary_sizes(modules: Iterable[nn.Module]) -> Iterator[tuple[Settings, object]]:
    """Each setting that is the size of a vocabulary, with the dict that holds it."""
    for settings in (attributes for module in modules for attributes in settings_of(module)):
        for name, value in list(settings.items()):
            if type(value) is int and is_vocab_size_field(str(name)):
                yield settings, name


def settings_of(holder: object) -> Iterator[Settings]:
    """A module's plain attributes, and those of its `args`, with the configs nested in them."""
    if isinstance(holder, nn.Module) or dataclasses.is_dataclass(holder):
        holder = vars(holder)
    if isinstance(holder, dict):
        yield holder
        for name, value in list(holder.items()):
            if not str(name).startswith("_"):
                yield from settings_of(value)
