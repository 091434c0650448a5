"""The base model's values that a run overwrites, kept for going back to its best checkpoint.

A checkpoint holds only what differed from the base when it was written. So it lacks a weight that
was unfrozen later, or that a region was later merged into.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from slicenn._core.elements import Block, Elements
from slicenn._core.model import base
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import sharded_like
from slicenn.torch._module.weights import ModelIndex, Weight


class BaseValues:
    def __init__(self) -> None:
        # By a weight's path, copies on the host of its parts as they first were, oldest first.
        self._parts: dict[str, dict[str, tuple[Elements, Tensor]]] = {}

    def keep(self, index: ModelIndex, changing: Collection[Tensor]) -> None:
        """Copy each region's initial values, and each weight whose `rest` is among `changing`."""
        for weight in index.weights:
            if weight.packed or not weight.has_rest or index.is_adapter(weight):
                continue
            parts = self._parts.get(weight.path, {})
            for name in weight.partition.carved_names:
                elements = weight.partition.elements[name]
                if elements.digest not in parts and weight.has_initial_values(name):
                    parts[elements.digest] = elements, _on_host(weight.read_initial_values(name))
            if weight.first_leaf in changing and REST not in parts:
                values = base.base_values(index.measurer, weight)
                parts[REST] = Block.whole(tuple(values.shape)), _on_host(values)
            if parts:
                self._parts[weight.path] = parts

    @torch.no_grad()
    def put_back(self, index: ModelIndex, weights: Iterable[Weight]) -> None:
        """Give the `rest` of these weights the base's values again."""
        for weight in base.changed(index, [w for w in weights if w.path in self._parts]):
            whole = base.base_values(index.measurer, weight).clone()
            for elements, values in reversed(self._parts[weight.path].values()):
                whole[elements.key()] = values.to(whole)
            rest = whole[weight.partition.elements[REST].key()]
            weight.first_leaf.copy_(sharded_like(rest, weight.first_leaf))


def _on_host(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True)
