"""A tensor with no storage that stands for some leaves, or for a view of the weight they make."""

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

    follows_data_assignment = True  # whether `detached_aliases` lists it

    source: Source
    views: tuple[View, ...]  # what leads from the source to this tensor
    tracked: bool  # false once detached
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
        def new() -> P:
            proxy = internals.storageless(cls, shell)
            vars(proxy).update(source=source, views=views, tracked=tracked, transposed=transposed)
            if not tracked and cls.follows_data_assignment and not isinstance(source, Gradient):
                _detached[id(proxy)] = proxy
            return proxy

        trainable = [leaf for leaf in source.leaves if leaf.requires_grad]
        if not (tracked and trainable):
            return new()
        with torch.enable_grad():
            return _Tether.apply(new, *trainable)

    @property
    def is_whole(self) -> bool:
        """Whether this is the weight itself, as the layer gives it."""
        return type(self.source) is Source and self.tracked and not self.views

    def value(self, whole: Tensor | None = None) -> Tensor:
        """The current values as an ordinary tensor, taken from `whole` if that was read already."""
        self.source.check_readable()
        tensor = self.source.read() if whole is None else whole
        tensor = tensor if self.tracked else tensor.detach()
        return functools.reduce(lambda viewed, view: view(viewed), self.views, tensor)


def detached_aliases(source: Source) -> list[Proxy]:
    """The live results of `.data` and `.detach()` that read from those leaves."""
    return [proxy for proxy in _detached.values() if proxy.source.identity == source.identity]


class _Tether(torch.autograd.Function):
    """Joins a proxy to its leaves for custom autograd functions, which no override can see."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Proxy], *trainable: Tensor) -> Proxy:
        ctx.make, ctx.trainable = make, trainable
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            proxy = ctx.make()
            # Stand-ins keep this inner pass from firing the leaves' hooks a second time.
            stand_ins = {id(leaf): leaf.detach().requires_grad_() for leaf in ctx.trainable}
            swapped = [stand_ins.get(id(leaf), leaf) for leaf in proxy.source.leaves]
            vars(proxy)["source"] = replace(proxy.source, leaves=swapped)
            return None, *torch.autograd.grad(
                proxy.value(), list(stand_ins.values()), grad, create_graph=higher
            )
