"""Which of a transformers model's parameters `from_pretrained` drew at random.

`from_pretrained` sets `_is_hf_initialized` on each parameter that it took from the checkpoint, so
that its initializers pass over it. It does not set it on those that they then fill.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from slicenn.torch._compat.libraries import ancestor

_LOADED = "_is_hf_initialized"


def drawn_at_random(modules: Iterable[nn.Module], skip: Callable[[nn.Module], bool]) -> set[int]:
    """The ids of such parameters, in the transformers models among `modules`, outermost first.

    A model that `skip` picks is passed over, with all that is in it.
    """
    drawn, seen = set[int](), set[nn.Module]()
    for model in modules:
        if model not in seen and ancestor(type(model), "transformers", "PreTrainedModel"):
            seen.update(model.modules())
            if not skip(model):
                drawn.update(map(id, _drawn(model)))
    return drawn


def forget_checkpoint(model: Any) -> None:
    """Make a model look as one that was loaded whole, from a checkpoint that has no name."""
    model.name_or_path = model.config.name_or_path = ""
    if hasattr(model.config, "_commit_hash"):  # transformers 4
        model.config._commit_hash = None
    for parameter in model.parameters():
        setattr(parameter, _LOADED, True)


def _drawn(model: nn.Module) -> list[nn.Parameter]:
    unmarked = [p for p in model.parameters() if not getattr(p, _LOADED, False)]
    if len(unmarked) < len(list(model.parameters())):
        return unmarked
    return _task_layers(model) if getattr(model, "name_or_path", None) else []


def _task_layers(model: Any) -> list[nn.Parameter]:
    """The parameters that a checkpoint may lack, in a copy of a model that has lost the marks."""
    parts = [model.base_model, model.get_output_embeddings()]
    known = {id(p) for part in parts if isinstance(part, nn.Module) for p in part.parameters()}
    return [
        parameter
        for name, parameter in model.named_parameters()
        if id(parameter) not in known or "pooler" in name.split(".")
    ]
