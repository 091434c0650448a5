"""Which weights a path names, and whether they can be changed in place."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from slicenn._core.errors import SliceError, about, listing, suggest
from slicenn._core.partition import Partition
from slicenn._core.targets import named, no_match
from slicenn.torch import _internals
from slicenn.torch._distributed import check_unwrapped, is_sharded
from slicenn.torch._roles import role
from slicenn.torch._weights import Place, Weight, modules, weights


class Target(NamedTuple):
    weight: Weight
    as_layer: bool  # the path named a layer, and not the parameter itself


class Survey:
    """One walk over a model, before a change."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.weights = model, weights(model)
        self._at = {(id(p.module), p.name): w for w in self.weights for p in w.places}

    def targets(self, path: str) -> list[Target]:
        """The weights that `path` names: parameters, or those of layers that have a role."""
        found = [Target(*match) for match in named(self.weights, path, role)]
        if not found:
            raise self._no_match(path)
        return found

    def biases(self, weight: Weight) -> list[tuple[Place, Weight]]:
        """The bias of each layer that owns `weight`, with that owner."""
        layers = (p for p in weight.places if p.name == "weight" and role(p.module))
        return [
            (p, self._at[id(p.module), "bias"])
            for p in layers
            if (id(p.module), "bias") in self._at
        ]

    def check_changeable(self, changing: Sequence[Weight]) -> None:
        starts: dict[tuple[torch.device, int], list[str]] = {}
        tensors = [(w.path, w.leaves[0]) for w in self.weights] + list(self.model.named_buffers())
        for path, tensor in tensors:
            if _is_ordinary(tensor) and tensor.data_ptr():
                starts.setdefault((tensor.device, tensor.data_ptr()), []).append(path)
        sharing = {path: paths for paths in starts.values() if len(paths) > 1 for path in paths}
        tensors.clear()
        tensor = None  # type: ignore[assignment]  # `_check_owners` counts references
        for weight in changing:
            with about(weight.path):
                _check_storage(weight)
                if weight.path in sharing:
                    raise SliceError(
                        f"{listing(sharing[weight.path])} share memory without being one "
                        "parameter, and would stop sharing it. Tie them first "
                        "(a.weight = b.weight, or model.tie_weights()), or clone one."
                    )
        check_unwrapped([(weight.path, weight.leaves[0]) for weight in changing])
        _check_owners(changing)

    def _no_match(self, path: str) -> SliceError:
        by_path, (own, _, name) = dict(modules(self.model)), path.rpartition(".")
        if isinstance(getattr(by_path.get(own), name, None), torch.Tensor):
            paths = [place.path for weight in self.weights for place in weight.places]
            return SliceError(
                f"{path}: it is a buffer or a computed tensor (as under weight_norm, pruning or "
                f"quantization), not a parameter. {suggest(path, paths)}"
            )
        return no_match(self.weights, path, role, by_path)


def check_sparse(weight: Weight, after: Partition) -> None:
    for module, _, _ in weight.places:
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and (after.axis is None or isinstance(module, nn.EmbeddingBag))
        ):
            raise SliceError(
                "sparse gradients need an nn.Embedding with regions of whole rows, or of whole "
                "columns. Set sparse=False."
            )


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided


def _check_storage(weight: Weight) -> None:
    for leaf in weight.leaves:
        if nn.parameter.is_lazy(leaf):
            raise SliceError("it has no shape yet. Run the model once, then try again.")
        if is_sharded(leaf):
            raise SliceError(
                "it is sharded. Split and grow before fully_shard(). For a merged model, load "
                "the full state dict into a stock one."
            )
        if not _is_ordinary(leaf) or not (leaf.is_floating_point() or leaf.is_complex()):
            raise SliceError(
                f"it is a {type(leaf).__name__} of {leaf.dtype}, not an ordinary floating-point "
                "parameter. Change it before it is quantized or sharded, or leave it out of that."
            )
        if _internals.has_gradient_hooks(leaf):
            raise SliceError(
                "it has gradient hooks, which would not reach its new leaves. Remove them, and "
                "register them on leaves() afterwards."
            )
    for module, _, _ in weight.places:
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            raise SliceError("accelerate has offloaded it. Keep this layer in memory.")
        if parametrize.is_parametrized(module) or isinstance(
            module, torch.jit.ScriptModule | parametrize.ParametrizationList
        ):
            raise SliceError("its module is parametrized or scripted. Use the plain module.")


def _check_owners(changing: Sequence[Weight]) -> None:
    """Refuse to untie a weight from an owner outside the module that the caller passed."""
    suspects = [weight for weight in changing if _spare_references(weight) > 0]
    if not suspects or _outside_owner(suspects) is None:
        return
    gc.collect()  # a module that is garbage does not count
    weight = _outside_owner(suspects)
    if weight is not None:
        raise SliceError(
            f"{weight.path}: it is tied to a module outside the one passed, which would be left "
            "behind. Pass a model that holds both, with the path from there."
        )


def _spare_references(weight: Weight) -> int:
    """How many references to the weight's first leaf are not from its known owners."""
    pair = [weight.leaves[0], nn.Parameter()]
    owners = {(id(place.module), place.name) for place in weight.places}
    return sys.getrefcount(pair[0]) - sys.getrefcount(pair[1]) - len(owners)


def _outside_owner(suspects: Sequence[Weight]) -> Weight | None:
    """One of `suspects` that another module holds too. This scans the heap, so it runs rarely."""
    firsts = {id(weight.leaves[0]): weight for weight in suspects}
    known = {id(_internals.own_parameters(p.module)) for w in suspects for p in w.places}
    holders = gc.get_referrers(*(weight.leaves[0] for weight in suspects))
    tables = [table for table in holders if isinstance(table, dict) and id(table) not in known]
    for holder in gc.get_referrers(*tables) if tables else ():
        attributes = vars(holder) if issubclass(type(holder), nn.Module) else holder
        for table in tables if isinstance(attributes, dict) else ():
            if _internals.holds_parameters(attributes, table):
                return next(firsts[id(value)] for value in table.values() if id(value) in firsts)
    return None
