"""The weights of an mlx-lm model that token ids index, and what records the vocabulary's size."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.nn as nn

from slicenn._core.errors import SliceError, listing
from slicenn._core.loading import Held, Load
from slicenn._core.tokens import length
from slicenn.mlx._held import held
from slicenn.mlx._roles import EMBEDDINGS, LINEARS
from slicenn.mlx._targets import Survey
from slicenn.mlx._weights import Weight, modules

# mlx-lm's models have no accessor for these layers, but keep to a few names. The likeliest lead.
_EMBEDDINGS = (
    "embed_tokens",
    "wte",
    "word_embeddings",
    "tok_embeddings",
    "token_embeddings",
    "embed_in",
    "embeddings",
    "embedding",
    "embed",
    "embed_tokens_per_layer",
)
_HEADS = ("lm_head", "embed_out", "output", "head", "ff_out")


class Vocabulary:
    """A model's tables: its token embeddings, and its head with the bias, unless that is tied."""

    def __init__(self, model: nn.Module) -> None:
        self.survey, self._modules = Survey(model), dict(modules(model))
        # What lies in a numbered block is no table, whatever its name and size.
        outer = [
            weight
            for weight in self.survey.weights
            if weight.name == "weight" and not any(map(str.isdigit, weight.path.split(".")))
        ]
        embeddings = [
            weight
            for name in _EMBEDDINGS
            for weight in outer
            if isinstance(weight.module, EMBEDDINGS) and self._layer_name(weight) == name
        ]
        if not embeddings:
            raise SliceError(
                f"a {type(model).__name__} has no embedding under one of mlx-lm's names "
                f"({listing(_EMBEDDINGS)}). Use grow() or split() on the embedding and the head."
            )
        self.size = embeddings[0].partition.shape[0]
        heads = self._heads([weight for weight in outer if _is_matrix(weight)])
        roles = {weight: () for weight in embeddings if weight.partition.shape[0] == self.size}
        parts: dict[Weight, tuple[str, ...]] = {**roles, embeddings[0]: ("embedding", "head")}
        for head in heads:
            parts[embeddings[0]], parts[head] = ("embedding",), ("head",)
            parts |= dict.fromkeys(self.survey.biases(head), ("bias",))
        self._tables = {
            weight.path: dataclasses.replace(held(weight), roles=part, token_axis=0)
            for weight, part in parts.items()
        }

    @property
    def tables(self) -> list[Held[Weight]]:
        """The input embedding comes first."""
        return list(self._tables.values())

    def describe(self, weight: Weight) -> Held[Weight]:
        return self._tables.get(weight.path) or held(weight)

    def check_length(self, loads: Sequence[Load]) -> None:
        adapted = [table.paths[0] for table in self.tables if self._has_adapter(table.value)]
        if adapted and self._length(loads) != self.size:
            raise SliceError(
                f"{adapted[0]}: it has a LoRA adapter, which cannot grow with it. Add the tokens "
                "before calling linear_to_lora_layers()."
            )

    def follow(self, loads: Sequence[Load]) -> None:
        """Once the tables have grown, bring along what else records the vocabulary's size."""
        new = self._length(loads)
        for settings in (s for module in self._modules.values() for s in _settings(module)):
            for name, value in settings.items():
                if "vocab_size" in str(name) and type(value) is int and value == self.size:
                    settings[name] = new

    def _length(self, loads: Sequence[Load]) -> int:
        return max(length(load) for load in loads if load.held.token_axis is not None)

    def _has_adapter(self, weight: Weight) -> bool:
        return "lora_a" in self._modules.get(weight.places[0].module_path.rpartition(".")[0], ())

    def _layer_name(self, weight: Weight) -> str:
        """The name of the weight's layer, or of the adapter that has taken its place."""
        names = weight.places[0].module_path.split(".")
        return names[-2] if self._has_adapter(weight) and len(names) > 1 else names[-1]

    def _heads(self, matrices: list[Weight]) -> list[Weight]:
        named = [w for w in matrices if self._layer_name(w) in _HEADS or "lm_head." in w.path]
        fitting = [w for w in named or matrices if w.partition.shape[0] == self.size]
        if bool(named) != bool(fitting):
            odd = (named or fitting)[0]
            raise SliceError(
                f"{odd.path}: cannot tell whether this is the head for the {self.size} tokens. "
                "Use grow() or split() on the embedding and the head."
            )
        return fitting


def _is_matrix(weight: Weight) -> bool:
    """A linear layer's weight, or that of a head of the model's own making."""
    if isinstance(weight.module, LINEARS + EMBEDDINGS):
        return isinstance(weight.module, LINEARS)
    return len(held(weight).shape) == 2


def _settings(holder: Any) -> Iterator[dict[Any, Any]]:
    """A module's plain attributes, and those of its `args`, with the configs nested in them."""
    if isinstance(holder, nn.Module) or dataclasses.is_dataclass(holder):
        holder = vars(holder)
    if isinstance(holder, dict):
        yield holder
        for name, value in list(holder.items()):
            if not str(name).startswith("_"):
                yield from _settings(value)
