"""Stock layers' `forward`, sent straight to the fast paths.

The weight proxy would get there too, but a compiler cannot trace a proxy. Each class here goes
just above its stock layer in the method order, so a subclass's `super().forward` reaches it.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from slicenn.torch._compat import internals
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._compat.quantized import packed_linear_class
from slicenn.torch._kernels import conv, linear, lookup
from slicenn.torch._module.kinds import CONVOLUTIONS
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble
from slicenn.torch._storage.state import Slot


def _weight_slot(layer: nn.Module) -> Slot | None:
    """The layer may be plain again: accelerate keeps a bound `forward` that outlives a merge."""
    return getattr(layer, "_slicenn_slots", {}).get("weight")


def _bias(layer: Any) -> Tensor | None:
    slot = layer._slicenn_slots.get("bias")
    return layer.bias if slot is None else assemble(slot.split, slot.values(layer))


class LinearForward(nn.Linear):
    _slicenn_plans = (plans.product,)

    def forward(self, input: Tensor) -> Tensor:
        slot = _weight_slot(self)
        if slot is None:
            return nn.Linear.forward(self, input)
        return linear.linear(input, slot.split, slot.values(self), _bias(self))


class EmbeddingForward(nn.Embedding):
    _slicenn_plans = (plans.lookup,)

    def forward(self, input: Tensor) -> Tensor:
        slot = _weight_slot(self)
        if slot is None:
            return nn.Embedding.forward(self, input)
        options = lookup.Options(
            self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )
        return lookup.lookup(input, slot.split, slot.values(self), options)


@functools.cache
def _conv_forward(stock: Any) -> type:
    class ConvForward(stock):
        _slicenn_plans = (plans.product,)

        def forward(self, input: Tensor) -> Tensor:
            slot = _weight_slot(self)
            if slot is None or self.groups != 1 or not internals.convolves_as(self, stock):
                return stock.forward(self, input)
            operation = functools.partial(internals.convolve, self)
            return conv.convolve(operation, input, slot.split, slot.values(self), _bias(self), 0)

    return ConvForward


@functools.cache
def _packed_forward(stock: Any) -> type:
    class PackedForward(stock):
        def forward(self, x: Tensor) -> Tensor:
            slot = _weight_slot(self)
            if slot is None:
                return (stock if isinstance(self, stock) else nn.Linear).forward(self, x)
            return linear.linear(x, slot.split, slot.values(self), _bias(self))

    return PackedForward


@functools.cache
def _conv1d_forward(stock: Any) -> type:
    class Conv1DForward(stock):
        _slicenn_plans = (plans.transposed_product,)

        def forward(self, x: Tensor) -> Tensor:
            slot = _weight_slot(self)
            if slot is None:
                return stock.forward(self, x)
            return linear.linear(x, slot.split, slot.values(self), _bias(self), 1)

    return Conv1DForward


def forward_class(cls: type) -> type | None:
    """The class to put between `cls` and the stock layer that it derives from, if there is one."""
    if packed := packed_linear_class(cls):
        return _packed_forward(packed)
    for tuned in (LinearForward, EmbeddingForward, internals.UncachedRNN):
        if issubclass(cls, tuned.__bases__):
            return tuned
    for convolution in CONVOLUTIONS:
        if issubclass(cls, convolution):
            return _conv_forward(convolution)
    stock = conv1d_class(cls)
    return None if stock is None else _conv1d_forward(stock)
