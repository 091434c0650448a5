"""The checks that a split model makes when a `Trainer` takes a step with it.

A stock trainer knows nothing of regions, and with some settings it would train or save the wrong
thing in silence. Those settings are refused before the first step. A split module learns of the
step when the trainer calls its `train()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError, warn
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn._core.tables.vocabulary import remembered_tokenizer
from slicenn.torch._compat.distributed import flattened_by, gathered, is_sharded, reshard
from slicenn.torch._compat.libraries import WRAPPED_NAMES
from slicenn.torch._storage import flattened
from slicenn.torch._storage.state import SplitState, splits
from slicenn.torch._transformers import callers, trainers

if TYPE_CHECKING:
    from transformers import Trainer, TrainerState

FROZEN = "_slicenn_frozen"  # on a module: its regions that slicenn froze, as "weight:region"
_RUN = "_slicenn_run"  # on a trainer: its `_Run`
_DIGEST = "slicenn_digest"  # in a region's saved optimizer state: which elements it is for


class _Leaf(NamedTuple):
    """One leaf of a split weight, as one of the weight's modules holds it."""

    module_path: str  # with the names of any wrappers
    module: nn.Module
    attribute: str  # the weight's name in the module
    split: SplitState
    name: str  # the region's
    key: str  # the leaf's name among the module's parameters
    parameter: Tensor

    @property
    def label(self) -> str:
        return f"{self.split.path}: {self.name!r}"

    @property
    def is_training_region(self) -> bool:
        return self.name != REST and self.parameter.requires_grad

    @property
    def digest(self) -> int:
        return int(self.split.partition.digest(self.name), 16)


@dataclass
class _Run:
    """What has been checked of one call of `Trainer.train`."""

    state: TrainerState  # it is new for each call
    step: int
    accepted: set[Tensor]  # the regions that may train without being in the optimizer's groups


def note_frozen(module: nn.Module, attribute: str, region: str, frozen: bool) -> None:
    """Record that slicenn has set a region's `requires_grad`, so that PEFT's changes show."""
    entry, known = {f"{attribute}:{region}"}, set(vars(module).pop(FROZEN, ()))
    if known := known | entry if frozen else known - entry:
        vars(module)[FROZEN] = tuple(sorted(known))


def is_frozen_on_purpose(module: nn.Module, attribute: str, region: str) -> bool:
    """Whether `freeze`, `train_only` or a loaded file was the last of slicenn to set its flag."""
    return f"{attribute}:{region}" in vars(module).get(FROZEN, ())


def is_unused_original(path: str) -> bool:
    """Whether the path leads into a module that PEFT keeps beside the copy that it trains."""
    return "original_module" in path.split(".")


def decayed(rule: trainers.DecayRule, model: nn.Module) -> list[str]:
    """The parameters that a trainer's rule gives weight decay, if it sees a leaf as its weight."""
    weights: dict[nn.Module, dict[str, str]] = {}
    for leaf in _leaves(model):
        weights.setdefault(leaf.module, {})[leaf.key] = leaf.attribute
    return trainers.named_by_weight(rule, model, weights)


def check_running_trainer() -> None:
    """If a trainer is taking a step, raise unless it will train and save the regions rightly."""
    trainer = callers.running_trainer()
    if trainer is None:
        return
    run: _Run | None = vars(trainer).get(_RUN)
    if run is None or run.state is not trainer.state:
        vars(trainer)[_RUN] = _check_first_step(trainer)
    elif run.step != trainer.state.global_step and _is_stock(trainer):
        run.step = trainer.state.global_step
        _check_in_optimizer(trainer, _leaves(trainer.model), run.accepted)


def _check_first_step(trainer: Trainer) -> _Run:
    leaves, is_stock = _leaves(trainer.model), _is_stock(trainer)
    trainers.extend_overrides((x.module, x.attribute, [x.key]) for x in leaves)
    _check_tokenizer(trainer, leaves)
    if leaves and trainer.state.global_step > 0:
        _check_resumed_state(trainer, leaves)
    training = {leaf.parameter for leaf in leaves if leaf.is_training_region}
    engine = next(filter(None, (flattened_by(leaf.parameter) for leaf in leaves)), None)
    if is_stock and engine is not None:
        is_dense = any(leaf.module._slicenn_format == "dense" for leaf in leaves)
        if is_dense and trainer.args.save_strategy != "no":
            raise SliceError(flattened.explanation(engine))
    elif is_stock:
        for check in (_frozen_by_peft, _narrowed, _wrong_decay, _wrong_reference, _not_saved):
            if message := check(trainer, leaves):
                raise SliceError(message)
        if trainers.has_default_groups(trainer) and not trainer.is_deepspeed_enabled:
            _check_in_optimizer(trainer, leaves, set())
        if leaves and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            _save_digests(trainer, leaves)
        if leaves and trainers.saves_only_an_adapter(trainer):
            # A stock trainer comes here without `slicenn.hf`, which alone can write a folder.
            from slicenn.hf._trainer.checkpoint_files import extend_save_model

            extend_save_model(trainer)
    return _Run(trainer.state, trainer.state.global_step, training)


