"""Seeing what trains: a table of the model, and a picture of one weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core.reports import picture
from slicenn._core.reports.summary import Summary, summarize
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED
from slicenn.mlx._module.weights import Leaf, ModelIndex, flat_keys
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

    Packed weights count the elements that they stand for, and their scales are listed only if
    they train.

    Args:
        model: Any module, split or not.
        optimizer: One or a list, for the column of learning rates.

    Raises:
        SliceError: If `optimizer` is no MLX optimizer.
    """
    index = ModelIndex(model)

    def rates(leaf: Leaf) -> list[float | None]:
        found = (group.state.get("learning_rate") for group in _groups(optimizer, leaf))
        return [None if r is None else float(f"{r.item():.7g}") for r in found]  # from float32

    def is_scale(leaf: Leaf) -> bool:
        return isinstance(leaf.weight.module, QUANTIZED) and leaf.weight.name in COMPANIONS

    listed = [leaf for leaf in index.leaves() if index.trains(leaf) or not is_scale(leaf)]
    return summarize(index, listed, None if optimizer is None else rates)


def _groups(optimizer: Optimizers, leaf: Leaf) -> list[Optimizer]:
    if isinstance(optimizer, list | tuple):
        return [group for each in optimizer for group in _groups(each, leaf)]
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

    An axis with more than 128 parts is sampled. Its label says when parts are widened or sampled.

    Args:
        model: Any module, split or not.
        path: A parameter or layer, as in `split`. It must name exactly one weight.

    Raises:
        SliceError: Unless `path` names exactly one weight.
    """
    return picture.plot(ModelIndex(model), path)
