"""Finding the weights of a transformers model that token ids index."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from slicenn._core import architectures
from slicenn._core.elements import Indices
from slicenn._core.errors import SliceError, about, suggest
from slicenn._core.model.edits import WeightInfo
from slicenn._core.model.weight import Owner
from slicenn._core.selector import join
from slicenn._core.tables.token_plan import ORIGINAL
from slicenn._core.tables.untrained import Floats, ReadRows
from slicenn._core.tables.vocabulary import Vocabulary as BaseVocabulary
from slicenn._core.tokenizer.additions import Additions
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn.hf._model import token_ids, vocab_sizes
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import Weight, modules
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.configs import nested

if TYPE_CHECKING:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

# An empty model with this many more tokens shows what grows with them. No padding hides so many.
_PROBE_TOKENS = 1024


class Vocabulary(BaseVocabulary[Weight]):
    """A model's tables: input embeddings, output head and that head's bias, each tied set once.

    If encoder and decoder have a vocabulary each, it is the one nearer to the tokenizer in size.

    Attributes:
        models: The transformers models in the model. `base` is the outermost.
        configs: Their configs, and all that are nested in those.
        with_adapter: The paths of the tables that have a LoRA.
        not_resizable: The paths of tensors that depend on the vocabulary's size, but are no tables.
    """

    editor: Editor

    def __init__(self, model: nn.Module, tokenizer: Tokenizer | None = None) -> None:
        self.editor = Editor(model)
        self.models = [m for _, m in modules(model) if isinstance(m, PreTrainedModel)]
        if not self.models:
            raise SliceError(
                f"expected a transformers model, not a {type(model).__name__}. For other models, "
                "use grow() or split() on the embedding and the head."
            )
        self.base: PreTrainedModel = self.models[0]
        self.configs = [config for model in self.models for _, config in nested(model.config)]
        self.with_adapter: list[str] = []
        self._weight_at, self._tables = self.editor.index.at, {}
        self._layers: dict[Weight, nn.Module] = {}

        embedding, head = self._embedding_and_head(tokenizer)
        row_count = self._add_layer(embedding, "embedding")
        if head is not None:
            self._add_head(head)
        for other in map(_input_embedding, self.models):
            if other is not None and _row_count(other) == row_count:
                self._add_layer(other, None)
        self.size = min(min(table.row_count, self.config_size(table)) for table in self.tables)
        self.not_resizable = self._add_other_tables()
        for inner in self.models:
            if (layer := getattr(inner, architectures.PER_LAYER_EMBEDDING, None)) is not None:
                self._add_layer(layer, None)
        self.fixed_tables = [table for table in self.tables if table.row_count < self.size]

    def layer_path(self, table: WeightInfo[Weight]) -> str:
        """The path, within the transformers model, of the layer by which the table was found."""
        return next(p for p, module in modules(self.base) if module is self._layers[table.weight])

    def owner_paths(self, table: WeightInfo[Weight]) -> list[str]:
        """The paths, within the transformers model, of every layer that is tied to the table."""
        owners = {owner.module for owner in table.weight.owners}
        return [path for path, module in modules(self.base) if module in owners]

    def table_at(self, path: str) -> WeightInfo[Weight]:
        """The table of the layer at that path within the transformers model."""
        layers = dict(modules(self.base))
        weight = self._weight_at(layers[path], "weight") if path in layers else None
        if weight is None or weight not in self._layers:
            raise SliceError(
                f"{path}: it is no embedding or head of this model. Use the one that was trained. "
                f"{suggest(path, map(self.layer_path, map(self.describe, self._layers)))}"
            )
        return self.describe(weight)

    def config_size(self, table: WeightInfo[Weight]) -> int:
        return vocab_sizes.config_size(self.configs, table.row_count)

    def check_growth(self, size: int) -> None:
        if self.with_adapter:
            raise SliceError(
                f"{self.with_adapter[0]}: it has a PEFT adapter, which cannot grow with it. Add "
                "the tokens before calling get_peft_model()."
            )
        if self.not_resizable:
            raise SliceError(
                f"{self.not_resizable[0]}: its size depends on the vocabulary's, but it is no "
                "table of token rows, so it cannot follow. Enlarge the model yourself, then use "
                "split_tokens()."
            )
        for weight, layer in self._layers.items():
            if getattr(layer, architectures.EXTRA_TABLE_SIZE, 0):
                raise SliceError(
                    f"{weight.path}: the model keeps its last tokens in a second table, and new "
                    "ids would fall into it. Train existing tokens with split_tokens()."
                )

    def length_for(self, table: WeightInfo[Weight], size: int) -> int:
        changes = self._size_changes(size)
        if self.config_size(table) == table.row_count:
            return changes[table.row_count]
        shapes = vocab_sizes.shapes_with(self.base, changes)
        paths = (join(path, table.weight.owners[0].name) for path in self.owner_paths(table))
        return next(filter(None, map(shapes.get, paths)), table.shape)[table.token_axis or 0]

    def update_sizes(self, size: int) -> None:
        changes, holders = self._size_changes(size), [*self.configs, *self.base.modules()]
        for holder, name, old in vocab_sizes.size_fields(holders):
            setattr(holder, name, changes.get(old, old))
        vocab_sizes.grow_buffers(self.base, self.size, size)
        embedding = self.tables[0]
        if (tail := embedding.weight.partition.elements.get(f"tail{size}")) is not None:
            settings = [getattr(model, "generation_config", None) for model in self.models]
            moved = range(embedding.row_count - tail.shape[0], embedding.row_count)
            token_ids.move_ids([*holders, *filter(None, settings)], moved, size - moved.start)

    def id_warnings(self, tokenizer: Tokenizer, additions: Additions) -> list[str]:
        tail = range(self.size, self.tables[0].row_count)  # `update_sizes` moves these ids
        reserved = token_ids.reserved_id_warnings(self.configs, additions, tail)
        return reserved + token_ids.misreading_warnings(self.models, tokenizer, additions)

    def update_id_settings(self, tokenizer: Tokenizer, additions: Additions) -> None:
        token_ids.update_id_settings(self.models, tokenizer, additions)

    def row_reader(self, table: WeightInfo[Weight]) -> ReadRows:
        weight, (module, attribute, _) = table.weight, table.weight.owners[0]
        with about(weight.path):
            weight.check_has_values()
        needs_copy = weight.packed or weight.is_sharded or is_partitioned(weight.first_leaf)
        if needs_copy or table.token_axis or (weight.split and weight.split.cut_axis != 0):
            values = self.editor.values(weight).movedim(table.token_axis or 0, 0)
        else:  # indexing reads the leaves where they lie
            values = getattr(module, attribute)

        @torch.no_grad()
        def read(ids: Indices) -> Floats:
            rows = values[torch.tensor(ids, dtype=torch.int64, device=values.device)]
            return rows.to("cpu", torch.promote_types(rows.dtype, torch.float32)).numpy()

        return read

    def as_array(self, values: object) -> Tensor:
        return torch.as_tensor(values).detach().to("cpu", copy=True)

    def _size_changes(self, size: int) -> dict[int, int]:
        """Each vocabulary size in the config, mapped to the one that gives tables `size` rows."""
        changes: dict[int, int] = {}
        for table in (table for table in self.tables if table not in self.fixed_tables):
            old = self.config_size(table)
            changes[old] = max(changes.get(old, old), size + max(old - table.row_count, 0))
        return changes

    def _embedding_and_head(
        self, tokenizer: Tokenizer | None
    ) -> tuple[nn.Module, nn.Module | None]:
        """The input embedding, and the head if it has the same vocabulary."""
        embedding, head = _input_embedding(self.base), self.base.get_output_embeddings()
        if embedding is None:
            size = getattr(self.base.config.get_text_config(), "vocab_size", None)
            layers = [m for m in self.base.modules() if isinstance(m, nn.Embedding)]
            fitting = [layer for layer in layers if layer.num_embeddings == size]
            if len({self._weight_at(layer, "weight") for layer in fitting}) != 1:
                raise SliceError(
                    f"a {type(self.base).__name__} has no one table of token embeddings. Pass "
                    "its text model, if it has one. For codes of sounds or images, use grow()."
                )
            embedding = fitting[0]
        inputs, outputs = _row_count(embedding), _row_count(head)
        sizes = {size for _, _, size in vocab_sizes.size_fields(self.configs) if size}
        if inputs == outputs or not {inputs, outputs} <= sizes:
            return embedding, head
        # The config has a size for each, so there may be two vocabularies.
        if not self.base.config.is_encoder_decoder:
            return embedding, head if 2 * outputs > inputs else None  # else it predicts sounds
        is_known = tokenizer is not None and hasattr(tokenizer, "added_tokens_decoder")
        tokens = len(tokenizer) if is_known else inputs  # type: ignore[arg-type]
        decoder = _input_embedding(self.base.get_decoder())
        if (
            abs(outputs - tokens) < abs(inputs - tokens)
            and decoder
            and _row_count(decoder) == outputs
        ):
            return decoder, head
        return embedding, None

    def _add_layer(self, layer: nn.Module, role: str | None) -> int:
        """Add a layer's weight as a table, and a head's bias. Returns its number of rows."""
        if ancestor(type(layer), "peft", "ModulesToSaveWrapper"):
            wrapper: ModulesToSaveWrapper = layer
            copies = wrapper.modules_to_save
            active = [copies[name] for name in wrapper.active_adapters if name in copies][:1]
            row_counts = [self._add_layer(copy, role) for copy in active]
            unused_role = ORIGINAL + role if role and active else role
            for other in (wrapper.original_module, *copies.values()):
                if other not in active:
                    row_counts.append(self._add_layer(other, unused_role))
            return row_counts[0]
        plain = _unwrapped(layer)
        weight = self._weight_at(plain, "weight")
        axis = None if weight is None else weight.out_axis(Owner(plain, "weight", ""))
        axis = 0 if ancestor(type(plain), "transformers", "QuantEmbedding") else axis
        if weight is None or axis is None:
            paths = {module: path for path, module in modules(self.editor.index.model)}
            raise SliceError(
                f"{paths.get(layer, '')}: a {type(layer).__name__} is not a plain embedding or "
                "linear layer. Keep it out of quantization, and of PEFT's trainable tokens."
            )
        self._layers.setdefault(weight, plain)
        if plain is not layer:
            self.with_adapter.append(weight.path)
        self._add(weight, axis, role)
        if role and role.endswith("head") and (bias := self._weight_at(plain, "bias")) is not None:
            self._add(bias, 0, role.replace("head", "bias"))
        return weight.shape[axis]

    def _add_head(self, head: nn.Module) -> None:
        """Add the head, and the bias that a masked language model keeps in the module around it."""
        row_count = self._add_layer(head, "head")
        for parent in self.base.modules():
            if head in parent.children() and not isinstance(parent, PreTrainedModel):
                bias = self._weight_at(parent, "bias")
                if bias is not None and bias.shape == (row_count,):
                    self._add(
                        bias, 0, None if self._weight_at(_unwrapped(head), "bias") else "bias"
                    )

    def _add_other_tables(self) -> list[str]:
        """Add the other weights with an entry for each token. Returns those that cannot grow."""
        buffers = {found[:2] for found in vocab_sizes.per_token_buffers(self.base, self.size)}
        others: dict[str, tuple[Weight | None, tuple[int, ...]]] = {}
        for path, module in modules(self.base):
            for name, tensor in vocab_sizes.named_tensors(module):
                attribute = name.partition(":")[0]
                weight = self._weight_at(module, attribute)
                if weight not in self._tables and (module, name) not in buffers:
                    shape = tuple(tensor.shape) if weight is None else weight.shape
                    others[join(path, attribute)] = (weight, shape)
        near = range(self.size, max(table.row_count for table in self.tables) + _PROBE_TOKENS)
        if not any(length in near for _, shape in others.values() for length in shape):
            return []
        # The sizes may agree by chance. An empty model with a larger vocabulary tells.
        changes = {size: size + _PROBE_TOKENS for size in map(self.config_size, self.tables)}
        larger, not_resizable = vocab_sizes.shapes_with(self.base, changes), []
        for path, (weight, shape) in others.items():
            growth = [new - old for new, old in zip(larger.get(path, shape), shape, strict=False)]
            if weight is not None and [more for more in growth if more] == [_PROBE_TOKENS]:
                self._add(weight, growth.index(_PROBE_TOKENS), None)
            elif any(growth):
                not_resizable.append(path)
        return not_resizable

    def _add(self, weight: Weight, axis: int, role: str | None) -> None:
        table = self.describe(weight)
        roles = table.roles if role is None else (*table.roles, role)
        self._tables[weight] = dataclasses.replace(table, roles=roles, token_axis=axis)


def vocabulary_or_none(model: nn.Module) -> Vocabulary | None:
    """The model's token tables, or None if the token verbs do not take this model."""
    try:
        return Vocabulary(model)
    except SliceError:
        return None


def _row_count(layer: nn.Module | None) -> int:
    """How many tokens an embedding or a head has rows for; 0 if it does not say."""
    plain = None if layer is None else _unwrapped(layer)
    return getattr(plain, "num_embeddings", 0) or getattr(plain, "out_features", 0)


def _input_embedding(model: PreTrainedModel) -> nn.Module | None:
    try:
        layer = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return layer if hasattr(layer, "weight") and not isinstance(layer, nn.Conv2d) else None


def _unwrapped(layer: nn.Module) -> nn.Module:
    """The original layer inside PEFT's wrappers for a trainable copy and for a LoRA."""
    if ancestor(type(layer), "peft", "ModulesToSaveWrapper"):
        layer = layer.get_submodule("original_module")
    is_lora = ancestor(type(layer), "peft", "BaseTunerLayer") is not None
    if not is_lora or ancestor(type(layer), "peft", "TrainableTokensLayer"):
        return layer
    adapted: BaseTunerLayer = layer
    return adapted.get_base_layer()
