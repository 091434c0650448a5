"""The weights of a transformers model that token ids index, and the sizes that follow them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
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
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn.hf._model import config_fields
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import Weight, modules, set_resized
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
    """

    editor: Editor

    def __init__(self, model: nn.Module, tokenizer: Tokenizer | None = None) -> None:
        self.editor = Editor(model)
        self._models = [m for _, m in modules(model) if isinstance(m, PreTrainedModel)]
        if not self._models:
            raise SliceError(
                f"expected a transformers model, not a {type(model).__name__}. For other models, "
                "use grow() or split() on the embedding and the head."
            )
        self.base: PreTrainedModel = self._models[0]
        self._at, self._tables = self.editor.index.at, {}
        self._layers: dict[Weight, nn.Module] = {}
        self._with_adapter: list[str] = []
        self._configs = [c for model in self._models for _, c in nested(model.config)]
        self._config_sizes = {value for _, _, value in config_fields.sizes(self._configs)}
        embedding, head = self._embedding_and_head(tokenizer)
        length = self._add_layer(embedding, "embedding")
        self._add_head(head)
        for other in map(_input_embedding, self._models):
            if other is not None and _rows_of(other) == length:
                self._add_layer(other, None)
        self.size = min(
            min(table.row_count, self._config_size_for(table.row_count)) for table in self.tables
        )
        self._cannot_grow = self._add_other_tables()
        self.fixed_tables = self._add_per_layer()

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
        weight = self._at(layers[path], "weight") if path in layers else None
        if weight is None or weight not in self._layers:
            raise SliceError(
                f"{path}: it is no embedding or head of this model. Use the one that was trained. "
                f"{suggest(path, map(self.layer_path, map(self.describe, self._layers)))}"
            )
        return self.describe(weight)

    def check_growth(self, size: int) -> None:
        if self._with_adapter:
            raise SliceError(
                f"{self._with_adapter[0]}: it has a PEFT adapter, which cannot grow with it. Add "
                "the tokens before calling get_peft_model()."
            )
        if self._cannot_grow:
            raise SliceError(
                f"{self._cannot_grow[0]}: its size depends on the vocabulary's, but it is no table "
                "of token rows, so it cannot follow. Enlarge the model yourself, then use "
                "split_tokens()."
            )
        for weight, layer in self._layers.items():
            if getattr(layer, architectures.EXTRA_TABLE_SIZE, 0):
                raise SliceError(
                    f"{weight.path}: the model keeps its last tokens in a second table, and new "
                    "ids would fall into it. Train existing tokens with split_tokens()."
                )

    def length_for(self, table: WeightInfo[Weight], size: int) -> int:
        if table.row_count in self._config_sizes:
            return self._size_changes(size).get(table.row_count, size)
        shapes = config_fields.shapes_with(self.base, self._size_changes(size))
        found = (shapes[path] for path in self._stock_paths(table.weight) if path in shapes)
        return next(found, table.shape)[table.token_axis or 0]

    def update_sizes(self, size: int) -> None:
        changes, longest = self._size_changes(size), self.tables[0].row_count
        for module, name, axis in self._per_token_buffers():
            set_resized(module, name, _lengthened(getattr(module, name), name, axis, size))
        holders = [*self._configs, *self.base.modules()]
        config_fields.set_sizes(holders, changes)
        embedding = self.tables[0].weight
        tail = embedding.partition.elements.get(f"tail{size}")
        if tail is not None:
            settings = [getattr(model, "generation_config", None) for model in self._models]
            moved = range(longest - tail.shape[0], longest)
            config_fields.move_ids([*holders, *filter(None, settings)], moved, size - moved.start)

    def id_warnings(self, tokenizer: Tokenizer, additions: Additions) -> list[str]:
        moving = range(self.size, self.tables[0].row_count)  # see `update_sizes`
        named = config_fields.reserved_id_warnings(self._configs, additions, moving)
        return named + config_fields.misreading_warnings(self._models, tokenizer, additions)

    def update_id_settings(self, tokenizer: Tokenizer, additions: Additions) -> None:
        config_fields.update_id_settings(self._models, tokenizer, additions)

    def set_token_ids(self, config: Json, generation_config: Json) -> None:
        """Set fields such as `eos_token_id`, as a folder has them, on the model."""
        self.base.config.update(config)
        if getattr(self.base, "generation_config", None) is not None:
            for name, ids in generation_config.items():
                setattr(self.base.generation_config, name, ids)

    @torch.no_grad()
    def mean_rows(self, table: WeightInfo[Weight], groups: Sequence[Sequence[int]]) -> Tensor:
        (module, attribute, _), axis = table.weight.owners[0], table.token_axis or 0
        is_apart = table.weight.packed or is_partitioned(table.weight.first_leaf)
        weight = (
            self.editor.values(table.weight) if is_apart else getattr(module, attribute).detach()
        )
        ids = torch.tensor([i for group in groups for i in group], device=weight.device)
        rows = weight.index_select(axis, ids).to(torch.promote_types(weight.dtype, torch.float32))
        parts = rows.split(list(map(len, groups)), axis)
        return torch.stack([part.mean(axis) for part in parts], axis)

    def row_reader(self, table: WeightInfo[Weight]) -> ReadRows:
        weight, (module, attribute, _) = table.weight, table.weight.owners[0]
        with about(weight.path):
            weight.check_has_values()
        is_apart = weight.packed or weight.is_sharded or is_partitioned(weight.first_leaf)
        if is_apart or table.token_axis or (weight.split and weight.split.cut_axis != 0):
            values = self.editor.values(weight).movedim(table.token_axis or 0, 0)
        else:  # indexing reads the leaves where they lie
            values = getattr(module, attribute)

        @torch.no_grad()
        def read(ids: Indices) -> Floats:
            rows = values[torch.tensor(ids, dtype=torch.int64, device=values.device)]
            return rows.to("cpu", torch.float32).numpy()

        return read

    def as_array(self, values: object) -> Tensor:
        return torch.as_tensor(values).detach().to("cpu", copy=True)

    def _embedding_and_head(
        self, tokenizer: Tokenizer | None
    ) -> tuple[nn.Module, nn.Module | None]:
        """The input embedding, and the head if it has the same vocabulary."""
        embedding, head = _input_embedding(self.base), self.base.get_output_embeddings()
        if embedding is None:
            size = getattr(self.base.config.get_text_config(), "vocab_size", None)
            layers = [m for m in self.base.modules() if isinstance(m, nn.Embedding)]
            fitting = [layer for layer in layers if layer.num_embeddings == size]
            tied = {self._at(layer, "weight") for layer in fitting}
            embedding = fitting[0] if len(tied) == 1 else None
        if embedding is None:
            raise SliceError(
                f"a {type(self.base).__name__} has no one table of token embeddings. Pass "
                "its text model, if it has one. For codes of sounds or images, use grow()."
            )
        rows, outputs = _rows_of(embedding), _rows_of(head)
        if (
            rows is None
            or outputs is None
            or rows == outputs
            or not {rows, outputs} <= self._config_sizes
        ):
            return embedding, head
        if not self.base.config.is_encoder_decoder:
            return embedding, head if 2 * outputs > rows else None  # else it predicts sounds
        known = (
            len(tokenizer)
            if tokenizer is not None and hasattr(tokenizer, "added_tokens_decoder")
            else rows
        )
        decoder = _input_embedding(self.base.get_decoder())
        if abs(outputs - known) < abs(rows - known) and decoder and _rows_of(decoder) == outputs:
            return decoder, head
        return embedding, None

    def _config_size_for(self, length: int) -> int:
        """The size in the config that a table of that length is built from, as `vocab_size + 8`."""
        main = [
            value for _, name, value in config_fields.sizes(self._configs) if name == "vocab_size"
        ]
        if length in self._config_sizes or not main:
            return length
        return min(main, key=lambda value: abs(value - length))

    def _size_changes(self, size: int) -> dict[int, int]:
        """The values that the config's sizes go from and to, for each table to have `size` rows."""
        changes: dict[int, int] = {}
        for length in {table.row_count for table in self.tables if table not in self.fixed_tables}:
            field = self._config_size_for(length)
            least = field if size > self.size else 0
            changes[field] = max(changes.get(field, least), size + max(field - length, 0))
        return changes

    def _per_token_buffers(self) -> list[tuple[nn.Module, str, int]]:
        """Tensors with an entry for each token and nothing to train, each with its token axis."""
        found = []
        for module in self.base.modules():
            buffers = dict(module.named_buffers(recurse=False))
            for name, tensor in _tensors(module):
                is_bias = module in self._models and "bias" in name  # BART's `final_logits_bias`
                axis = tensor.dim() - 1 if is_bias or not tensor.numel() else 0
                known = not tensor.numel() or (
                    name in buffers and (is_bias or name in architectures.PER_TOKEN_BUFFERS)
                )
                if known and tensor.dim() and tensor.shape[axis] == self.size:
                    found.append((module, name, axis))
        return found

    def _stock_paths(self, weight: Weight) -> list[str]:
        owners = {(owner.module, owner.name) for owner in weight.owners}
        return [
            join(p, name) for p, m in modules(self.base) for owner, name in owners if owner is m
        ]

    def _add_other_tables(self) -> list[str]:
        """Add the other weights with an entry for each token. Returns those that cannot grow."""
        following = {(module, name) for module, name, _ in self._per_token_buffers()}
        others: dict[str, tuple[Weight | None, tuple[int, ...]]] = {}
        for path, module in modules(self.base):
            for name, tensor in _tensors(module):
                attribute = name.partition(":")[0]
                weight = self._at(module, attribute)
                if weight not in self._tables and (module, name) not in following:
                    shape = tuple(tensor.shape) if weight is None else weight.shape
                    others[join(path, attribute)] = (weight, shape)
        near = range(self.size, max(table.row_count for table in self.tables) + _PROBE_TOKENS)
        if not any(length in near for _, shape in others.values() for length in shape):
            return []
        # The sizes may agree by chance. An empty model with a larger vocabulary tells.
        changes = {old: old + _PROBE_TOKENS for old in self._size_changes(self.size + 1)}
        larger, left = config_fields.shapes_with(self.base, changes), []
        for path, (weight, shape) in others.items():
            growth = [new - old for new, old in zip(larger.get(path, shape), shape, strict=False)]
            if weight is not None and [more for more in growth if more] == [_PROBE_TOKENS]:
                self._add(weight, growth.index(_PROBE_TOKENS), None)
            elif any(growth):
                left.append(path)
        return left

    def _add_per_layer(self) -> list[WeightInfo[Weight]]:
        """Add Gemma's per-layer embedding. Returns the tables that end before the last id."""
        for model in self._models:
            if (layer := getattr(model, architectures.PER_LAYER_EMBEDDING, None)) is not None:
                self._add_layer(layer, None)
        return [table for table in self.tables if table.row_count < self.size]

    def _add_layer(self, layer: nn.Module, role: str | None) -> int:
        """Add a layer's weight as a table, and a head's bias. Returns its number of rows."""
        if ancestor(type(layer), "peft", "ModulesToSaveWrapper"):
            wrapper: ModulesToSaveWrapper = layer
            copies = wrapper.modules_to_save
            active = next((copies[n] for n in wrapper.active_adapters if n in copies), None)
            others = [
                copy for copy in [wrapper.original_module, *copies.values()] if copy is not active
            ]
            lengths = [] if active is None else [self._add_layer(active, role)]
            spare = role and (role if active is None else ORIGINAL + role)
            return [*lengths, *(self._add_layer(other, spare) for other in others)][0]
        plain = _without_adapter(layer)
        weight = self._at(plain, "weight")
        axis = None if weight is None else weight.out_axis(Owner(plain, "weight", ""))
        axis = 0 if ancestor(type(plain), "transformers", "QuantEmbedding") else axis
        if weight is None or axis is None:
            path = next(
                (p for p, module in modules(self.editor.index.model) if module is layer), ""
            )
            raise SliceError(
                f"{path}: a {type(layer).__name__} is not a plain embedding or linear layer. Keep "
                "it out of quantization, and of PEFT's trainable tokens."
            )
        self._layers.setdefault(weight, plain)
        if plain is not layer:
            self._with_adapter.append(weight.path)
        length = self._add(weight, axis, role)
        if role and role.endswith("head") and (bias := self._at(plain, "bias")) is not None:
            self._add(bias, 0, role.replace("head", "bias"))
        return length

    def _add(self, weight: Weight, axis: int, role: str | None) -> int:
        table = self.describe(weight)
        roles = table.roles if role is None else (*table.roles, role)
        self._tables[weight] = dataclasses.replace(table, roles=roles, token_axis=axis)
        return table.shape[axis]

    def _add_head(self, head: nn.Module | None) -> None:
        if head is None:
            return
        length = self._add_layer(head, "head")
        # A masked-language-model head is a module that may keep more beside its last layer.
        for parent in self.base.modules():
            if head in parent.children() and not isinstance(parent, PreTrainedModel):
                self._add_head_siblings(parent, _plain(head), length)

    def _add_head_siblings(self, parent: nn.Module, head: nn.Module, length: int) -> None:
        bias = self._at(parent, "bias")
        if bias is not None and bias.shape == (length,):
            self._add(bias, 0, None if self._at(head, "bias") else "bias")
        for child in parent.children():
            weight = self._at(child, "weight")
            shape = () if weight is None or child is head else weight.shape
            if weight is not None and len(shape) == 2 and 0 != shape[0] != shape[1] == length:
                self._add(weight, 1, None)  # MobileBERT keeps the other half of its head so


