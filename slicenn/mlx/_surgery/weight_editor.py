"""MLX's side of the verbs that the core runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from safetensors import safe_open

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, about, listing
from slicenn._core.model import classes, refusals
from slicenn._core.model import editor as core
from slicenn._core.model.editor import LeafWrite, Loss
from slicenn._core.model.weight import HostArray, dtype_name
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED
from slicenn.mlx._module import split_module
from slicenn.mlx._module.weights import LINEARS, Leaf, ModelIndex, Weight
from slicenn.mlx._storage.arrays import as_index, can_train, get_at, index, owned
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._surgery import rebuild, scoring, sizes
from slicenn.mlx._surgery.optimizers import Optimizers, OptimizerSync
from slicenn.mlx._training.freezing import set_trainable

_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


class Rollback:
    """Undoes a change that an exception, such as Ctrl-C, has interrupted.

    No verb writes into an array, so shallow copies of the containers that it alters restore the
    model. They keep the old arrays alive, so a verb that replaces large ones should open one block
    for each weight.
    """

    def __init__(self) -> None:
        # By id: a container, its class and its items. None outside a block.
        self._kept: dict[int, tuple[Any, type, list[Any]]] | None = None

    @contextmanager
    def on_error(self) -> Iterator[None]:
        """A block whose kept objects are restored if it raises. An inner block joins the outer."""
        if self._kept is not None:
            yield
            return
        kept = self._kept = {}
        try:
            yield
        except BaseException:
            for container, cls, items in kept.values():
                container.clear()
                (dict.update if isinstance(container, dict) else list.extend)(container, items)
                if type(container) is not cls:
                    object.__setattr__(container, "__class__", cls)
            raise
        finally:
            self._kept = None

    def keep(self, container: dict[Any, Any] | list[Any]) -> None:
        """Remember a dict, list or module, unless this block already has."""
        if self._kept is not None and id(container) not in self._kept:
            items = container.items() if isinstance(container, dict) else container
            self._kept[id(container)] = container, type(container), list(items)


class Editor(core.Editor[Weight]):
    """Changes a model's weights one at a time, as `slicenn._core.model.editor` describes.

    The change to each weight is made whole or not at all. To extend that to a whole verb, run it
    inside `editor.rollback.on_error()`.
    """

    framework = "MLX"
    index: ModelIndex
    optimizers: OptimizerSync
    dtypes = MappingProxyType(
        {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32, "F64": mx.float64}
    )

    def __init__(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        self.index = ModelIndex(model)
        self.rollback = Rollback()
        self.optimizers = OptimizerSync(optimizer)

    @contextmanager
    def _changing(self, weight: Weight) -> Iterator[None]:
        """A block that changes this weight and its optimizer state whole, or not at all."""
        module, holder = weight.module, get_at(weight.module, weight.location[:-1])
        with self.rollback.on_error():
            for container in (module, vars(module), holder, *self.optimizers.containers(weight)):
                self.rollback.keep(container)
            yield

    def check_changeable(self, weights: Sequence[Weight]) -> None:
        self.index.check_enabled()
        holders: dict[int, list[Weight]] = {}
        for weight in self.index.weights:
            holders.setdefault(id(weight.first_leaf), []).append(weight)
        changes = set(weights)
        for weight in weights:
            with about(weight.path):
                _check_storage(weight)
                sharing = holders[id(weight.first_leaf)]
                if not changes.issuperset(sharing):
                    raise SliceError(
                        f"{listing(other.path for other in sharing)} hold one array, which does "
                        "not tie them in MLX. To tie them, use one module for both (an embedding "
                        "has as_linear); otherwise give each its own mx.array(weight)."
                    )

    def is_linear(self, weight: Weight) -> bool:
        return weight.name == "weight" and isinstance(weight.module, LINEARS)

    def expert_axis_order(self, weight: Weight) -> str | None:
        fused = type(weight.module).__name__.endswith("SwitchLinear") and weight.name == "weight"
        return "EOI" if fused else None

    def gradients(
        self, weights: Sequence[Weight], loss: Loss, batches: Iterable[object]
    ) -> Mapping[Weight, HostArray]:
        return scoring.gradients(self.index, weights, loss, batches)

    def check_unpackable(self, weight: Weight, requantize: bool) -> None:
        module = weight.module
        if not requantize and classes.plain_class(type(module)) not in QUANTIZED:
            raise SliceError(
                f"a {type(module).__name__} has no stock layer of floats to become. Pass "
                "requantize=True, or leave it split."
            )

    def values(self, weight: Weight) -> mx.array:
        values = weight.values
        return mx.array(values.rest.floats()) if weight.split is None else assemble(values)

    def from_numpy(self, values: HostArray) -> mx.array:
        return mx.array(values)

    def mean(self, weight: Weight, axis: int) -> mx.array:
        """The mean along axis 0, the only one asked for, since MLX keeps outputs there."""
        values, partition = weight.values, weight.partition
        total = mx.zeros((), mx.result_type(values.dtype, mx.float32))
        in_rows = partition.cut_axis == 0 and not partition.covering
        first, *others = values.floats() if in_rows else [assemble(values)]
        if len(others) > 1 and 2 * len(first) > partition.shape[0]:
            others = [mx.concatenate(others)]  # one sum for many small regions
        for piece in (first, *others):
            step = max(1, _CHUNK * len(piece) // piece.size)
            for start in range(0, len(piece), step):
                total += piece[start : start + step].astype(total.dtype).sum(0, keepdims=True)
                mx.eval(total)
        return total / partition.shape[0]

    def new_values(
        self, weight: Weight, shape: Shape, dtype: mx.Dtype, init: object = None
    ) -> mx.array:
        given = 0 if init is None else init
        if callable(given):
            given = given(mx.zeros(shape, dtype))
        try:
            values = mx.array(given)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError) as error:
            raise refusals.bad_init(f"is a {type(given).__name__}", shape) from error
        refusals.check_init_shape(values.shape, shape)
        return mx.broadcast_to(values.astype(dtype), shape)

    def carve(self, weight: Weight, after: Partition, dtype: mx.Dtype | None) -> None:
        with self._changing(weight):
            rebuild.carve(weight, after, dtype, self.optimizers)

    def append(
        self, weight: Weight, after: Partition, values: mx.array, dtype: mx.Dtype | None
    ) -> None:
        with self._changing(weight):
            rebuild.append(weight, after, values, dtype, self.optimizers)

    def join(self, weight: Weight, requantize: bool) -> None:
        with self._changing(weight):
            rebuild.join(weight, requantize, self.optimizers)
            split_module.release(weight.module)

    def dissolve(self, weight: Weight, after: Partition, restore: bool) -> None:
        with self._changing(weight):
            rebuild.dissolve(weight, after, restore, self.optimizers)
            split_module.release(weight.module)

    def replace(self, tensor: Weight, values: mx.array) -> None:
        with self._changing(tensor):
            tensor.substitute(REST, owned(mx.array(values.astype(tensor.dtype))))

    def widen(self, leaf: Leaf, dtype: mx.Dtype) -> None:
        dtypes = {**leaf.weight.values.split.region_dtypes, leaf.name: dtype_name(dtype)}
        with self._changing(leaf.weight):
            leaf.weight.update_split(region_dtypes=dtypes)
            leaf.weight.substitute(leaf.name, owned(leaf.array.astype(dtype)))

    def keep_as_initial_values(self, leaf: Leaf) -> None:
        known = leaf.weight.values.split.initial_values
        if leaf.name in known:
            initial = mx.array(known[leaf.name])
            added = leaf.weight.partition.added_entries(leaf.name)
            initial[added] = leaf.array[added]
            leaf.weight.update_split(initial_values=known | {leaf.name: owned(initial)})

    def drop_initial_values(self, weight: Weight) -> None:
        regions = frozenset(weight.values.regions())
        weight.update_split(initial_values={}, without_initial_values=regions)

    def follow_sizes(self, before: Mapping[Weight, Shape]) -> None:
        sizes.follow(self.index.model, before, self.rollback.keep)

    def release(self, module: nn.Module) -> None:
        split_module.release(module)

    def set_trainable(self, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
        set_trainable(self.index, train, frozen)

    def check_writable(self, weight: Weight) -> None:
        if weight.split is not None:
            weight.split.check_enabled()

    def write_leaf(self, leaf: Leaf, write: LeafWrite, values: mx.array) -> None:
        old = leaf.array
        values = values if write.key is None else values.transpose(write.order)
        values = (values[as_index(write.pick)] if write.pick else values).astype(old.dtype)
        if write.into:
            new = mx.array(old)
            new[as_index(write.into)] = values
        else:
            new = mx.array(mx.broadcast_to(values, old.shape))
        for elements in write.keep:
            new[index(elements)] = old[index(elements)]
        with self._changing(leaf.weight):
            leaf.weight.substitute(leaf.name, owned(new))

    def values_to_save(self, leaf: Leaf) -> mx.array:
        return leaf.array

    def write_tensors(
        self, path: str, tensors: Mapping[str, mx.array], metadata: dict[str, str]
    ) -> None:
        _refuse_float64([key for key, array in tensors.items() if array.dtype == mx.float64])
        mx.save_safetensors(path, dict(tensors), metadata)

    def read_tensors(self, path: str) -> dict[str, mx.array]:
        with safe_open(path, framework="numpy") as file:
            keys = file.keys()
            _refuse_float64([key for key in keys if file.get_slice(key).get_dtype() == "F64"])
        tensors = cast(dict[str, mx.array], mx.load(path, format="safetensors"))
        mx.eval(tensors)
        return tensors


def _check_storage(weight: Weight) -> None:
    module, array = weight.module, weight.first_leaf
    if isinstance(module, nn.QQLinear) or (
        isinstance(module, QUANTIZED) and weight.name in COMPANIONS
    ):
        raise SliceError(
            f"it is part of how a {type(module).__name__} is quantized. Regions need a layer of "
            "floats, or the weight of a QuantizedLinear or QuantizedEmbedding."
        )
    if not weight.packed and not can_train(array):
        raise SliceError(
            f"it is an array of {array.dtype}, not an ordinary floating-point parameter. Change "
            "it before it is quantized, or leave it out of that."
        )


def _refuse_float64(keys: Sequence[str]) -> None:
    if keys:
        raise SliceError(
            f"{keys[0]}: MLX has no files of float64. Cast the model to float32 to save."
        )
