"""`Weight`: the interface to one parameter of a back end's model. `Leaf`: one of its leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from slicenn._core.elements import ArrayKey, Block, Shape, slab
from slicenn._core.errors import SliceError
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import address, join

# A back end's own types, which the core only passes on.
Module: TypeAlias = Any
Values: TypeAlias = Any
DType: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]  # a back end's values in NumPy, of any dtype


class Owner(NamedTuple):
    """A module that holds a weight as its attribute `name`. A tied weight has several owners."""

    module: Module
    name: str
    module_path: str

    @property
    def path(self) -> str:
        return join(self.module_path, self.name)


class Packed(NamedTuple):
    """A quantized leaf in a snapshot. It is dequantized for each comparison, to save memory."""

    unpack: Callable[[], Values]
    shape: Shape


class Weight(Protocol):
    """A parameter, split or not, or a buffer.

    It looks its tensors up in their modules at each use, so it stays valid through a split, grow or
    merge, and keeps no memory alive.
    """

    owners: list[Owner]

    @property
    def split(self) -> Any:
        """The back end's `SplitState` for this weight, or None if it is not split.

        The core reads its `partition`, its `region_dtypes` and its `disabled` regions.
        """

    @property
    def packed(self) -> bool:
        """Whether it is quantized, so that its `rest` cannot train."""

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

    def disable(self, names: frozenset[str]) -> None:
        """Disable exactly these regions: the layers then compute with their initial values."""

    def substituted(self, values: Values) -> AbstractContextManager[None]:
        """Temporarily replace an unsplit tensor, in all its owners, by a copy of `values`."""

    @property
    def has_values(self) -> bool:
        """Whether it can be read. It cannot on the meta device, under a compiler, or if sparse."""

    @property
    def is_offloaded(self) -> bool:
        """Whether it has no values here, but `rest_floats` can fetch them."""
        return False

    @property
    def is_sharded(self) -> bool:
        """Whether reading it takes every rank."""
        return False

    def check_whole(self) -> None:
        """Raise if FSDP1 has flattened it, so that this rank holds only a shard."""
        return

    def rest_floats(self) -> Values:
        """The leaf `rest` as floats: gathered and dequantized if need be. Do not write to it."""

    def packed_bits(self) -> Values:
        """A quantized weight's integer codes, which a cast of the model does not change."""

    @property
    def bits(self) -> int:
        """The bits for each stored value, counting any wider dtype as 16."""

    def stamp(self) -> object:
        """A cheap version mark of `rest`: most changes to it give one that compares unequal."""

    def for_snapshot(self, name: str, copy: bool) -> Values | Packed:
        """A leaf's values. With `copy`, in a form that later training cannot change."""

    @property
    def region_dtypes(self) -> Collection[str]:
        """The names of the regions that are stored in a dtype of their own."""
        return () if self.split is None else self.split.region_dtypes.keys()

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
        return self.split_partition or Partition.whole(self.shape).as_overlay(self.packed)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_axis_order(self) -> str | None:
        """The meaning of each of its axes, if it is the `weight` of a stock layer."""
        owner = self.owners[0]
        order = self.axis_order(owner) if owner.name == "weight" else None
        return order if order and len(order) == len(self.shape) else None

    @property
    def has_rest(self) -> bool:
        """Whether it has a leaf `rest`. It has none if regions hold all its elements."""
        return self.split is None or REST in self.partition.elements

    @property
    def base_shape(self) -> Shape:
        """Its shape without the regions that grew it."""
        return self.shape if self.split is None else self.partition.ungrown_shape

    def base_pieces(self) -> list[tuple[ArrayKey, Values]]:
        """The parts of a split weight as it would be after `unload`, each with its index.

        `rest` comes first. A region whose initial values are not known is left out.
        """
        partition = self.partition
        pieces = [(partition.elements[REST].key(), self.rest_floats())]
        for name in partition.carved_names:
            if not partition.is_overlay and self.has_initial_values(name):
                pieces.append((partition.elements[name].key(), self.read_initial_values(name)))
        if partition.taken and self.has_initial_values(partition.growth[0].name):
            name, axis, _ = partition.growth[0]
            shape, end = partition.ungrown_shape, partition.base[axis]
            taken = slab(shape, axis, range(end, shape[axis]))
            values = self.read_initial_values(name)[Block.whole(taken.shape).key()]
            pieces.append((taken.key(), values))
        return pieces

    def has_initial_values(self, name: str) -> bool:
        """Whether it is known what a region held when it was made. It reads no values."""

    def read_initial_values(self, name: str) -> Values:
        """What a region held when it was made, if `has_initial_values` says that it is known."""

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
        """The axis of that layer's outputs or embedding rows. None if it is no stock layer."""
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
