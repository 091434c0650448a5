"""`Proxy`: a tensor with no storage that stands for a split weight, or for a view of one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from slicenn.torch._compat import internals
from slicenn.torch._proxy.sources import Gradient, Source

View = Callable[[Tensor], Tensor]
P = TypeVar("P", bound="Proxy")

_detached: WeakValueDictionary[int, Proxy] = WeakValueDictionary()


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
    ) -> P:
        """A proxy with the shape, strides and dtype of `shell`, which is on `meta`."""
        new = functools.partial(cls._unlinked, source, shell, views, tracked, transposed)
        if not (tracked and any(leaf.requires_grad for leaf in source.leaves)):
            return new()
        with torch.enable_grad():
            return _LinkToLeaves.apply(new, *source.leaves)

    @classmethod
    def _unlinked(
        cls: type[P],
        source: Source,
        shell: Tensor,
        views: tuple[View, ...],
        tracked: bool,
        transposed: bool | None,
    ) -> P:
        proxy = internals.storageless(cls, shell)
        vars(proxy).update(source=source, views=views, tracked=tracked, transposed=transposed)
        if not tracked and cls.outlives_data_assignment and not isinstance(source, Gradient):
            _detached[id(proxy)] = proxy
        return proxy

    def alias(self) -> Proxy:
        """A second proxy for the same values, with no autograd history yet."""
        return self._unlinked(
            self.source, shell_of(self), self.views, self.tracked, self.transposed
        )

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
