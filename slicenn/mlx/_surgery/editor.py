"""MLX's side of the verbs that the core runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from numpy.typing import NDArray

from slicenn._core.elements import Shape
from slicenn._core.model import classes, refusals
from slicenn._core.model.index import is_exact
from slicenn._core.partition import Partition
from slicenn.mlx._compat.internals import frozen_keys, is_held_once
from slicenn.mlx._module import split_module
from slicenn.mlx._module.weights import Leaf, ModelIndex, Weight, modules
from slicenn.mlx._storage.arrays import to_numpy
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._storage.rest import storage_for
from slicenn.mlx._storage.routes import dotted
from slicenn.mlx._storage.state import splits, switched_off
from slicenn.mlx._surgery import checks, rebuild, sizes, undo
from slicenn.mlx._surgery.optimizers import Optimizers, OptimizerSync
from slicenn.mlx._training.freezing import set_trainable

_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


class Editor:
    """See `slicenn._core.model.editor`. Given the verb's `path`, it may skip most of the model."""

    dtypes = MappingProxyType(
        {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32, "F64": mx.float64}
    )
    requantize: bool | None = None  # for `join`

    def __init__(
        self, model: nn.Module, optimizer: Optimizers = None, path: str | None = None
    ) -> None:
        self.index = _nearby(model, path) or ModelIndex(model)
        self.optimizers = OptimizerSync(optimizer)
        self._unpacked: list[nn.Module] = []  # layers that are to become stock ones of floats

    def check_changeable(self, weights: Sequence[Weight]) -> None:
        checks.check_changeable(self.index, weights)

    def check_dtype(self, weight: Weight, dtype: mx.Dtype | None) -> None:
        checks.check_dtype(dtype, weight.dtype)

    def check_partition(self, weight: Weight, after: Partition) -> None:
        storage_for(after, weight.packed).check(after)

    def is_container(self, module: nn.Module) -> bool:
        return classes.stock_class(type(module), "mlx.nn") in (nn.Module, nn.Sequential)

    def check_unpackable(self, weight: Weight, merging: Sequence[Weight]) -> None:
        if not self.requantize:
            checks.check_unpackable(weight, merging)

    def values(self, weight: Weight) -> mx.array:
        return mx.array(
            weight.parts.floats()[0] if weight.split is None else assemble(weight.parts)
        )

    def to_numpy(self, values: mx.array) -> NDArray[Any]:
        return to_numpy(mx.array(values))

    def from_numpy(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values)

    def mean(self, weight: Weight, axis: int) -> mx.array:
        """Outputs always lie along axis 0."""
        parts, partition = weight.parts, weight.partition
        total = mx.zeros((), mx.result_type(parts.dtype, mx.float32))
        first, *others = parts.floats() if partition.axis == 0 else [assemble(parts)]
        if len(others) > 1 and 2 * len(first) > partition.shape[0]:
            others = [mx.concatenate(others)]  # one sum for many small regions
        for piece in (first, *others):
            step = max(1, _CHUNK * len(piece) // piece.size)
            for start in range(0, len(piece), step):
                total += piece[start : start + step].astype(total.dtype).sum(0, keepdims=True)
                mx.eval(total)
        return total / partition.shape[0]

    def new_values(
        self, weight: Weight, shape: Shape, dtype: mx.Dtype, init: Any = None
    ) -> mx.array:
        given = init(mx.zeros(shape, dtype)) if callable(init) else 0 if init is None else init
        try:
            values = mx.array(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise refusals.bad_init(f"is a {type(given).__name__}", shape) from error
        refusals.check_init_shape(values.shape, shape)
        return mx.broadcast_to(values.astype(dtype), shape)

    def carve(self, weight: Weight, after: Partition, dtype: mx.Dtype | None) -> None:
        rebuild.carve(weight, after, dtype, self.optimizers)

    def append(
        self, weight: Weight, after: Partition, values: mx.array, dtype: mx.Dtype | None
    ) -> None:
        rebuild.append(weight, after, values, dtype, self.optimizers)

    def join(self, weight: Weight) -> None:
        if weight.packed and not self.requantize:
            self._unpacked.append(weight.module)
        undo.join(weight, self.requantize, self.optimizers)

    def dissolve(self, weight: Weight, after: Partition, restore: bool) -> None:
        undo.dissolve(weight, after, restore, self.optimizers)

    def remember(self, leaf: Leaf) -> None:
        rebuild.remember(leaf.weight, leaf.name)

    def forget(self, weight: Weight) -> None:
        weight.parts.split.initial_values.clear()

    def follow_sizes(self, before: Mapping[Weight, Shape]) -> None:
        sizes.follow(self.index.model, before)

    def release(self, module: nn.Module) -> None:
        split_module.release(module)
        while self._unpacked:
            undo.dequantized(self._unpacked.pop())

    def set_trainable(self, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
        set_trainable(self.index, train, frozen)


def _nearby(model: nn.Module, path: str | None) -> ModelIndex | None:
    """The weights of the layer at `path` alone, if nothing else leads to them or hides them."""
    if not (isinstance(model, nn.Module) and path and is_exact(path)) or switched_off:
        return None
    node: Any = model
    layer, steps, depth = model, path.split("."), 0
    for number, step in enumerate(steps):
        key = int(step) if isinstance(node, list) and step.isdecimal() else step
        present = key in range(len(node)) if isinstance(node, list) else key in node
        if not present or dotted(tuple(steps[depth : number + 1])) in frozen_keys(layer):
            return None
        if isinstance(node, nn.Module) and key in splits(node):
            break  # a split weight, which cannot be read if it is packed
        if not isinstance(node[key], dict | list):
            break
        if not is_held_once(node, key):
            return None
        node = node[key]
        layer, depth = (node, number + 1) if isinstance(node, nn.Module) else (layer, depth)
    index = ModelIndex(model, modules(layer, ".".join(steps[:depth])))
    routes = (
        (w.module, w.route_of(w.partition.names[0] if w.split else "")) for w in index.weights
    )
    alone = all(len(route) == 1 and is_held_once(module, route[0]) for module, route in routes)
    return index if alone and index.named(path) else None
