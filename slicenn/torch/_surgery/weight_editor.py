"""torch's side of the verbs that the core runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, about
from slicenn._core.model import classes, refusals
from slicenn._core.model import editor as core
from slicenn._core.model.editor import LeafWrite, Loss
from slicenn._core.model.weight import HostArray
from slicenn._core.partition import REST, Partition
from slicenn.torch._compat import quantized, zero
from slicenn.torch._compat.distributed import gathered, is_sharded, on_first_rank, sharded_like
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._compat.quantized import Torchao
from slicenn.torch._module import split_module
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight, modules
from slicenn.torch._storage.assemble import dense
from slicenn.torch._storage.state import splits
from slicenn.torch._surgery import preconditions, rebuild, scoring, sizes
from slicenn.torch._surgery.optimizers import Optimizers, OptimizerSync
from slicenn.torch._training.freezing import set_trainable
from slicenn.torch._transformers import configs
from slicenn.torch._transformers.beside_peft import note_in_file

_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


class Editor(core.Editor[Weight]):
    """Implements `slicenn._core.model.editor.Editor`, which documents the methods."""

    framework = "torch"
    index: ModelIndex
    optimizers: OptimizerSync
    dtypes = MappingProxyType(
        {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
    )

    def __init__(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        self.optimizers = OptimizerSync(optimizer)
        self.index = ModelIndex(model)
        # A newly split weight takes the state dict format of the split ones, if they all agree.
        owners = filter(splits, self.index.modules().values())
        self._regions_format = {module._slicenn_format for module in owners} == {"regions"}

    def check_changeable(self, weights: Sequence[Weight]) -> None:
        preconditions.check_changeable(self.index, weights)

    def check_partition(self, weight: Weight, after: Partition) -> None:
        super().check_partition(weight, after)
        if weight.packed and REST not in after.elements:
            raise SliceError(
                "it is quantized, and the regions would cover all of it. Leave some of it out, or "
                "keep this layer as floats."
            )
        for module, _, _ in weight.owners:
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_table and module.sparse and after.cut_axis is None:
                raise SliceError(
                    "sparse gradients need regions of whole rows, or of whole columns. "
                    "Set sparse=False."
                )

    @cached_property
    def _heads(self) -> set[int]:
        modules: Iterable[Any] = self.index.modules().values()
        models = (m for m in modules if hasattr(type(m), "get_output_embeddings"))
        return {id(model.get_output_embeddings()) for model in models}

    def is_linear(self, weight: Weight) -> bool:
        return all(
            name == "weight"
            and (isinstance(module, nn.Linear) or conv1d_class(type(module)))
            and id(module) not in self._heads
            for module, name, _ in weight.owners
        )

    def expert_axis_order(self, weight: Weight) -> str | None:
        """From `is_transposed` if the module has it, or else by which axis has the hidden size."""
        module, name, _ = weight.owners[0]
        if not type(module).__name__.endswith("Experts") or len(weight.shape) != 3:
            return None
        transposed = getattr(module, "is_transposed", None)
        width = getattr(module, "hidden_size", None) or getattr(module, "hidden_dim", None)
        if transposed is None and (weight.shape[1] == width) != (weight.shape[2] == width):
            transposed = weight.shape[2 if "down" in name else 1] == width
        return "EIO" if transposed else "EOI"

    def gradients(
        self, weights: Sequence[Weight], loss: Loss, batches: Iterable[object]
    ) -> Mapping[Weight, HostArray]:
        return scoring.gradients(self.index, weights, loss, batches)

    def check_unpackable(self, weight: Weight, requantize: bool) -> None:
        assert weight.quantization is not None
        plain = classes.plain_class(type(weight.owners[0].module))
        weight.quantization.check_merge(weight.first_leaf, requantize, plain)

    @torch.no_grad()
    def values(self, weight: Weight) -> Tensor:
        parts = [gathered(part.detach()) for part in weight.floats]
        return parts[0] if weight.split is None else dense(weight.partition, parts, weight.dtype)

    def from_numpy(self, values: HostArray) -> Tensor:
        return torch.from_numpy(np.array(values))

    @torch.no_grad()
    def mean(self, weight: Weight, axis: int) -> Tensor:
        partition, parts = weight.partition, weight.floats
        if partition.axis != axis and len(parts) > 1:
            parts = [dense(partition, parts, weight.dtype)]
        elif len(parts) > 2 and partition.count(partition.names[0]) > math.prod(weight.shape) / 2:
            parts = [parts[0], torch.cat(parts[1:], axis)]  # one sum for many small regions
        dtype = torch.promote_types(weight.dtype, torch.float32)
        step = max(1, _CHUNK * parts[0].shape[axis] // parts[0].numel())
        sums = [
            chunk.sum(axis, keepdim=True, dtype=dtype)
            for part in parts
            for chunk in part.split(step, axis)
        ]
        return torch.stack(sums).sum(0) / partition.shape[axis]

    def new_values(
        self, weight: Weight, shape: Shape, dtype: torch.dtype, init: object = None
    ) -> Tensor:
        with rebuild.trainable_mode(weight):
            values = torch.zeros(shape, dtype=dtype, device=weight.first_leaf.device)
            if callable(init):
                returned = init(values)
                # A function such as `torch.randn_like` returns its values, and fills nothing.
                is_new = returned is not None and returned is not values
                init = returned if is_new and (values.is_meta or not values.any()) else None
            return values if init is None else _filled(values, init)

    def carve(self, weight: Weight, after: Partition, dtype: torch.dtype | None) -> None:
        with rebuild.trainable_mode(weight):
            rebuild.carve(weight, after, dtype, self.optimizers)
        self._keep_format(weight)

    def append(
        self, weight: Weight, after: Partition, values: Tensor, dtype: torch.dtype | None
    ) -> None:
        with rebuild.trainable_mode(weight):
            rebuild.append(weight, after, values, dtype, self.optimizers)
        self._keep_format(weight)

    def join(self, weight: Weight, requantize: bool) -> None:
        with rebuild.trainable_mode(weight):
            if not weight.packed:
                rebuild.join(weight, self.optimizers)
                return
            # A bitsandbytes layer has no dtype of its own to dequantize to.
            dtype = None if isinstance(weight.quantization, Torchao) else self._model_dtype
            rebuild.unpack(weight, None if requantize else dtype or weight.dtype, self.optimizers)

    @cached_property
    def _model_dtype(self) -> torch.dtype | None:
        weights = ModelIndex(self.index.model).weights
        return next((w.dtype for w in weights if w.dtype.is_floating_point and not w.packed), None)

    def dissolve(self, weight: Weight, after: Partition, restore: bool) -> None:
        with rebuild.trainable_mode(weight):
            rebuild.dissolve(weight, after, restore, self.optimizers)

    def replace(self, tensor: Weight, values: Tensor) -> None:
        with rebuild.trainable_mode(tensor):
            rebuild.set_values(tensor, values)

    def widen(self, leaf: Leaf, dtype: torch.dtype) -> None:
        with rebuild.trainable_mode(leaf.weight):
            leaf.array.grad, leaf.array.data = None, leaf.array.data.to(dtype)
            rebuild.replace(leaf.weight, leaf.weight.partition, {}, {leaf.name: dtype}, {})

    def keep_as_initial_values(self, leaf: Leaf) -> None:
        if leaf.weight.has_initial_values(leaf.name):
            added = leaf.weight.partition.added_entries(leaf.name)
            with rebuild.trainable_mode(leaf.weight):
                leaf.weight.read_initial_values(leaf.name)[added] = leaf.array[added]

    def drop_initial_values(self, weight: Weight) -> None:
        if weight.split is not None:
            weight.split.initial_values.clear()

    def follow_sizes(self, before: Mapping[Weight, Shape]) -> None:
        sizes.follow(self.index.model, before)

    def release(self, module: nn.Module) -> None:
        """Restore the module's class. After the last dequantized one, update the configs."""
        was_unpacked = quantized.was_unpacked(module)
        split_module.release(module)
        if was_unpacked:
            self._unpacked.discard(module)
            if not self._unpacked:
                self._update_quantization_configs()

    @cached_property
    def _unpacked(self) -> set[nn.Module]:
        """The layers that have floats in place of a quantized weight, and await their release."""
        layers = (module for _, module in modules(self.index.model) if not splits(module))
        return set(filter(quantized.was_unpacked, layers))

    def _update_quantization_configs(self) -> None:
        some_packed = any(weight.packed for weight in ModelIndex(self.index.model).weights)
        for _, module in modules(self.index.model):
            if some_packed:
                configs.note_floats(module, (p for p, m in modules(module) if type(m) is nn.Linear))
            else:
                configs.forget_quantization(module)

    def set_trainable(self, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
        set_trainable(self.index, train, frozen)

    def check_writable(self, weight: Weight) -> None:
        weight.check_has_values()
        zero.check_not_running(weight.owners[0].module, weight.first_leaf)

    def write_leaf(self, leaf: Leaf, write: LeafWrite, values: Tensor) -> None:
        target = leaf.array
        with (
            torch.inference_mode(target.is_inference()),
            torch.no_grad(),
            zero.editing(lambda: [target]),
        ):
            values = values if write.key is None else values.permute(write.order)
            values = values[write.pick].to(target.device, target.dtype)
            whole = gathered(target)
            if write.keep:  # other threads may be reading them, so they never change for a moment
                new = whole.clone()
                new[write.into] = values
                for elements in write.keep:
                    new[elements.key()] = whole[elements.key()]
                whole.copy_(new)
            else:
                whole[write.into] = values
            if is_sharded(target):
                target.copy_(sharded_like(whole, target))

    def values_to_save(self, leaf: Leaf) -> Tensor:
        if leaf.weight.is_offloaded:
            return leaf.weight.rest_floats()
        with about(leaf.weight.path):
            leaf.weight.check_has_values()
        return gathered(zero.whole(leaf.array).detach())

    def write_tensors(
        self, path: str, tensors: Mapping[str, Tensor], metadata: dict[str, str]
    ) -> None:
        # safetensors refuses views of one buffer, which an RNN's weights are on a GPU.
        separate = {
            key: t.to("cpu", copy=t.untyped_storage().nbytes() != t.nbytes).contiguous()
            for key, t in tensors.items()
        }
        safetensors.torch.save_file(separate, path, metadata)

    def read_tensors(self, path: str) -> dict[str, Tensor]:
        return safetensors.torch.load_file(path)

    def on_first_rank(self, write: Callable[[], None]) -> None:
        on_first_rank(self.index.model, write)

    def note_in_file(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf.weight.split is not None:
                note_in_file(leaf.weight.split, {leaf.name: leaf.array}, self.index.measurer)

    def _keep_format(self, weight: Weight) -> None:
        if self._regions_format:
            for owner in weight.owners:
                split_module.set_format(owner.module, "regions")


def _filled(values: Tensor, init: object) -> Tensor:
    try:
        init = init if isinstance(init, Tensor) else torch.as_tensor(init, dtype=values.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusals.bad_init(f"is a {type(init).__name__}", tuple(values.shape)) from error
    refusals.check_init_shape(tuple(init.shape), tuple(values.shape))
    return values.copy_(init)
