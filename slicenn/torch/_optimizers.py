"""Keeping optimizers in step when a weight's leaves are replaced."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from slicenn._core import refusals
from slicenn._core.errors import SliceError

Optimizers = Optimizer | Sequence[Optimizer] | None


class Holders:
    """The optimizers given to `split`, `grow` or `merge`. Checks come first, then changes."""

    def __init__(self, given: Optimizers) -> None:
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self.optimizers: list[Any] = list({id(o): o for o in listed}.values())
        for optimizer in self.optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise refusals.not_an_optimizer(optimizer)
        self._groups = [
            {id(p): group for group in o.param_groups for p in group["params"]}
            for o in self.optimizers
        ]

    def _holding(self, leaf: Tensor) -> list[tuple[Any, dict[str, Any]]]:
        pairs = zip(self.optimizers, self._groups, strict=True)
        return [(optimizer, groups[id(leaf)]) for optimizer, groups in pairs if id(leaf) in groups]

    def check_divisible(self, leaf: Tensor) -> None:
        for optimizer, _ in self._holding(leaf):
            state = optimizer.state.get(leaf, {})
            odd = [k for k, v in state.items() if not _per_element(v, leaf) and not _shared(v)]
            if odd or isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.LBFGS):
                raise refusals.indivisible_state(optimizer)

    def check_joinable(self, leaves: Sequence[Tensor]) -> None:
        homes = [[id(group) for _, group in self._holding(leaf)] for leaf in leaves]
        if any(home != homes[0] for home in homes):
            raise refusals.groups_differ()
        for leaf in leaves:
            self.check_divisible(leaf)
        for optimizer, _ in self._holding(leaves[0]):
            states = [optimizer.state.get(leaf, {}) for leaf in leaves]
            counts = [
                {k: float(v) for k, v in s.items() if _shared(v) and v is not None} for s in states
            ]
            if any(count != counts[0] for count in counts):
                raise refusals.steps_differ()

    def source_for_growth(self, leaves: Sequence[Tensor]) -> int:
        """The number of the leaf whose group a grown region joins."""
        held = [number for number, leaf in enumerate(leaves) if self._holding(leaf)]
        if self.optimizers and not held:
            raise SliceError(
                "the optimizer does not hold it, so the new region has no group to join. Leave "
                "out optimizer=, and call optimizer.add_param_group() afterwards."
            )
        for number in held[:1]:
            self.check_divisible(leaves[number])
        return held[0] if held else 0

    def divide(
        self, old: Tensor, new: dict[str, Tensor], cut: Callable[[Tensor, str], Tensor]
    ) -> None:
        """Replace `old` by `new`, whose per-element state is `cut(state, region)`."""
        for optimizer, group in self._holding(old):
            state = optimizer.state.pop(old, {})
            for name, leaf in new.items() if state else ():
                optimizer.state[leaf] = {
                    key: _like(cut(value, name), value, old, leaf)
                    if _per_element(value, old)
                    else copy.deepcopy(value)
                    for key, value in state.items()
                }
            self._swap(optimizer, group, [old], new)

    def join(
        self, old: Sequence[Tensor], new: Tensor, joined: Callable[[list[Any], torch.dtype], Tensor]
    ) -> None:
        """Replace `old` by `new`, whose per-element state is `joined(states, dtype)`."""
        for optimizer, group in self._holding(old[0]):
            states = [optimizer.state.pop(leaf, {}) for leaf in old]
            for leaf, state in zip(old, states, strict=True):
                for key, value in state.items():
                    if _per_element(value, leaf) and optimizer.state[new].get(key) is None:
                        whole = joined([s.get(key) for s in states], value.dtype)
                        optimizer.state[new][key] = _like(whole, value, leaf, new)
                    else:
                        optimizer.state[new].setdefault(key, value)
            self._swap(optimizer, group, old, {"": new})

    def add(self, source: Tensor, name: str, new: Tensor) -> None:
        """Put `new` in the groups of `source`, with fresh state."""
        for optimizer, group in self._holding(source):
            self._swap(optimizer, group, [source], {None: source, name: new})
            if "initial_accumulator_value" in group:  # Adagrad makes its state in its constructor
                options = {
                    k: group[k] for k in ("initial_accumulator_value", "fused") if k in group
                }
                optimizer.state[new] = torch.optim.Adagrad([new], **options).state[new]

    def arrange(self, leaves: Sequence[Tensor]) -> None:
        """Order one weight's leaves as the model does. A saved optimizer is matched by order."""
        ranks = {id(leaf): rank for rank, leaf in enumerate(leaves)}
        for group in {id(g): g for leaf in leaves for _, g in self._holding(leaf)}.values():
            found = {i: ranks[id(p)] for i, p in enumerate(group["params"]) if id(p) in ranks}
            order = sorted(found, key=found.__getitem__)
            for column in (group[key] for key in ("params", "param_names") if key in group):
                for place, value in zip(found, [column[i] for i in order], strict=True):
                    column[place] = value

    def _swap(
        self, optimizer: Any, group: dict[str, Any], old: Sequence[Tensor], new: dict[Any, Tensor]
    ) -> None:
        """Put `new` where the first of `old` stood. A None key keeps that one's name."""
        gone, parameters = {id(leaf) for leaf in old}, group["params"]
        places = [place for place, leaf in enumerate(parameters) if id(leaf) in gone]
        columns: list[tuple[list[Any], list[Any]]] = [(parameters, list(new.values()))]
        if "param_names" in group:
            name = group["param_names"][places[0]]
            stem = name.partition(":")[0]
            columns.append(
                (
                    group["param_names"],
                    [name if r is None else f"{stem}:{r}".rstrip(":") for r in new],
                )
            )
        for column, values in columns:
            for place in reversed(places[1:]):
                del column[place]
            column[places[0] : places[0] + 1] = values
        self._groups[self.optimizers.index(optimizer)].update(
            {id(leaf): group for leaf in new.values()}
        )


def _per_element(value: Any, leaf: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == leaf.shape


def _shared(value: Any) -> bool:
    """Whether a piece of state, such as the step count, holds for every element alike."""
    return (
        value.dim() == 0
        if isinstance(value, Tensor)
        else value is None or isinstance(value, int | float)
    )


def _like(part: Tensor, state: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """`part` of `state`, laid out like `new`, and in its dtype if `state` had `old`'s."""
    dtype = new.dtype if state.dtype == old.dtype else state.dtype
    return torch.empty_like(new, dtype=dtype, device=part.device).copy_(part)
