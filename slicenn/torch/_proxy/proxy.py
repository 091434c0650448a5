"""`Proxy`: a tensor with no storage that stands for a split weight, or for a view of one.

Its `Source` is what it reads and writes: a whole weight, a slice, its gradient, or picked experts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn._core.partition import REST
from slicenn.torch._compat import internals
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._kernels import slices
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import (
    assemble,
    dense,
    keeping_bits,
    overlaid,
    restrict,
    take,
    write,
    zero_covered,
)
from slicenn.torch._storage.state import Leaves, SplitState

View = Callable[[Tensor], Tensor]
P = TypeVar("P", bound="Proxy")

_detached: WeakValueDictionary[int, Proxy] = WeakValueDictionary()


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
                shares.append(zero_covered(self.split.partition, share))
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
        return dense(self.split.partition, self.grads, self.split.weight_dtype(self.leaves))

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
        plan = self.split.plan(plans.overlay, self.leaves)
        with torch.enable_grad():
            return overlaid(self.leaves, plan, plan.axis or 0)

    def read(self) -> Tensor:
        return self._joined


class Proxy(Tensor):
    """A tensor that stands for a source's values, or for a view of them.

    `WeightProxy` adds what torch's functions do with it.
    """

    # Whether a detached instance keeps its old values when `weight.data = ...` is assigned.
    outlives_data_assignment = True

    source: Source
    views: tuple[View, ...]  # the functions that lead from the source's values to this tensor
    tracked: bool  # whether gradients reach the leaves through it; false once it is detached
    transposed: bool | None  # None unless the views amount to nothing or to one transpose

    @classmethod
    def make(
        cls: type[P],
        source: Source,
        shell: Tensor,
        views: tuple[View, ...],
        tracked: bool,
        transposed: bool | None,
        link: bool = True,
    ) -> P:
        """A proxy with the shape, strides and dtype of `shell`, which is on `meta`."""
        if link and tracked and any(leaf.requires_grad for leaf in source.leaves):
            unlinked = functools.partial(cls.make, source, shell, views, tracked, transposed, False)
            with torch.enable_grad():
                return _LinkToLeaves.apply(unlinked, *source.leaves)
        proxy = internals.storageless(cls, shell)
        vars(proxy).update(source=source, views=views, tracked=tracked, transposed=transposed)
        if not tracked and cls.outlives_data_assignment and not isinstance(source, Gradient):
            _detached[id(proxy)] = proxy
        return proxy

    def alias(self) -> Proxy:
        """A second proxy for the same values, with no autograd history yet."""
        shell = shell_of(self)
        return self.make(self.source, shell, self.views, self.tracked, self.transposed, link=False)

    @property
    def is_whole(self) -> bool:
        """Whether this is `layer.weight` itself: no view, slice or detached form of it."""
        return type(self.source) is Source and self.tracked and not self.views

    def value(self, whole: Tensor | None = None) -> Tensor:
        """The current values as an ordinary tensor, taken from `whole` if that was read already."""
        self.source.check_readable()
        if self.tracked:
            self.source.split.uses.add("other")
        tensor = self.source.read() if whole is None else whole
        tensor = tensor if self.tracked else tensor.detach()
        return functools.reduce(lambda viewed, view: view(viewed), self.views, tensor)


def shell_of(tensor: Tensor) -> Tensor:
    """A `meta` tensor with the same shape, strides and dtype."""
    with internals.without_torch_function():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def detached_aliases(source: Source) -> list[Proxy]:
    """The live results of `.data` and `.detach()` that read from those leaves."""
    return [proxy for proxy in _detached.values() if proxy.source.identity == source.identity]


class _LinkToLeaves(torch.autograd.Function):
    """Passes on to the leaves a gradient that arrives at a proxy itself.

    That happens when a custom autograd function takes the proxy, which no override can see.
    """

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Proxy], *leaves: Tensor) -> Proxy:
        ctx.make = make
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        proxy: Proxy = ctx.make()
        source, higher = proxy.source, torch.is_grad_enabled()
        if type(source) is Source and proxy.transposed is not None and not grad.is_sparse:
            return None, *source.leaf_gradients(grad.mT if proxy.transposed else grad)
        # Stand-ins keep this inner pass from firing the leaves' hooks a second time.
        needed = zip(source.leaves, ctx.needs_input_grad[1:], strict=True)
        leaves = [leaf.detach().requires_grad_() if needs else leaf for leaf, needs in needed]
        trainable = [i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        with torch.enable_grad():
            values = proxy.value(replace(source, leaves=leaves).read())
        gradients = torch.autograd.grad(values, [leaves[i] for i in trainable], grad, None, higher)
        by_position = dict(zip(trainable, gradients, strict=True))
        return None, *map(by_position.get, range(len(leaves)))