def _is_stock(trainer: Trainer) -> bool:
    return not getattr(trainer, "_slicenn_knows_regions", False)


def _remedy(trainer: Trainer) -> str:
    return f"Make the trainer from slicenn.hf.with_regions({type(trainer).__name__})"


def _leaves(model: nn.Module) -> list[_Leaf]:
    reshard(model.modules())
    return [
        _Leaf(path, module, attribute, split, *leaf)
        for path, module in model.named_modules()
        for attribute, split in splits(module).items()
        for leaf in zip(
            split.names, split.keys(attribute), split.leaves(module, attribute), strict=True
        )
    ]


def _check_in_optimizer(trainer: Trainer, leaves: Sequence[_Leaf], accepted: set[Tensor]) -> None:
    """Refuse a region that a callback has made or unfrozen, and that the optimizer lacks."""
    held = accepted.union(_parameters(trainer.optimizer))
    for leaf in leaves:
        is_lost = leaf.is_training_region and leaf.parameter not in held
        if is_lost and not flattened_by(leaf.parameter):
            raise SliceError(
                f"{leaf.label} was made or unfrozen after the trainer made its optimizer, so it "
                f"would never move. {_remedy(trainer)}."
            )


def _save_digests(trainer: Trainer, first: Sequence[_Leaf]) -> None:
    """Have the optimizer's saved state say which elements each region had.

    A checkpoint matches state to parameters by position, and a moved region keeps its position.
    """
    model, first_keys = trainer.model, {(leaf.module_path, leaf.key) for leaf in first}

    def add_digests(optimizer: Optimizer, saved: StateDict) -> None:
        regions = {leaf.parameter: leaf for leaf in _leaves(model) if leaf.name != REST}
        for number, leaf in enumerate(map(regions.get, _parameters(optimizer))):
            if leaf and saved["state"].get(number):
                saved["state"][number] = {**saved["state"][number], _DIGEST: leaf.digest}
            elif leaf and (leaf.module_path, leaf.key) not in first_keys:  # it has yet to step
                saved["param_groups"][0].setdefault(_DIGEST, {})[number] = leaf.digest

    trainers.inner_optimizer(trainer).register_state_dict_post_hook(add_digests)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _check_resumed_state(trainer: Trainer, leaves: Sequence[_Leaf]) -> None:
    """Take the digests of `_save_digests` out of the loaded optimizer, and compare them.

    A region that a callback has moved again since has lost its state, and with it the digest.
    """
    optimizer = trainers.inner_optimizer(trainer)
    by_position = optimizer.param_groups[0].pop(_DIGEST, {})
    digests = {p: by_position[n] for n, p in enumerate(_parameters(optimizer)) if n in by_position}
    digests |= {p: state.pop(_DIGEST) for p, state in optimizer.state.items() if _DIGEST in state}
    for leaf in leaves:
        if leaf.name != REST and digests.get(leaf.parameter, leaf.digest) != leaf.digest:
            raise SliceError(
                f"{leaf.label} held other elements in the checkpoint's run, and a stock trainer's "
                "checkpoint does not say which. Put the region where it was before making the "
                "trainer. The checkpoints of slicenn.hf.with_regions() restore moved regions."
            )


def _frozen_by_peft(trainer: Trainer, leaves: Sequence[_Leaf]) -> str | None:
    if not trainers.has_adapter(trainer.model):
        return None
    for leaf in leaves:
        if leaf.name == REST or leaf.parameter.requires_grad:
            continue
        is_meant = is_frozen_on_purpose(leaf.module, leaf.attribute, leaf.name)
        if not (is_meant or is_unused_original(leaf.module_path)):
            return (
                f"{leaf.label} would not train, as PEFT freezes all but its adapter. "
                f"{_remedy(trainer)}. Or call unfreeze() once PEFT has wrapped the model, or "
                "freeze() if the region is to stay as it is."
            )
    return None


def _narrowed(trainer: Trainer, leaves: Sequence[_Leaf]) -> str | None:
    if trainer.is_deepspeed_enabled:  # it updates an fp32 copy
        return None
    for leaf in leaves:
        stored, parameter = leaf.split.region_dtypes.get(leaf.name), leaf.parameter
        if stored and parameter.requires_grad and parameter.itemsize < stored.itemsize:
            return (
                f"{leaf.label} was stored in {dtype_name(stored)} and has been cast to "
                f"{dtype_name(parameter.dtype)}, which rounds small updates away. "
                f"{_remedy(trainer)}."
            )
    return None


