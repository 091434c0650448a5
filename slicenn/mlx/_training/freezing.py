"""Finding leaves, and choosing which of them train."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model import base, refusals
from slicenn._core.model.weight import leaves_of
from slicenn._core.selector import select_one, select_some
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._module.weights import (
    Leaf,
    ModelIndex,
    Weight,
    flat_keys,
    own_key,
    trainable_paths,
)
from slicenn.mlx._storage.arrays import can_train, contents, dotted


def leaves(model: nn.Module, *selectors: str) -> dict[str, mx.array]:
    """The arrays that the selectors pick, or all of them, by address.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, leaves
        >>> list(leaves(SlicedLinear(4, 10, regions={"top": at[:2]}), "top"))
        ['weight:top', 'bias:top']

    As `slicenn.torch.leaves`, but an optimizer's step replaces these arrays, so call again after
    one.
    """
    return {leaf.address: leaf.array for leaf in ModelIndex(model).leaves(selectors)}


def leaf(model: nn.Module, selector: str) -> mx.array:
    """The array that `selector` picks. It must pick exactly one.

    Examples:
        >>> from slicenn.mlx import SlicedLinear, at, leaf
        >>> leaf(SlicedLinear(4, 10, regions={"top": at[:2]}), "weight:top").shape
        (2, 4)

    As `slicenn.torch.leaf`.
    """
    return select_one(ModelIndex(model).leaves(), selector).array


def freeze(model: nn.Module, *selectors: str) -> None:
    """Take the selected leaves out of `model.trainable_parameters()`.

    Examples:
        >>> from mlx.utils import tree_flatten
        >>> from slicenn.mlx import SlicedEmbedding, at, freeze
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> freeze(table, "rest")
        >>> [array.shape for _, array in tree_flatten(table.trainable_parameters())]
        [(3, 8)]

    As `slicenn.torch.freeze`. It holds for a step that was compiled earlier too, provided that the
    step captures `model.state`.
    """
    index = ModelIndex(model)
    set_trainable(index, [], select_some(index.leaves(), selectors, "freeze"))


def unfreeze(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train. In mid-run, that needs an optimizer from `optimizer()`.

    Examples:
        >>> from slicenn.mlx import SlicedEmbedding, at, freeze, summary, unfreeze
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> freeze(table, "weight")
        >>> unfreeze(table, "new")
        >>> summary(table).trainable
        24

    As `slicenn.torch.unfreeze`.
    """
    index = ModelIndex(model)
    set_trainable(index, select_some(index.leaves(), selectors, "unfreeze"), [])


def train_only(model: nn.Module, *selectors: str) -> None:
    """Freeze the whole model, except for the selected leaves.

    Examples:
        >>> from slicenn.mlx import grow, train_only
        >>> head = nn.Linear(8, 10)
        >>> grow(head, "", 2)
        >>> train_only(head, "new")
        >>> [array.shape for array in head.trainable_parameters().values()]
        [(2, 8), (2,)]

    As `slicenn.torch.train_only`.
    """
    index = ModelIndex(model)
    chosen = select_some(index.leaves(), selectors, "train_only")
    set_trainable(index, chosen, _all_leaves(index))


def set_trainable(index: ModelIndex, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
    """Unfreeze `train` and freeze `frozen`. A leaf that is in both trains."""
    for leaf in train:
        if not can_train(leaf.array):
            raise refusals.cannot_train(leaf.address, leaf.array.dtype)
    base.before_training(index, train)
    wanted = dict.fromkeys(frozen, False) | dict.fromkeys(train, True)
    # `freeze(keys="encoder")` freezes a whole child, list or dict. Move that flag to its arrays.
    hiding = [(m, keys) for m in index.modules().values() if (keys := _hidden_containers(m))]
    if hiding:
        training = trainable_paths(index.model)
        now = {x: not training.isdisjoint(flat_keys(x)) for x in _all_leaves(index)}
        wanted = now | wanted
    changes: dict[Weight, dict[str, bool]] = {}
    for leaf, trains in wanted.items():
        # MLX cannot update a list that has a frozen array until its module is watched.
        in_list = not trains and len(leaf.weight.location) > 1
        if in_list or trains == (own_key(leaf) in frozen_keys(leaf.weight.module)):
            changes.setdefault(leaf.weight, {})[own_key(leaf)] = trains
    for weight, flags in changes.items():
        set_flags(weight.module, flags, [key for key, trains in flags.items() if not trains])
    for module, keys in hiding:  # last, so that an interrupt lets nothing train that was frozen
        set_flags(module, keys)


def _all_leaves(index: ModelIndex) -> list[Leaf]:
    """Every leaf, including running statistics, which MLX keeps among the parameters."""
    return [leaf for weight in index.tensors for leaf in leaves_of(weight)]


def _hidden_containers(module: nn.Module) -> set[str]:
    """The keys of the children, lists and dicts that the module has frozen as a whole."""
    containers = (dotted(location) for location, _ in contents(module, dict | list))
    return frozen_keys(module).intersection(containers) if frozen_keys(module) else set()
