"""Seeing what trains: a table of the model, and a picture of one weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.picture import draw
from slicenn._core.report import Row, Summary
from slicenn.mlx._layout import dtype_name
from slicenn.mlx._optimizers import Holders, Optimizers
from slicenn.mlx._packed import COMPANIONS, QUANTIZED
from slicenn.mlx._targets import Survey
from slicenn.mlx._weights import Leaf, entries, trainable_paths, trains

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
    """
    listed, training, rows = entries(model), trainable_paths(model), []
    for entry in listed:
        leaf, weight = entry.value, entry.value.weight
        trainable, groups = trains(leaf, training), _groups(optimizer, leaf)
        if isinstance(weight.module, QUANTIZED) and weight.name in COMPANIONS and not trainable:
            continue
        rate = groups[0].state.get("learning_rate") if groups else None
        is_plain = leaf.region is None and not weight.quantized
        rows.append(
            Row(
                address=entry.address,
                selection="all" if leaf.region is None else weight.partition.describe(leaf.name),
                shape=leaf.array.shape,
                dtype=dtype_name(leaf.array.dtype),
                count=leaf.array.size if is_plain else weight.partition.count(leaf.name),
                trainable=trainable,
                lr=None if rate is None else float(f"{rate.item():.7g}"),  # it is kept as float32
                in_optimizer=None if optimizer is None else bool(groups),
                tied=entry.paths[1:],
            )
        )
    return Summary(rows)


def _groups(optimizer: Optimizers, leaf: Leaf) -> list[Optimizer]:
    if isinstance(optimizer, list | tuple):
        return [group for each in optimizer for group in _groups(each, leaf)]
    if isinstance(optimizer, MultiOptimizer):
        pairs = zip(optimizer.optimizers, optimizer.filters, strict=True)
        return [inner for inner, takes in pairs if takes(leaf.paths[0], leaf.array)]
    return Holders(optimizer).groups(leaf)


def plot(model: nn.Module, path: str) -> Figure:
    """Draw where one weight's regions lie. Frozen ones are hatched. It needs the `plot` extra.

    Args:
        model: Any module, split or not.
        path: A parameter or layer, as in `split`. It must name exactly one weight.
    """
    found = [weight for weight, _ in Survey(model).targets(path)]
    if len(found) > 1:
        raise SliceError(
            f"{path!r} names {len(found)} weights: {listing(w.path for w in found)}. Plot one at "
            "a time."
        )
    weight, training = found[0], trainable_paths(model)
    with about(weight.path):
        partition = weight.partition
    return draw(
        weight.path, partition, {leaf.name: trains(leaf, training) for leaf in weight.leaves}
    )
