"""`with_regions`: a trainer's class, between two classes of slicenn's.

`_Outer` comes first in the method order, so it sees the model before a subclass's constructor
changes it. `_Inner` comes just before `Trainer` and stands in for that class's own methods, so a
subclass's overrides still run.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import TrainOutput

from slicenn._core.errors import SliceError
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.model import base
from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._trainer import checkpoint_files, restoring
from slicenn.hf._trainer.checkpoint_files import has_regions, tokenizer_of
from slicenn.hf._trainer.deepspeed import DeepSpeedRun
from slicenn.hf._trainer.following import OptimizerUpdater, RunState, leaves_by_key
from slicenn.hf._trainer.optimizer import (
    OptimizerGroups,
    Options,
    decay_names,
    has_default_groups,
    ignores_groups,
)
from slicenn.hf._trainer.sentences import for_sentence_transformers
from slicenn.hf._trainer.trainable import TrainableLeaves
from slicenn.hf._trainer.trl import chat_template
from slicenn.hf._trainer.trl.fused_head import trainable_rows_only
from slicenn.hf._trainer.trl.reference import with_reference
from slicenn.hf._trainer.trl.trl_compat import is_from_trl
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._training.groups import check_options, param_groups


def with_regions(cls: type[Trainer]) -> type[Trainer]:
    """A subclass of `Trainer`, or of any subclass such as TRL's, that knows about regions.

    ```py
    groups = {"new": {"lr": 0.01}}
    trainer = with_regions(Trainer)(model, args, train_dataset=data, groups=groups)
    trainer.train()
    trainer.save_model("trained")  # a small folder, for `load`
    ```

    It takes one more keyword, `groups={selector: options}`, for the optimizer that the arguments
    name. For a model with regions:

    - What trained when the trainer was made still trains, in its own dtype. Beside a PEFT adapter,
      so does every region that slicenn has not frozen. If nothing was frozen, a `peft_config`
      takes the place of the base.
    - A callback may freeze, unfreeze, move or add regions, and a resumed run equals the unbroken.
    - A quantized model needs no adapter.
    - Checkpoints and `save_model` hold regions, tokens and any adapter, and not the base. `load`,
      `load_tokens` and `load_regions` take such a folder.
    - With no `ref_model`, the reference of DPO, KTO, GRPO and RLOO is the model as it stood when
      training first began. It costs a copy of what trains.

    `groups` cannot go with `optimizers=`, LOMO, or an optimizer in DeepSpeed's config. The rules
    for no weight decay, and for 8-bit Adam's 32-bit state, go by the weight that a region is in.
    Under `optimizers=`, a leaf that starts to train joins the group whose name selects it, or else
    the first whose weight decay suits it.

    `load_best_model_at_end` keeps a host copy of each region's initial values, and of each weight
    that is unfrozen in mid-run. Rows added after the best checkpoint stay, at their initial values.

    Raises:
        SliceError: If `cls` is no such class. The trainer raises it when it is made with FSDP1,
            vLLM or `groups` that cannot apply, and on a resume from a checkpoint that does not
            fit the model.
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        kind = repr(cls.__name__) if isinstance(cls, type) else f"a {type(cls).__name__} object"
        raise SliceError(
            f"with_regions() takes Trainer or a subclass of it, not {kind}. Write "
            "with_regions(Trainer)(model, args, ...)."
        )
    return cls if issubclass(cls, _Outer) else _subclass(cls)  # type: ignore[arg-type]


@functools.cache
def _subclass(cls: type) -> type:
    mixins = [b for b in (with_reference(cls), for_sentence_transformers(cls), _Inner) if b]
    stock = [] if any(issubclass(mixin, cls) for mixin in mixins) else [cls]
    members = {"__module__": "slicenn.hf", "__doc__": cls.__doc__, "_slicenn_stock": cls}
    return type(cls.__name__, (_Outer, *stock, *mixins), members)


class _Outer(Trainer):
    _slicenn_knows_regions = True  # so the checks of a stock trainer pass over it
    _slicenn_stock: type[Trainer]

    def __init__(self, *args: Any, groups: Options | None = None, **kwargs: Any) -> None:
        if groups is not None:
            check_options(groups)
        model = kwargs.get("model", next((a for a in args if isinstance(a, nn.Module)), None))
        self._slicenn_groups = groups
        self._slicenn_updater = OptimizerUpdater(self)
        self._slicenn_trainable = None
        with contextlib.ExitStack() as stack:
            if isinstance(model, nn.Module) and has_regions(model):
                call = inspect.signature(self._slicenn_stock.__init__).bind(self, *args, **kwargs)
                if is_from_trl(type(self)):
                    stack.enter_context(_supplying_tokens(model, call))
                args, kwargs = call.args[1:], call.kwargs
                self._slicenn_trainable = TrainableLeaves(model)
            super().__init__(*args, **kwargs)
        if groups:
            _check_groups(self, groups)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        is_new = self.optimizer is None
        made = super().create_optimizer(*args, **kwargs)
        if is_new and self._slicenn_groups:
            groups = OptimizerGroups(self.optimizer, self._slicenn_groups)
            groups.divide(self.model)
            self._slicenn_updater.use(groups)
        return made

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return decay_names(super().get_decay_parameter_names, model)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._slicenn_updater.update()
        with trainable_rows_only():
            return super().training_step(*args, **kwargs)


