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
from slicenn.torch._storage.assemble import assemble, dense, keeping_bits, touch, write
from slicenn.torch._storage.state import Leaves, SplitState


@dataclass(frozen=True, eq=False)
class Source:
    """A whole split weight."""

    split: SplitState
    leaves: Leaves
    quiet: bool = field(default=False, kw_only=True)  # from `.data`, whose writes autograd ignores

    def read(self) -> Tensor:
        """A new tensor with the current values."""
        return assemble(self.split, self.leaves).contiguous()

    def write(self, values: Tensor, set_anew: Tensor | None = None) -> None:
        """Store what `read` gave, after an edit. `set_anew` is as for `assemble.write`."""
        write(self.split, self._targets(), values, set_anew)

    def _targets(self) -> Leaves:
        return [leaf.data for leaf in self.leaves] if self.quiet else self.leaves

    @property
    def identity(self) -> int:
        """Equal for sources that may overlap."""
        return id(self.leaves[0])

    def widened(self) -> Source:
        """The source that holds this one and all that may overlap it."""
        return self

    def within(self, widened: Tensor) -> Tensor:
        """This source's part of what `widened()` read."""
        return widened

    def refusal(self, message: str) -> SliceError:
        return SliceError(f"{self.split.path}: {message}")

    def check_current(self) -> None:
        if id(self.leaves[0]) in self.split.retired:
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

    def write(self, values: Tensor, set_anew: Tensor | None = None) -> None:
        if any(grad is not None and grad.is_sparse for grad in self.grads):
            raise self.refusal("its gradient is sparse. Edit each leaf's .grad, from leaves().")
        write(self.split, self.grads, values, set_anew)
        if self.split.holes is not None and self.grads[0] is not None:
            self.grads[0].copy_(self.split.rest.own_share(values))


@dataclass(frozen=True, eq=False)
class Slab(Source):
    """One entry along the first axis of a weight that is cut along it, such as one expert."""

    index: int  # in the weight
    leaf: int
    row: int  # in that leaf

    @classmethod
    def exists(cls, split: SplitState) -> bool:
        """Whether an entry can be read without the others."""
        experts = split.holes is not None and len(split.shape) > 2 and split.base == split.shape
        return split.quantization is None and (split.cut_axis == 0 or experts)

    @classmethod
    def of(cls, whole: Source, index: int) -> Slab:
        if whole.split.cut_axis != 0:
            index %= whole.split.shape[0]
            return _Overlaid(whole.split, whole.leaves, index, 0, index, quiet=whole.quiet)
        plan = whole.split.plan(plans.lookup_by_leaf, whole.leaves)
        assert plan is not None
        group, row = plan.host_table[index].tolist()
        return cls(whole.split, whole.leaves, index, plan.groups[group][0], row, quiet=whole.quiet)

    def widened(self) -> Source:
        return Source(self.split, self.leaves, quiet=self.quiet)

    def within(self, widened: Tensor) -> Tensor:
        return widened[self.index]

    def view(self) -> Tensor:
        return self.leaves[self.leaf][self.row].to(self.split.weight_dtype(self.leaves))

    def touch_others(self, result: Tensor) -> Tensor:
        return touch(result, [leaf for i, leaf in enumerate(self.leaves) if i != self.leaf])

    def read(self) -> Tensor:
        return self.touch_others(self.view().clone(memory_format=torch.contiguous_format))

    @torch.no_grad()
    def write(self, values: Tensor, set_anew: Tensor | None = None) -> None:
        target = self._targets()[self.leaf][self.row]
        target.copy_(keeping_bits(values, target, set_anew, lambda mask: mask))


class _Overlaid(Slab):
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
    def write(self, values: Tensor, set_anew: Tensor | None = None) -> None:
        whole = self.widened().read()
        whole[self.index], mask = values, None
        if set_anew is not None:
            mask = torch.zeros_like(whole, dtype=torch.bool)
            mask[self.index] = set_anew
        self.widened().write(whole, mask)
