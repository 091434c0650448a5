"""torch's side of the verbs that the core runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor, nn

from slicenn._core.cells import Shape
from slicenn._core.model import classes, refusals
from slicenn._core.model.index import is_exact
from slicenn._core.partition import Partition
from slicenn.torch._compat.distributed import is_distributed
from slicenn.torch._module import owner
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight, modules
from slicenn.torch._storage.assemble import dense
from slicenn.torch._surgery import checks, rebuild
from slicenn.torch._surgery.optimizers import Optimizers, OptimizerSync
from slicenn.torch._training.freezing import set_trainable

_CONTAINERS = (
    nn.Module,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)
_CHUNK = 2**22  # elements summed at a time, so that a half-precision table is never widened whole


class Editor:
    """See `slicenn._core.model.editor`. Given the verb's `path`, it may skip most of the model."""

    dtypes = MappingProxyType(
        {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
    )

    def __init__(
        self, model: nn.Module, optimizer: Optimizers = None, path: str | None = None
    ) -> None:
        self.optimizers = OptimizerSync(optimizer)
        self.index = self._nearby(model, path) or ModelIndex(model)
        # Weights that are split now follow those already split, if these agree.
        owners = [m for _, m in modules(model) if owner.slots(m)] if owner.in_regions_format else []
        self._regions_format = {m._slicenn_format for m in owners} == {"regions"}

    def _nearby(self, model: nn.Module, path: str | None) -> ModelIndex | None:
        """The weights at `path` alone, if they cannot be tied to anything elsewhere."""
        if path is None or not is_exact(path) or is_distributed():
            return None
        index = ModelIndex(model, path)
        shared = (
            checks.may_share_memory(weight) or checks.is_held_elsewhere(weight, self.optimizers)
            for weight in index.weights
        )
        return index if index.named(path) and not any(shared) else None

    def check_changeable(self, weights: Sequence[Weight]) -> None:
        checks.check_changeable(self.index, weights, self.optimizers)

    def check_dtype(self, weight: Weight, dtype: torch.dtype | None) -> None:
        checks.check_dtype(dtype, weight.dtype)

    def check_partition(self, weight: Weight, after: Partition) -> None:
        checks.check_sparse(weight, after)

    def is_container(self, module: nn.Module) -> bool:
        return classes.stock_class(type(module), "torch.nn") in _CONTAINERS

    @torch.no_grad()
    def mean(self, weight: Weight, axis: int) -> Tensor:
        partition, parts = weight.partition, list[Tensor](weight.leaves)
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
        return _new_values(weight, shape, dtype, init)

    def carve(self, weight: Weight, after: Partition, dtype: torch.dtype | None) -> None:
        rebuild.carve(weight, after, dtype, self.optimizers)
        self._keep_format(weight)

    def append(
        self, weight: Weight, after: Partition, values: Tensor, dtype: torch.dtype | None
    ) -> None:
        rebuild.append(weight, after, values, dtype, self.optimizers)
        self._keep_format(weight)

    def join(self, weight: Weight) -> None:
        rebuild.join(weight, self.optimizers)

    def release(self, module: nn.Module) -> None:
        owner.release(module)

    def set_trainable(self, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
        set_trainable(train, frozen)

    def _keep_format(self, weight: Weight) -> None:
        for place in weight.places if self._regions_format else ():
            owner.set_format(place.module, "regions")


@rebuild.makes_leaves
def _new_values(weight: Weight, shape: Shape, dtype: torch.dtype, init: object) -> Tensor:
    values = weight.first.new_zeros(shape, dtype=dtype)
    if callable(init):
        returned = init(values)
        # A function such as `torch.randn_like` returns its values, and fills nothing.
        fresh = isinstance(returned, Tensor) and returned is not values
        init = returned if fresh and (values.is_meta or not values.any()) else None
    return values if init is None else _filled(values, init)


def _filled(values: Tensor, init: object) -> Tensor:
    try:
        init = init if isinstance(init, Tensor) else torch.as_tensor(init, dtype=values.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusals.bad_init(f"is a {type(init).__name__}", tuple(values.shape)) from error
    refusals.check_init_shape(tuple(init.shape), tuple(values.shape))
    return values.copy_(init)
