"""The weights of an mlx-lm model that token ids index, and what records the vocabulary's size."""

from __future__ import annotations

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.architectures import HASHES_IDS, MLX_EMBEDDINGS, MLX_HEADS, PER_LAYER_EMBEDDING
from slicenn._core.elements import Indices
from slicenn._core.errors import SliceError, listing
from slicenn._core.model.edits import WeightInfo, describe
from slicenn._core.model.weight import Values
from slicenn._core.tables.untrained import Floats, ReadRows
from slicenn._core.tables.vocabulary import Vocabulary as BaseVocabulary
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._module.weights import EMBEDDINGS, LINEARS, Weight
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._surgery.sizes import set_vocabulary_size, settings_of
from slicenn.mlx._surgery.weight_editor import Editor


class Vocabulary(BaseVocabulary[Weight]):
    """A model's tables: its token embeddings, and its head with the bias, unless that is tied."""

    editor: Editor

    def __init__(self, model: nn.Module) -> None:
        self.editor = Editor(model)
        self._modules = self.editor.index.modules()
        # What lies in a numbered block is no table, whatever its name and size.
        outer = [
            weight
            for weight in self.editor.index.weights
            if weight.name == "weight" and not any(map(str.isdigit, weight.path.split(".")))
        ]
        embeddings = [
            weight
            for name in MLX_EMBEDDINGS
            for weight in outer
            if isinstance(weight.module, EMBEDDINGS) and self._layer_name(weight) == name
        ]
        if not embeddings:
            raise SliceError(
                f"a {type(model).__name__} has no embedding under one of mlx-lm's names "
                f"({listing(MLX_EMBEDDINGS)}). Use grow() or split() on the embedding and the head."
            )
        self.size = embeddings[0].partition.shape[0]
        heads = self._heads([weight for weight in outer if _is_matrix(weight)])
        roles: dict[Weight, tuple[str, ...]] = dict.fromkeys(
            filter(self._is_by_token, embeddings), ()
        )
        roles[embeddings[0]] = ("embedding",) if heads else ("embedding", "head")
        for head in heads:
            roles |= {head: ("head",)} | {b: ("bias",) for _, b in self.editor.index.biases(head)}
        self._tables = {w: replace(describe(w), roles=roles[w], token_axis=0) for w in roles}
        self.fixed_tables = [table for table in self.tables if table.shape[0] < self.size]

    def check_growth(self, size: int) -> None:
        adapted = [table.paths[0] for table in self.tables if self._has_adapter(table.weight)]
        if adapted:
            raise SliceError(
                f"{adapted[0]}: it has a LoRA adapter, which cannot grow with it. Add the tokens "
                "before calling linear_to_lora_layers()."
            )
        if any(HASHES_IDS in s for module in self._modules.values() for s in settings_of(module)):
            raise SliceError(
                "the model hashes ids by the vocabulary's size, so growing it would change what "
                "old tokens compute. Train existing tokens with split_tokens()."
            )

    def update_sizes(self, size: int) -> None:
        for module in self._modules.values():
            for settings in settings_of(module):
                self.editor.rollback.keep(settings)
        set_vocabulary_size(self._modules.values(), self.size, size)

    def row_reader(self, table: WeightInfo[Weight]) -> ReadRows:
        def read(ids: Indices) -> Floats:
            parts, index = table.weight.values, mx.array(ids)
            rows = lookup(index, parts) if len(table.shape) == 2 else assemble(parts)[index]
            return np.array(rows.astype(mx.float32))

        return read

    def as_array(self, values: Values) -> mx.array:
        return mx.array(values)

    def _is_by_token(self, weight: Weight) -> bool:
        """Whether token ids index an embedding. Gemma's per-layer one may be shorter."""
        per_layer = self._layer_name(weight) == PER_LAYER_EMBEDDING
        return per_layer or weight.partition.shape[0] == self.size

    def _has_adapter(self, weight: Weight) -> bool:
        return "lora_a" in self._modules.get(weight.owners[0].module_path.rpartition(".")[0], ())

    def _layer_name(self, weight: Weight) -> str:
        """The name of the weight's layer, or of the adapter that has taken its place."""
        names = weight.owners[0].module_path.split(".")
        return names[-2] if self._has_adapter(weight) and len(names) > 1 else names[-1]

    def _heads(self, matrices: list[Weight]) -> list[Weight]:
        named = [w for w in matrices if self._layer_name(w) in MLX_HEADS or "lm_head." in w.path]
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
    return len(weight.shape) == 2
