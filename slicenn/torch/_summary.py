"""Seeing what trains: a table of the model, and a picture of one weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.picture import draw
from slicenn._core.report import Row, Summary
from slicenn.torch._optimizers import Holders, Optimizers
from slicenn.torch._targets import Survey
from slicenn.torch._weights import entries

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
    """
    groups = [group for held in Holders(optimizer).optimizers for group in held.param_groups]
    rates = {id(parameter): group.get("lr") for group in groups for parameter in group["params"]}
    rows = []
    for entry in entries(model):
        (weight, leaf), region = entry.value, entry.region
        with about(entry.address):
            _check_shaped(leaf)
        rate = rates.get(id(leaf))
        rows.append(
            Row(
                address=entry.address,
                selection="all" if region is None else weight.partition.describe(region),
                shape=tuple(leaf.shape),
                dtype=str(leaf.dtype).removeprefix("torch."),
                count=leaf.numel() if region is None else weight.partition.count(region),
                trainable=leaf.requires_grad,
                lr=None if rate is None else float(rate),
                in_optimizer=None if optimizer is None else id(leaf) in rates,
                tied=entry.paths[1:],
            )
        )
    return Summary(rows)


def plot(model: nn.Module, path: str) -> Figure:
    """A matplotlib figure of one weight's regions: solid if they train, hatched if frozen.

    Axis 0 runs down, and the other axes across. Parts too thin to see are drawn wider. It needs
    the `plot` extra.

    Args:
        model: Any module, split or not.
        path: One parameter, or a linear, convolution or embedding layer, as for `split`.
    """
    found = [target.weight for target in Survey(model).targets(path)]
    if len(found) > 1:
        raise SliceError(
            f"{path!r} names {len(found)} weights: {listing(w.path for w in found)}. Plot one at "
            "a time."
        )
    weight = found[0]
    with about(weight.path):
        _check_shaped(weight.leaves[0])
        partition = weight.partition
    flags = (leaf.requires_grad for leaf in weight.leaves)
    return draw(weight.path, partition, dict(zip(partition.names, flags, strict=True)))


def _check_shaped(leaf: nn.Parameter) -> None:
    if nn.parameter.is_lazy(leaf):
        raise SliceError("it has no shape yet. Run the model once, then try again.")
