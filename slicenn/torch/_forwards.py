"""Stock layers' `forward`, sent straight to the tuned paths.

The weight handle would get there too, but a compiler cannot trace a handle. Each class here goes
just above its stock layer in the method order, so a subclass's `super().forward` reaches it.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from slicenn.torch import _conv, _internals, _lookup, _matmul
from slicenn.torch._assemble import assemble
from slicenn.torch._layout import Slot
from slicenn.torch._roles import CONVOLUTIONS, conv1d_class


def _weight_slot(layer: Any) -> Slot | None:
    """The layer may be plain again: accelerate keeps a bound `forward` that outlives a merge."""
    return getattr(layer, "_slicenn_slots", {}).get("weight")


def _bias(layer: Any) -> Tensor | None:
    slot = layer._slicenn_slots.get("bias")
    return layer.bias if slot is None else assemble(slot.layout, slot.leaves(layer))


class LinearForward(nn.Linear):
    _slicenn_plans = ("product0",)

    def forward(self: Any, input: Tensor) -> Tensor:
        slot = _weight_slot(self)
        if slot is None:
            return nn.Linear.forward(self, input)
        return _matmul.linear(input, slot.layout, slot.leaves(self), _bias(self))


class EmbeddingForward(nn.Embedding):
    _slicenn_plans = ("lookup",)

    def forward(self: Any, input: Tensor) -> Tensor:
        slot = _weight_slot(self)
        if slot is None:
            return nn.Embedding.forward(self, input)
        options = _lookup.Options(
            self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )
        return _lookup.lookup(input, slot.layout, slot.leaves(self), options)


@functools.cache
def _conv_forward(stock: Any) -> type:
    class ConvForward(stock):
        _slicenn_plans = ("product0",)

        def forward(self, input: Tensor) -> Tensor:
            slot = _weight_slot(self)
            if slot is None or self.groups != 1 or not _internals.convolves_as(self, stock):
                return stock.forward(self, input)
            operation = functools.partial(_internals.convolve, self)
            return _conv.convolve(operation, input, slot.layout, slot.leaves(self), _bias(self), 0)

    return ConvForward


@functools.cache
def _conv1d_forward(stock: Any) -> type:
    class Conv1DForward(stock):
        _slicenn_plans = ("product1",)

        def forward(self, x: Tensor) -> Tensor:
            slot = _weight_slot(self)
            if slot is None:
                return stock.forward(self, x)
            return _matmul.linear(x, slot.layout, slot.leaves(self), _bias(self), 1)

    return Conv1DForward


class RecurrentWeights(nn.RNNBase):
    """A recurrent layer caches its weights in a list, and on a GPU packs them into one buffer."""

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        self.__dict__["_flat_weights"] = []

    def _weights_have_changed(self) -> bool:
        return False

    def flatten_parameters(self) -> None:
        """Leaves cannot be packed."""


def forward_class(cls: type) -> type | None:
    """The class to put between `cls` and the stock layer that it derives from, if there is one."""
    for tuned in (LinearForward, EmbeddingForward, RecurrentWeights):
        if issubclass(cls, tuned.__bases__):
            return tuned
    for convolution in CONVOLUTIONS:
        if issubclass(cls, convolution):
            return _conv_forward(convolution)
    stock = conv1d_class(cls)
    return None if stock is None else _conv1d_forward(stock)
