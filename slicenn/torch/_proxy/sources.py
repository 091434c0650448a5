"""What a weight proxy reads from and writes to."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import (
    assemble,
    dense,
    keeping_bits,
    with_zero_gradients,
    write,
)
from slicenn.torch._storage.state import Leaves, SplitState


@dataclass(frozen=True, eq=False)
class Source:
    """The leaves of a whole split weight."""

    split: SplitState
    leaves: Leaves
    is_data: bool = field(
        default=False, kw_only=True
    )  # from `.data`, whose writes autograd ignores

    def read(self) -> Tensor:
        """A new tensor with the current values."""
        return assemble(self.split, self.leaves).contiguous()

    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        """Store what `read` gave, after an edit that set at least the elements `assigned`."""
        write(self.split, self._targets(), values, assigned)

    @torch.no_grad()
    def host_copy(self) -> Tensor:
        """The current values in host memory, which stays in place while this source lives."""
        values = self.read()
        if "host_memory" not in vars(self):
            with torch.inference_mode(False):
                vars(self)["host_memory"] = torch.empty_like(values, device="cpu")
        return vars(self)["host_memory"].copy_(values)

    def _targets(self) -> Leaves:
        return [leaf.data for leaf in self.leaves] if self.is_data else self.leaves

    @property
    def identity(self) -> int:
        """A number that is equal for sources that may overlap."""
        return id(self.leaves[0])

    def whole_weight(self) -> Source:
        """The source that holds this one and all that may overlap it."""
        return self

    def within(self, whole_weight: Tensor) -> Tensor:
        """This source's part of what `whole_weight()` read."""
        return whole_weight

    def refusal(self, message: str) -> SliceError:
        return SliceError(f"{self.split.path}: {message}")

    def check_current(self) -> None:
        if id(self.leaves[0]) in self.split.replaced:
            raise self.refusal(
                "this tensor was read from the layer before a later split, grow or merge. Read "
                "it from the layer again."
            )

    def check_writable(self) -> None:
        self.split.check_enabled()
        if self.split.quantization is not None:
            raise self.refusal(
                "it is quantized outside its regions, so it cannot be written as a whole. Write "
                "to the regions, from leaves(), or merge() first."
            )

    def check_readable(self) -> None:
        self.check_current()
        if is_sharded(self.leaves[0]):
            raise self.refusal(
                "its leaves are sharded, so no rank has the whole weight here. Work on leaves(), "
                "or read state_dict() on every rank."
            )


@dataclass(frozen=True, eq=False)
class Gradient(Source):
    """The gradients that the leaves had when it was made, with zeros for a leaf that had none."""

    grads: list[Tensor | None]

    @property
    def identity(self) -> int:
        return id(next(grad for grad in self.grads if grad is not None))

    def read(self) -> Tensor:
        grads = [None if grad is None else grad.to_dense() for grad in self.grads]
        return dense(self.split.partition, grads, self.split.weight_dtype(self.leaves))

    def check_writable(self) -> None:
        """Gradients are floats, whatever the weight is."""

    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        if any(grad is not None and grad.is_sparse for grad in self.grads):
            raise self.refusal("its gradient is sparse. Edit each leaf's .grad, from leaves().")
        write(self.split, self.grads, values, assigned)


@dataclass(frozen=True, eq=False)
class Slice(Source):
    """One entry along the first axis of a weight that is cut along it, such as one expert."""

    index: int  # in the weight
    leaf: int
    row: int  # in that leaf

    @classmethod
    def exists(cls, split: SplitState) -> bool:
        """Whether one entry of this weight can be read without the others."""
        experts = split.is_overlay and len(split.shape) > 2 and split.base == split.shape
        return split.quantization is None and (split.cut_axis == 0 or experts)

    @classmethod
    def of(cls, whole: Source, index: int) -> Slice:
        if whole.split.cut_axis != 0:
            index %= whole.split.shape[0]
            return _OverlaidSlice(whole.split, whole.leaves, index, 0, index, is_data=whole.is_data)
        plan = whole.split.plan(plans.lookup_by_leaf, whole.leaves)
        assert plan is not None
        group, row = plan.host_table[index].tolist()
        return cls(
            whole.split, whole.leaves, index, plan.groups[group][0], row, is_data=whole.is_data
        )

    def whole_weight(self) -> Source:
        return Source(self.split, self.leaves, is_data=self.is_data)

    def within(self, whole_weight: Tensor) -> Tensor:
        return whole_weight[self.index]

    def view(self) -> Tensor:
        """The entry's values, with no copy if one leaf holds them in the weight's dtype."""
        return self.leaves[self.leaf][self.row].to(self.split.weight_dtype(self.leaves))

    def reaching_other_leaves(self, result: Tensor) -> Tensor:
        """`result`, made to give the weight's other leaves a gradient of zeros."""
        return with_zero_gradients(
            result, [leaf for i, leaf in enumerate(self.leaves) if i != self.leaf]
        )

    def read(self) -> Tensor:
        return self.reaching_other_leaves(self.view().clone(memory_format=torch.contiguous_format))

    @torch.no_grad()
    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        target = self._targets()[self.leaf][self.row]
        target.copy_(keeping_bits(values, target, assigned))


class _OverlaidSlice(Slice):
    """One entry of an overlay whose regions cut across the entries."""

    def view(self) -> Tensor:
        out = self.leaves[0][self.index].clone()
        regions = zip(self.split.partition.elements.values(), self.leaves, strict=True)
        for elements, leaf in list(regions)[1:]:
            if isinstance(elements, Block):
                for row in np.flatnonzero(as_indices(elements.axes[0]) == self.index).tolist():
                    out[Block(elements.axes[1:]).key()] = leaf[row].to(out.dtype)
            else:
                first = self.index * out.numel()
                start, stop = np.searchsorted(elements.flat, [first, first + out.numel()]).tolist()
                key = np.unravel_index(elements.flat[start:stop] - first, out.shape)
                out[tuple(map(np.array, key))] = leaf[start:stop].to(out.dtype)
        return out

    @torch.no_grad()
    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        whole = self.whole_weight().read()
        whole[self.index], mask = values, None
        if assigned is not None:
            mask = torch.zeros_like(whole, dtype=torch.bool)
            mask[self.index] = assigned
        self.whole_weight().write(whole, mask)
