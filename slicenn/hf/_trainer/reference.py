"""The reference model of TRL's trainers, as the model itself with its earlier values."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from slicenn._core.errors import SliceError
from slicenn._core.files.container import replace_file
from slicenn._core.selector import join
from slicenn.hf._trainer.checkpoints import adapted, has_regions, takes_part
from slicenn.torch._compat.distributed import (
    gathered,
    is_sharded,
    local_part,
    reshard,
    sharded_like,
)
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._module.weights import ModelIndex

FILE = "reference.safetensors"
TRAINERS = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")


class Reference(nn.Module):
    """Runs a trainer's model with the values that it had before it trained.

    It holds a copy of each parameter that trains, adapters' too, and nothing else.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer = trainer
        self.values: dict[str, Tensor] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.trainer.model
        with torch.no_grad(), _evaluating(model), self._in_place():
            return model(*args, **kwargs)

    def remember(self) -> None:
        """Copy whatever is about to train for the first time."""
        for key, parameter in self._parameters_by_key().items():
            if parameter.requires_grad and key not in self.values:
                self.values[key] = parameter.detach().clone()

    def follow(self, share: float) -> None:
        """Move that share of the way to the model."""
        for parameter, values in self._pairs():
            values.mul_(1 - share).add_(parameter.detach(), alpha=share)

    def save(self, folder: Path, should_save: bool) -> None:
        whole = {key: gathered(values).cpu().contiguous() for key, values in self.values.items()}
        if should_save:
            replace_file(folder / FILE, lambda path: safetensors.torch.save_file(whole, path))

    def read(self, folder: Path) -> dict[str, Tensor]:
        """What `save` wrote, laid out as the model's parameters are."""
        saved, parameters = safetensors.torch.load_file(folder / FILE), self._parameters_by_key()
        for key, values in saved.items():
            if key not in parameters or parameters[key].shape != values.shape:
                raise SliceError(
                    f"{key}: the checkpoint's reference holds it, and the model does not. Make the "
                    "model and the trainer as they were made for that run."
                )
        return {
            key: sharded_like(values.to(parameters[key].device, copy=True), parameters[key])
            for key, values in saved.items()
        }

    def _parameters_by_key(self) -> dict[str, nn.Parameter]:
        """A leaf's key tells its elements, and stays the same through wrapping and sharding."""
        return {
            join(weight.owners[0].module_path, key): parameter
            for weight in ModelIndex(self.trainer.model).weights
            for key, parameter in zip(weight.keys, weight.leaves, strict=True)
        }

    def _pairs(self) -> list[tuple[nn.Parameter, Tensor]]:
        parameters = self._parameters_by_key()
        for key in self.values.keys() - parameters.keys():
            raise SliceError(
                f"{key}: it has trained, and has since been split or merged, so the reference "
                "cannot put its values back. Make a new trainer after changing regions."
            )
        return [
            (parameters[key], values.to(parameters[key])) for key, values in self.values.items()
        ]

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        """No version changes, since this may stand between a forward pass and its backward pass."""
        pairs = self._pairs()
        now = [p.data.clone() if is_sharded(p) else p.data for p, _ in pairs]
        try:
            _put(pairs)
            yield
        finally:
            reshard(self.trainer.model.modules())
            _put([(parameter, values) for (parameter, _), values in zip(pairs, now, strict=True)])


