"""Cutting the rows of removed tokens out of a transformers model."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PretrainedConfig

from slicenn._core import architectures
from slicenn._core.errors import SliceError, about
from slicenn._core.folders import checkpoint
from slicenn._core.model import base
from slicenn._core.tables.vocabulary import forget_tokenizer
from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._model.settings import checkpoint_of, sentence_model
from slicenn.hf._model.tables import Vocabulary
from slicenn.hf._model.token_ids import IdSetting, id_settings
from slicenn.hf._model.vocab_sizes import per_token_buffers, size_fields
from slicenn.torch._compat import global_hooks
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._transformers import pretrained
from slicenn.torch._transformers.configs import nested

# Where a layer records its weight's length along the first axis, and along the second.
_LENGTHS = (("num_embeddings", "out_features"), ("in_features",))


class Cutter:
    """Removes rows from a model's tables, and updates the sizes and token ids in its settings.

    Rows keep their order. A model that cannot be cut is refused when this is made.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._model = vocabulary, vocabulary.editor.index.model
        self._base, tables = vocabulary.base, vocabulary.tables
        self._vocab_sizes = {t.row_count for t in tables} | set(map(vocabulary.config_size, tables))
        self._table_layers = {owner.module for table in tables for owner in table.weight.owners}
        self._check_is_stock()
        self._check_has_one_vocabulary()
        self._holders = list({id(h): h for h in self._holders_in(self._base, True)}.values())

    def needed_ids(self) -> set[int]:
        """The rows that the model needs, whatever the texts are."""
        rows = range(max(self._vocab_sizes))
        needed = set(rows[self._vocabulary.size :])  # some tables end with rows that are no tokens'
        for setting in id_settings(self._holders):
            ids = {number for number in setting.needed_ids() if number in rows}
            if self._is_position_offset(setting):
                ids = set(range(max(ids, default=-1) + 1))
            elif setting.name == architectures.LAST_ID_BEFORE_TIMESTAMPS:
                ids = set(rows[min(ids, default=len(rows)) :])
            needed |= ids
        return needed

    def prompts(self) -> list[str]:
        """The texts that the model puts before an input, such as T5's "summarize: "."""
        tasks = getattr(self._base.config, "task_specific_params", None) or {}
        prefixes = [task.get("prefix") for task in tasks.values() if isinstance(task, dict)]
        prompts = getattr(sentence_model(self._model), "prompts", {})
        return list(filter(None, [*prefixes, *prompts.values()]))

    def check_tables(self) -> None:
        """Refuse tables that are not whole float tensors in this process."""
        modules = self._model.modules()
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in modules)
        for weight in (table.weight for table in self._vocabulary.tables):
            with about(weight.path):
                weight.check_has_values()
                if is_wrapped or weight.is_sharded or is_partitioned(weight.first_leaf):
                    raise SliceError("it is distributed. Trim before you wrap or shard the model.")
                if weight.packed or not weight.has_values:
                    raise SliceError("it is quantized. Trim the float model, then quantize that.")

    def cut(self, kept: Sequence[int], undo: ExitStack) -> None:
        """Leave only the rows `kept`, which are sorted. `undo` learns how to put all back."""

        def change(holder: object, name: str, value: object) -> None:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        for module, name, axis in per_token_buffers(self._base, self._vocabulary.size):
            change(module, name, _rows(getattr(module, name), axis, kept))
        for table in self._vocabulary.tables:
            weight, axis = table.weight, table.token_axis or 0
            old, new = weight.first_leaf, _rows(weight.first_leaf, axis, kept)
            undo.callback(weight.set_tensor, old)
            weight.set_tensor(new)
            for owner in weight.owners:
                for name in _LENGTHS[min(axis, 1)]:
                    if vars(owner.module).get(name) == old.shape[axis]:
                        change(owner.module, name, new.shape[axis])
        for holder, name, size in size_fields(self._holders):
            if size in self._vocab_sizes or name == architectures.UNPADDED_SIZE:
                change(holder, name, bisect.bisect_left(kept, size))
        new_ids = {old: new for new, old in enumerate(kept)}
        for setting in id_settings(self._holders):
            change(setting.holder, setting.name, setting.renumbered(new_ids))

    def reset_base_record(self, replaced: dict[str, nn.Parameter]) -> None:
        """Forget the checkpoint that the model came from, and slicenn's record of it."""
        for path, parameter in replaced.items():
            global_hooks.retire(parameter, path)
        for module in self._model.modules():
            base.forget(module)
            forget_tokenizer(module)
        for model in self._vocabulary.models:
            checkpoint.mark_trimmed(model, checkpoint_of(model))
            pretrained.forget_checkpoint(model)

    def _is_position_offset(self, setting: IdSetting) -> bool:
        """Whether it is the `padding_idx` of a layer for positions, such as RoBERTa's.

        Those count on from the padding id, so that id must not move.
        """
        layer = setting.holder
        is_leaf = isinstance(layer, nn.Module) and next(layer.children(), None) is None
        return setting.name == "padding_idx" and is_leaf and layer not in self._table_layers

    def _holders_in(self, module: nn.Module, in_vocabulary: bool) -> Iterator[object]:
        """The modules and configs in `module`, without those of a part with another vocabulary."""
        config = vars(module).get("config")
        if isinstance(config, PretrainedConfig):
            in_vocabulary = module is self._base or self._has_this_vocabulary(config)
            yield from (inner for _, inner in nested(config) if self._has_this_vocabulary(inner))
        if in_vocabulary or module in self._table_layers:
            yield module
            yield from filter(None, [vars(module).get("generation_config")])
        for child in module.children():
            yield from self._holders_in(child, in_vocabulary)

    def _has_this_vocabulary(self, config: PretrainedConfig) -> bool:
        size = vars(config).get("vocab_size")
        return size is None or size in self._vocab_sizes

    def _check_is_stock(self) -> None:
        if adapter_holder(self._model) is not None or self._vocabulary.with_adapter:
            raise SliceError("the model has a PEFT adapter. Call merge_and_unload() first.")
        for weight in self._vocabulary.editor.index.weights:
            if weight.split is not None:
                raise SliceError(
                    f"{weight.path}: it has regions, and a trimmed model is a new base. Call "
                    "merge(model) first, or trim before you add tokens or split."
                )

    def _check_has_one_vocabulary(self) -> None:
        if not set(self._base.modules()).issuperset(self._vocabulary.models):
            raise SliceError(
                "the model holds several transformers models, which may each have a tokenizer. "
                "Trim them one at a time."
            )
        if self._vocabulary.not_resizable:
            raise SliceError(
                f"{self._vocabulary.not_resizable[0]}: its size depends on the vocabulary's, but "
                "it is no table of token rows, so the model cannot be trimmed."
            )
        for config in self._vocabulary.configs:
            for name in architectures.ID_RANGE_FIELDS:
                if getattr(config, name, None):
                    raise SliceError(
                        f"the model gives a range of ids a meaning by its {name}, so it cannot be "
                        "trimmed. Pass its text model, if it has one."
                    )
        for model in self._vocabulary.models:
            head = model.get_output_embeddings()
            writers = model.modules() if head is None else [head]
            if (head is not None or model.can_generate()) and self._table_layers.isdisjoint(
                writers
            ):
                raise SliceError(
                    f"a {type(model).__name__} writes ids of another vocabulary than the "
                    "tokenizer's, so the model cannot be trimmed. Pass the part that has only "
                    "this one."
                )


def _rows(tensor: Tensor, axis: int, kept: Sequence[int]) -> Tensor:
    """A copy with only those of `kept` that it has along `axis`. A parameter stays one."""
    ids = kept[: bisect.bisect_left(kept, tensor.shape[axis])]
    rows = tensor.detach().index_select(axis, torch.tensor(ids, device=tensor.device))
    return nn.Parameter(rows, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else rows
