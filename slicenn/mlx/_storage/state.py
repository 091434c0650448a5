"""What a split weight is apart from its values: its partition, dtypes, keys and cached plans."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model import refusals
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._storage.arrays import Arrays, checksum
from slicenn.mlx._storage.rest import Rest, storage_for
from slicenn.mlx._storage.routes import Route, dotted, fetch

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Passing:
    """What holds of a split weight for now, and is never copied."""

    disabled: frozenset[str] = frozenset()  # the regions that are disabled
    verified: bool = False  # `rest` was found unchanged, and has not been assigned since


switched_off: WeakSet[Passing] = WeakSet()  # of the weights inside a `disabled` block


@dataclasses.dataclass(frozen=True, eq=False)
class SplitState:
    """It is a plain object, so that MLX never takes its indices for parameters.

    A leaf is a parameter of the owner named like `weight:new@5d41402a`. The digits identify its
    geometry, so a checkpoint keyed by parameter names cannot load into other elements. A weight
    inside a list or dict gives its place there to a dict of leaves.
    """

    path: str  # as it was at the split; for messages only
    route: Route
    partition: Partition
    # Dtypes are kept by name, because they cannot be pickled.
    dtype: str  # consulted only when every leaf is in `stored`
    stored: Mapping[str, str]  # the regions that asked for a dtype of their own
    origin: int | None  # the checksum of `rest` at the split; None once it is known to differ
    quantized: bool
    initial_values: Arrays = dataclasses.field(default_factory=dict)  # each region's first values
    # The packed rows that a grown region has taken over, by the module's keys.
    tail: Arrays = dataclasses.field(default_factory=dict)
    passing: Passing = dataclasses.field(default_factory=Passing)

    def __getstate__(self) -> dict[str, Any]:
        self.check_enabled()
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[:-1]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"initial_values": {}, "tail": {}, "passing": Passing()} | state)

    @property
    def disabled(self) -> frozenset[str]:
        return self.passing.disabled

    def check_enabled(self) -> None:
        if self.disabled:
            raise refusals.inside_disabled(self.path)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each leaf's name within its owner, as `parameters()` and `freeze()` spell it.

        A packed matrix has one even if regions cover all of it.
        """
        front = dotted(self.route) + (":" if len(self.route) == 1 else ".")
        keys = {name: front + tag for name, tag in self.partition.tags.items()}
        return {REST: front + REST} | keys if self.quantized else keys

    @cached_property
    def routes(self) -> dict[str, Route]:
        """Where each leaf is."""
        if len(self.route) == 1:
            return {name: (key,) for name, key in self.keys.items()}
        start = len(dotted(self.route)) + 1
        return {name: (*self.route, key[start:]) for name, key in self.keys.items()}

    @property
    def storage(self) -> type[Rest]:
        return storage_for(self.partition, self.quantized)

    def read(self, module: nn.Module) -> Parts:
        names, frozen = self.partition.names, frozen_keys(module)
        holder = module if len(self.route) == 1 else fetch(module, self.route)
        return Parts(
            self,
            [holder[self.routes[name][-1]] for name in names],
            tuple([self.keys[name] not in frozen for name in names]),
            self.storage(self.partition, module, fetch(module, next(iter(self.routes.values())))),
        )

    def values(self, module: nn.Module) -> Parts:
        """What the layer computes with: its leaves, or the first values of those that are off."""
        parts = self.read(module)
        for number, name in enumerate(self.partition.names if self.disabled else ()):
            if name in self.disabled:
                parts.leaves[number] = self.initial_values[name].astype(parts.leaves[number].dtype)
        return parts

    def leaf_dtype(self, name: str, weight_dtype: mx.Dtype) -> mx.Dtype:
        if name not in self.stored:
            return weight_dtype
        return mx.result_type(getattr(mx, self.stored[name]), weight_dtype)

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        cache = vars(self).setdefault("_cache", {})
        if key not in cache:
            if len(cache) > 32:  # a schedule that keeps changing what trains
                cache.clear()
            cache[key] = build()
        return cache[key]


class Parts(NamedTuple):
    """A weight's values at one moment, in the order of `partition.names`."""

    split: SplitState
    leaves: list[mx.array]
    trainable: tuple[bool, ...]
    rest: Rest

    @property
    def dtype(self) -> mx.Dtype:
        """The dtype that the layer computes in."""
        if (dtype := self.rest.dtype) is not None:
            return dtype
        split = self.split
        plain = (leaf for name, leaf in self.named().items() if name not in split.stored)
        return next((leaf.dtype for leaf in plain), getattr(mx, split.dtype))

    def named(self) -> Arrays:
        return dict(zip(self.split.partition.names, self.leaves, strict=True))

    def regions(self) -> Arrays:
        return {name: leaf for name, leaf in self.named().items() if name != REST}

    def floats(self) -> list[mx.array]:
        """The leaves, with `rest` unpacked if need be."""
        return [self.rest.floats() if n == REST else leaf for n, leaf in self.named().items()]

    def divided(self, stock: Arrays, exact: Arrays) -> tuple[Arrays, mx.Dtype]:
        """As `Rest.from_stock`, with each region in its own dtype; and the weight's new dtype."""
        arrays, dtype = self.rest.from_stock(stock, exact)
        for name in self.regions():
            arrays[name] = arrays[name].astype(self.split.leaf_dtype(name, dtype))
        return arrays, dtype

    def rest_changed(self, quick: bool = False) -> bool:
        """Whether `rest` differs from what it was at the split."""
        split = self.split
        if REST not in split.partition.names or (quick and split.passing.verified):
            return False
        changed = split.origin is None or checksum(self.leaves[0]) != split.origin
        split.passing.verified = not (changed or self.trainable[0])
        return changed


def splits(module: nn.Module) -> dict[str, SplitState]:
    """The module's own split weights, by name. The dict is replaced on a change, never edited."""
    return vars(module).get("_slicenn_splits", {})


def amend(module: nn.Module, split: SplitState, **changes: Any) -> None:
    """Change what a split records, but not its geometry."""
    split.passing.verified = False
    amended = {dotted(split.route): dataclasses.replace(split, **changes)}
    vars(module)["_slicenn_splits"] = splits(module) | amended
