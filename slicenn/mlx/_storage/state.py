"""What a module records of each split weight, and that weight's leaves at one moment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import NamedTuple, SupportsIndex, TypeVar, cast

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model import refusals
from slicenn._core.partition import REST, Partition
from slicenn._core.pickling import pickled_as
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._storage.arrays import Arrays, Location, dotted, get_at
from slicenn.mlx._storage.rest import Divided, PackedRest, Rest

T = TypeVar("T")

_MOST_PLANS = 32  # a schedule that keeps changing what trains would otherwise fill the cache


@pickled_as("mlx.split")
@dataclasses.dataclass(eq=False)
class SplitState:
    """All that describes a split weight, apart from its leaves.

    It is a plain object, so that MLX never takes its arrays for parameters. Copies of a module may
    share it, so a change to a constructor field makes a new one: see `update_split`.

    A leaf is a parameter of the module, named like `weight:new@5d41402a`. The digits identify its
    elements, so a checkpoint keyed by parameter names cannot load into other ones. A weight inside
    a list or dict gives its position there to a dict of leaves.
    """

    path: str  # as it was at the split; for messages only
    location: Location
    partition: Partition
    quantized: bool
    # Dtypes are kept by name, because they cannot be pickled.
    dtype: str  # the weight's; consulted only if every leaf is in `region_dtypes`
    region_dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # those given one
    # Of grown regions, and of those cut out as blocks. An overlay's `rest` has those of the others.
    initial_values: Arrays = dataclasses.field(default_factory=dict)
    without_initial_values: frozenset[str] = frozenset()  # these regions cannot be undone
    # The last rows of a packed base, if a grown region has taken their place; by the module's keys.
    taken_rows: Arrays = dataclasses.field(default_factory=dict)
    # It holds only for now, and a copy starts without it.
    disabled: frozenset[str] = dataclasses.field(default=frozenset(), init=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        self.check_enabled()
        return self.__reduce__()

    def check_enabled(self) -> None:
        """Raise inside a `disabled` block."""
        if self.disabled:
            raise refusals.inside_disabled(self.path)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each leaf's name within its module, as `parameters()` and `freeze()` spell it.

        A packed matrix has a key even if regions cover all of it.
        """
        prefix = dotted(self.location) + (":" if len(self.location) == 1 else ".")
        keys = {name: prefix + tag for name, tag in self.partition.tags.items()}
        return {REST: prefix + REST} | keys if self.quantized else keys

    @cached_property
    def locations(self) -> dict[str, Location]:
        """Where the module holds each leaf."""
        if len(self.location) == 1:
            return {name: (key,) for name, key in self.keys.items()}
        start = len(dotted(self.location)) + 1
        return {name: (*self.location, key[start:]) for name, key in self.keys.items()}

    @property
    def covered(self) -> tuple[str, ...]:
        """The regions whose initial values lie in the leaf `rest`."""
        return self.partition.carved_names if self.quantized else self.partition.covering

    def rest(self, module: nn.Module) -> Rest:
        """The module's `rest` of this weight. If the regions leave none, its leaf is a region's."""
        first_leaf = get_at(module, next(iter(self.locations.values())))
        return (PackedRest if self.quantized else Rest)(self.partition, module, first_leaf)

    def read(self, module: nn.Module) -> SplitValues:
        """The leaves that the module holds now."""
        names, frozen = self.partition.names, frozen_keys(module)
        holder = module if len(self.location) == 1 else get_at(module, self.location)
        leaves = [holder[self.locations[name][-1]] for name in names]
        trainable = tuple([self.keys[name] not in frozen for name in names])
        return SplitValues(self, leaves, trainable, self.rest(module))

    def in_effect(self, module: nn.Module) -> SplitValues:
        """What the layer computes with: its leaves, or the initial values of disabled regions."""
        values = self.read(module)
        return values.reset(self.disabled) if self.disabled else values

    def initial_values_of(self, name: str, rest: Rest) -> mx.array:
        """What a region held when it was made. It must not be in `without_initial_values`."""
        if name in self.initial_values:
            return self.initial_values[name]
        return rest.read(self.partition.elements[name])

    def leaf_dtype(self, name: str, weight_dtype: mx.Dtype) -> mx.Dtype:
        """What a leaf is stored in while the layer computes in `weight_dtype`."""
        if name not in self.region_dtypes:
            return weight_dtype
        return mx.result_type(getattr(mx, self.region_dtypes[name]), weight_dtype)

    @cached_property
    def _plans(self) -> dict[Hashable, object]:
        return {}

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """A plan that depends only on the partition and on `key`, built at its first use."""
        try:
            return cast(T, self._plans[key])
        except KeyError:
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = build()
            return plan


class SplitValues(NamedTuple):
    """A weight's leaves at one moment, in the order of `partition.names`."""

    split: SplitState
    leaves: list[mx.array]
    trainable: tuple[bool, ...]
    rest: Rest

    @property
    def dtype(self) -> mx.Dtype:
        """The dtype that the layer computes in."""
        if (dtype := self.rest.dtype) is not None:
            return dtype
        for name, leaf in zip(self.split.partition.names, self.leaves, strict=True):
            if name not in self.split.region_dtypes:
                return leaf.dtype
        return getattr(mx, self.split.dtype)

    def named(self) -> Arrays:
        """The leaves by region name, `rest` among them."""
        return dict(zip(self.split.partition.names, self.leaves, strict=True))

    def regions(self) -> Arrays:
        """The leaves by region name, without `rest`."""
        return {name: leaf for name, leaf in self.named().items() if name != REST}

    def frozen(self) -> set[str]:
        """The names of the leaves that do not train."""
        flags = zip(self.split.partition.names, self.trainable, strict=True)
        return {name for name, trains in flags if not trains}

    def floats(self) -> list[mx.array]:
        """The leaves, with `rest` unpacked if it is quantized."""
        return [self.rest.floats() if n == REST else leaf for n, leaf in self.named().items()]

    def reset(self, names: frozenset[str]) -> SplitValues:
        """With these regions at their initial values, as far as those are known."""
        leaves = self.named()
        for name in names - self.split.without_initial_values:
            leaves[name] = self.split.initial_values_of(name, self.rest).astype(leaves[name].dtype)
        return self._replace(leaves=list(leaves.values()))

    def from_stock(self, stock: Arrays, exact: Arrays) -> Divided:
        """Divide a stock layer's arrays as `Rest.from_stock` does, each region in its own dtype."""
        divided = self.rest.from_stock(stock, exact)
        for name in self.regions():
            dtype = self.split.leaf_dtype(name, divided.dtype)
            divided.leaves[name] = divided.leaves[name].astype(dtype)
        return divided


def splits(module: nn.Module) -> dict[str, SplitState]:
    """The module's own split weights, by name. The dict is replaced on a change, never edited."""
    return vars(module).get("_slicenn_splits", {})


def update_split(module: nn.Module, split: SplitState) -> None:
    """Make `split` the module's record of that weight. Its leaves' keys must be the same."""
    vars(module)["_slicenn_splits"] = splits(module) | {dotted(split.location): split}
