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
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders.saved_folder import write_regions
from slicenn._core.model.difference import from_record
from slicenn.hf._model.tables import vocabulary_or_none
from slicenn.hf._trainer import restoring
from slicenn.hf._trainer.checkpoint_files import takes_part
from slicenn.torch._storage.state import splits
from slicenn.torch._surgery.weight_editor import Editor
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
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _note_saved(kwargs["model"], True)
        if state.global_step == 0:
            return
        if not (folder := resumed_checkpoint()):  # it need not be in `output_dir`
            raise SliceError(
                "cannot tell which checkpoint this run resumes. Pass it as "
                "trainer.train(resume_from_checkpoint=...)."
            )
        restoring.restore_values(kwargs["model"], Path(folder))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if takes_part(model := kwargs["model"], args.should_save):
            vocabulary, file = vocabulary_or_none(model), _new_checkpoint(args, state) / IN_FOLDER
            editor = Editor(model) if vocabulary is None else vocabulary.editor
            write_regions(editor, vocabulary, self.tokenizer, from_record(editor.index), file, True)
        if args.world_size > 1 and dist.is_initialized():
            dist.barrier()  # any rank may read it next, as the best model

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        _note_saved(kwargs["model"], False)
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            restoring.restore_values(kwargs["model"], Path(state.best_model_checkpoint))


def _note_saved(model: nn.Module, saved: bool) -> None:
    """Note whether the regions are saved with each adapter, so that saving one need not warn."""
    for split in (split for module in model.modules() for split in splits(module).values()):
        split.saved_with_adapters = saved


def _new_checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    name = f"checkpoint-{state.global_step}"
    if state.is_hyper_param_search:  # each trial has a folder of its own
        return max(Path(args.output_dir).glob(f"*/{name}"), key=lambda path: path.stat().st_mtime)
    return Path(args.output_dir, name)
