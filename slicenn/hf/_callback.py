"""`RegionsCallback`: regions in a `Trainer`'s checkpoints, beside a PEFT adapter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import (
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from slicenn._core.errors import SliceError
from slicenn._core.files import manifest, transfer
from slicenn._core.files.loading import describe, plan_load
from slicenn._core.tokens.verbs import save_chosen
from slicenn.hf._tables import Vocabulary
from slicenn.torch._compat.callers import resumed_checkpoint
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._io.store import Store
from slicenn.torch._module.unsaved import saved_with_adapters
from slicenn.torch._module.weights import Leaf, ModelIndex, modules
from slicenn.torch._storage.layout import Layout

FILE = "regions.safetensors"


class RegionsCallback(TrainerCallback):
    """Keep regions in the checkpoints of a `Trainer` whose model PEFT wraps.

    Such a checkpoint holds only the adapter. With `callbacks=[RegionsCallback(tokenizer)]`, each
    one also gets `regions.safetensors`, which has everything else that `save_regions` would save.
    It is restored on resume, and with the best model.

    Args:
        tokenizer: With one, the file is as `save_tokens` writes it, so `load_tokens` reads it.

    Raises:
        SliceError: On a resume from a checkpoint that lacks the file, or has regions that the model
            lacks.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.tokenizer = tokenizer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        saved_with_adapters.update(_layouts(kwargs["model"]))
        if state.global_step > 0:
            _restore(kwargs["model"], _resumed_checkpoint())

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = kwargs["model"]
        if args.should_save or any(map(is_sharded, model.parameters())):
            file = _new_checkpoint(args, state) / FILE
            if self.tokenizer is None:
                store = Store(model)
                transfer.save(store, file, _outside_adapters(store.index), everything=True)
            else:
                vocabulary = Vocabulary(model)
                chosen = _outside_adapters(vocabulary.store.index)
                save_chosen(vocabulary, self.tokenizer, file, chosen, everything=True)
        if args.world_size > 1 and dist.is_initialized():
            dist.barrier()  # any rank may read it next, as the best model

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        saved_with_adapters.difference_update(_layouts(kwargs["model"]))
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            _restore(kwargs["model"], Path(state.best_model_checkpoint))


def _layouts(model: nn.Module) -> list[Layout]:
    return [weight.layout for weight in ModelIndex(model).weights if weight.layout is not None]


def _outside_adapters(index: ModelIndex) -> list[Leaf]:
    """PEFT keeps each of its own parameters under the name of its adapter."""
    adapters = {name for _, m in modules(index.model) for name in vars(m).get("peft_config", ())}
    return [
        leaf
        for leaf in transfer.differing(index)
        if leaf.region is not None or adapters.isdisjoint(leaf.paths[0].split("."))
    ]


def _new_checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    name = f"checkpoint-{state.global_step}"
    if state.is_hyper_param_search:  # each trial has a folder of its own
        return max(Path(args.output_dir).glob(f"*/{name}"), key=lambda path: path.stat().st_mtime)
    return Path(args.output_dir, name)


def _resumed_checkpoint() -> Path:
    folder = resumed_checkpoint()  # it need not be in `output_dir`
    if folder is None:
        raise SliceError(
            "cannot tell which checkpoint this run resumes. Pass it as "
            "trainer.train(resume_from_checkpoint=...)."
        )
    return Path(folder)


def _restore(model: nn.Module, checkpoint: Path) -> None:
    file = checkpoint / FILE
    if not file.is_file():
        raise SliceError(
            f"{checkpoint}: it has no {FILE}, so the regions cannot be restored. Use a checkpoint "
            "that was written with RegionsCallback, or leave the callback out."
        )
    found, store = manifest.read(file), Store(model)
    loads = plan_load(found, list(map(describe, store.index.weights)))
    for load in loads:
        if load.steps:
            raise SliceError(
                f"{load.info.paths[0]}: the checkpoint has region {load.steps[0].names[0]!r}, "
                "which the model and its optimizer lack. Add it before making the Trainer."
            )
    transfer.load(store, file, found, loads)
