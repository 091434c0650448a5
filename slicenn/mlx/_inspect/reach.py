"""`reach`: which leaves a loss depends on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.model.weight import leaves_of
from slicenn.mlx._module.weights import ModelIndex


def reach(
    model: nn.Module, loss_fn: Callable[..., mx.array | Sequence[object]], *args: object
) -> dict[str, str]:
    """For each address: `"frozen"`, `"reached"` by the loss's gradient, or `"unreached"`.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, freeze, reach
        >>> layer = SlicedLinear(4, 4, regions={"left": at[:, :2]})
        >>> freeze(layer, "rest")
        >>> reach(layer, lambda model, x: (x @ model.weight.T).sum(), mx.ones(4))
        {'weight:rest': 'frozen', 'weight:left': 'reached', 'bias': 'unreached'}

    The graphs of both passes are built, but not evaluated, and the model is left as it was. A
    leaf that is reached may still get a gradient of zeros.

    Args:
        model: Any module, split or not.
        loss_fn: Called as `loss_fn(model, *args)`. Of a tuple that it returns, the first is used.
        args: Passed on to it.

    Raises:
        SliceError: If `loss_fn` is no function, or returns no array.
    """
    index, reached = ModelIndex(model), set[str]()
    if not callable(loss_fn):
        raise SliceError(
            f"loss_fn is a {type(loss_fn).__name__}. An MLX array carries no graph, so pass the "
            "function that computes the loss, and then its arguments after the model."
        )
    live = {leaf.address: leaf for leaf in index.leaves() if index.trains(leaf)}

    def traced(arrays: dict[str, mx.array]) -> mx.array:
        for address, leaf in live.items():
            leaf.weight.substitute(leaf.name, _reporting(address, reached)(arrays[address]))
        loss: object = loss_fn(model, *args)
        loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
        if not isinstance(loss, mx.array):
            raise SliceError(f"loss_fn returned a {type(loss).__name__}. Return the loss's array.")
        return loss.sum()

    kept = [(leaf, leaf.array) for w in index.weights + index.buffers for leaf in leaves_of(w)]
    try:
        if live:
            mx.grad(traced)({address: leaf.array for address, leaf in live.items()})
    finally:
        for leaf, array in kept:
            leaf.weight.substitute(leaf.name, array)
    verdicts = dict.fromkeys(live, "unreached") | dict.fromkeys(reached, "reached")
    return {leaf.address: verdicts.get(leaf.address, "frozen") for leaf in index.leaves()}


def _reporting(address: str, reached: set[str]) -> Callable[[mx.array], Any]:
    """The identity, which notes `address` when a gradient is asked of it."""

    def report(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        reached.add(address)
        return cotangent

    identity = mx.custom_function(lambda x: mx.array(x))
    identity.vjp(report)
    return identity
