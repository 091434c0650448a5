"""The reference model of TRL's trainers, as the model itself with its earlier values."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from slicenn._core.elements import Elements, Shape
from slicenn._core.errors import SliceError
from slicenn._core.files.scratch import replace_file
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.hf._model.adapters import adapter_holder, is_peft_model
from slicenn.hf._trainer.checkpoint_files import has_regions, takes_part
from slicenn.hf._trainer.following import leaves_by_key
from slicenn.hf._trainer.trl import trl_compat
from slicenn.hf._trainer.trl.fused_head import log_probs_only
from slicenn.torch._compat.distributed import gathered, sharded_like
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._module.split_module import using_regions_format
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight
from slicenn.torch._storage.assemble import dense
from slicenn.torch._training.freezing import eval_mode

if TYPE_CHECKING:
    from peft import PeftModel

FILE = "reference.safetensors"
TRAINERS = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")


class _Place(NamedTuple):
    """Where a leaf lies in its weight."""

    path: str
    shape: Shape  # the weight's
    elements: Elements
    is_rest: bool

    @classmethod
    def of(cls, leaf: Leaf) -> _Place:
        weight, name = leaf.weight, leaf.name
        return cls(weight.path, weight.shape, weight.partition.elements[name], name == REST)


class Reference(nn.Module):
    """Runs a trainer's model with the values that it had before it trained.

    It holds a copy of each leaf that has trained, adapters' too. Once a region has been merged, it
    also holds the rest of that weight.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer
        self.values: dict[str, Tensor] = {}  # see `leaves_by_key`
        self._places: dict[str, _Place] = {}

    def forward(self, *args: Any, **kwargs: Any) -> object:
        model = self.trainer.model
        swapped = trl_compat.swapped_values(model, self._pairs())
        with torch.no_grad(), eval_mode(model.modules()), swapped, log_probs_only():
            return model(*args, **kwargs)

    def remember(self) -> None:
        """Copy whatever is about to train for the first time."""
        for key, leaf in self._leaves().items():
            if key not in self.values and (leaf.array.requires_grad or self._has_rest(leaf)):
                self.values[key], self._places[key] = leaf.array.detach().clone(), _Place.of(leaf)

    def move_towards_model(self, share: float) -> None:
        for parameter, values in self._pairs():
            values.mul_(1 - share).add_(parameter.detach(), alpha=share)

    def save(self, folder: Path, should_save: bool) -> None:
        self._leaves()
        whole = {key: gathered(values).cpu().contiguous() for key, values in self.values.items()}
        if should_save:
            replace_file(folder / FILE, lambda path: safetensors.torch.save_file(whole, path))

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Take what `save` wrote, once the model has the regions of that checkpoint."""
        leaves = leaves_by_key(ModelIndex(self.trainer.model))
        for key, values in saved.items():
            if key not in leaves or leaves[key].array.shape != values.shape:
                raise SliceError(
                    f"{key}: the checkpoint's reference holds it, and the model does not. Make the "
                    "model and the trainer as they were made for that run."
                )
        self.values = {key: values for key, values in self.values.items() if key in leaves}
        for key, values in saved.items():
            parameter = leaves[key].array
            self.values[key] = sharded_like(values.to(parameter.device, copy=True), parameter)
        self._places = {key: _Place.of(leaves[key]) for key in self.values}

    def _has_rest(self, leaf: Leaf) -> bool:
        """Whether it holds the `rest` of the leaf's weight, which may lie under the leaf too."""
        weight = leaf.weight
        return join(weight.owners[0].module_path, weight.keys[0]) in self.values

    def _leaves(self) -> dict[str, Leaf]:
        """The model's leaves by key, once the copies have followed any split or merge."""
        index = ModelIndex(self.trainer.model)
        leaves = leaves_by_key(index)
        changed = {self._places[key].path for key in self.values.keys() - leaves.keys()}
        for weight in (weight for weight in index.weights if weight.path in changed):
            self._resplit_copies(weight, {k: x for k, x in leaves.items() if x.weight is weight})
        return leaves

    @torch.no_grad()
    def _resplit_copies(self, weight: Weight, leaves: Mapping[str, Leaf]) -> None:
        """Put the copies of a weight's old leaves together, and cut them as it is now cut."""
        old = [key for key, place in self._places.items() if place.path == weight.path]
        shapes = [self._places[key].shape for key in old]
        if weight.packed or any(any(map(operator.gt, shape, weight.shape)) for shape in shapes):
            raise SliceError(
                f"{weight.path}: it has trained, and has since shrunk or been quantized again, so "
                "the reference cannot put its values back. Make a new trainer after that change."
            )
        dtype = torch.promote_types(weight.dtype, torch.float32)
        whole = dense(weight.partition, weight.floats, dtype).clone()
        for key in sorted(old, key=lambda key: not self._places[key].is_rest):
            whole[self._places.pop(key).elements.key()] = self.values.pop(key).to(whole)
        for key, leaf in leaves.items():
            self._places[key] = _Place.of(leaf)
            self.values[key] = whole[self._places[key].elements.key()].to(leaf.array, copy=True)

    def _pairs(self) -> list[tuple[nn.Parameter, Tensor]]:
        leaves = self._leaves()
        return [(leaves[key].array, x.to(leaves[key].array)) for key, x in self.values.items()]


