"""Keeping optimizers in step when a weight's leaves are replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core import refusals
from slicenn._core.errors import SliceError
from slicenn.mlx._assemble import join, owned
from slicenn.mlx._groups import Grouped
from slicenn.mlx._layout import Parts, can_train
from slicenn.mlx._weights import Leaf

Optimizers = Optimizer | Sequence[Optimizer] | None
State = dict[str, Any]


class _Flat:
    """Where an optimizer from `optimizer()` keeps a leaf."""

    def __init__(self, optimizer: Grouped) -> None:
        self.optimizer = optimizer

    def holds(self, leaf: Leaf) -> bool:
        return self.optimizer.member(leaf) is not None

    def group(self, leaf: Leaf) -> Any:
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

    def group(self, leaf: Leaf) -> Any:
        return self.optimizer

    def state(self, leaf: Leaf) -> State:
        # Of a module's several paths, the update of the last is the one that stays.
        return self._node(leaf.paths[-1].split(".")) or {}

    def remove(self, leaf: Leaf) -> None:
        for *above, last in (path.split(".") for path in leaf.paths):
            parent = self._node(above)
            if isinstance(parent, dict):
                parent.pop(last, None)
            elif parent is not None:
                parent[int(last)] = {}

    def put(self, leaf: Leaf, group: Any, state: State) -> None:
        for *above, last in (path.split(".") for path in leaf.paths) if state else ():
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


class Holders:
    """The optimizers given to `split`, `grow` or `merge`. Checks come first, then changes."""

    def __init__(self, given: Optimizers) -> None:
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self._books: list[_Flat | _Nested] = []
        for optimizer in {id(each): each for each in listed}.values():
            if not isinstance(optimizer, Optimizer):
                raise refusals.not_an_optimizer(optimizer)
            if isinstance(optimizer, MultiOptimizer):
                raise SliceError(
                    "a MultiOptimizer's filters may send the new leaves elsewhere than their "
                    "state. Use slicenn.mlx.optimizer() in its place, or leave out optimizer=."
                )
            flat = isinstance(optimizer, Grouped)
            self._books.append(_Flat(optimizer) if flat else _Nested(optimizer))  # type: ignore[arg-type]

    def groups(self, leaf: Leaf) -> list[Optimizer]:
        """The single optimizers that update `leaf`."""
        return [book.group(leaf) for book in self._books if book.group(leaf) is not None]

    def _holding(self, leaf: Leaf) -> list[_Flat | _Nested]:
        return [book for book in self._books if book.holds(leaf)]

    def check_divisible(self, leaf: Leaf) -> None:
        for book in self._holding(leaf):
            if not all(
                _shared(v) or _per_element(v, leaf.array) for v in book.state(leaf).values()
            ):
                raise refusals.indivisible_state(book.group(leaf))

    def check_joinable(self, leaves: Sequence[Leaf]) -> None:
        for book in self._books:
            if any(book.group(leaf) is not book.group(leaves[0]) for leaf in leaves):
                raise refusals.groups_differ()
        for leaf in leaves:
            self.check_divisible(leaf)
        for book in self._books:
            counts = [
                {key: float(v) if _shared(v) else None for key, v in book.state(leaf).items()}
                for leaf in leaves
            ]
            if any(count != counts[0] for count in counts):
                raise refusals.steps_differ()

    def source_for_growth(self, leaves: Sequence[Leaf]) -> int:
        """The number of the leaf whose group a grown region joins."""
        held = [n for n, leaf in enumerate(leaves) if self.groups(leaf)]
        if self._books and not held:
            raise SliceError(
                "the optimizer does not hold it, so the new region has no group to join. Leave "
                "out optimizer=, and build a new optimizer afterwards."
            )
        for number in held[:1]:
            self.check_divisible(leaves[number])
        return held[0] if held else 0

    def divide(
        self,
        old: Leaf,
        source: mx.array,
        new: Sequence[Leaf],
        cut: Callable[[mx.array, str], mx.array],
    ) -> None:
        """Replace `old`, which held `source`, by `new`, whose state is `cut(state, region)`."""
        for book in self._holding(old):
            group, state = book.group(old), book.state(old) if can_train(source) else {}
            book.remove(old)
            for leaf in new:
                share = {
                    key: value if _shared(value) else _like(cut(value, leaf.name), source, leaf)
                    for key, value in state.items()
                }
                book.put(leaf, group, share)

    def join(self, old: Sequence[Leaf], parts: Parts, new: Leaf) -> None:
        """Replace `old`, which held `parts`, by `new`."""
        for book in self._holding(old[0]):
            group, states = book.group(old[0]), [book.state(leaf) for leaf in old]
            joined = {
                key: value
                if _shared(value)
                else _like(
                    join(parts.layout, [state[key] for state in states], value.dtype),
                    parts.leaves[0],
                    new,
                )
                for key, value in (states[0] if can_train(new.array) else {}).items()
            }
            for leaf in old:
                book.remove(leaf)
            book.put(new, group, joined)

    def add(self, source: Leaf, new: Leaf) -> None:
        """Put `new` in the groups of `source`, with fresh state."""
        for book in self._holding(source):
            book.put(new, book.group(source), {})


def _per_element(value: Any, array: mx.array) -> bool:
    return isinstance(value, mx.array) and value.shape == array.shape


def _shared(value: Any) -> bool:
    """Whether a piece of state, such as the step count, holds for every element alike."""
    return value.ndim == 0 if isinstance(value, mx.array) else isinstance(value, int | float)


def _like(state: mx.array, old: mx.array, new: Leaf) -> mx.array:
    """`state` in the dtype of `new`, if it was in that of `old`."""
    return owned(state.astype(new.array.dtype) if state.dtype == old.dtype else state)
