"""Keeping optimizers in step when a weight's leaves are replaced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core.errors import SliceError
from slicenn._core.model import optimizers as core
from slicenn._core.model.optimizers import Membership, is_shared
from slicenn._core.model.weights import leaves_of
from slicenn.mlx._module.weights import Leaf, Weight, flat_keys
from slicenn.mlx._storage.arrays import can_train, owned
from slicenn.mlx._training.groups import Grouped

Optimizers = Optimizer | Sequence[Optimizer] | None
State = dict[str, Any]


class _Flat:
    """Where an optimizer from `optimizer()` keeps a leaf."""

    def __init__(self, optimizer: Grouped) -> None:
        self.optimizer = optimizer

    def holds(self, leaf: Leaf) -> bool:
        return self.optimizer.member(leaf) is not None

    def group(self, leaf: Leaf) -> Optimizer | None:
        member = self.optimizer.member(leaf)
        return None if member is None else member.inner

    def state(self, leaf: Leaf) -> State:
        member = self.optimizer.member(leaf)
        return (
            {} if member is None or member.inner is None else member.inner.state.get(member.key, {})
        )

    def remove(self, leaf: Leaf) -> None:
        member = self.optimizer.member(leaf)
        if member is not None and member.inner is not None:
            member.inner.state.pop(member.key, None)
        self.optimizer.dismiss(leaf)

    def put(self, leaf: Leaf, group: Any, state: State) -> None:
        self.optimizer.enrol(leaf, group)
        member = self.optimizer.member(leaf)
        if member is not None and state:
            group.state[member.key] = state


class _Nested:
    """Where a stock optimizer keeps a leaf: it holds all of them, in a tree like the model's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def holds(self, leaf: Leaf) -> bool:
        return True

    def group(self, leaf: Leaf) -> Optimizer | None:
        return self.optimizer

    def state(self, leaf: Leaf) -> State:
        # Of a module's several paths, the update of the last is the one that stays.
        return self._node(flat_keys(leaf)[-1].split(".")) or {}

    def remove(self, leaf: Leaf) -> None:
        for *above, last in (path.split(".") for path in flat_keys(leaf)):
            parent = self._node(above)
            if isinstance(parent, dict):
                parent.pop(last, None)
            elif parent is not None:
                parent[int(last)] = {}

    def put(self, leaf: Leaf, group: Any, state: State) -> None:
        for *above, last in (path.split(".") for path in flat_keys(leaf)) if state else ():
            parent = self._node(above)
            if parent is None:  # a weight in a dict, whose place has just been emptied
                parent = self._node(above[:-1]).setdefault(above[-1], {})
            parent[last if isinstance(parent, dict) else int(last)] = dict(state)
        self.optimizer.state = self.optimizer.state  # has it make the state that is missing

    def _node(self, steps: list[str]) -> Any:
        node: Any = self.optimizer.state
        for step in steps:
            if isinstance(node, list):
                node = node[int(step)] if int(step) < len(node) else None
            elif node is not None:
                node = node.get(step)
        return node


class _Removed(NamedTuple):
    """What one optimizer had for some leaves. The others follow the one numbered `lead`."""

    book: _Flat | _Nested
    group: Optimizer | None
    states: list[State]
    lead: int
    dtype: mx.Dtype  # of the lead

    def give(self, leaf: Leaf, share: Callable[[list[Any]], mx.array]) -> None:
        """Put in `leaf`. Its per-element state is a `share` of the old leaves', some maybe None."""
        state = dict(self.states[self.lead])
        for key in (key for key, value in state.items() if not is_shared(value)):
            part = share([old.get(key) for old in self.states])
            state[key] = owned(part.astype(leaf.array.dtype) if part.dtype == self.dtype else part)
        self.book.put(leaf, self.group, state)


class OptimizerSync(core.OptimizerSync[Weight]):
    def __init__(self, given: Optimizers) -> None:
        super().__init__(given, "apply_gradients")
        if any(isinstance(optimizer, MultiOptimizer) for optimizer in self.optimizers):
            raise SliceError(
                "a MultiOptimizer's filters may send the new leaves elsewhere than their state. "
                "Use slicenn.mlx.optimizer() in its place, or leave out optimizer=."
            )
        self._books = [_Flat(o) if isinstance(o, Grouped) else _Nested(o) for o in self.optimizers]

    def memberships(self, leaf: Leaf) -> list[Membership]:
        return [
            Membership(g, g, b.state(leaf)) for b in self._books if (g := b.group(leaf)) is not None
        ]

    def progress(self, membership: Membership) -> dict[str, float | None]:
        """Stock optimizers count no steps for a leaf, but have no state for one that never ran."""
        return dict.fromkeys(membership.state) | super().progress(membership)

    def _holding(self, leaf: Leaf) -> list[_Flat | _Nested]:
        return [book for book in self._books if book.holds(leaf)]

    def has_vacancy(self, leaf: Leaf) -> bool:
        return any(isinstance(o, Grouped) and leaf.address in o.vacant for o in self.optimizers)

    def remove(self, leaves: Sequence[Leaf], lead: int = 0) -> list[_Removed]:
        """Take out leaves that are about to be replaced."""
        removed, first = [], leaves[lead]
        for book in self._holding(first):
            states = [book.state(leaf) if can_train(leaf.array) else {} for leaf in leaves]
            removed.append(_Removed(book, book.group(first), states, lead, first.array.dtype))
        for book, leaf in itertools.product(self._books, leaves):
            book.remove(leaf)
        return removed

    def vacate(self, leaf: Leaf) -> None:
        """Take out a region. A later one of its address takes its group."""
        for book in self._holding(leaf):
            if isinstance(book, _Flat) and (group := book.group(leaf)) is not None:
                book.optimizer.vacant[leaf.address] = group
            book.remove(leaf)

    def add_to_param_group(self, leaf: Leaf) -> None:
        """Give a new region its predecessor's group, or else see that it is in some group."""
        for book in (book for book in self._books if isinstance(book, _Flat)):
            group = book.optimizer.vacant.pop(leaf.address, None)
            if group is None and leaf.weight.partition.stays_overlay and book.group(leaf) is None:
                group = next(filter(None, map(book.group, leaves_of(leaf.weight))), None)
            if group is not None:
                book.remove(leaf)
                book.put(leaf, group, {})

    def add(self, source: Leaf, new: Leaf) -> None:
        """Put `new` in the groups of `source`, with fresh state."""
        for book in self._holding(source):
            book.put(new, book.group(source), {})
