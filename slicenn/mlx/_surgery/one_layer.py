"""Indexing only the layer that a verb's path names, where the rest of the model cannot matter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.nn as nn

from slicenn._core.model.base import is_recorded
from slicenn._core.model.model_index import is_exact
from slicenn._core.partition import REST
from slicenn.mlx._compat.internals import frozen_keys, is_held_once
from slicenn.mlx._module.weights import ModelIndex, modules
from slicenn.mlx._storage.arrays import dotted
from slicenn.mlx._storage.state import splits

_DISABLED = "_slicenn_disabled"  # an attribute of a model, for the length of a `disabled` block


@contextmanager
def marked_as_disabled(model: nn.Module) -> Iterator[None]:
    """Have editors index all of `model`, so that they find its disabled regions and refuse."""
    outermost = _DISABLED not in vars(model)
    try:
        vars(model)[_DISABLED] = True
        yield
    finally:
        if outermost:
            vars(model).pop(_DISABLED, None)


def index_of_one_layer(model: nn.Module, path: str | None) -> ModelIndex | None:
    """An index of only the layer at `path`, or None if the rest of the model could matter.

    It matters if it may hold the same layer or array, hides the layer by freezing a container, has
    disabled regions, or is yet to be recorded as the base. Skipping it keeps a loop that splits
    each layer linear in time.
    """
    if not (isinstance(model, nn.Module) and path and is_exact(path) and is_recorded(model)):
        return None
    node: Any = model
    layer, steps, depth = model, path.split("."), 0
    for number, step in enumerate(steps):
        key = int(step) if isinstance(node, list) and step.isdecimal() else step
        present = key in range(len(node)) if isinstance(node, list) else key in node
        if not present or dotted(tuple(steps[depth : number + 1])) in frozen_keys(layer):
            return None
        if _DISABLED in vars(layer):
            return None
        if isinstance(node, nn.Module) and key in splits(node):
            break  # a split weight, which cannot be read if it is packed
        if not isinstance(node[key], dict | list):
            break
        if not is_held_once(node, key):
            return None
        node = node[key]
        layer, depth = (node, number + 1) if isinstance(node, nn.Module) else (layer, depth)
    index = ModelIndex(model, modules(layer, ".".join(steps[:depth])))
    for weight in index.weights:
        key, *deeper = weight.location_of(weight.partition.names[0] if weight.split else REST)
        if deeper or not is_held_once(weight.module, key):
            return None
    return index if index.named(path) else None
