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
from slicenn.mlx._surgery.rollback import Rollback
from slicenn.mlx._training.groups import GroupedOptimizer

Optimizers = Optimizer | Sequence[Optimizer] | None
State = dict[str, mx.array]  # what an optimizer keeps for one leaf


class _GroupedState:
    """Reads and edits what an optimizer from `optimizer()` keeps for each leaf."""

    def __init__(self, optimizer: GroupedOptimizer, rollback: Rollback) -> None:
        self.optimizer, self._rollback = optimizer, rollback

    def keep(self) -> None:
        """Call this before an edit, so that a rollback can take the edit back."""
        for container in self.optimizer.containers():
            self._rollback.keep(container)

    def holds(self, leaf: Leaf) -> bool:
        return self.optimizer.member(leaf) is not None

    def group(self, leaf: Leaf) -> Optimizer | None:
        member = self.optimizer.member(leaf)
        return None if member is None else member.inner

    def state(self, leaf: Leaf) -> State:
        member = self.optimizer.member(leaf)
        if member is None or member.inner is None:
            return {}
        return member.inner.state.get(member.key, {})

    def remove(self, leaf: Leaf) -> None:
        self.keep()
        member = self.optimizer.member(leaf)
        if member is not None and member.inner is not None:
            member.inner.state.pop(member.key, None)
        self.optimizer.remove_leaf(leaf)

    def put(self, leaf: Leaf, group: Optimizer | None, state: State) -> None:
        self.keep()
        self.optimizer.add_leaf(leaf, group)
        member = self.optimizer.member(leaf)
        if member is not None and group is not None and state:
            group.state[member.key] = state


class _StockState:
    """Reads and edits a stock optimizer's state. It has all leaves, in a tree like the model's."""

    def __init__(self, optimizer: Optimizer, rollback: Rollback) -> None:
        self.optimizer, self._rollback = optimizer, rollback

    def holds(self, leaf: Leaf) -> bool:
        return True

    def group(self, leaf: Leaf) -> Optimizer | None:
        return self.optimizer

    def state(self, leaf: Leaf) -> State:
        # Of a module's several paths, the update of the last is the one that stays.
        return self._node(flat_keys(leaf)[-1].split(".")) or {}

    def remove(self, leaf: Leaf) -> None:
        for path in flat_keys(leaf):
            *above, last = path.split(".")
            parent = self._node_to_edit(above)
            if isinstance(parent, dict):
                parent.pop(last, None)
            elif parent is not None:
                parent[int(last)] = {}

    def put(self, leaf: Leaf, group: Optimizer | None, state: State) -> None:
        if state:
            for path in flat_keys(leaf):
                *above, last = path.split(".")
                parent = self._node_to_edit(above)
                if parent is None:  # a weight in a dict, whose entry has just been removed
                    parent = self._node_to_edit(above[:-1]).setdefault(above[-1], {})
                parent[last if isinstance(parent, dict) else int(last)] = dict(state)
        self.optimizer.state = self.optimizer.state  # the setter has it make any missing state

    def _node_to_edit(self, steps: list[str]) -> Any:
        node = self._node(steps)
        if node is not None:
            self._rollback.keep(node)
        return node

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

    held: _GroupedState | _StockState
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

    def __init__(self, given: Optimizers, rollback: Rollback | None = None) -> None:
        super().__init__(given, "apply_gradients")
        if any(isinstance(optimizer, MultiOptimizer) for optimizer in self.optimizers):
            raise SliceError(
                "a MultiOptimizer's filters may send the new leaves elsewhere than their state. "
                "Use slicenn.mlx.optimizer() in its place, or leave out optimizer=."
            )
        rollback = rollback or Rollback()
        self._states = [
            _GroupedState(optimizer, rollback)
            if isinstance(optimizer, GroupedOptimizer)
            else _StockState(optimizer, rollback)
            for optimizer in self.optimizers
        ]

    def memberships(self, leaf: Leaf) -> list[Membership]:
        pairs = [(held.group(leaf), held.state(leaf)) for held in self._states]
        return [Membership(group, group, state) for group, state in pairs if group is not None]

    def progress(self, membership: Membership) -> dict[str, float | None]:
        """Adds the state's keys: stock optimizers count no steps, but give a new leaf no state."""
        return dict.fromkeys(membership.state) | super().progress(membership)

    def _holding(self, leaf: Leaf) -> list[_GroupedState | _StockState]:
        return [held for held in self._states if held.holds(leaf)]

    def has_vacancy(self, leaf: Leaf) -> bool:
        return any(
            isinstance(o, GroupedOptimizer) and leaf.address in o.vacant for o in self.optimizers
        )

    def remove(self, leaves: Sequence[Leaf], leader: int = 0) -> list[Removed]:
        """Take out leaves that are about to be replaced."""
        removed, first = [], leaves[leader]
        for held in self._holding(first):
            states = [held.state(leaf) if can_train(leaf.array) else {} for leaf in leaves]
            removed.append(Removed(held, held.group(first), states, leader, first.array.dtype))
        for held, leaf in itertools.product(self._states, leaves):
            held.remove(leaf)
        return removed

    def vacate(self, leaf: Leaf) -> None:
        """Take out a region, and reserve its group for a later region with the same address."""
        for held in self._holding(leaf):
            if isinstance(held, _GroupedState) and (group := held.group(leaf)) is not None:
                held.keep()
                held.optimizer.vacant[leaf.address] = group
            held.remove(leaf)

    def add_to_param_group(self, leaf: Leaf) -> None:
        """Give a new region the group of a merged one of its name, or else of a sibling leaf."""
        for held in self._states:
            if not isinstance(held, _GroupedState):
                continue
            held.keep()
            group = held.optimizer.vacant.pop(leaf.address, None)
            if group is None and leaf.weight.partition.stays_overlay and held.group(leaf) is None:
                group = next(filter(None, map(held.group, leaves_of(leaf.weight))), None)
            if group is not None:
                held.remove(leaf)
                held.put(leaf, group, {})

    def add(self, source: Leaf, new: Leaf) -> None:
        """Put `new` in the groups of `source`, with fresh state."""
        for held in self._holding(source):
            held.put(new, held.group(source), {})
