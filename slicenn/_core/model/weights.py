"""What the core needs to know of a back end's weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import address, join

# A back end's own types, which the core only passes on.
Module: TypeAlias = Any
Values: TypeAlias = Any
DType: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]  # a back end's values in NumPy, of any dtype
Floats = NDArray[np.float32]
# `reader(axis, start, stop)`: those entries of a leaf along that axis.
Reader = Callable[[int, int, int], Floats]


class Owner(NamedTuple):
    """A module that holds a weight as its attribute `name`. A tied weight has several owners."""

    module: Module
    name: str
    module_path: str

    @property
    def path(self) -> str:
        return join(self.module_path, self.name)


class Weight(Protocol):
    """A parameter, split or not. It reads its owners each time, so it keeps no memory alive."""

    owners: list[Owner]

    @property
    def split(self) -> Any:
        """The back end's `SplitState` for this weight, or None if it is not split.

        The core reads its `partition`, its `initial_values` and its `disabled` regions.
        """

    @property
    def packed(self) -> bool:
        """Whether it is quantized, so that its `rest` cannot train."""

    @property
    def needs_overlay(self) -> bool:
        """Whether it cannot be cut into blocks, so that any region must be an overlay."""
        return False

    @property
    def shape(self) -> Shape:
        """The whole weight's shape. For a quantized weight, that of the floats it stands for."""

    @property
    def dtype(self) -> DType:
        """The dtype that its layer computes in."""

    def array(self, name: str) -> Values:
        """One leaf's values. An unsplit weight is its own `rest`."""

    def axis_order(self, owner: Owner) -> str | None:
        """The meaning of each axis, such as `OI`, if the owner is a stock layer. See `axes`."""

    def rest_changed(self, quick: bool = False) -> bool:
        """Whether `rest`, or an unsplit weight, is known to differ from the base model's.

        `quick` trusts an earlier answer while nothing can have trained it.
        """

    def note_origin(self) -> None:
        """It may be about to train, so `rest_changed` will need to know what it holds now."""

    def note_changed(self) -> None:
        """The base lacks the values of `rest`, so a later save needs them."""

    def disable(self, names: frozenset[str]) -> None:
        """Have the layers compute with the initial values of just these regions."""

    def rest_reader(self) -> Reader | None:
        """None if `rest` is packed, and so cannot be compared with a file's base."""

    @property
    def split_partition(self) -> Partition | None:
        """Its partition, or None if it is not split."""
        split = self.split
        return None if split is None else split.partition

    @property
    def path(self) -> str:
        return self.owners[0].path

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(owner.path for owner in self.owners))

    @property
    def partition(self) -> Partition:
        return self.split_partition or Partition.whole(self.shape).as_overlay(self.needs_overlay)

    def has_initial_values(self, name: str) -> bool:
        """Whether it is known what a region held when it was made. It reads no values."""
        values = self.split.initial_values.get(name)
        return values is not None and not getattr(values, "is_meta", False)

    def read_initial_values(self, name: str) -> Values:
        """What a region held when it was made, if `has_initial_values` says that it is known."""
        return self.split.initial_values[name]

    def check_initial_values(self, name: str) -> None:
        if not self.has_initial_values(name):
            raise SliceError(
                f"region {name!r} has no initial values. None are kept where the regions leave no "
                "'rest', in a layer built with regions=, on the meta device, or in a pickle from "
                "slicenn 0.1. Use split() on a stock layer that has its values."
            )

    def initial_values(self, name: str) -> Values:
        """What a region held when it was made. It raises if that is not known."""
        self.check_initial_values(name)
        return self.read_initial_values(name)

    def out_axis(self, owner: Owner) -> int | None:
        """Where that owner's weight has its outputs or rows; None unless it is a layer."""
        axis_order = self.axis_order(owner)
        return None if axis_order is None else axis_order.index("O")


W = TypeVar("W", bound=Weight)


@dataclass(frozen=True)
class Leaf(Generic[W]):
    """One leaf of a weight, or all of an unsplit one."""

    weight: W
    region: str | None

    @property
    def name(self) -> str:
        """Its name in the weight's partition."""
        return self.region or REST

    @property
    def paths(self) -> tuple[str, ...]:
        return self.weight.paths

    @property
    def address(self) -> str:
        return address(self.weight.path, self.region)

    @property
    def array(self) -> Values:
        return self.weight.array(self.name)


def leaves_of(weight: W) -> list[Leaf[W]]:
    """A weight's leaves: `rest` first, then the regions as they were made."""
    names: Sequence[str | None] = [None] if weight.split is None else weight.partition.names
    return [Leaf(weight, name) for name in names]


def leaf_of(weight: W, name: str) -> Leaf[W]:
    """The leaf of that name. For an unsplit weight, `rest` means all of it."""
    return Leaf(weight, None if weight.split is None else name)


def dtype_name(dtype: DType) -> str:
    """The name of a torch or MLX dtype without its package, such as "bfloat16"."""
    return str(dtype).rpartition(".")[2]
