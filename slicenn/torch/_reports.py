"""Seeing what trains: a table of the model, and a picture of one weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from slicenn._core.reports import picture
from slicenn._core.reports.summary import Summary, summarize
from slicenn.torch._module.weights import ModelIndex
from slicenn.torch._surgery.optimizers import Optimizers, OptimizerSync

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def summary(model: nn.Module, optimizer: Optimizers = None) -> Summary:
    """What trains, leaf by leaf. Print it before a long run.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, freeze, summary
        >>> table = SlicedEmbedding(1000, 8, regions={"new": at[-3:]})
        >>> freeze(table, "rest")
        >>> summary(table).trainable, summary(table).total
        (24, 8000)

    The table folds each wholly frozen module into one line. In a long table, like layers share
    their lines, as `layers.{0..11}`. `.rows` always has every leaf.

    Args:
        model: Any module, split or not.
        optimizer: One or a list. The table then gives each leaf's present rate, and flags a
            trainable leaf that no optimizer holds.

    Raises:
        SliceError: If a lazy layer has no shape yet.
    """
    index, rates = ModelIndex(model), OptimizerSync(optimizer).rates
    return summarize(index, index.leaves(), None if optimizer is None else rates)


def plot(model: nn.Module, path: str) -> Figure:
    """A matplotlib figure of one weight's regions: solid if they train, hatched if frozen.

    Examples:
        >>> from slicenn import SlicedLinear, at, plot
        >>> layer = SlicedLinear(10, 4, regions={"left": at[:, :5]})
        >>> figure = plot(layer, "weight")  # a notebook shows it, and figure.savefig() writes it

    Axis 0 runs down, and the other axes across. Parts too thin to see are drawn wider. It needs
    the `plot` extra.

    An axis with more than 128 parts is sampled. Its label says when parts are widened or sampled.

    Args:
        model: Any module, split or not.
        path: One parameter, or a linear, convolution or embedding layer, as for `split`.

    Raises:
        SliceError: Unless `path` names exactly one weight.
    """
    return picture.plot(ModelIndex(model), path)