class _SyncCallback(TrainerCallback):
    """Does what TRL's `sync_ref_model` asks for."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        syncs = getattr(args, "sync_ref_model", False)
        if syncs and state.global_step % args.ref_model_sync_steps == 0:
            self.reference.move_towards_model(args.ref_model_mixup_alpha)


def with_reference(cls: type) -> type | None:
    """A subclass of the TRL trainer that `cls` derives from, if that trainer has a reference."""
    stock: Any = next(filter(None, (ancestor(cls, "trl", name) for name in TRAINERS)), None)
    if stock is None:
        return None
    signature = inspect.signature(stock.__init__)

    class WithReference(stock):
        """While TRL's constructor runs it finds no `ref_model` and no `beta`, and so loads none."""

        _slicenn_hidden = False
        _slicenn_reference: Reference | None = None
        ref_model = trl_compat.HiddenAttribute(None)
        if "ref_model" not in signature.parameters:
            beta = trl_compat.HiddenAttribute(0.0)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            call = signature.bind(self, *args, **kwargs)
            given = call.arguments
            model: Any = given.get("model")
            settings = given.get("args")
            if not has_regions(model):
                super().__init__(*args, **kwargs)
                return
            if getattr(settings, "use_vllm", False):
                raise SliceError(
                    "vLLM takes weights by their parameters' names, and so cannot take regions. "
                    "Set use_vllm=False."
                )
            if (explicit := given.get("ref_model")) is not None:
                # It is never saved, so it needs no warning when ZeRO-3 takes it.
                with using_regions_format(explicit.modules() if has_regions(explicit) else []):
                    super().__init__(*args, **kwargs)
                return
            trl_compat.check_version(stock)
            plugin = getattr(settings, "deepspeed_plugin", None)
            if plugin is not None and plugin.zero_stage == 3 and getattr(settings, "beta", 1) != 0:
                raise SliceError(
                    "under DeepSpeed ZeRO-3, the model cannot be its own reference. Pass a copy of "
                    "it as ref_model, or use ZeRO-2 or FSDP2."
                )
            reference, holder = Reference(self), adapter_holder(model)
            adapters = set(holder.peft_config) if holder else set()
            is_peft = given.get("peft_config") or is_peft_model(model)
            if "ref_model" in signature.parameters and not is_peft:
                given["ref_model"] = reference
            with trl_compat.hiding_reference(self, settings):
                super().__init__(*call.args[1:], **call.kwargs)
            if holder and "ref" in set(holder.peft_config) - adapters:
                _delete_adapter(holder, "ref")  # TRL's copy, which the reference makes needless
            if "ref_model" in signature.parameters or self.beta != 0:
                self.ref_model = self._slicenn_reference = reference
                self.add_callback(_SyncCallback(reference))

        def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
            if self._slicenn_reference is not None:
                self._slicenn_reference.remember()
            return super().training_step(*args, **kwargs)

        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> object:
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

        def _load_from_checkpoint(
            self, resume_from_checkpoint: str, model: nn.Module | None = None
        ) -> None:
            reference, folder = self._slicenn_reference, Path(resume_from_checkpoint)
            if reference is None:
                super()._load_from_checkpoint(resume_from_checkpoint, model)
                return
            reference.remember()
            saved = safetensors.torch.load_file(folder / FILE) if (folder / FILE).is_file() else {}
            if getattr(self.args, "precompute_ref_log_probs", False):
                _check_precomputed(reference.values, saved)
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            reference.restore(saved)

    return WithReference


def _delete_adapter(model: PeftModel, name: str) -> None:
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.delete_adapter(name)
    for parameter, trains in flags:
        parameter.requires_grad = trains


def _check_precomputed(current: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    for key in current.keys() & saved.keys():
        if not torch.equal(current[key].cpu(), saved[key]):
            raise SliceError(
                f"{key}: the reference's log-probabilities were precomputed from other values than "
                "the checkpoint's run began with. Make the model as it was made for that run."
            )
