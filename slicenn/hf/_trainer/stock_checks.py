"""The checks that a split model makes when a `Trainer` takes a step with it.

A stock trainer knows nothing of regions, and with some settings it would train or save the wrong
thing in silence. Those settings are refused before the first step. A split module learns of the
step when the trainer calls its `train()`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerState

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError, warn
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.tables.vocabulary import remembered_tokenizer
from slicenn.hf._model.adapters import adapter_holder
from slicenn.hf._trainer import optimizer as optimizers
from slicenn.hf._trainer.checkpoint_files import extend_save_model, tokenizer_of
from slicenn.hf._trainer.following import leaves_by_key
from slicenn.hf._trainer.optimizer import has_default_groups, inner_optimizer, parameters_of
from slicenn.hf._trainer.trainable import is_meant_frozen, is_unused
from slicenn.hf._trainer.trl.trl_compat import is_from_trl
from slicenn.torch._compat.distributed import WHAT_FAILS, flattened_by, gathered, reshard
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight
from slicenn.torch._storage.state import splits

_RUN = "_slicenn_run"  # on a trainer: its `_Run`
_DIGEST = "slicenn_digest"  # in a region's saved optimizer state: which elements it is for


@dataclass
class _Run:
    """What has been checked of one call of `Trainer.train`."""

    state: TrainerState  # it is new for each call
    step: int
    accepted: set[Tensor]  # the parameters that may train without being in the optimizer's groups


def check_step(trainer: Trainer) -> None:
    """Raise unless a trainer that is taking a step will train and save the regions rightly."""
    run: _Run | None = vars(trainer).get(_RUN)
    if run is None or run.state is not trainer.state:
        _check_first_step(trainer)
        trainable = {p for p in trainer.model.parameters() if p.requires_grad}
        vars(trainer)[_RUN] = _Run(trainer.state, trainer.state.global_step, trainable)
    elif run.step != trainer.state.global_step and _is_stock(trainer):
        run.step = trainer.state.global_step
        _check_in_optimizer(trainer, run.accepted)


def _check_first_step(trainer: Trainer) -> None:
    model = trainer.model
    leaves = [leaf for leaf in ModelIndex(model).leaves() if leaf.region is not None]
    optimizers.extend_overrides(model)
    _check_tokenizer(trainer, leaves)
    if leaves and trainer.state.global_step > 0:
        _check_resumed_state(trainer, leaves)
    if not _is_stock(trainer):
        return
    if engine := next(filter(None, map(flattened_by, model.parameters())), None):
        is_dense = any(m._slicenn_format == "dense" for m in filter(splits, model.modules()))
        if is_dense and trainer.args.save_strategy != "no":
            raise SliceError(WHAT_FAILS[engine])
        return
    if not leaves:
        return
    for check in (_frozen_by_peft, _narrowed, _wrong_decay, _wrong_reference, _not_saved):
        if message := check(trainer, leaves):
            raise SliceError(message)
    if has_default_groups(trainer) and not trainer.is_deepspeed_enabled:
        _check_in_optimizer(trainer, set())
    if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        _save_digests(trainer)
    if _saves_only_an_adapter(trainer):
        extend_save_model(trainer)


def _is_stock(trainer: Trainer) -> bool:
    return not getattr(trainer, "_slicenn_knows_regions", False)


def _label(leaf: Leaf) -> str:
    return f"{leaf.weight.path}: {leaf.name!r}"


def _remedy(trainer: Trainer) -> str:
    return f"Make the trainer from slicenn.hf.with_regions({type(trainer).__name__})"


def _check_in_optimizer(trainer: Trainer, accepted: set[Tensor]) -> None:
    """Refuse a region that a callback has made or unfrozen, and that the optimizer lacks."""
    reshard(trainer.model.modules())
    held = accepted.union(parameters_of(trainer.optimizer))
    lost = {p for p in trainer.model.parameters() if p.requires_grad and p not in held}
    for leaf in ModelIndex(trainer.model).leaves() if lost else ():
        if leaf.name != REST and leaf.array in lost and not flattened_by(leaf.array):
            raise SliceError(
                f"{_label(leaf)} was made or unfrozen after the trainer made its optimizer, so it "
                f"would never move. {_remedy(trainer)}."
            )


def _digest(leaf: Leaf) -> int:
    return int(leaf.weight.partition.digest(leaf.name), 16)


def _save_digests(trainer: Trainer) -> None:
    """Have the optimizer's saved state say which elements each region had.

    A checkpoint matches state to parameters by position, and a moved region keeps its position.
    """
    model = trainer.model
    first_keys = set(leaves_by_key(ModelIndex(model)))

    def add_digests(optimizer: Optimizer, saved: StateDict) -> None:
        numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
        for key, leaf in leaves_by_key(ModelIndex(model)).items():
            if leaf.name == REST or (number := numbers.get(leaf.array)) is None:
                continue
            if saved["state"].get(number):
                saved["state"][number] = {**saved["state"][number], _DIGEST: _digest(leaf)}
            elif key not in first_keys:  # it has yet to step
                saved["param_groups"][0].setdefault(_DIGEST, {})[number] = _digest(leaf)

    inner_optimizer(trainer).register_state_dict_post_hook(add_digests)


def _check_resumed_state(trainer: Trainer, leaves: Sequence[Leaf]) -> None:
    """Take the digests of `_save_digests` out of the loaded optimizer, and compare them.

    A region that a callback has moved again since has lost its state, and with it the digest.
    """
    optimizer = inner_optimizer(trainer)
    by_number = optimizer.param_groups[0].pop(_DIGEST, {})
    digests = {p: by_number[n] for n, p in enumerate(parameters_of(optimizer)) if n in by_number}
    digests |= {p: state.pop(_DIGEST) for p, state in optimizer.state.items() if _DIGEST in state}
    for leaf in leaves:
        if leaf.name != REST and digests.get(leaf.array, _digest(leaf)) != _digest(leaf):
            raise SliceError(
                f"{_label(leaf)} held other elements in the checkpoint's run, and a stock "
                "trainer's checkpoint does not say which. Put the region where it was before "
                "making the trainer. The checkpoints of slicenn.hf.with_regions() restore moved "
                "regions."
            )


def _frozen_by_peft(trainer: Trainer, leaves: Sequence[Leaf]) -> str | None:
    for leaf in leaves if adapter_holder(trainer.model) is not None else ():
        is_frozen = leaf.name != REST and not leaf.array.requires_grad
        if is_frozen and not (is_meant_frozen(leaf) or is_unused(leaf)):
            return (
                f"{_label(leaf)} would not train, as PEFT freezes all but its adapter. "
                f"{_remedy(trainer)}. Or call unfreeze() once PEFT has wrapped the model, or "
                "freeze() if the region is to stay as it is."
            )
    return None


def _narrowed(trainer: Trainer, leaves: Sequence[Leaf]) -> str | None:
    if trainer.is_deepspeed_enabled:  # it updates an fp32 copy
        return None
    for leaf in leaves:
        split, parameter = leaf.weight.split, leaf.array
        stored = split and split.region_dtypes.get(leaf.name)
        if stored and parameter.requires_grad and parameter.itemsize < stored.itemsize:
            return (
                f"{_label(leaf)} was stored in {dtype_name(stored)} and has been cast to "
                f"{dtype_name(parameter.dtype)}, which rounds small updates away. "
                f"{_remedy(trainer)}."
            )
    return None


def _wrong_decay(trainer: Trainer, leaves: Sequence[Leaf]) -> str | None:
    if not (trainer.args.weight_decay and has_default_groups(trainer)):
        return None
    model, rule = trainer.model, trainer.get_decay_parameter_names
    right = optimizers.named(model, optimizers.decay_names(rule, model))
    wrong = right ^ optimizers.named(model, rule(model))
    groups = inner_optimizer(trainer).param_groups
    decays = {p: bool(group["weight_decay"]) for group in groups for p in group["params"]}
    for leaf in (leaf for leaf in leaves if leaf.array.requires_grad):
        # An optimizer of the user's own may have two such groups, with the leaf in the right one.
        if leaf.array in wrong and decays.get(leaf.array) != (leaf.array in right):
            return (
                f"{_label(leaf)} would not get the weight decay of its weight, as the trainer goes "
                f"by names. {_remedy(trainer)}, or give the region a name without 'bias' or 'norm'."
            )
    return None


def _wrong_reference(trainer: Trainer, leaves: Sequence[Leaf]) -> str | None:
    """It concerns those of TRL's trainers that run a reference model as they train."""
    is_precomputed = getattr(trainer.args, "precompute_ref_log_probs", False)
    if not hasattr(trainer, "ref_model") or getattr(trainer, "beta", None) == 0 or is_precomputed:
        return None
    reference = trainer.ref_model
    if reference is None and adapter_holder(trainer.model) is not None:
        for leaf in leaves:
            if leaf.array.requires_grad and not _is_in_adapter(leaf):
                return (
                    f"{_label(leaf)} trains, and the reference model would change with it, as that "
                    f"is this model with its adapter disabled. {_remedy(trainer)}, or pass a "
                    "ref_model."
                )
    name = getattr(reference, "name_or_path", None)
    if not name or name != getattr(trainer.model, "name_or_path", None):
        return None
    weights = ModelIndex(trainer.accelerator.unwrap_model(reference)).weights
    stock = {path: w for w in weights for path in w.paths if w.split is None and not w.packed}
    for leaf in leaves:
        twins = (stock[path] for path in leaf.paths if path in stock and leaf.name != REST)
        if any(_differs(twin, leaf, resumed=trainer.state.global_step > 0) for twin in twins):
            return (
                f"{_label(leaf)} has values that the reference model lacks, as that was loaded "
                f"from {name!r}. {_remedy(trainer)}, or pass a copy of this model as ref_model."
            )
    return None


