"""`RegionsCallback`: regions in a `Trainer`'s checkpoints, beside a PEFT adapter."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback

from slicenn._core import manifest
from slicenn._core.errors import SliceError
from slicenn._core.loading import plan_load
from slicenn._core.selector import Entry
from slicenn.hf._tables import Vocabulary
from slicenn.hf._tokens import save_chosen
from slicenn.torch import _files
from slicenn.torch._adapters import note_callback
from slicenn.torch._distributed import is_sharded
from slicenn.torch._held import held
from slicenn.torch._targets import Survey
from slicenn.torch._weights import Leaf, modules, weights

FILE = "regions.safetensors"


class RegionsCallback(TrainerCallback):
    """Keep regions in the checkpoints of a `Trainer` whose model PEFT wraps.

    Such a checkpoint holds only the adapter. With `callbacks=[RegionsCallback(tokenizer)]`, each
    one also gets `regions.safetensors`, which has everything else that `save_regions` would save.
    It is restored on resume, and with the best model.

    Args:
        tokenizer: With one, the file is as `save_tokens` writes it, so `load_tokens` reads it.
    """

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for weight in weights(kwargs["model"]):
            note_callback(weight.layout, True)
        if state.global_step > 0:
            _restore(kwargs["model"], _resumed_checkpoint())

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        if args.should_save or any(map(is_sharded, model.parameters())):
            file, chosen = _new_checkpoint(args, state) / FILE, _outside_adapters(model)
            if self.tokenizer is None:
                _files.save(model, file, chosen, everything=True)
            else:
                save_chosen(Vocabulary(model), self.tokenizer, file, chosen, everything=True)
        if args.world_size > 1 and dist.is_initialized():
            dist.barrier()  # any rank may read it next, as the best model

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for weight in weights(kwargs["model"]):
            note_callback(weight.layout, False)
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            _restore(kwargs["model"], Path(state.best_model_checkpoint))


def _outside_adapters(model: nn.Module) -> list[Entry[Leaf]]:
    """PEFT keeps each of its own parameters under the name of its adapter."""
    adapters = {name for _, m in modules(model) for name in vars(m).get("peft_config", ())}
    return [
        entry
        for entry in _files.chosen_leaves(model, ())
        if entry.region is not None or adapters.isdisjoint(entry.paths[0].split("."))
    ]


def _new_checkpoint(args: Any, state: Any) -> Path:
    name = f"checkpoint-{state.global_step}"
    if state.is_hyper_param_search:  # each trial has a folder of its own
        return max(Path(args.output_dir).glob(f"*/{name}"), key=lambda path: path.stat().st_mtime)
    return Path(args.output_dir, name)


def _resumed_checkpoint() -> Path:
    """A callback is not told which checkpoint is resumed, and it need not be in `output_dir`."""
    for frame, _ in traceback.walk_stack(None):
        folder = frame.f_locals.get("resume_from_checkpoint")
        if folder and not isinstance(folder, bool):
            return Path(folder)
    raise SliceError(
        "cannot tell which checkpoint this run resumes. Pass it as "
        "trainer.train(resume_from_checkpoint=...)."
    )


def _restore(model: nn.Module, checkpoint: Path) -> None:
    file = checkpoint / FILE
    if not file.is_file():
        raise SliceError(
            f"{checkpoint}: it has no {FILE}, so the regions cannot be restored. Use a checkpoint "
            "that was written with RegionsCallback, or leave the callback out."
        )
    found, survey = manifest.read(file), Survey(model)
    loads = plan_load(found, [held(weight) for weight in survey.weights])
    for load in loads:
        if load.steps:
            raise SliceError(
                f"{load.held.paths[0]}: the checkpoint has region {load.steps[0].names[0]!r}, "
                "which the model and its optimizer lack. Add it before making the Trainer."
            )
    _files.load(survey, file, found, loads)