def _wrong_decay(trainer: Trainer, leaves: Sequence[_Leaf]) -> str | None:
    if not (trainer.args.weight_decay and trainers.has_default_groups(trainer)):
        return None
    rule = trainer.get_decay_parameter_names
    right = set(decayed(rule, trainer.model))
    wrong = right.symmetric_difference(rule(trainer.model))
    groups = trainers.inner_optimizer(trainer).param_groups
    decays = {p: bool(group["weight_decay"]) for group in groups for p in group["params"]}
    for leaf in leaves:
        name = join(leaf.module_path, leaf.key)
        # An optimizer of the user's own may have two such groups, with the leaf in the right one.
        is_right = name not in wrong or decays.get(leaf.parameter) == (name in right)
        if leaf.parameter.requires_grad and not is_right:
            return (
                f"{leaf.label} would not get the weight decay of its weight, as the trainer goes "
                f"by names. {_remedy(trainer)}, or give the region a name without 'bias' or 'norm'."
            )
    return None


def _wrong_reference(trainer: Trainer, leaves: Sequence[_Leaf]) -> str | None:
    if not trainers.consults_a_reference(trainer):
        return None
    reference = trainer.ref_model
    if reference is None and trainers.has_adapter(trainer.model):
        for leaf in leaves:
            if leaf.parameter.requires_grad and not _is_in_adapter(leaf):
                return (
                    f"{leaf.label} trains, and the reference model would change with it, as that "
                    f"is this model with its adapter disabled. {_remedy(trainer)}, or pass a "
                    "ref_model."
                )
    name = getattr(reference, "name_or_path", None)
    if not name or name != getattr(trainer.model, "name_or_path", None):
        return None
    reference_weights = {
        _without_wrappers(path): weight for path, weight in reference.named_parameters()
    }
    for leaf in leaves:
        weight = reference_weights.get(_without_wrappers(join(leaf.module_path, leaf.attribute)))
        if weight is not None and _differs(weight, leaf, resumed=trainer.state.global_step > 0):
            return (
                f"{leaf.label} has values that the reference model lacks, as that was loaded from "
                f"{name!r}. {_remedy(trainer)}, or pass a copy of this model as ref_model."
            )
    return None


def _is_in_adapter(leaf: _Leaf) -> bool:
    return "modules_to_save" in leaf.module_path.split(".")


def _differs(weight: Tensor, leaf: _Leaf, resumed: bool) -> bool:
    """Whether a stock weight differs from the region. After a resume only its shape can tell."""
    split = leaf.split
    if leaf.name == REST or not (type(weight) is nn.Parameter or is_sharded(weight)):
        return False  # packed values cannot be compared
    if weight.shape != split.shape:
        return True
    if resumed:
        return False
    in_reference = gathered(weight.detach())[split.partition.elements[leaf.name].key()]
    region = gathered(leaf.parameter.detach()).to(in_reference)
    return not torch.allclose(
        region, in_reference, rtol=2**-7, atol=2**-22
    )  # half precision rounds


def _without_wrappers(path: str) -> tuple[str, ...]:
    return tuple(step for step in path.split(".") if step not in WRAPPED_NAMES)


def _not_saved(trainer: Trainer, leaves: Sequence[_Leaf]) -> str | None:
    if trainer.args.save_strategy == "no" or not trainers.saves_only_an_adapter(trainer):
        return None
    for leaf in leaves:
        is_saved = _is_in_adapter(leaf) or leaf.split.saved_with_adapters
        if leaf.parameter.requires_grad and not is_saved:
            return (
                f"{leaf.label} trains, and the trainer's checkpoints would hold only the PEFT "
                f"adapter. {_remedy(trainer)}, or give it slicenn.hf.RegionsCallback()."
            )
    return None


def _check_tokenizer(trainer: Trainer, leaves: Sequence[_Leaf]) -> None:
    """Given no tokenizer, TRL loads one by the model's name, which lacks the added tokens."""
    tokenizer, config = trainers.tokenizer_of(trainer), getattr(trainer.model, "config", None)
    size = getattr(config, "vocab_size", None)
    rows = [x for x in leaves if isinstance(x.module, nn.Embedding) and x.split.shape[0] == size]
    if tokenizer is None or not rows:
        return
    last_id = max(tokenizer.get_vocab().values())
    for leaf in rows:
        elements = leaf.split.partition.elements[leaf.name]
        if not (leaf.parameter.requires_grad and isinstance(elements, Block)):
            continue
        if as_indices(elements.axes[0]).min() <= last_id:
            continue
        message = (
            f"{leaf.label} has rows that the trainer's tokenizer has no tokens for, so no text "
            "reaches them. Pass the tokenizer that they were added to as processing_class."
        )
        if _is_stock(trainer) and trainers.is_from_trl(type(trainer)):
            message += f" {_remedy(trainer)}, and it is the default."
        are_for_text = remembered_tokenizer(leaf.module) or trainers.is_from_trl(type(trainer))
        if are_for_text and not trainers.has_ids_above(trainer, last_id):
            raise SliceError(message)
        warn(message)  # the data has, or may have, their ids already
        return
