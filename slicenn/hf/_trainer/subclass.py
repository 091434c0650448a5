"""`with_regions`: a trainer's class, with one class of ours below it and one above `Trainer`.

The lower one sees the model before a subclass's constructor changes it. The upper one sees it
afterwards, and stands in for `Trainer`'s own methods, so a subclass's overrides still run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from slicenn._core.errors import SliceError
from slicenn.hf._trainer import checkpoints
from slicenn.hf._trainer.checkpoints import has_regions
from slicenn.hf._trainer.groups import Options, check_groups, no_groups, regroup
from slicenn.hf._trainer.kept import Kept
from slicenn.hf._trainer.reference import with_reference
from slicenn.torch._compat.trainers import tokenizer_of
from slicenn.torch._module.trainers import decayed
from slicenn.torch._training.groups import check_options


def with_regions(cls: type[Trainer]) -> type[Trainer]:
    """A subclass of `Trainer`, or of any subclass such as TRL's, that knows about regions.

    Examples:
        >>> from transformers import Trainer
        >>> issubclass(with_regions(Trainer), Trainer)
        True

    It takes one more keyword, `groups={selector: options}`, for the optimizer that the arguments
    name. For a model with regions:

    - What trained when the trainer was made still trains, at its stored width. If nothing was
      frozen, a `peft_config` takes the place of the base, and the named regions train beside it.
    - A quantized model needs no adapter.
    - Checkpoints and `save_model` hold regions, tokens and any adapter, and not the base.
      `load_tokens` and `load_regions` take such a folder.
    - With no `ref_model`, the reference of DPO, KTO, GRPO and RLOO is the model as it stood when
      training first began. It costs a copy of what trains.

    Raises:
        SliceError: If `cls` is no such class. The trainer raises it when it is made with FSDP1,
            DeepSpeed, vLLM or `groups` that cannot apply, and on a resume from a checkpoint that
            does not fit the model.
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        kind = repr(cls.__name__) if isinstance(cls, type) else f"a {type(cls).__name__} object"
        raise SliceError(
            f"with_regions() takes Trainer or a subclass of it, not {kind}. Write "
            "with_regions(Trainer)(model, args, ...)."
        )
    return cls if issubclass(cls, _Lower) else _subclass(cls)  # type: ignore[arg-type]


@functools.cache
def _subclass(cls: type) -> type:
    ours = [base for base in (with_reference(cls), _Upper) if base is not None]
    theirs = [] if any(issubclass(base, cls) for base in ours) else [cls]
    members = {"__module__": "slicenn.hf", "__doc__": cls.__doc__}
    return type(cls.__name__, (_Lower, *theirs, *ours), members)


class _Lower(Trainer):
    def __init__(self, *args: Any, groups: Options | None = None, **kwargs: Any) -> None:
        if groups is not None:
            check_options(groups)
        model: Any = kwargs.get("model", next((a for a in args if isinstance(a, nn.Module)), None))
        self._slicenn_groups = groups
        self._slicenn_kept = Kept(model) if has_regions(model) else None
        super().__init__(*args, **kwargs)
        if groups:
            if self.optimizer is not None:
                raise SliceError(
                    "groups applies to the optimizer that the arguments name, and optimizers= "
                    "gives another. Make that one from param_groups(), or leave it out."
                )
            if "lomo" in self.args.optim:  # it steps during the backward pass, at one rate
                raise no_groups(self.args.optim.value)
            check_groups(self.model, groups)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        made = super().create_optimizer(*args, **kwargs)
        if is_new and self._slicenn_groups:
            regroup(self.optimizer, self.model, self._slicenn_groups)
        return made

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return decayed(super().get_decay_parameter_names, model)


class _Upper(Trainer):
    _slicenn_kept: Kept | None
    _slicenn_groups: Options | None

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        kept, self._slicenn_kept = self._slicenn_kept, None
        if kept is not None:
            kept.restore(model)
        with _accepting_quantized(model):
            super().__init__(model, *args, **kwargs)
        if has_regions(self.model):
            _check_sharding(self)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not has_regions(self.model):
            super().save_model(output_dir, _internal_call)
            return
        model, writes = self.model, self.args.should_save
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if checkpoints.takes_part(model, writes):
            processor = self.processing_class
            checkpoints.save_folder(
                model, tokenizer_of(self) if processor is None else processor, folder
            )
        if writes:
            torch.save(self.args, folder / "training_args.bin")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not (self.is_fsdp_enabled and has_regions(self.model)):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        # `Trainer` would write the whole model here.
        from accelerate.utils import save_fsdp_optimizer

        plugin = self.accelerator.state.fsdp_plugin
        save_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self._slicenn_restores(folder):
            self._slicenn_restore(folder)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # the first rank may still be writing it
        folder = Path(self.state.best_model_checkpoint)
        if self._slicenn_restores(folder):
            self._slicenn_restore(folder)
        else:
            super()._load_best_model()

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # As `Trainer` does with the files that it knows, this waits for a running upload to end.
        uploading = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if uploading and not self.args.hub_always_push:
            return
        pushes = self.is_world_process_zero() and self.args.hub_strategy != "end"
        if pushes and has_regions(self.model):
            checkpoints.copy_model_files(Path(checkpoint_folder), Path(self.args.output_dir))
        super()._push_from_checkpoint(checkpoint_folder)

    def _slicenn_restores(self, folder: Path) -> bool:
        """The stock `Trainer`'s checkpoint has the whole model, unless that has an adapter."""
        has_adapter = has_regions(self.model) and checkpoints.adapted(self.model) is not None
        return has_adapter or (folder / checkpoints.FILE).is_file()

    def _slicenn_restore(self, folder: Path) -> None:
        checkpoints.check_adapters(self.model, folder)
        checkpoints.restore_regions(self.model, folder)
        checkpoints.restore_adapters(self.model, folder)


@contextlib.contextmanager
def _accepting_quantized(model: Any) -> Iterator[None]:
    """`Trainer` refuses a quantized model that has no adapter, in a function of its own."""
    quantizer = getattr(model, "hf_quantizer", None)
    hides = (
        has_regions(model)
        and vars(model).get("is_quantized", False)
        and any(parameter.requires_grad for parameter in model.parameters())
        and quantizer is not None
        and quantizer.is_trainable
    )
    try:
        if hides:
            model.is_quantized = False
        yield
    finally:
        if hides:
            model.is_quantized = True


def _check_sharding(trainer: Any) -> None:
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    if is_fsdp1 or trainer.is_deepspeed_enabled:
        raise SliceError(
            f"{'FSDP1' if is_fsdp1 else 'DeepSpeed'} flattens parameters into buffers of its own, "
            "which the checkpoints of with_regions() cannot follow. Use FSDP2 or DDP."
        )
