"""Reports on an MLX model: `summary`, `plot`, `snapshot` and `reach`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core.errors import SliceError
from slicenn._core.model.weight import leaves_of
from slicenn._core.pickling import pickled_as
from slicenn._core.reports import picture
from slicenn._core.reports.snapshot import LeafReader, Snapshot
from slicenn._core.reports.summary import Summary, summarize
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED
from slicenn.mlx._module.weights import Leaf, ModelIndex, flat_keys
from slicenn.mlx._storage.arrays import to_numpy
from slicenn.mlx._surgery.optimizers import Optimizers, OptimizerSync

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def summary(model: nn.Module, optimizer: Optimizers = None) -> Summary:
    """A table of every leaf: what it selects, its size, and whether and how fast it trains.

    Examples:
        >>> from slicenn.mlx import grow, summary, train_only
        >>> table = nn.QuantizedEmbedding(1000, 64)
        >>> grow(table, "", 3)
        >>> train_only(table, "new")
        >>> summary(table).trainable, summary(table).total
        (192, 64192)

    As `slicenn.torch.summary`. A quantized weight counts the elements that it stands for, and its
    scales are listed only if they train.
    """
    index = ModelIndex(model)

    def rates(leaf: Leaf) -> list[float | None]:
        arrays = (group.state.get("learning_rate") for group in _groups(optimizer, leaf))
        return [None if r is None else float(f"{r.item():.7g}") for r in arrays]  # from float32

    def is_scale(leaf: Leaf) -> bool:
        return isinstance(leaf.weight.module, QUANTIZED) and leaf.weight.name in COMPANIONS

    listed = [leaf for leaf in index.leaves() if index.trains(leaf) or not is_scale(leaf)]
    return summarize(index, listed, None if optimizer is None else rates)


def _groups(optimizer: Optimizers, leaf: Leaf) -> list[Optimizer]:
    """The inner optimizers that hold the leaf."""
    if isinstance(optimizer, list | tuple):
        return [group for one in optimizer for group in _groups(one, leaf)]
    if isinstance(optimizer, MultiOptimizer):
        pairs = zip(optimizer.optimizers, optimizer.filters, strict=True)
        return [inner for inner, takes in pairs if takes(flat_keys(leaf)[0], leaf.array)]
    return [membership.group for membership in OptimizerSync(optimizer).memberships(leaf)]


def plot(model: nn.Module, path: str) -> Figure:
    """Draw where one weight's regions lie. Frozen ones are hatched. It needs the `plot` extra.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, plot
        >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5]})
        >>> figure = plot(layer, "weight")  # a notebook shows it, and figure.savefig() writes it

    As `slicenn.torch.plot`.
    """
    return picture.plot(ModelIndex(model), path)


def snapshot(model: nn.Module, *selectors: str) -> Snapshot:
    """Remember the values of the selected leaves, or of all, to compare with later.

    Examples:
        >>> from slicenn.mlx import SlicedTensor, at, snapshot
        >>> vector = SlicedTensor(mx.zeros(4), {"first": at[0]})
        >>> before = snapshot(vector)
        >>> vector.weight[0] = 2.0
        >>> before.moved()
        {'weight:first': 2.0}
        >>> before.assert_unchanged("rest")

    As `slicenn.torch.snapshot`, but it shares memory with each leaf until that leaf changes, so
    frozen ones cost nothing.
    """
    return _LeafReader(model).snapshot(selectors)


@pickled_as("mlx.snapshot_reader")
class _LeafReader(LeafReader):
    index_type, to_numpy = ModelIndex, to_numpy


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

    An MLX array carries no graph, so this takes a function, and calls `loss_fn(model, *args)`. Of a
    tuple that it returns, the first is the loss. Nothing is evaluated, and the model is left as it
    was. A leaf that is reached may still get a gradient of zeros.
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
    """An identity function whose backward pass adds `address` to `reached`."""

    def report(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        reached.add(address)
        return cotangent

    identity = mx.custom_function(lambda x: mx.array(x))
    identity.vjp(report)
    return identity
