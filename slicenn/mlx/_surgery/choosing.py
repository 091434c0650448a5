"""MLX's side of `choose`: which layers are linear, and their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from numpy.typing import NDArray

from slicenn._core.errors import SliceError
from slicenn._core.model.choosing import Loss
from slicenn._core.partition import REST
from slicenn.mlx._compat.internals import frozen_keys, set_frozen_keys
from slicenn.mlx._module.kinds import EMBEDDINGS, LINEARS
from slicenn.mlx._module.weights import Weight
from slicenn.mlx._storage import assemble
from slicenn.mlx._storage.arrays import to_numpy
from slicenn.mlx._storage.routes import dotted
from slicenn.mlx._surgery.editor import Editor

# Puts zeros among a module's trainable parameters, which are all that a checkpoint follows.
Probe = Callable[[mx.array], None]
_ZEROS = "slicenn_zeros"


class Chooser(Editor):
    """See `slicenn._core.model.choosing`."""

    def is_linear(self, weight: Weight) -> bool:
        return weight.name == "weight" and isinstance(weight.module, LINEARS)

    def expert_axis_order(self, weight: Weight) -> str | None:
        fused = type(weight.module).__name__.endswith("SwitchLinear") and weight.name == "weight"
        return "EOI" if fused else None

    def gradients(
        self, weights: Sequence[Weight], loss: Loss, batches: Iterable[Any]
    ) -> Mapping[Weight, NDArray[Any]]:
        model = self.index.model

        def traced(probes: list[mx.array], batch: object) -> mx.array:
            for put, zeros in zip(places, probes, strict=True):
                put(zeros)
            value = loss(model, batch)
            if not isinstance(value, mx.array) or value.size != 1:
                given = getattr(value, "shape", f"a {type(value).__name__}")
                raise SliceError(f"loss gave {given}. Return an array of one number.")
            return value.sum()

        probes = [mx.zeros(w.shape if w.packed else w.array(REST).shape) for w in weights]
        sums = probes
        with _in_eval_mode(self.index.modules().values()), contextlib.ExitStack() as stack:
            places = [stack.enter_context((_added if w.packed else _replaced)(w)) for w in weights]
            for batch in batches:
                grads = mx.grad(traced)(probes, batch)
                sums = [total + grad for total, grad in zip(sums, grads, strict=True)]
                mx.eval(sums)
        pairs = zip(weights, map(mx.distributed.all_sum, sums), strict=True)
        return {weight: to_numpy(_whole(weight, grad)) for weight, grad in pairs if grad.any()}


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
def _replaced(weight: Weight) -> Iterator[Probe]:
    """The weight's `rest` with zeros added, whose gradient is then its own."""
    module, rest = weight.module, weight.array(REST)
    frozen = frozen_keys(module)
    set_frozen_keys(module, frozen - {dotted(weight.route_of(REST))})
    try:
        yield lambda zeros: weight.set(REST, rest + zeros.astype(rest.dtype))
    finally:
        weight.set(REST, rest)
        set_frozen_keys(module, frozen)


@contextlib.contextmanager
def _added(weight: Weight) -> Iterator[Probe]:
    """Packed values take no gradient, so their layer adds what the zeros would give."""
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


def _whole(weight: Weight, grad: mx.array) -> mx.array:
    if grad.shape == weight.shape:
        return grad
    regions = map(mx.zeros_like, weight.parts.regions().values())
    return assemble.join(weight.parts.split, [grad, *regions], grad.dtype)
