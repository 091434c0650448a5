"""What slicenn reads from transformers' and TRL's trainers, and tells bitsandbytes' optimizers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from slicenn.torch._compat import internals
from slicenn.torch._compat.libraries import ancestor, holds_adapters

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer

DecayRule = Callable[[nn.Module], Iterable[str]]  # names the parameters that get weight decay


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase | None:
    """The tokenizer that a trainer would save with its model, or None."""
    for holder in (trainer.processing_class, trainer.data_collator):
        for candidate in (holder, getattr(holder, "tokenizer", None)):
            if ancestor(type(candidate), "transformers", "PreTrainedTokenizerBase"):
                return candidate
    return None


def is_from_trl(cls: type) -> bool:
    """Whether a trainer's class is one of TRL's, or derives from one. They tokenize their data."""
    return any(base.__module__.startswith("trl.") for base in cls.__mro__)


def has_ids_above(trainer: Trainer, limit: int) -> bool:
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


def inner_optimizer(trainer: Trainer) -> Optimizer:
    """The trainer's optimizer, without the wrappers of accelerate and DeepSpeed."""
    optimizer = trainer.optimizer
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer) or ancestor(
        type(optimizer), "accelerate", "AcceleratedOptimizer"
    ):
        optimizer = optimizer.optimizer
    return optimizer


def has_default_groups(trainer: Trainer) -> bool:
    """Whether the optimizer has the two groups that `Trainer` makes, with decay and without."""
    if trainer.is_deepspeed_enabled:
        return "optimizer" not in trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    options = [(g.get("name"), g.get("weight_decay")) for g in trainer.optimizer.param_groups]
    return options == [(None, trainer.args.weight_decay), (None, 0.0)]


def has_adapter(model: nn.Module) -> bool:
    return any(map(holds_adapters, model.modules()))


def saves_only_an_adapter(trainer: Trainer) -> bool:
    """`Trainer` saves any other kind of module as its whole state dict, adapters included."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return hasattr(model, "save_pretrained") and has_adapter(model)


def consults_a_reference(trainer: Trainer) -> bool:
    """Whether it is one of TRL's trainers that runs a reference model as it trains."""
    return (
        hasattr(trainer, "ref_model")
        and getattr(trainer, "beta", None) != 0
        and not getattr(trainer.args, "precompute_ref_log_probs", False)
    )


def named_by_weight(
    rule: DecayRule, model: nn.Module, weights: Mapping[nn.Module, Mapping[str, str]]
) -> list[str]:
    """Run a weight decay rule as if the model were unsplit, and return the leaves it picks.

    `weights` maps each split module's leaves, by their parameter names, to their weights' names.
    """
    tables = {owner: internals.own_parameters(owner) for owner in weights}
    try:
        for owner, table in tables.items():
            stock = {weights[owner].get(key, key): value for key, value in table.items()}
            internals.set_own_parameters(owner, stock)
        picked = list(rule(model))
    finally:
        for owner, table in tables.items():
            internals.set_own_parameters(owner, table)
    leaves: dict[str, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for key, attribute in weights.get(module, {}).items():
            leaves.setdefault(prefix + attribute, []).append(prefix + key)
    return [name for stock_name in picked for name in leaves.get(stock_name, [stock_name])]


def extend_overrides(weights: Iterable[tuple[nn.Module, str, Sequence[str]]]) -> None:
    """Apply bitsandbytes' options for a weight, such as 32-bit state, to each of its leaves.

    A weight is given as its module, its name there, and its leaves' parameter names. An optimizer
    reads these options at its first step.
    """
    optim = sys.modules.get("bitsandbytes.optim")
    if optim is None:
        return
    manager = optim.GlobalOptimManager.get_instance()
    known = {(id(m), name): config for m, name, config in manager.module_weight_config_triple}
    for owner, attribute, keys in weights:
        if (id(owner), attribute) not in known:
            continue
        for key in keys:
            if (id(owner), key) not in known:
                manager.register_module_override(owner, key, known[id(owner), attribute])
