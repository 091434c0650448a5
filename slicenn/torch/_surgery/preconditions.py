"""Checks that a weight can be split, grown or merged without breaking a tie or a hook."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils import parametrize

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.selector import join
from slicenn.torch._compat import internals, quantized, zero
from slicenn.torch._compat.ddp import check_unwrapped
from slicenn.torch._compat.distributed import is_sharded
from slicenn.torch._compat.libraries import is_offloaded
from slicenn.torch._module.weights import ModelIndex, Weight


def check_changeable(index: ModelIndex, changing: Sequence[Weight]) -> None:
    index.check_enabled()
    sharing = _paths_by_address(index, {_address(weight.first_leaf) for weight in changing} - {0})
    for weight in changing:
        with about(weight.path):
            _check_storage(weight)
            _check_owners(weight)
            if len(paths := sharing.get(_address(weight.first_leaf), {})) > 1:
                raise SliceError(
                    f"{listing(paths.values())} share memory without being one parameter, and "
                    "would stop sharing it. Tie them first (a.weight = b.weight, or "
                    "model.tie_weights()), or clone one."
                )
    check_unwrapped(index.model, [(weight.path, weight.first_leaf) for weight in changing])


def _paths_by_address(index: ModelIndex, wanted: set[int]) -> dict[int, dict[int, str]]:
    """For each of these data pointers, the path of each tensor that has it, by the tensor's id."""
    paths: dict[int, dict[int, str]] = {}
    for path, module in index.modules().items():
        for name, t in (internals.own_parameters(module) | internals.own_buffers(module)).items():
            if (address := _address(t)) in wanted:
                paths.setdefault(address, {}).setdefault(id(t), join(path, name.partition(":")[0]))
    return paths


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if _is_ordinary(tensor) else 0


def _check_owners(weight: Weight) -> None:
    """Refuse to untie a split weight from a module outside the one that the caller passed.

    An unsplit parameter does not know its modules, so `global_hooks.py` catches those later.
    """
    if _has_other_owner(weight):
        gc.collect()  # a module that is garbage does not count
        if _has_other_owner(weight):
            raise SliceError(
                "it is tied to a module outside the one passed, which would be left behind. Pass a "
                "model that holds both, with the path from there."
            )


def _has_other_owner(weight: Weight) -> bool:
    split, known = weight.split, {id(owner.module) for owner in weight.owners}
    others = [] if split is None else [m for key, m in split.modules.items() if key not in known]
    return any(p is weight.first_leaf for m in others for p in m.parameters(recurse=False))


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided


def _check_storage(weight: Weight) -> None:
    leaf = weight.first_leaf
    if nn.parameter.is_lazy(leaf):
        raise SliceError("it has no shape yet. Run the model once, then try again.")
    if is_sharded(leaf):
        raise SliceError(
            "it is sharded. Split and grow before fully_shard(). For a merged model, load "
            "the full state dict into a stock one."
        )
    module, quantization = weight.owners[0].module, weight.quantization
    zero.check_not_running(module, leaf)
    if quantization is not None:
        quantization.check(leaf)
        if len(weight.shape) != 2:
            raise quantized.unsupported(f"{len(weight.shape)}-D {type(leaf).__name__}")
    elif leaf.itemsize == 1 and any("scale" in name for name in dir(module)):
        raise quantized.unsupported(type(module).__name__)
    elif not _is_ordinary(leaf) or not (leaf.is_floating_point() or leaf.is_complex()):
        raise SliceError(
            f"it is a {type(leaf).__name__} of {leaf.dtype}, not an ordinary floating-point "
            "parameter. Change it before it is quantized or sharded, or leave it out of that."
        )
    if any(map(internals.has_gradient_hooks, weight.leaves)):
        raise SliceError(
            "it has gradient hooks, which would not reach its new leaves. Remove them, and "
            "register them on leaves() afterwards."
        )
    for module, _, _ in weight.owners:
        if is_offloaded(module):
            raise SliceError("accelerate has offloaded it. Keep this layer in memory.")
        if parametrize.is_parametrized(module) or isinstance(
            module, torch.jit.ScriptModule | parametrize.ParametrizationList
        ):
            raise SliceError("its module is parametrized or scripted. Use the plain module.")