class _Inner(Trainer):
    _slicenn_trainable: TrainableLeaves | None
    _slicenn_updater: OptimizerUpdater
    _slicenn_deepspeed: DeepSpeedRun | None = None

    def __init__(self, model: nn.Module | None = None, *args: Any, **kwargs: Any) -> None:
        trainable, self._slicenn_trainable = self._slicenn_trainable, None
        if trainable is not None and model is not None:
            trainable.restore(model)
        with _accepting_quantized(model):
            super().__init__(model, *args, **kwargs)
        is_fsdp1 = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1
        if is_fsdp1 and has_regions(self.model):
            raise SliceError(
                "FSDP1 flattens parameters into buffers of its own, which the checkpoints of "
                "with_regions() cannot follow. Use FSDP2, DeepSpeed or DDP."
            )

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> TrainOutput:
        checkpoint = kwargs.get("resume_from_checkpoint")
        with contextlib.ExitStack() as run, contextlib.ExitStack() as preparing:
            if self.is_deepspeed_enabled and has_regions(self.model):
                resumes = checkpoint is not None and self._slicenn_is_ours(Path(checkpoint))
                if checkpoint is not None and resumes:
                    self._load_from_checkpoint(checkpoint)
                self._slicenn_deepspeed = DeepSpeedRun(self.model)
                preparing.enter_context(self._slicenn_deepspeed.starting(resumes))
            elif not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
                base.record(ModelIndex(self.model))  # a callback may make the first regions

            def begin() -> None:
                preparing.close()
                if self._slicenn_deepspeed is not None:
                    self._slicenn_deepspeed.begin(resumed=checkpoint is not None)
                self._slicenn_updater.begin()

            callbacks = self.callback_handler.callbacks
            callbacks.insert(0, first := _OnTrainBegin(begin))
            run.callback(callbacks.remove, first)
            return super()._inner_training_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._slicenn_saves_regions(_internal_call):
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        processor = tokenizer_of(self) if self.processing_class is None else self.processing_class
        deepspeed = self._slicenn_deepspeed
        with contextlib.nullcontext() if deepspeed is None else deepspeed.exact_values():
            if checkpoint_files.takes_part(self.model, self.args.should_save):
                is_checkpoint = _internal_call and output_dir is not None and self.is_in_train
                checkpoint_files.save_folder(self.model, processor, folder, is_checkpoint)
        if self.args.should_save:
            torch.save(self.args, folder / "training_args.bin")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.is_in_train:
            self._slicenn_updater.update()
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._slicenn_saves_regions(is_checkpoint=True):
            super()._save_optimizer_and_scheduler(output_dir)
            return
        if self._slicenn_deepspeed is not None:
            with self._slicenn_deepspeed.saving():
                self.model_wrapped.save_checkpoint(output_dir, exclude_frozen_parameters=True)
        elif self.is_fsdp_enabled:  # `Trainer` would write the whole model too
            from accelerate.utils import save_fsdp_optimizer

            plugin = self.accelerator.state.fsdp_plugin
            save_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, output_dir)
        else:
            super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            if self._slicenn_deepspeed is not None or self.is_fsdp_enabled:
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))
            self._slicenn_updater.state().write(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        state = None if checkpoint is None else RunState.read(Path(checkpoint))
        with contextlib.ExitStack() as stack:
            if state is not None and not self.is_deepspeed_enabled:
                self._slicenn_updater.restore_groups(state)
                if self.is_fsdp_enabled:
                    stack.enter_context(_training_only(self.model, set(state.stepped)))
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        if self._slicenn_is_ours(Path(resume_from_checkpoint)):
            self._slicenn_resume(Path(resume_from_checkpoint))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._slicenn_load_best():
            super()._load_best_model()

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # As `Trainer` does with the files that it knows, this waits for a running upload to end.
        uploading = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if uploading and not self.args.hub_always_push:
            return
        pushes = self.is_world_process_zero() and self.args.hub_strategy != "end"
        if pushes and Path(checkpoint_folder, IN_FOLDER).is_file():
            checkpoint_files.copy_model_files(Path(checkpoint_folder), Path(self.args.output_dir))
        super()._push_from_checkpoint(checkpoint_folder)

    def _slicenn_saves_regions(self, is_checkpoint: bool) -> bool:
        """A run that has had regions keeps to their checkpoints, even once all are merged."""
        had_regions = is_checkpoint and self.is_in_train and self._slicenn_updater.regions
        return has_regions(self.model) or bool(had_regions)

    def _slicenn_is_ours(self, checkpoint: Path) -> bool:
        """The stock `Trainer`'s checkpoint has the whole model, unless that has an adapter."""
        has_adapter = has_regions(self.model) and adapter_holder(self.model) is not None
        return has_adapter or (checkpoint / IN_FOLDER).is_file()

    def _slicenn_resume(self, checkpoint: Path) -> None:
        model, updater, state = self.model, self._slicenn_updater, RunState.read(checkpoint)
        checkpoint_files.check_adapters(model, checkpoint)
        if state is None:
            restoring.restore_values(model, checkpoint)
        else:
            updater.before_restoring()
            goes_back = self.args.load_best_model_at_end and not self.is_deepspeed_enabled
            kept = updater.base_values if goes_back else None
            restoring.resume(model, tokenizer_of(self), checkpoint, state.regions, kept)
            updater.restore_flags(state)
        # PEFT cannot load beside partitioned weights, and DeepSpeed restores all that trains.
        if not any(map(is_partitioned, model.parameters())):
            checkpoint_files.restore_adapters(model, checkpoint)

    def _slicenn_load_best(self) -> bool:
        """Load the best checkpoint, unless it is a stock one. Returns whether it did."""
        self.accelerator.wait_for_everyone()  # the first rank may still be writing it
        checkpoint = Path(self.state.best_model_checkpoint)
        if not self._slicenn_is_ours(checkpoint):
            return False
        if self._slicenn_deepspeed is not None:
            with self._slicenn_deepspeed.loading():
                Trainer._load_best_model(self)
        else:
            checkpoint_files.check_adapters(self.model, checkpoint)
            restoring.go_back(self.model, checkpoint, self._slicenn_updater.base_values)
            checkpoint_files.restore_adapters(self.model, checkpoint)
        return True


class _OnTrainBegin(TrainerCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._function()


def _supplying_tokens(
    model: nn.Module, call: inspect.BoundArguments
) -> contextlib.AbstractContextManager[None]:
    """Give a call of a TRL trainer's constructor its tokenizer, and its chat template's tokens."""
    kinds = {name: parameter.kind for name, parameter in call.signature.parameters.items()}
    keywords = next((n for n, kind in kinds.items() if kind is inspect.Parameter.VAR_KEYWORD), None)
    others = {} if keywords is None else call.arguments.setdefault(keywords, {})
    args = call.arguments.get("args", others.get("args"))
    given = call.arguments if "processing_class" in kinds else others
    # A subclass that takes no tokenizer may pass one of its own.
    if "processing_class" in kinds and given.get("processing_class") is None:
        given["processing_class"] = chat_template.default_tokenizer(model, args)
    return chat_template.cloning_chat_template(model, given.get("processing_class"), args)


def _check_groups(trainer: Trainer, groups: Options) -> None:
    param_groups(trainer.model, groups)  # raises if a selector matches nothing, or two overlap
    if trainer.optimizer is not None:
        raise SliceError(
            "groups applies to the optimizer that the arguments name, and optimizers= gives "
            "another. Make that one from param_groups(), or leave it out."
        )
    if trainer.is_deepspeed_enabled and not has_default_groups(trainer):
        raise SliceError(
            "groups applies to the optimizer that the arguments name, and DeepSpeed's config gives "
            'another. Take "optimizer" out of that config, or leave groups out.'
        )
    if "lomo" in trainer.args.optim:  # it steps during the backward pass, at one rate
        raise ignores_groups(trainer.args.optim.value)


@contextlib.contextmanager
def _training_only(model: nn.Module, keys: set[str]) -> Iterator[None]:
    """FSDP2's loader expects optimizer state for the parameters that train, and for no other."""
    with contextlib.ExitStack() as stack:
        for key, leaf in leaves_by_key(ModelIndex(model)).items():
            stack.callback(leaf.array.requires_grad_, leaf.array.requires_grad)
            leaf.array.requires_grad_(key in keys)
        yield


def _accepting_quantized(model: Any) -> contextlib.AbstractContextManager[object]:
    """`Trainer` refuses a quantized model that has no adapter, in a function of its own."""
    can_train = getattr(getattr(model, "hf_quantizer", None), "is_trainable", False)
    if not (can_train and has_regions(model) and vars(model).get("is_quantized")):
        return contextlib.nullcontext()
    is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
    return mock.patch.object(model, "is_quantized", is_frozen)
