"""A trainer's optimizer: options by selector or by weight, and groups that follow the model."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer

from slicenn._core.errors import SliceError
from slicenn._core.selector import Groups, select
from slicenn.torch._compat import internals
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._storage.state import splits

Options = Groups[Mapping[str, object]]
Name = str | tuple[str, ...]  # a group's: the selectors that claim its leaves
Group = dict[str, Any]
_TAG = re.compile(r":\w+@\w+$")  # what the name of a leaf adds to its weight's
# The lists in which torch's and transformers' schedulers keep one item for each group.
_RATES, _SCHEDULES = ("base_lrs", "_last_lr"), ("lr_lambdas", "min_lrs")


class OptimizerGroups:
    """Decides which group of an optimizer each leaf belongs in.

    A group's `"name"` is the selector that claims its leaves, as in `param_groups`.
    """

    def __init__(self, optimizer: Optimizer, options: Options | None = None) -> None:
        self.optimizer = optimizer
        self._options: dict[Name, Mapping[str, object]] = dict((options or {}).items())
        # The groups as the trainer made them: by default, one with weight decay and one without.
        self._templates = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]

    def divide(self, model: nn.Module) -> None:
        """Divide each group by the selectors. Every part keeps the options that are not given."""
        claims = _claims(ModelIndex(model).leaves(), self._options)
        made, held = list(self.optimizer.param_groups), set(parameters_of(self.optimizer))
        if any(parameter.requires_grad and parameter not in held for parameter in claims):
            raise ignores_groups(type(self.optimizer).__name__)
        self.optimizer.param_groups.clear()
        # The unclaimed come first, as a trainer logs the rate of the first group.
        for name in (None, *self._options):
            for group in made:
                if members := [p for p in group["params"] if claims.get(p) == name]:
                    self.optimizer.add_param_group(self._claimed(group, name) | {"params": members})

    def add(
        self,
        index: ModelIndex,
        leaves: Sequence[Leaf],
        decaying: Collection[Tensor],
        scheduler: LRScheduler | None,
    ) -> None:
        """Put each of `leaves` in the group that it would have had from the start."""
        names = [group["name"] for group in self.optimizer.param_groups if "name" in group]
        claims = _claims(index.leaves(), [*self._options, *names])
        for leaf in leaves:
            group = self._group_for(claims.get(leaf.array), leaf.array in decaying, scheduler)
            group["params"].append(leaf.array)
            group.get("param_names", []).append(leaf.address)

    def arrange(self, members: Sequence[Sequence[Tensor]], scheduler: LRScheduler | None) -> None:
        """Give the groups these parameters, ahead of a saved state that has their options."""
        if len(members) < len(self.optimizer.param_groups):
            raise SliceError(
                "the checkpoint's optimizer has fewer groups than this one. Make the trainer with "
                "the groups that it had in that run."
            )
        while len(self.optimizer.param_groups) < len(members):
            self._add_group(self._templates[0], scheduler)
        for group, parameters in zip(self.optimizer.param_groups, members, strict=True):
            group["params"][:] = parameters

    def _claimed(self, options: Group, name: Name | None) -> Group:
        return options if name is None else {**options, "name": name, **self._options[name]}

    def _group_for(self, name: Name | None, decays: bool, scheduler: LRScheduler | None) -> Group:
        groups = self.optimizer.param_groups
        alike = [group for group in groups if group.get("name", "default") == (name or "default")]
        if not self._options:
            return _by_decay(alike or groups, decays)
        wanted = self._claimed(_by_decay(self._templates, decays), name)
        for group in alike:
            if group.get("weight_decay") == wanted.get("weight_decay"):
                return group
        return self._add_group(wanted, scheduler)

    def _add_group(self, options: Group, scheduler: LRScheduler | None) -> Group:
        """Add an empty group, whose rate is as far along the schedule as the first group's."""
        first = self.optimizer.param_groups[0]
        self.optimizer.add_param_group({**options, "params": []})
        group = self.optimizer.param_groups[-1]
        peak = group["lr"]
        if "initial_lr" in first:
            started = max(self.optimizer.param_groups[:-1], key=lambda g: g["initial_lr"])
            progress = started["lr"] / started["initial_lr"] if started["initial_lr"] else 1
            group.update(initial_lr=peak, lr=peak * progress)
        for name, item in zip(_RATES, (peak, group["lr"]), strict=True):
            getattr(scheduler, name, []).append(item)
        for name in _SCHEDULES:
            items = getattr(scheduler, name, [])
            items.extend(items[:1])
        return group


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


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def decay_names(rule: Callable[[nn.Module], Iterable[str]], model: nn.Module) -> list[str]:
    """The parameters that a trainer's rule gives weight decay, if it sees a leaf as its weight."""
    with contextlib.ExitStack() as stack:
        for module in filter(splits, model.modules()):
            table = internals.own_parameters(module)
            stack.callback(internals.set_own_parameters, module, table)
            internals.set_own_parameters(module, {_TAG.sub("", k): p for k, p in table.items()})
        picked = set(rule(model))
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return [name for name in names if _TAG.sub("", name) in picked]


def named(model: nn.Module, names: Iterable[str]) -> set[Tensor]:
    """The parameters of those names, as a trainer looks them up."""
    parameters = dict(model.named_parameters())
    return {parameters[name] for name in names if name in parameters}


def extend_overrides(model: nn.Module) -> None:
    """Apply bitsandbytes' options for a weight, such as 32-bit state, to each of its leaves.

    An optimizer reads these options at its first step.
    """
    if (optim := sys.modules.get("bitsandbytes.optim")) is None:
        return
    manager, modules = optim.GlobalOptimManager.get_instance(), set(model.modules())
    known = {(m, name): config for m, name, config in manager.module_weight_config_triple}
    for (module, name), config in known.items():
        split = splits(module).get(name) if module in modules else None
        for key in () if split is None else split.keys(name):
            if (module, key) not in known:
                manager.register_module_override(module, key, config)


def ignores_groups(optimizer: str) -> SliceError:
    return SliceError(
        f"groups: the optimizer {optimizer!r} does not step the leaves by its parameter groups. "
        "Choose another, or leave groups out."
    )


def _claims(leaves: Sequence[Leaf], names: Collection[Name]) -> dict[Tensor, Name]:
    """For each parameter that one of `names` selects, the first that does."""
    claims: dict[Tensor, Name] = {}
    for name in names:
        # A group's regions may have been merged since, or its name may be no selector.
        with contextlib.suppress(SliceError):
            for leaf in select(leaves, [name]):
                claims.setdefault(leaf.array, name)
    return claims


def _by_decay(groups: Sequence[Group], decays: bool) -> Group:
    """The first group that has weight decay, or that has none, or else the first."""
    return next((g for g in groups if bool(g.get("weight_decay")) == decays), groups[0])
