"""What a weight handle reads from and writes to."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble, dense, refine, touch, write
from slicenn.torch._storage.layout import Layout, Leaves


@dataclass(frozen=True, eq=False)
class Source:
    """A whole split weight."""

    layout: Layout
    leaves: Leaves
    quiet: bool = field(default=False, kw_only=True)  # from `.data`, whose writes autograd ignores

    def read(self) -> Tensor:
        """A new tensor with the current values."""
        return assemble(self.layout, self.leaves).contiguous()

    def write(self, values: Tensor) -> None:
        """Store what `read` gave, after an edit."""
        write(self.layout, self._targets(), values)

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
        return SliceError(f"{self.layout.path}: {message}")

    def check_current(self) -> None:
        if id(self.leaves[0]) in self.layout.retired:
            raise self.refusal(
                "this tensor was read from the layer before a later split, grow or merge. Read "
                "it from the layer again."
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
        return dense(self.layout.partition, grads, self.layout.weight_dtype(self.leaves))

    def write(self, values: Tensor) -> None:
        if any(grad is not None and grad.is_sparse for grad in self.grads):
            raise self.refusal("its gradient is sparse. Edit each leaf's .grad, from leaves().")
        write(self.layout, self.grads, values)


@dataclass(frozen=True, eq=False)
class Slab(Source):
    """One entry along the first axis of a weight that is cut along it, such as one expert."""

    index: int  # in the weight
    leaf: int
    row: int  # in that leaf

    @classmethod
    def of(cls, whole: Source, index: int) -> Slab:
        plan = whole.layout.plan(plans.lookup_by_leaf, whole.leaves)
        assert plan is not None
        group, row = plan.host_table[index].tolist()
        return cls(whole.layout, whole.leaves, index, plan.groups[group][0], row, quiet=whole.quiet)

    def widened(self) -> Source:
        return Source(self.layout, self.leaves, quiet=self.quiet)

    def within(self, widened: Tensor) -> Tensor:
        return widened[self.index]

    def view(self) -> Tensor:
        return self.leaves[self.leaf][self.row].to(self.layout.weight_dtype(self.leaves))

    def touch_others(self, result: Tensor) -> Tensor:
        return touch(result, [leaf for i, leaf in enumerate(self.leaves) if i != self.leaf])

    def read(self) -> Tensor:
        return self.touch_others(self.view().clone(memory_format=torch.contiguous_format))

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        target = self._targets()[self.leaf][self.row]
        target.copy_(refine(values, target))
