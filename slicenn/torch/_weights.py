"""A model's weights, each with all its owners, under paths that leave wrappers out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from slicenn._core.errors import SliceError
from slicenn._core.partition import Partition
from slicenn._core.selector import Entry, join
from slicenn.torch import _internals
from slicenn.torch._distributed import reshard
from slicenn.torch._layout import Layout
from slicenn.torch._owner import slots
from slicenn.torch._roles import ancestor

_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PEFT_WRAPPERS = {"base_model": "PeftModel", "model": "BaseTuner", "base_layer": "BaseTunerLayer"}


class Place(NamedTuple):
    """One owner of a weight."""

    module: nn.Module
    name: str
    module_path: str

    @property
    def path(self) -> str:
        return join(self.module_path, self.name)


@dataclass(eq=False)
class Weight:
    """A parameter, split or not. It reads its owners each time, so it keeps no memory alive."""

    places: list[Place]

    @property
    def path(self) -> str:
        return self.places[0].path

    @property
    def layout(self) -> Layout | None:
        """None if the weight is not split."""
        slot = slots(self.places[0].module).get(self.places[0].name)
        return None if slot is None else slot.layout

    @property
    def leaves(self) -> list[nn.Parameter]:
        """In the order of `partition.names`. An unsplit weight is its own one leaf."""
        module, name, _ = self.places[0]
        slot = slots(module).get(name)
        return [_internals.own_parameters(module)[name]] if slot is None else slot.leaves(module)

    @property
    def partition(self) -> Partition:
        layout = self.layout
        return Partition.whole(self.leaves[0].shape) if layout is None else layout.partition

    @property
    def dtype(self) -> torch.dtype:
        layout = self.layout
        return self.leaves[0].dtype if layout is None else layout.weight_dtype(self.leaves)


class Leaf(NamedTuple):
    weight: Weight
    parameter: nn.Parameter


def modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths. A wrapper and what it wraps share a path."""
    if not isinstance(model, nn.Module):
        raise SliceError(
            f"expected a torch.nn.Module, not a {type(model).__name__}. For a bare tensor, use "
            "SlicedTensor; for an MLX model, use slicenn.mlx."
        )
    pending: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", model, ())]
    while pending:
        path, module, above = pending.pop()
        yield path, module
        above = (*above, id(module))
        for name, child in reversed(_internals.own_children(module).items()):
            if child is not None and id(child) not in above:
                pending.append((path if _wraps(module, name) else join(path, name), child, above))


def _wraps(module: nn.Module, child: str) -> bool:
    if child == "module":
        return isinstance(
            module, nn.parallel.DistributedDataParallel | nn.DataParallel | AveragedModel
        )
    if child in _PEFT_WRAPPERS:
        return ancestor(type(module), "peft", _PEFT_WRAPPERS[child]) is not None
    return child in _WRAPPED


def weights(model: nn.Module) -> list[Weight]:
    """Every weight once, in the order of `model.parameters()`."""
    found: dict[int, Weight] = {}
    walked = list(modules(model))
    reshard(module for _, module in walked)
    for path, module in walked:
        names: dict[str, str | None] = {}
        for name, slot in slots(module).items():
            names |= dict.fromkeys(slot.keys) | {slot.keys[0]: name}
        for key, parameter in _internals.own_parameters(module).items():
            attribute = names.get(key, key)
            if parameter is not None and attribute is not None:
                found.setdefault(id(parameter), Weight([])).places.append(
                    Place(module, attribute, path)
                )
    return list(found.values())


def entries(model: nn.Module) -> list[Entry[Leaf]]:
    """Every leaf and unsplit parameter once, ready for selectors."""
    found = []
    for weight in weights(model):
        paths, layout = tuple(place.path for place in weight.places), weight.layout
        regions = [None] if layout is None else layout.names
        found += [
            Entry(paths, r, Leaf(weight, p)) for r, p in zip(regions, weight.leaves, strict=True)
        ]
    return found
