"""`RegionsCallback`: regions in a `Trainer`'s checkpoints, beside a PEFT adapter."""

from __future__ import annotations

from pathlib import Path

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
from slicenn.hf._trainer import checkpoint_files, restoring
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._storage.state import SplitState
from slicenn.torch._transformers.callers import resumed_checkpoint


class RegionsCallback(TrainerCallback):
    """Keep regions in the checkpoints of a `Trainer` whose model PEFT wraps.

    ```py
    trainer = Trainer(peft_model, args, train_dataset=data, callbacks=[RegionsCallback(tokenizer)])
    trainer.train()
    ```

    Such a checkpoint holds only the adapter. With this callback it also gets `regions.safetensors`,
    which has everything else that `save_regions` would save. That file is restored on resume, and
    with the best model.

    Args:
        tokenizer: With one, the file is as `save_tokens` writes it, so `load_tokens` reads it.

    Raises:
        SliceError: On a resume from a checkpoint that lacks the file, or has regions that the model
            lacks.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self.tokenizer = tokenizer

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        **_: object,
    ) -> None:
        for split in _splits(model):
            split.saved_with_adapters = True
        if state.global_step > 0:
            restoring.restore_values(model, _resumed_checkpoint())

    def on_save(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        **_: object,
    ) -> None:
        if checkpoint_files.takes_part(model, args.should_save):
            checkpoint_files.save_regions(model, self.tokenizer, _new_checkpoint(args, state))
        if args.world_size > 1 and dist.is_initialized():
            dist.barrier()  # any rank may read it next, as the best model

    def on_train_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        **_: object,
    ) -> None:
        for split in _splits(model):
            split.saved_with_adapters = False
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            restoring.restore_values(model, Path(state.best_model_checkpoint))


def _splits(model: nn.Module) -> list[SplitState]:
    return [weight.split for weight in ModelIndex(model).weights if weight.split is not None]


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
