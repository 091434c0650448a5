"""The gradients that `choose(by="gradient")` scores by, taken without changing the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.model.editor import Loss
from slicenn._core.model.weight import HostArray
from slicenn._core.partition import REST
from slicenn.mlx._compat.internals import frozen_keys, set_frozen_keys
from slicenn.mlx._module.weights import EMBEDDINGS, ModelIndex, Weight
from slicenn.mlx._storage.arrays import dotted, to_numpy

# Adds an array of zeros to a weight, so that the gradient of the zeros is that of the weight. It
# puts them among the trainable parameters, which are all that `nn.utils.checkpoint` follows.
Probe = Callable[[mx.array], None]
_ZEROS = "slicenn_zeros"


def gradients(
    index: ModelIndex, weights: Sequence[Weight], loss: Loss, batches: Iterable[object]
) -> Mapping[Weight, HostArray]:
    """The gradients summed over the batches and ranks, of the weights that the loss reaches."""
    model = index.model

    def traced(zeros: list[mx.array], batch: object) -> mx.array:
        for probe, array in zip(probes, zeros, strict=True):
            probe(array)
        value = loss(model, batch)
        if not isinstance(value, mx.array) or value.size != 1:
            given = getattr(value, "shape", f"a {type(value).__name__}")
            raise SliceError(f"loss gave {given}. Return an array of one number.")
        return value.sum()

    zeros = [mx.zeros(w.shape if w.packed else w.array(REST).shape) for w in weights]
    sums = zeros
    with _in_eval_mode(index.modules().values()), contextlib.ExitStack() as stack:
        probes = [
            stack.enter_context(_probe_packed(w) if w.packed else _probe_floats(w)) for w in weights
        ]
        for batch in batches:
            grads = mx.grad(traced)(zeros, batch)
            sums = [total + grad for total, grad in zip(sums, grads, strict=True)]
            mx.eval(sums)
    pairs = zip(weights, map(mx.distributed.all_sum, sums), strict=True)
    return {weight: to_numpy(grad) for weight, grad in pairs if grad.any()}


@contextlib.contextmanager
def _in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for module in modules]
    try:
        modes[0][0].eval()
        yield
    finally:
        for module, training in modes:  # parents come first, and set their children's too
            module.train(training)


@contextlib.contextmanager
def _probe_floats(weight: Weight) -> Iterator[Probe]:
    """A probe that adds the zeros to the weight's `rest`."""
    module, rest = weight.module, weight.array(REST)
    frozen = frozen_keys(module)
    set_frozen_keys(module, frozen - {dotted(weight.location_of(REST))})
    try:
        yield lambda zeros: weight.substitute(REST, rest + zeros.astype(rest.dtype))
    finally:
        weight.substitute(REST, rest)
        set_frozen_keys(module, frozen)


@contextlib.contextmanager
def _probe_packed(weight: Weight) -> Iterator[Probe]:
    """A probe for packed values, which take no gradient: the layer adds the zeros' own output."""
    module, cls = weight.module, type(weight.module)

    def times(out: mx.array, x: mx.array) -> mx.array:
        return out + (x @ module[_ZEROS].T).astype(out.dtype)

    def call(self: nn.Module, x: mx.array) -> mx.array:
        out = cls.__call__(self, x)
        if isinstance(self, EMBEDDINGS):
            return out + module[_ZEROS][x].astype(out.dtype)
        return times(out, x)

    methods = {"__call__": call, "as_linear": lambda self, x: times(cls.as_linear(self, x), x)}  # type: ignore[attr-defined]
    module.__class__ = type(cls.__name__, (cls,), methods)
    try:
        yield lambda zeros: dict.__setitem__(module, _ZEROS, zeros)
    finally:
        module.__class__ = cls
        dict.pop(module, _ZEROS, None)
