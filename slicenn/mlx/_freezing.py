"""Finding leaves, and choosing which of them train."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.selector import Entry, address, select, select_one, select_some
from slicenn.mlx._flags import set_flags
from slicenn.mlx._layout import can_train
from slicenn.mlx._routes import contents, dotted
from slicenn.mlx._weights import Leaf, entries, modules, trainable_paths, weights


def leaves(model: nn.Module, *selectors: str) -> dict[str, mx.array]:
    """The arrays that the selectors pick, or all of them, by address.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, leaves
        >>> list(leaves(SlicedLinear(4, 10, regions={"top": at[:2]}), "top"))
        ['weight:top', 'bias:top']

    A selector is `path:region`, a region's name or a path, with globs if you like. These are the
    arrays of this moment: an optimizer step replaces them, so call again after one.
    """
    found = select(entries(model), selectors) if selectors else entries(model)
    return {entry.address: entry.value.array for entry in found}


def leaf(model: nn.Module, selector: str) -> mx.array:
    """The array that `selector` picks. It must pick exactly one.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, leaf
        >>> leaf(SlicedLinear(4, 10, regions={"top": at[:2]}), "weight:top").shape
        (2, 4)
    """
    return select_one(entries(model), selector).value.array


def freeze(model: nn.Module, *selectors: str) -> None:
    """Take the selected leaves out of `model.trainable_parameters()`.

    Examples:
        >>> from mlx.utils import tree_flatten
        >>> from slicenn.mlx import SlicedEmbedding, at, freeze
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> freeze(table, "rest")
        >>> [array.shape for _, array in tree_flatten(table.trainable_parameters())]
        [(3, 8)]

    They get no gradient, so no optimizer moves them. This holds for a step that was compiled
    earlier too, provided that it captures `model.state`.
    """
    set_trainable(model, [], _chosen(entries(model), selectors, "freeze"))


def unfreeze(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train. In mid-run, that needs an optimizer from `optimizer()`."""
    set_trainable(model, _chosen(entries(model), selectors, "unfreeze"), [])


def train_only(model: nn.Module, *selectors: str) -> None:
    """Freeze the whole model, except for the selected leaves.

    Examples:
        >>> from slicenn.mlx import grow, train_only
        >>> head = nn.Linear(8, 10)
        >>> grow(head, "", 2)
        >>> train_only(head, "new")
        >>> [array.shape for array in head.trainable_parameters().values()]
        [(2, 8), (2,)]
    """
    chosen = _chosen(entries(model), selectors, "train_only")
    everything = [each for weight in weights(model, statistics=True) for each in weight.leaves]
    set_trainable(model, chosen, everything)


def _chosen(listed: Sequence[Entry[Leaf]], selectors: Sequence[str], verb: str) -> list[Leaf]:
    return [entry.value for entry in select_some(listed, selectors, verb)]


def set_trainable(model: nn.Module, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
    """Check, then set the flags; `train` prevails. Every verb that sets them goes through here."""
    for each in train:
        if not can_train(each.array):
            raise SliceError(
                f"{address(each.weight.path, each.region)}: {each.array.dtype} cannot train. "
                "Narrow the selector."
            )
    wanted = trainable_paths(model) - {path for each in frozen for path in each.paths}
    wanted |= {path for each in train for path in each.paths}
    # `freeze(keys="encoder")` hides a whole child, list or dict. Its arrays get flags of their own.
    for _, module in modules(model):
        whole = [
            dotted(route) for route, value in contents(module) if isinstance(value, dict | list)
        ]
        if not module._no_grad.isdisjoint(whole):
            set_flags(module, whole)
    for weight in weights(model, statistics=True):
        flags = {each.key: not wanted.isdisjoint(each.paths) for each in weight.leaves}
        if any(on == (key in weight.module._no_grad) for key, on in flags.items()):
            set_flags(weight.module, flags, [key for key, on in flags.items() if not on])
