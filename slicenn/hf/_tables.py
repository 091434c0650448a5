"""The weights of a transformers model that token ids index, and the sizes that follow them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from slicenn._core.errors import SliceError, suggest
from slicenn._core.files.loading import WeightInfo
from slicenn._core.model.weights import Place
from slicenn._core.selector import join
from slicenn._core.tokens import verbs
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._io.store import Store
from slicenn.torch._module.weights import Weight, modules


class Vocabulary(verbs.Vocabulary[Weight]):
    """A model's tables: input embeddings, output head and that head's bias, each tied set once."""

    store: Store

    def __init__(self, model: nn.Module) -> None:
        self.store = Store(model)
        self._models = [m for _, m in modules(model) if isinstance(m, PreTrainedModel)]
        if not self._models:
            raise SliceError(
                f"expected a transformers model, not a {type(model).__name__}. For other models, "
                "use grow() or split() on the embedding and the head."
            )
        self.base: Any = self._models[0]
        self._at, self._tables = self.store.index.at, {}
        self._layers: dict[Weight, nn.Module] = {}
        self._adapted: list[str] = []
        embedding = _input_embedding(self.base)
        if embedding is None:
            raise SliceError(
                f"a {type(self.base).__name__} has no one table of token embeddings. Pass "
                "its text model."
            )
        self.size = self._add_layer(embedding, "embedding")
        self._add_head(self.base.get_output_embeddings())
        for other in self._other_embeddings():
            self._add_layer(other, None)

    def layer_path(self, table: WeightInfo[Weight]) -> str:
        """The path, within the transformers model, of the layer by which the table was found."""
        return next(p for p, module in modules(self.base) if module is self._layers[table.weight])

    def owner_paths(self, table: WeightInfo[Weight]) -> list[str]:
        """As `layer_path`, for every layer that is tied to the table."""
        owners = {place.module for place in table.weight.places}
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
        if self._adapted:
            raise SliceError(
                f"{self._adapted[0]}: it has a PEFT adapter, which cannot grow with it. Add the "
                "tokens before calling get_peft_model()."
            )
        left = self._left_behind(size)
        if left:
            raise SliceError(
                f"{left[0]}: it has an entry for each token, but is no embedding, head or bias, so "
                "it cannot follow. Enlarge the model yourself, then use split_tokens()."
            )

    def follow(self, size: int) -> None:
        for model, name in self._bias_buffers():
            setattr(model, name, F.pad(getattr(model, name), (0, size - self.size)))
        configs = [c for model in self._models for c in _configs(model.config)]
        _set_sizes([*configs, *self.base.modules()], self.size, size)

    @torch.no_grad()
    def mean_rows(self, table: WeightInfo[Weight], groups: Sequence[Sequence[int]]) -> Tensor:
        (module, attribute, _), axis = table.weight.places[0], table.token_axis or 0
        weight = getattr(module, attribute).detach()
        ids = torch.tensor([i for group in groups for i in group], device=weight.device)
        rows = weight.index_select(axis, ids).to(torch.promote_types(weight.dtype, torch.float32))
        parts = rows.split(list(map(len, groups)), axis)
        return torch.stack([part.mean(axis) for part in parts], axis)

    def as_array(self, values: object) -> Tensor:
        return torch.as_tensor(values).detach().to("cpu", copy=True)

    def _bias_buffers(self) -> list[tuple[nn.Module, str]]:
        """Such as BART's `final_logits_bias`."""
        return [
            (model, name)
            for model in self._models
            for name, buffer in model.named_buffers(recurse=False)
            if "bias" in name and buffer.shape[-1:] == (self.size,)
        ]

    def _left_behind(self, new: int) -> list[str]:
        """The other tensors whose size depends on the vocabulary's, such as a routing table."""
        following = {(p.module, p.name) for t in self.tables for p in t.weight.places}
        following.update(self._bias_buffers())
        suspects = [
            join(path, name)
            for path, module in modules(self.base)
            for name, tensor in _tensors(module, recurse=False)
            if self.size in tensor.shape and (module, name.partition(":")[0]) not in following
        ]
        if not suspects:
            return []
        # The sizes may agree by chance. An empty model with a larger vocabulary tells.
        config = copy.deepcopy(self.base.config)
        _set_sizes(_configs(config), self.size, new)
        try:
            with torch.device("meta"):
                larger = dict(_tensors(type(self.base)(config), remove_duplicate=False))
        except TypeError:  # a subclass that needs more than a config
            return []
        return [path for path in suspects if path in larger and self.size not in larger[path].shape]

    def _add_layer(self, layer: Any, part: str | None) -> int:
        """Returns how many tokens the layer has rows for."""
        plain = _without_adapter(layer)
        weight = self._at(plain, "weight")
        axis = None if weight is None else weight.out_axis(Place(plain, "weight", ""))
        if weight is None or axis is None:
            path = next((p for p, module in modules(self.store.index.model) if module is layer), "")
            raise SliceError(
                f"{path}: a {type(layer).__name__} is not a plain embedding or linear layer. Keep "
                "it out of quantization, and of PEFT's modules_to_save and trainable tokens."
            )
        self._layers.setdefault(weight, plain)
        if plain is not layer:
            self._adapted.append(weight.path)
        return self._add(weight, axis, part)

    def _add(self, weight: Weight, axis: int, part: str | None) -> int:
        table = self.describe(weight)
        roles = table.roles if part is None else (*table.roles, part)
        self._tables[weight] = dataclasses.replace(table, roles=roles, token_axis=axis)
        return table.shape[axis]

    def _add_head(self, head: Any) -> None:
        if head is None:
            return
        size = self._add_layer(head, "head")
        plain = _without_adapter(head)
        if size != self.size:
            raise SliceError(
                f"{self.tables[-1].paths[0]}: it has {size} outputs, and the embedding "
                f"{self.size} rows, so they may not share a vocabulary. Use grow() or split() on "
                "each."
            )
        if (bias := self._at(plain, "bias")) is not None:
            self._add(bias, 0, "bias")
        # A masked-language-model head is a module that may keep more beside its last layer.
        for parent in self.base.modules():
            if head in parent.children() and not isinstance(parent, PreTrainedModel):
                self._add_beside(parent, plain)

    def _add_beside(self, parent: nn.Module, head: nn.Module) -> None:
        bias = self._at(parent, "bias")
        if bias is not None and bias.shape == (self.size,):
            self._add(bias, 0, None if self._at(head, "bias") else "bias")
        for child in parent.children():
            weight = self._at(child, "weight")
            shape = () if weight is None or child is head else weight.shape
            if weight is not None and len(shape) == 2 and shape[0] != shape[1] == self.size:
                self._add(weight, 1, None)  # MobileBERT keeps the other half of its head so

    def _other_embeddings(self) -> Iterator[nn.Module]:
        """An encoder's or decoder's own table, and Gemma's table for each layer."""
        for model in self._models:
            layers = [_input_embedding(model)]
            if getattr(model.config, "hidden_size_per_layer_input", 0):
                getter = getattr(model, "get_per_layer_input_embeddings", None)
                layers.append(None if getter is None else getter())
            for layer in layers:
                if getattr(_without_adapter(layer), "num_embeddings", None) == self.size:
                    yield layer


def _input_embedding(model: Any) -> Any:
    try:
        layer = model.get_input_embeddings()
    except NotImplementedError:
        return None
    return layer if hasattr(layer, "weight") and not isinstance(layer, nn.Conv2d) else None


def _without_adapter(layer: Any) -> Any:
    is_lora = ancestor(type(layer), "peft", "BaseTunerLayer") is not None
    if not is_lora or ancestor(type(layer), "peft", "TrainableTokensLayer"):
        return layer
    return layer.get_base_layer()


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _configs(value)


def _set_sizes(optimizers: Iterable[Any], old: int, new: int) -> None:
    for holder in optimizers:
        for name, value in list(vars(holder).items()):
            if "vocab_size" in name and type(value) is int and value == old:
                setattr(holder, name, new)


def _tensors(module: nn.Module, **options: Any) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(**options), *module.named_buffers(**options)]
