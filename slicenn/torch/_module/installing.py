"""Putting a weight's leaves, or a plain parameter, into the modules that own it.

A module stays the same object, with its hooks and its own `forward`. Only its class and its
parameters change, and for all the owners of a weight they change in one uninterruptible step.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import NamedTuple

from torch import Tensor, nn

from slicenn.torch._compat import ddp, internals
from slicenn.torch._storage import plans
from slicenn.torch._storage.state import SplitState

SPLITS = "_slicenn_splits"  # the attribute that maps each split weight's name to its record


def splits(module: nn.Module) -> Mapping[str, SplitState]:
    """The module's own split weights, by attribute name."""
    return vars(module).get(SPLITS, {})


class Change(NamedTuple):
    """What one module is to become."""

    module: nn.Module
    cls: type
    parameters: dict[str, Tensor | None]
    splits: Mapping[str, SplitState]

    @classmethod
    def of(cls, module: nn.Module) -> Change:
        """A change that leaves the module as it is."""
        return cls(module, type(module), dict(internals.own_parameters(module)), splits(module))

    def with_weight(
        self, name: str, split: SplitState | None, parameters: Mapping[str, Tensor]
    ) -> Change:
        """This change, with `parameters` where the weight `name` stood among the others."""
        old_keys = self.splits[name].keys(name) if name in self.splits else (name,)
        items, gone = list(self.parameters.items()), set(old_keys)
        start = next((i for i, (key, _) in enumerate(items) if key in gone), len(items))
        later = [(key, value) for key, value in items[start:] if key not in gone]
        others = {other: each for other, each in self.splits.items() if other != name}
        return self._replace(
            parameters=dict([*items[:start], *parameters.items(), *later]),
            splits=others if split is None else others | {name: split},
        )


def apply(changes: Iterable[Change]) -> None:
    """Make the changes: all of them or, if a signal such as Ctrl-C comes first, none."""
    changes = list(changes)
    steps: list[Callable[[], object]] = []
    for module, cls, parameters, new_splits in changes:
        attributes = {internals.PARAMETERS: parameters, **_rebound_forwards(module, cls)}
        if new_splits or SPLITS in vars(module):
            attributes[SPLITS] = new_splits
        steps.append(functools.partial(object.__setattr__, module, "__class__", cls))
        steps.append(functools.partial(vars(module).update, attributes))
    ddp.note_change()
    # Python handles signals only between bytecodes, and these calls run none.
    list(map(operator.methodcaller("__call__"), steps))
    for change in changes:
        prepare(change.module)
        if isinstance(change.module, nn.RNNBase):
            internals.refresh_flat_weights(change.module)


def prepare(module: nn.Module) -> None:
    """Register the module with its split weights, and build the plans that it will need."""
    for name, split in splits(module).items():
        split.modules[id(module)] = module
        planners = getattr(type(module), "_slicenn_planners", ()) if name == "weight" else ()
        split.prepare_plans((plans.assembly, *planners), split.leaves(module, name)[0].device)


def _rebound_forwards(module: nn.Module, cls: type) -> dict[str, object]:
    """The new class's `forward`, for each attribute in which the module keeps its old one.

    accelerate's hooks keep the bound method, which would otherwise outlive the class.
    """
    return {
        name: MethodType(cls.forward, module)  # type: ignore[attr-defined]
        for name, value in vars(module).items()
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    }
