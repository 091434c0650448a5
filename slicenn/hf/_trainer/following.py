"""Keeping a run right while callbacks freeze, unfreeze, move and add regions."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor, nn
from transformers import Trainer

from slicenn._core.errors import SliceError, listing
from slicenn._core.model.weight import leaves_of
from slicenn._core.selector import join
from slicenn.hf._trainer.checkpoint_files import has_regions
from slicenn.hf._trainer.optimizer import OptimizerGroups, inner_optimizer, named, parameters_of
from slicenn.hf._trainer.restoring import BaseValues
from slicenn.torch._compat import ddp
from slicenn.torch._compat.distributed import reshard
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._surgery.optimizers import OptimizerSync
from slicenn.torch._training.freezing import set_trainable

FILE = "trainable.json"


@dataclass
class RunState:
    """What a checkpoint needs besides values to go on as its run did. See `leaves_by_key`."""

    trains: list[str]
    groups: list[list[str | None]]  # the optimizer's. None is a parameter outside the model
    stepped: list[str]  # those that the optimizer has state for
    regions: list[str]  # the address of each region that the run has had

    @classmethod
    def read(cls, checkpoint: Path) -> RunState | None:
        """None for a checkpoint without optimizer, or one from slicenn 0.2."""
        file = checkpoint / FILE
        try:
            return cls(**json.loads(file.read_text(encoding="utf-8"))) if file.is_file() else None
        except (TypeError, ValueError) as error:
            raise SliceError(f"{file}: it is damaged ({error}). Use another checkpoint.") from error

    def write(self, checkpoint: Path) -> None:
        (checkpoint / FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")


def leaves_by_key(index: ModelIndex) -> dict[str, Leaf]:
    """Every leaf, by a name that says which elements it has and that no wrapper changes."""
    return {
        join(weight.owners[0].module_path, key): leaf
        for weight in index.weights
        for key, leaf in zip(weight.keys, leaves_of(weight), strict=True)
    }


class OptimizerUpdater:
    """Brings a trainer's optimizer and DDP wrapper up to date with its model before each step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.groups: OptimizerGroups | None = None
        self.base_values = BaseValues()
        self.regions: set[str] = set()  # as in `RunState`
        self._signature: list[tuple[str, int, bool]] = []
        # The model's parameters that train or are in the optimizer, as of the last update.
        self._known: set[Tensor] = set()
        self._trained: set[Tensor] = set()  # those of them that train
        self._left_out: set[Tensor] | None = None  # those that the optimizer was made without

    def use(self, groups: OptimizerGroups) -> None:
        self.groups, self._left_out = groups, None

    def begin(self) -> None:
        """Take note of the model, once the trainer has prepared it and before any callback runs."""
        trainer, index = self._trainer, ModelIndex(self._trainer.model)
        if not trainer.is_deepspeed_enabled:
            held = self._in_optimizer()
            if self._left_out is None:
                self._left_out = {p for p in index.model.parameters() if p.requires_grad} - held
                self._known = set()
            if has_regions(trainer.model):
                self._update_optimizer(index)
        self._record(index, [])

    def update(self) -> None:
        trainer = self._trainer
        reshard(trainer.model.modules())
        if _signature(trainer.model) == self._signature:
            return
        if not (self.regions or has_regions(trainer.model)):
            return  # it trains as under the stock class
        if trainer.is_deepspeed_enabled:
            raise SliceError(
                "DeepSpeed fixes what trains when a run begins, so regions cannot be frozen, "
                "unfrozen, moved or added in mid-run. Use DDP, or a new trainer for each phase."
            )
        index = ModelIndex(trainer.model)
        self._update_optimizer(index)
        unfrozen = [parameter for parameter in _trainable(index) if parameter not in self._trained]
        ddp.rewrap(trainer.model_wrapped, unfrozen)
        self._record(index, unfrozen)

    def state(self) -> RunState:
        leaves = leaves_by_key(ModelIndex(self._trainer.model))
        keys = {leaf.array: key for key, leaf in leaves.items()}
        trains = [key for parameter, key in keys.items() if parameter.requires_grad]
        if self._trainer.is_deepspeed_enabled:  # its optimizer holds flat buffers
            return RunState(trains, [], [], sorted(self.regions))
        optimizer = self._groups().optimizer
        groups = [[keys.get(p) for p in group["params"]] for group in optimizer.param_groups]
        stepped = [key for parameter, key in keys.items() if optimizer.state.get(parameter)]
        return RunState(trains, groups, stepped, sorted(self.regions))

    def restore_flags(self, state: RunState) -> None:
        """Have those leaves train that did when the checkpoint was written."""
        index, trains = ModelIndex(self._trainer.model), set(state.trains)
        leaves = leaves_by_key(index)
        if absent := sorted(trains - leaves.keys()):
            raise _missing_error(absent)
        train = [leaf for key, leaf in leaves.items() if key in trains]
        set_trainable(index, train, [leaf for key, leaf in leaves.items() if key not in trains])
        self.regions.update(state.regions)

    def restore_groups(self, state: RunState) -> None:
        """Put each parameter where it stood in the checkpoint's optimizer."""
        leaves, groups = leaves_by_key(ModelIndex(self._trainer.model)), self._groups()
        saved = [key for keys in state.groups for key in keys]
        if absent := [key for key in saved if key is not None and key not in leaves]:
            raise _missing_error(absent)
        in_model = {leaf.array for leaf in leaves.values()} | self._known
        others = [p for p in parameters_of(groups.optimizer) if p not in in_model]
        if len(others) != saved.count(None):
            raise _missing_error(["parameters outside the model"])
        members = [
            [others.pop(0) if key is None else leaves[key].array for key in keys]
            for keys in state.groups
        ]
        groups.arrange(members, self._trainer.lr_scheduler)
        self._left_out = None

    def before_restoring(self) -> None:
        """Note the model's parameters, of which an optimizer that was given may hold some."""
        self._known = set(self._trainer.model.parameters()) if self._trainer.optimizer else set()

    def _groups(self) -> OptimizerGroups:
        optimizer = inner_optimizer(self._trainer)
        if self.groups is None or self.groups.optimizer is not optimizer:
            self.groups, self._left_out = OptimizerGroups(optimizer), None
        return self.groups

    def _in_optimizer(self) -> set[Tensor]:
        return set(parameters_of(self._groups().optimizer))

    def _update_optimizer(self, index: ModelIndex) -> None:
        """Take what has left the model out of the optimizer, and put in what now trains."""
        trainer, groups, held = self._trainer, self._groups(), self._in_optimizer()
        sync = OptimizerSync(groups.optimizer)
        for parameter in (held & self._known).difference(index.model.parameters()):
            sync.remove(parameter)
        settled = held | (self._left_out or set())
        new = [x for x in index.leaves() if x.array.requires_grad and x.array not in settled]
        if new:
            decaying = named(index.model, trainer.get_decay_parameter_names(index.model))
            groups.add(index, new, decaying, trainer.lr_scheduler)

    def _record(self, index: ModelIndex, unfrozen: list[Tensor]) -> None:
        trainer = self._trainer
        self._signature = _signature(index.model)
        self.regions.update(leaf.address for leaf in index.leaves() if leaf.region is not None)
        if trainer.is_deepspeed_enabled:
            return
        if trainer.args.load_best_model_at_end:
            self.base_values.keep(index, set(unfrozen))
        self._trained = set(_trainable(index))
        self._known = self._trained | self._in_optimizer().intersection(index.model.parameters())


def _signature(model: nn.Module) -> list[tuple[str, int, bool]]:
    return [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]


def _trainable(index: ModelIndex) -> list[Tensor]:
    return [parameter for parameter in index.model.parameters() if parameter.requires_grad]


def _missing_error(keys: list[str]) -> SliceError:
    return SliceError(
        f"the checkpoint's run trained {listing(keys, 3)}, which this one lacks. Make the model "
        "and the trainer as they were made for that run."
    )
