"""The `forward` that a stock layer has while its weight is split. It calls the kernels directly.

The stock `forward` would reach them too, through the weight proxy, but a compiler cannot trace a
proxy. Each class here goes just before its stock layer in the method resolution order, so a
subclass's `super().forward` reaches it. `_slicenn_planners` names the plans that its kernel needs,
which are built at the split because a compiler cannot build them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from slicenn.torch._compat import internals
from slicenn.torch._compat.libraries import CONVOLUTIONS, conv1d_class
from slicenn.torch._compat.quantized import packed_linear_class, was_unpacked
from slicenn.torch._kernels import linear, lookup, slices
from slicenn.torch._storage import plans
from slicenn.torch._storage.assemble import assemble
from slicenn.torch._storage.state import SplitState


def _bias(layer: Any) -> Tensor | None:
    """The layer's bias as an ordinary tensor. A split bias is small, so it is assembled."""
    split = layer._slicenn_splits.get("bias")
    if split is not None:
        return assemble(*split.in_use(layer, "bias"))
    parameters = internals.own_parameters(layer)
    if "bias" in parameters:  # quicker than the attribute, which shows when decoding
        return parameters["bias"]
    return layer.bias


class LinearForward(nn.Linear):
    _slicenn_splits: Mapping[str, SplitState]
    _slicenn_planners = (plans.product,)

    def forward(self, input: Tensor) -> Tensor:
        split = self._slicenn_splits.get("weight")
        if split is None:
            return nn.Linear.forward(self, input)
        split, leaves = split.for_forward(self)
        return linear.linear(input, split, leaves, _bias(self))


class EmbeddingForward(nn.Embedding):
    _slicenn_splits: Mapping[str, SplitState]
    _slicenn_planners = (plans.lookup,)

    def forward(self, input: Tensor) -> Tensor:
        split = self._slicenn_splits.get("weight")
        if split is None:
            return nn.Embedding.forward(self, input)
        options = lookup.Options(
            self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )
        split, leaves = split.for_forward(self)
        return lookup.lookup(input, split, leaves, options)


class EmbeddingBagForward(nn.EmbeddingBag):
    _slicenn_splits: Mapping[str, SplitState]
    _slicenn_planners = (plans.lookup,)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        split = self._slicenn_splits.get("weight")
        if split is None:
            return nn.EmbeddingBag.forward(self, input, offsets, per_sample_weights)
        options = lookup.BagOptions(
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
        split, leaves = split.for_forward(self)
        return lookup.embedding_bag(input, split, leaves, options)


@functools.cache
def _experts_forward(stock: Any) -> type:
    class ExpertsForward(stock):
        """Runs the experts' own `forward`, which may read a weight once for each expert."""

        @functools.wraps(stock.forward)
        def forward(self, *args: object, **kwargs: object) -> object:
            if internals.tracing():
                return stock.forward(self, *args, **kwargs)
            # A weight gives the same proxy again for as long as that is alive.
            _proxies = [getattr(self, name) for name in self._slicenn_splits]
            with slices.sharing_views():
                return stock.forward(self, *args, **kwargs)

    return ExpertsForward


@functools.cache
def _conv_forward(stock: Any) -> type:
    class ConvForward(stock):
        _slicenn_planners = (plans.product,)

        def forward(self, input: Tensor) -> Tensor:
            split = self._slicenn_splits.get("weight")
            if split is None or self.groups != 1 or not internals.convolves_as(self, stock):
                return stock.forward(self, input)
            operation = functools.partial(internals.convolve, self)
            split, leaves = split.for_forward(self)
            return linear.convolve(operation, input, split, leaves, _bias(self), 0)

    return ConvForward


@functools.cache
def _linear_forward(stock: Any, out_axis: int) -> type:
    """For another library's linear layer: a quantized one, or one with its outputs on axis 1."""

    class OtherLinearForward(stock):
        _slicenn_planners = (plans.transposed_product,) if out_axis else ()

        def forward(self, x: Tensor) -> Tensor:
            split = self._slicenn_splits.get("weight")
            if split is None:
                return (stock if out_axis or not was_unpacked(self) else nn.Linear).forward(self, x)
            split, leaves = split.for_forward(self)
            return linear.linear(x, split, leaves, _bias(self), out_axis)

    return OtherLinearForward


def forward_class(cls: type) -> type | None:
    """The class to put between `cls` and the stock layer that it derives from, if there is one."""
    if packed := packed_linear_class(cls):
        return _linear_forward(packed, 0)
    for fast in (LinearForward, EmbeddingForward, EmbeddingBagForward, internals.UncachedRNN):
        if issubclass(cls, fast.__bases__):
            return fast
    for convolution in CONVOLUTIONS:
        if issubclass(cls, convolution):
            return _conv_forward(convolution)
    if cls.__name__.endswith("Experts"):  # as transformers names its fused experts
        return _experts_forward(cls)
    stock = conv1d_class(cls)
    return None if stock is None else _linear_forward(stock, 1)
