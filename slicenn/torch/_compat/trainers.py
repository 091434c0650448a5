"""What slicenn reads from transformers' and TRL's trainers, and tells bitsandbytes' optimizers."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from slicenn.torch._compat import internals
from slicenn.torch._compat.libraries import ancestor


def tokenizer_of(trainer: Any) -> Any:
    """The tokenizer that a trainer would save with its model, or None."""
    for holder in (trainer.processing_class, trainer.data_collator):
        for found in (holder, getattr(holder, "tokenizer", None)):
            if ancestor(type(found), "transformers", "PreTrainedTokenizerBase"):
                return found
    return None


def has_adapter(model: nn.Module) -> bool:
    return any(vars(module).get("peft_config") for module in model.modules())


def consults_a_reference(trainer: Any) -> bool:
    """Whether it is one of TRL's trainers that runs a reference model as it trains."""
    return (
        hasattr(trainer, "ref_model")
        and getattr(trainer, "beta", None) != 0
        and not getattr(trainer.args, "precompute_ref_log_probs", False)
    )


def named_by_weight(
    rule: Any, model: nn.Module, weights: Mapping[nn.Module, Mapping[str, str]]
) -> list[str]:
    """The names of the parameters that `rule(model)` picks, if it sees each leaf as its weight.

    `weights` gives, for each owner, its leaves' keys and the attribute that each is a part of.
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
    """Have what bitsandbytes was told of a weight, such as 32-bit state, hold for its leaves.

    Each weight is its owner, its attribute and its leaves' keys. An optimizer reads the overrides
    at its first step.
    """
    optim = sys.modules.get("bitsandbytes.optim")
    if optim is None:
        return
    manager = optim.GlobalOptimManager.get_instance()
    known = {(id(m), name): config for m, name, config in manager.module_weight_config_triple}
    for owner, attribute, keys in weights:
        for key in keys if (id(owner), attribute) in known else ():
            if (id(owner), key) not in known:
                manager.register_module_override(owner, key, known[id(owner), attribute])
