"""Moving optimizers' groups and state when a weight's leaves are replaced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core.errors import SliceError
from slicenn._core.model import editor as core
from slicenn._core.model.editor import Membership, is_shared
from slicenn._core.model.weight import leaves_of
from slicenn.mlx._module.weights import Leaf, Weight, flat_keys
from slicenn.mlx._storage.arrays import can_train, owned
from slicenn.mlx._training.groups import GroupedOptimizer

Optimizers = Optimizer | Sequence[Optimizer] | None
State = dict[str, mx.array]  # what an optimizer keeps for one leaf


class _StockState(NamedTuple):
    """`GroupedOptimizer`'s methods for a stock optimizer, whose state is a tree like the model."""

    optimizer: Optimizer

    def containers(self, weight: Weight) -> list[Any]:
        routes = [path.split(".") for path in weight.paths]
        nodes = [self._node(steps) for route in routes for steps in (route[:-1], route)]
        return [node for node in nodes if node is not None]

    def entry(self, leaf: Leaf) -> tuple[Optimizer | None, State] | None:
        # Of a module's several paths, the update of the last is the one that stays.
        return self.optimizer, self._node(flat_keys(leaf)[-1].split(".")) or {}

    def remove(self, leaf: Leaf) -> None:
        for path in flat_keys(leaf):
            *above, last = path.split(".")
            parent = self._node(above)
            if isinstance(parent, dict):
                parent.pop(last, None)
            elif parent is not None:
                parent[int(last)] = {}

    def put(self, leaf: Leaf, group: Optimizer | None, state: State) -> None:
        if state:
            for path in flat_keys(leaf):
                *above, last = path.split(".")
                parent = self._node(above)
                if parent is None:  # a weight in a dict, whose entry has just been removed
                    parent = self._node(above[:-1]).setdefault(above[-1], {})
                parent[last if isinstance(parent, dict) else int(last)] = dict(state)
        self.optimizer.state = self.optimizer.state  # the setter has it make any missing state

    def _node(self, steps: list[str]) -> Any:
        """The dict or list that these steps lead to in the state, or None."""
        node: Any = self.optimizer.state
        for step in steps:
            if isinstance(node, list):
                node = node[int(step)] if int(step) < len(node) else None
            elif node is not None:
                node = node.get(step)
        return node


class Removed(NamedTuple):
    """One optimizer's group and state for leaves that were removed, for their successors."""

    held: GroupedOptimizer | _StockState
    group: Optimizer | None
    states: list[State]
    leader: int  # the leaf whose group and step count its successors get
    dtype: mx.Dtype  # of the leader

    def hand_over(self, leaf: Leaf, share: Callable[[list[Any]], mx.array]) -> None:
        """Add `leaf` to the optimizer in place of the old leaves.

        `share` makes one of its per-element arrays from theirs, with None for a leaf that had none.
        """
        state = dict(self.states[self.leader])
        for key, value in self.states[self.leader].items():
            if is_shared(value):
                continue
            part = share([old.get(key) for old in self.states])
            state[key] = owned(part.astype(leaf.array.dtype) if part.dtype == self.dtype else part)
        self.held.put(leaf, self.group, state)


class OptimizerSync(core.OptimizerSync[Weight]):
    """Moves groups and state in the optimizers that a verb was given, as it replaces leaves."""

    def __init__(self, given: Optimizers) -> None:
        super().__init__(given, "apply_gradients")
        if any(isinstance(optimizer, MultiOptimizer) for optimizer in self.optimizers):
            raise SliceError(
                "a MultiOptimizer's filters may send the new leaves elsewhere than their state. "
                "Use slicenn.mlx.optimizer() in its place, or leave out optimizer=."
            )
        self._grouped = [o for o in self.optimizers if isinstance(o, GroupedOptimizer)]
        self._states = [o if o in self._grouped else _StockState(o) for o in self.optimizers]

    def containers(self, weight: Weight) -> list[Any]:
        """The dicts and lists that may change when the weight's leaves are replaced."""
        return [container for held in self._states for container in held.containers(weight)]

    def _holding(self, leaf: Leaf) -> list[tuple[Any, Optimizer | None, State]]:
        """Each optimizer that knows the leaf, with its group and state there."""
        return [(held, *_entry(held, leaf)) for held in self._states if held.entry(leaf)]

    def memberships(self, leaf: Leaf) -> list[Membership]:
        return [Membership(group, group, state) for _, group, state in self._holding(leaf) if group]

    def progress(self, membership: Membership) -> dict[str, float | None]:
        """Adds the state's keys: stock optimizers count no steps, but give a new leaf no state."""
        return dict.fromkeys(membership.state) | super().progress(membership)

    def has_vacancy(self, leaf: Leaf) -> bool:
        return any(leaf.address in optimizer.vacant for optimizer in self._grouped)

    def remove(self, leaves: Sequence[Leaf], leader: int = 0) -> list[Removed]:
        """Take out leaves that are about to be replaced."""
        removed, first = [], leaves[leader]
        for held, group, _ in self._holding(first):
            states = [_entry(held, leaf)[1] if can_train(leaf.array) else {} for leaf in leaves]
            removed.append(Removed(held, group, states, leader, first.array.dtype))
        for held, leaf in itertools.product(self._states, leaves):
            held.remove(leaf)
        return removed

    def vacate(self, leaf: Leaf) -> None:
        """Take out a region, and reserve its group for a later region with the same address."""
        for held, group, _ in self._holding(leaf):
            if held in self._grouped and group is not None:
                held.vacant[leaf.address] = group
            held.remove(leaf)

    def add_to_param_group(self, leaf: Leaf) -> None:
        """Give a new region the group of a merged one of its name, or else of a sibling leaf."""
        for held in self._grouped:
            group = held.vacant.pop(leaf.address, None)
            if not group and leaf.weight.partition.stays_overlay and not _entry(held, leaf)[0]:
                groups = (_entry(held, sibling)[0] for sibling in leaves_of(leaf.weight))
                group = next(filter(None, groups), None)
            if group is not None:
                held.remove(leaf)
                held.put(leaf, group, {})

    def add(self, source: Leaf, new: Leaf) -> None:
        """Put `new` in the groups of `source`, with fresh state."""
        for held, group, _ in self._holding(source):
            held.put(new, group, {})


def _entry(held: GroupedOptimizer | _StockState, leaf: Leaf) -> tuple[Optimizer | None, State]:
    return held.entry(leaf) or (None, {})
