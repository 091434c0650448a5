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
from slicenn._core.tables import vocabulary
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn.hf._model import config_fields
from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._model.config_fields import IdSetting, id_settings
from slicenn.hf._model.settings import checkpoint_of, sentence_model
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._compat import global_hooks
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._transformers import pretrained
from slicenn.torch._transformers.configs import nested

# Where a layer records its weight's length along the first axis, and along the second.
_LENGTHS = (("num_embeddings", "out_features"), ("in_features",))


class Cutter(Vocabulary):
    """A model's tables, and the settings that must follow when some of their rows are removed.

    Rows keep their order. A model that cannot be cut is refused when this is made.
    """

    def __init__(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer)
        self._lengths = {table.row_count for table in self.tables}
        self._vocab_sizes = self._lengths | set(map(self._config_size_for, self._lengths))
        self._owners = {owner.module for table in self.tables for owner in table.weight.owners}
        self._check_is_stock(model)
        self._check_has_one_vocabulary()
        self._holders = list({id(h): h for h in self._holders_in(self.base, True)}.values())

    def needed_ids(self) -> set[int]:
        """The rows that the model needs, whatever the texts are."""
        rows = range(max(self._vocab_sizes))
        needed = set(rows[self.size :])  # some tables end with rows that are no tokens'
        for setting in id_settings(self._holders):
            ids = {number for number in setting.needed_ids() if number in rows}
            if self._counts_positions(setting):
                ids = set(range(max(ids, default=-1) + 1))
            elif setting.name == architectures.LAST_ID_BEFORE_TIMESTAMPS:
                ids = set(rows[min(ids, default=len(rows)) :])
            needed |= ids
        return needed

    def prompts(self) -> list[str]:
        """The texts that the model puts before an input, such as T5's "summarize: "."""
        tasks = getattr(self.base.config, "task_specific_params", None) or {}
        prefixes = [task.get("prefix") for task in tasks.values() if isinstance(task, dict)]
        prompts = getattr(sentence_model(self.editor.index.model), "prompts", {})
        return list(filter(None, [*prefixes, *prompts.values()]))

    def check_tables(self) -> None:
        """Refuse tables that are not whole float tensors in this process."""
        modules = self.editor.index.model.modules()
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in modules)
        for weight in (table.weight for table in self.tables):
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

        for module, name, axis in self._per_token_buffers():
            change(module, name, _rows(getattr(module, name), axis, kept))
        for table in self.tables:
            weight, axis = table.weight, table.token_axis or 0
            old, new = weight.first_leaf, _rows(weight.first_leaf, axis, kept)
            undo.callback(weight.set_tensor, old)
            weight.set_tensor(new)
            for owner in weight.owners:
                for name in _LENGTHS[min(axis, 1)]:
                    if vars(owner.module).get(name) == old.shape[axis]:
                        change(owner.module, name, new.shape[axis])
        for holder, name, size in config_fields.sizes(self._holders):
            if size in self._vocab_sizes or name == architectures.UNPADDED_SIZE:
                change(holder, name, bisect.bisect_left(kept, size))
        new_ids = {old: new for new, old in enumerate(kept)}
        for setting in id_settings(self._holders):
            change(setting.holder, setting.name, setting.renumbered(new_ids))

    def reset_base_record(self, replaced: dict[str, nn.Parameter]) -> None:
        """Forget the checkpoint that the model came from, and slicenn's record of it."""
        for path, parameter in replaced.items():
            global_hooks.retire(parameter, path)
        for module in self.editor.index.model.modules():
            base.forget(module)
            vocabulary.forget_tokenizer(module)
        for model in self._models:
            checkpoint.mark_trimmed(model, checkpoint_of(model))
            pretrained.forget_checkpoint(model)

    def _counts_positions(self, setting: IdSetting) -> bool:
        """Whether it is the `padding_idx` of a layer for positions, such as RoBERTa's.

        Those count on from the padding id, so that id must not move.
        """
        layer = setting.holder
        is_leaf = isinstance(layer, nn.Module) and next(layer.children(), None) is None
        return setting.name == "padding_idx" and is_leaf and layer not in self._owners

    def _holders_in(self, module: nn.Module, in_vocabulary: bool) -> Iterator[object]:
        """The modules and configs in `module`, without those of a part with another vocabulary."""
        config = vars(module).get("config")
        if isinstance(config, PretrainedConfig):
            in_vocabulary = module is self.base or self._has_this_vocabulary(config)
            yield from (inner for _, inner in nested(config) if self._has_this_vocabulary(inner))
        if in_vocabulary or module in self._owners:
            yield module
            yield from filter(None, [vars(module).get("generation_config")])
        for child in module.children():
            yield from self._holders_in(child, in_vocabulary)

    def _has_this_vocabulary(self, config: PretrainedConfig) -> bool:
        size = vars(config).get("vocab_size")
        return size is None or size in self._vocab_sizes

    def _check_is_stock(self, model: nn.Module) -> None:
        if adapter_holder(model) is not None or self._with_adapter:
            raise SliceError("the model has a PEFT adapter. Call merge_and_unload() first.")
        for weight in self.editor.index.weights:
            if weight.split is not None:
                raise SliceError(
                    f"{weight.path}: it has regions, and a trimmed model is a new base. Call "
                    "merge(model) first, or trim before you add tokens or split."
                )

    def _check_has_one_vocabulary(self) -> None:
        if not set(self.base.modules()).issuperset(self._models):
            raise SliceError(
                "the model holds several transformers models, which may each have a tokenizer. "
                "Trim them one at a time."
            )
        if self._cannot_grow:
            raise SliceError(
                f"{self._cannot_grow[0]}: its size depends on the vocabulary's, but it is no table "
                "of token rows, so the model cannot be trimmed."
            )
        for config in self._configs:
            for name in architectures.ID_RANGE_FIELDS:
                if getattr(config, name, None):
                    raise SliceError(
                        f"the model gives a range of ids a meaning by its {name}, so it cannot be "
                        "trimmed. Pass its text model, if it has one."
                    )
        for model in self._models:
            head = model.get_output_embeddings()
            writers = model.modules() if head is None else [head]
            if (head is not None or model.can_generate()) and self._owners.isdisjoint(writers):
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
