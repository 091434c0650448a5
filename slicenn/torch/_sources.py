"""What a weight handle reads from and writes to."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn.torch._assemble import assemble, dense, refine, touch, write
from slicenn.torch._distributed import is_sharded
from slicenn.torch._layout import Layout, Leaves


@dataclass(frozen=True, eq=False)
class Source:
    """A whole split weight."""

    layout: Layout
    leaves: Leaves

    def read(self) -> Tensor:
        """A new tensor with the current values."""
        return assemble(self.layout, self.leaves)

    def write(self, values: Tensor) -> None:
        """Store what `read` gave, after an edit."""
        write(self.layout.partition, self.leaves, values)

    @property
    def identity(self) -> tuple[bool, int]:
        """Equal for sources that may overlap."""
        return isinstance(self, Gradient), id(self.leaves[0])

    def widened(self) -> Source:
        """The source that holds this one and all that may overlap it."""
        return self

    def within(self, widened: Tensor) -> Tensor:
        """This source's part of what `widened()` read."""
        return widened

    def refusal(self, message: str) -> SliceError:
        return SliceError(f"{self.layout.path}: {message}")

    def check_current(self) -> None:
        if self.layout.retired:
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


class Gradient(Source):
    """The leaves' gradients as one tensor, with zeros for a leaf that has none."""

    def read(self) -> Tensor:
        grads = [None if leaf.grad is None else leaf.grad.to_dense() for leaf in self.leaves]
        if all(grad is None for grad in grads):
            raise self.refusal("this gradient has been cleared since. Keep .grad.clone() instead.")
        return dense(self.layout.partition, grads, self.layout.weight_dtype(self.leaves))

    def write(self, values: Tensor) -> None:
        grads = [leaf.grad for leaf in self.leaves]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise self.refusal("its gradient is sparse. Edit each leaf's .grad, from leaves().")
        write(self.layout.partition, grads, values)


@dataclass(frozen=True, eq=False)
class Slab(Source):
    """One entry along the first axis of a weight that is cut along it, such as one expert."""

    index: int  # in the weight
    leaf: int
    row: int  # in that leaf

    @classmethod
    def of(cls, whole: Source, index: int) -> Slab:
        plan = whole.layout.plan("lookup_by_leaf", whole.leaves)
        group, row = plan.host_table[index].tolist()
        return cls(whole.layout, whole.leaves, index, plan.groups[group][0], row)

    def widened(self) -> Source:
        return Source(self.layout, self.leaves)

    def within(self, widened: Tensor) -> Tensor:
        return widened[self.index]

    def view(self) -> Tensor:
        return self.leaves[self.leaf][self.row].to(self.layout.weight_dtype(self.leaves))

    def touch_others(self, result: Tensor) -> Tensor:
        return touch(result, [leaf for i, leaf in enumerate(self.leaves) if i != self.leaf])

    def read(self) -> Tensor:
        return self.touch_others(self.view().clone())

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        target = self.leaves[self.leaf][self.row]
        target.copy_(refine(values, target))