def vocabulary_or_none(model: nn.Module) -> Vocabulary | None:
    """The model's token tables, or None if the token verbs do not take this model."""
    try:
        return Vocabulary(model)
    except SliceError:
        return None


def _lengthened(old: Tensor, name: str, axis: int, size: int) -> Tensor:
    if (
        name == architectures.EXPERT_ROUTES
    ):  # a new token goes where an old one does, to keep the balance
        return old[torch.arange(size, device=old.device) % len(old)]
    more = old.new_zeros((*old.shape[:axis], size - old.shape[axis], *old.shape[axis + 1 :]))
    new = torch.cat([old.detach(), more], axis)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def _rows_of(layer: nn.Module | None) -> int | None:
    """How many tokens an embedding or a head has rows for."""
    plain = None if layer is None else _plain(layer)
    return getattr(plain, "num_embeddings", None) or getattr(plain, "out_features", None)


def _input_embedding(model: PreTrainedModel) -> nn.Module | None:
    try:
        layer = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return layer if hasattr(layer, "weight") and not isinstance(layer, nn.Conv2d) else None


def _plain(layer: nn.Module) -> nn.Module:
    """The original layer inside any of PEFT's wrappers."""
    is_copied = ancestor(type(layer), "peft", "ModulesToSaveWrapper") is not None
    return _without_adapter(layer.get_submodule("original_module") if is_copied else layer)


def _without_adapter(layer: nn.Module) -> nn.Module:
    is_lora = ancestor(type(layer), "peft", "BaseTunerLayer") is not None
    if not is_lora or ancestor(type(layer), "peft", "TrainableTokensLayer"):
        return layer
    adapted: BaseTunerLayer = layer
    return adapted.get_base_layer()


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
