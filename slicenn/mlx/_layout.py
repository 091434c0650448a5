"""What a split weight is apart from its values: its partition, dtypes, keys and cached plans."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.partition import REST, Partition
from slicenn.mlx._packed import Packed
from slicenn.mlx._routes import Route, dotted, fetch

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """It is a plain object, so that MLX never takes its indices for parameters.

    A leaf is a parameter of the owner named like `weight:new@5d41402a`. The digits identify its
    geometry, so a checkpoint keyed by parameter names cannot load into other elements. A weight
    inside a list or dict gives its place there to a dict of leaves.

    In a quantized layer, the leaf of `rest` is the whole packed matrix as it was at the split.
    The regions take precedence over its rows.
    """

    path: str  # as it was at the split; for messages only
    route: Route
    partition: Partition
    # Dtypes are kept by name, because they cannot be pickled.
    dtype: str  # consulted only when every leaf is in `stored`
    stored: Mapping[str, str]  # the regions that asked for a dtype of their own
    origin: int | None  # the checksum of `rest` at the split; None once it is known to differ
    quantized: bool

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def routes(self) -> dict[str, Route]:
        """Where each leaf is. A packed matrix has a place even if regions cover all of it."""
        tags = {name: f"{name}@{self.partition.digest(name)}" for name in self.partition.names}
        if self.quantized:
            tags = {REST: REST} | tags
        if len(self.route) == 1:
            return {name: (f"{self.route[0]}:{tag}",) for name, tag in tags.items()}
        return {name: (*self.route, tag) for name, tag in tags.items()}

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each leaf's name within its owner, as `parameters()` and `freeze()` spell it."""
        return {name: dotted(route) for name, route in self.routes.items()}

    def read(self, module: nn.Module) -> Parts:
        names = self.partition.names
        return Parts(
            self,
            [fetch(module, self.routes[name]) for name in names],
            tuple(self.keys[name] not in module._no_grad for name in names),
            Packed.of(module, fetch(module, self.routes[REST])) if self.quantized else None,
        )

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

    layout: Layout
    leaves: list[mx.array]
    trainable: tuple[bool, ...]
    packed: Packed | None

    @property
    def dtype(self) -> mx.Dtype:
        """The dtype that the layer computes in."""
        if self.packed is not None:
            return self.packed.dtype
        layout = self.layout
        plain = (leaf for name, leaf in self.named().items() if name not in layout.stored)
        return next((leaf.dtype for leaf in plain), getattr(mx, layout.dtype))

    def named(self) -> dict[str, mx.array]:
        return dict(zip(self.layout.partition.names, self.leaves, strict=True))

    def regions(self) -> dict[str, mx.array]:
        return {name: leaf for name, leaf in self.named().items() if name != REST}

    def rest_changed(self) -> bool:
        """Whether `rest` differs from what it was at the split."""
        if REST not in self.layout.partition.names:
            return False
        return self.layout.origin is None or checksum(self.leaves[0]) != self.layout.origin


def layouts(module: nn.Module) -> dict[str, Layout]:
    """The module's own split weights, by name. The dict is replaced on a change, never edited."""
    return vars(module).get("_slicenn_layouts", {})


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def can_train(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)


def checksum(array: mx.array) -> int:
    """A checksum of the array's bits."""
    return zlib.crc32(np.asarray(mx.contiguous(array).reshape(-1).view(mx.uint8)).data)