def _put(pairs: list[tuple[nn.Parameter, Tensor]]) -> None:
    for parameter, values in pairs:
        if is_sharded(parameter):  # FSDP2 gathers from that very memory
            local_part(parameter).data.copy_(local_part(values))
        else:
            parameter.data = values
    torch.clear_autocast_cache()  # it knows a parameter by identity


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode, bitsandbytes may repack a weight for the processor, and end its training."""
    training = [m for m in model.modules() if m.training and not hasattr(m, "compute_dtype")]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class _Keeper(TrainerCallback):
    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.reference.remember()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        syncs = getattr(args, "sync_ref_model", False)
        if syncs and state.global_step % args.ref_model_sync_steps == 0:
            self.reference.follow(args.ref_model_mixup_alpha)


def with_reference(cls: type) -> type | None:
    """A class to put just above the trainer of TRL's that `cls` derives from, if there is one."""
    stock: Any = next(filter(None, (ancestor(cls, "trl", name) for name in TRAINERS)), None)
    if stock is None:
        return None
    signature = inspect.signature(stock.__init__)

    class WithReference(stock):
        """While TRL's constructor runs it finds no `ref_model` and no `beta`, and so loads none."""

        _slicenn_hidden = False
        _slicenn_reference: Reference | None = None
        ref_model = _Hidden(None)
        if "ref_model" not in signature.parameters:
            beta = _Hidden(0.0)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            call = signature.bind(self, *args, **kwargs)
            given = call.arguments
            model, settings = given.get("model"), given.get("args")
            if not has_regions(model):
                super().__init__(*args, **kwargs)
                return
            if getattr(settings, "use_vllm", False):
                raise SliceError(
                    "vLLM takes weights by their parameters' names, and so cannot take regions. "
                    "Set use_vllm=False."
                )
            if given.get("ref_model") is not None:
                super().__init__(*args, **kwargs)
                return
            _check_version(stock)
            reference, holder = Reference(self), adapted(model)  # type: ignore[arg-type]
            adapters = set(holder.peft_config) if holder else set()
            is_peft = given.get("peft_config") or ancestor(type(model), "peft", "PeftModel")
            if "ref_model" in signature.parameters and not is_peft:
                given["ref_model"] = reference
            with _hiding(self, settings):
                super().__init__(*call.args[1:], **call.kwargs)
            if holder and "ref" in set(holder.peft_config) - adapters:
                _delete_adapter(holder, "ref")  # TRL's copy, which the reference makes needless
            if "ref_model" in signature.parameters or self.beta != 0:
                self.ref_model = self._slicenn_reference = reference
                self.add_callback(_Keeper(reference))

        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            if not self._slicenn_hidden:
                return super()._precompute_ref_logps(*args, **kwargs)
            if self.is_fsdp_enabled:
                raise SliceError(
                    "precompute_ref_log_probs needs the model before FSDP has sharded it. Turn it "
                    "off, as the reference needs no second model, or pass a ref_model."
                )
            # Nothing has trained yet, so the model is its own reference.
            self._slicenn_hidden, self.ref_model = False, self.model
            try:
                return super()._precompute_ref_logps(*args, **kwargs)
            finally:
                self._slicenn_hidden = True

        def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
            super()._save_optimizer_and_scheduler(output_dir)
            if self._slicenn_reference and takes_part(self.model, self.args.should_save):
                self._slicenn_reference.save(Path(output_dir), self.args.should_save)

        def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
            reference, folder = self._slicenn_reference, Path(resume_from_checkpoint)
            if reference is None:
                super()._load_from_checkpoint(resume_from_checkpoint, model)
                return
            reference.remember()
            saved = reference.read(folder) if (folder / FILE).is_file() else {}
            if getattr(self.args, "precompute_ref_log_probs", False):
                _check_precomputed(reference.values, saved)
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            reference.values.update(saved)

    return WithReference


class _Hidden:
    """An attribute of a trainer that reads as `blank` while TRL's constructor runs."""

    def __init__(self, blank: object) -> None:
        self.blank = blank

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None or self.name not in vars(trainer):
            raise AttributeError(self.name)
        return self.blank if trainer._slicenn_hidden else vars(trainer)[self.name]

    def __set__(self, trainer: Any, value: object) -> None:
        vars(trainer)[self.name] = value


@contextlib.contextmanager
def _hiding(trainer: Any, settings: Any) -> Iterator[None]:
    """TRL's way to sync a reference needs a second model, so `_Keeper` does that instead."""
    syncs = getattr(settings, "sync_ref_model", False)
    # TRL refuses these two with it, and still should.
    syncs = syncs and settings.beta != 0 and not getattr(settings, "precompute_ref_log_probs", 0)
    trainer._slicenn_hidden = True
    try:
        if syncs:
            settings.sync_ref_model = False
        yield
    finally:
        trainer._slicenn_hidden = False
        if syncs:
            settings.sync_ref_model = True


def _check_version(stock: type) -> None:
    version = sys.modules["trl"].__version__
    if version.startswith("0.") or ".experimental." in stock.__module__:
        raise SliceError(
            f"the {stock.__name__} of TRL {version} finds its reference model in ways that "
            "with_regions() cannot follow. Upgrade TRL."
        )


def _delete_adapter(model: Any, name: str) -> None:
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.delete_adapter(name)
    for parameter, trains in flags:
        parameter.requires_grad = trains


def _check_precomputed(own: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for key in own.keys() & saved.keys():
        if not torch.equal(own[key], saved[key]):
            raise SliceError(
                f"{key}: the reference's log-probabilities were precomputed from other values than "
                "the checkpoint's run began with. Make the model as it was made for that run."
            )
