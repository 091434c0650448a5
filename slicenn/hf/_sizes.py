"""The config fields that count a model's tokens, and the tensors whose shapes follow them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from slicenn._core.cells import Shape

# Fields whose name speaks of a vocabulary, but which count something other than tokens of text.
_OTHER_COUNTS = ("type_vocab", "ngram_vocab", "entity_vocab")
_OTHER_NAMES = ("n_words", "n_token")


def configs(config: Any) -> Iterator[Any]:
    """A config and all that are nested in it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PretrainedConfig):
            yield from configs(value)


def sizes(holders: Iterable[Any]) -> list[tuple[Any, str, int]]:
    """Each attribute of these configs or modules that is the size of some vocabulary."""
    return [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) is int
        and ("vocab_size" in name or name in _OTHER_NAMES)
        and not any(other in name for other in _OTHER_COUNTS)
    ]


def set_sizes(holders: Iterable[Any], changes: Mapping[int, int]) -> None:
    for holder, name, value in sizes(holders):
        if value in changes:
            setattr(holder, name, changes[value])


def shapes_with(model: nn.Module, changes: Mapping[int, int]) -> dict[str, Shape]:
    """The tensors' shapes in an empty model of that class with other vocabulary sizes.

    There are none if a config alone does not build the class.
    """
    config = copy.deepcopy(model.config)
    set_sizes(configs(config), changes)
    build: Any = type(model)
    try:
        with torch.device("meta"), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has had them once
            empty = build(config)
    except Exception:  # whatever a class raises that needs more, or checks its sizes
        return {}
    tensors = [
        *empty.named_parameters(remove_duplicate=False),
        *empty.named_buffers(remove_duplicate=False),
    ]
    return {path: tuple(tensor.shape) for path, tensor in tensors}