def _is_in_adapter(leaf: Leaf) -> bool:
    return "modules_to_save" in leaf.weight.path.split(".")


def _differs(stock: Weight, leaf: Leaf, resumed: bool) -> bool:
    """Whether a stock weight differs from the region. After a resume only its shape can tell."""
    if resumed or stock.shape != leaf.weight.shape:
        return stock.shape != leaf.weight.shape
    in_stock = stock.rest_floats()[leaf.weight.partition.elements[leaf.name].key()]
    region = gathered(leaf.array.detach()).to(in_stock)
    return not torch.allclose(region, in_stock, rtol=2**-7, atol=2**-22)  # half precision rounds


def _saves_only_an_adapter(trainer: Trainer) -> bool:
    """`Trainer` saves any other kind of module as its whole state dict, adapters included."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return hasattr(model, "save_pretrained") and adapter_holder(model) is not None


def _not_saved(trainer: Trainer, leaves: Sequence[Leaf]) -> str | None:
    if trainer.args.save_strategy == "no" or not _saves_only_an_adapter(trainer):
        return None
    for leaf in leaves:
        is_saved = _is_in_adapter(leaf) or (
            leaf.weight.split and leaf.weight.split.saved_with_adapters
        )
        if leaf.array.requires_grad and not is_saved:
            return (
                f"{_label(leaf)} trains, and the trainer's checkpoints would hold only the PEFT "
                f"adapter. {_remedy(trainer)}, or give it slicenn.hf.RegionsCallback()."
            )
    return None


def _check_tokenizer(trainer: Trainer, leaves: Sequence[Leaf]) -> None:
    """Given no tokenizer, TRL loads one by the model's name, which lacks the added tokens."""
    tokenizer, config = tokenizer_of(trainer), getattr(trainer.model, "config", None)
    tables = {
        leaf: module
        for leaf in leaves
        for module, _ in reversed(leaf.weight.attributes)  # the first has the tokenizer
        if isinstance(module, nn.Embedding) and leaf.array.requires_grad
        if leaf.weight.shape[0] == getattr(config, "vocab_size", None)
    }
    if tokenizer is None or not tables:
        return
    last_id = max(tokenizer.get_vocab().values())
    for leaf, module in tables.items():
        elements = leaf.weight.partition.elements[leaf.name]
        if not isinstance(elements, Block) or as_indices(elements.axes[0]).min() <= last_id:
            continue
        message = (
            f"{_label(leaf)} has rows that the trainer's tokenizer has no tokens for, so no text "
            "reaches them. Pass the tokenizer that they were added to as processing_class."
        )
        if _is_stock(trainer) and is_from_trl(type(trainer)):
            message += f" {_remedy(trainer)}, and it is the default."
        are_for_text = remembered_tokenizer(module) or is_from_trl(type(trainer))
        if are_for_text and not _has_ids_above(trainer, last_id):
            raise SliceError(message)
        warn(message)  # the data has, or may have, their ids already
        return


def _has_ids_above(trainer: Trainer, limit: int) -> bool:
    """Whether the training set is tokenized, and has a larger id. A stream is not read."""
    rows = trainer.train_dataset
    is_indexed = hasattr(rows, "__len__") and not isinstance(rows, IterableDataset)
    for row in (rows[number] for number in range(len(rows) if is_indexed else 0)):
        names = [name for name in row if name.endswith("_ids")] if isinstance(row, Mapping) else []
        if not names:
            return False
        if any(np.max(np.asarray(row[n]), initial=0) > limit for n in names if n != "position_ids"):
            return True
    return False
