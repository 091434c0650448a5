"""What a proxy reads and writes: a whole weight, a slice, its gradient, or picked experts."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._kernels import experts, slices
from slicenn.torch._storage.assemble import assemble, dense, keeping_bits, restrict, take, write
from slicenn.torch._storage.state import Leaves, SplitState


@dataclass(frozen=True, eq=False)
class Source:
    """The leaves of a whole split weight."""

    split: SplitState
    leaves: Leaves
    # Set if it came from `.data`, whose writes autograd ignores.
    is_data: bool = field(default=False, kw_only=True)

    def read(self) -> Tensor:
        """A new tensor with the current values."""
        return assemble(self.split, self.leaves).contiguous()

    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        """Store what `read` gave, after an edit that set at least the elements `assigned`."""
        write(self.split, self._targets(), values, assigned)

    def leaf_gradients(self, grad: Tensor) -> list[Tensor | None]:
        """Each trainable leaf's share of a gradient of the whole weight, in memory of its own."""
        shares: list[Tensor | None] = []
        for name, leaf in zip(self.split.names, self.leaves, strict=True):
            if not leaf.requires_grad:
                shares.append(None)
                continue
            share = take(self.split, grad, name)
            if name == REST and self.split.is_overlay:
                shares.append(self.split.storage.zero_covered(share))
            else:
                shares.append(share.to(leaf.dtype, copy=True))
        return shares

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
        """A key that is equal for sources whose memory may overlap."""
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
        """Raise if a split, grow or merge has replaced these leaves since the proxy was made."""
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
    """`weight[start:stop]` or `weight[index]`. It reads and writes only the leaves under it."""

    index: range | int

    @property
    def rows(self) -> range:
        return range(self.index, self.index + 1) if isinstance(self.index, int) else self.index

    def whole_weight(self) -> Source:
        return Source(self.split, self.leaves, is_data=self.is_data)

    def within(self, whole_weight: Tensor) -> Tensor:
        return self._shaped(whole_weight[self.rows.start : self.rows.stop])

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.squeeze(0) if isinstance(self.index, int) else rows

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.split.weight_dtype(self.leaves)
        return self._shaped(slices.read(self.split, self.leaves, self.rows, dtype))

    @torch.no_grad()
    def write(self, values: Tensor, assigned: Tensor | None = None) -> None:
        runs = slices.runs(self.split, self._targets(), self.rows)
        if runs is None:
            self._write_through_whole(values, assigned)
            return
        shape = (len(self.rows), *self.split.shape[1:])
        for target, span in runs:
            mask = None if assigned is None else restrict(assigned.view(shape), 0, span)
            target.copy_(keeping_bits(restrict(values.view(shape), 0, span), target, mask))

    def _write_through_whole(self, values: Tensor, assigned: Tensor | None) -> None:
        whole, mask = self.whole_weight().read(), None
        self.within(whole).copy_(values)
        if assigned is not None:
            mask = torch.zeros_like(whole, dtype=torch.bool)
            self.within(mask).copy_(assigned)
        self.whole_weight().write(whole, mask)


@dataclass(frozen=True, eq=False)
class PickedExperts(Source):
    """`weight[ids]` of stacked experts, kept as each `leaf[ids]`.

    A product with it then needs no gradient for the frozen base. Any other operation joins the
    copies into an ordinary tensor, which is used from then on.
    """

    @property
    def is_joined(self) -> bool:
        return "_joined" in vars(self)

    @functools.cached_property
    def _joined(self) -> Tensor:
        with torch.enable_grad():
            return experts.join_picked(self.split, self.leaves)

    def read(self) -> Tensor:
        return self._joined
