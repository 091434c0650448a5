"""Checks that the optimizers given to a verb can follow it. A back end moves their state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple

from slicenn._core.errors import SliceError
from slicenn._core.model.weight import Leaf, Values, W, leaf_of

_WITHOUT = "Leave out optimizer=, and build a new optimizer afterwards."

# A key in `Membership.state` for what an optimizer such as L-BFGS keeps of all parameters together.
JOINT = "joint"


class Membership(NamedTuple):
    """A leaf's parameter group and state in one optimizer."""

    optimizer: object
    group: Any
    state: Mapping[str, Any]


class OptimizerSync(ABC, Generic[W]):
    """Updates the optimizers given to `split`, `grow` or `merge`. This base has the checks."""

    def __init__(self, given: object, attribute: str) -> None:
        """`given` is the verb's argument. An optimizer is recognized by having `attribute`."""
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self.optimizers: list[Any] = list({id(item): item for item in listed}.values())
        for optimizer in self.optimizers:
            if not hasattr(optimizer, attribute):
                kind = type(optimizer).__name__
                raise SliceError(f"optimizer= takes an optimizer or a list of them, not a {kind}.")

    @abstractmethod
    def memberships(self, leaf: Leaf[W]) -> list[Membership]:
        """The leaf's group and state in each optimizer that holds it."""

    @abstractmethod
    def has_vacancy(self, leaf: Leaf[W]) -> bool:
        """Whether a merged region at this address left its group reserved for a new one."""

    def check_divisible(self, leaf: Leaf[W]) -> None:
        """Raise unless the leaf's optimizer state is elementwise, and so can be split with it."""
        for optimizer, _, state in self.memberships(leaf):
            if not all(is_shared(v) or is_per_element(v, leaf.array) for v in state.values()):
                raise SliceError(
                    f"{type(optimizer).__name__}'s state is not kept element by element, so it "
                    f"cannot be divided or joined. {_WITHOUT}"
                )

    def active(self, leaves: Sequence[Leaf[W]], trains: Callable[[Leaf[W]], bool]) -> list[Leaf[W]]:
        """The leaves that train or have optimizer state, or else the first leaf.

        A merged weight joins their parameter group.
        """
        active = [
            x
            for x in leaves
            if trains(x) or any(membership.state for membership in self.memberships(x))
        ]
        return active or list(leaves[:1])

    def check_joinable(self, leaves: Sequence[Leaf[W]]) -> None:
        """Raise unless the leaves' optimizer state can be joined into one parameter's."""
        memberships = list(map(self.memberships, leaves))
        if (
            len({tuple(id(membership.group) for membership in of_leaf) for of_leaf in memberships})
            > 1
        ):
            raise SliceError(f"its leaves are not all in the same optimizer group. {_WITHOUT}")
        for leaf in leaves:
            self.check_divisible(leaf)
        progress = [list(map(self.progress, of_leaf)) for of_leaf in memberships]
        if any(of_leaf != progress[0] for of_leaf in progress):
            raise SliceError(f"its leaves have different step counts. {_WITHOUT}")

    def progress(self, membership: Membership) -> dict[str, float | None]:
        """The step count and other scalar state, which must agree among leaves that are joined."""
        return {k: float(v) for k, v in membership.state.items() if v is not None and is_shared(v)}

    def source_for_growth(self, weight: W) -> Leaf[W]:
        """The leaf whose parameter group a new region joins. Raises if no optimizer has one."""
        leaves = (leaf_of(weight, name) for name in weight.partition.names)
        for leaf in filter(self.memberships, leaves) if self.optimizers else leaves:
            if any(JOINT in membership.state for membership in self.memberships(leaf)):
                self.check_divisible(leaf)
            return leaf
        raise SliceError(
            "the optimizer does not hold it, so the new region has no group to join. Leave out "
            "optimizer=, and give the region to an optimizer afterwards."
        )


def is_per_element(value: object, leaf: Values) -> bool:
    """Whether a piece of state, such as momentum, has one number for each element of the leaf."""
    return getattr(value, "shape", None) == leaf.shape


def is_shared(value: object) -> bool:
    """Whether a piece of state, such as the step count, holds for every element alike."""
    return value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0
