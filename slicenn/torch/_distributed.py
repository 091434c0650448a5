"""Sharded leaves, and the changes that are unsafe once a model is spread over processes."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slicenn._core.errors import SliceError
from slicenn.torch import _internals

NO_TENSOR_PARALLELISM = (
    "tensor parallelism cannot shard a split layer. Leave this layer out of the parallel plan, or "
    "use fully_shard()."
)
# The ids of parameters that each wrapper synchronises, though they are frozen for now.
_paused: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def is_sharded(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor. If that module was never imported, nothing is one."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(tensor: Any) -> Tensor:
    """All of a tensor's values, on this rank. For a sharded tensor, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(values: Tensor, like: Any) -> Tensor:
    """`values`, which every rank holds, sharded as `like` is. It needs no communication."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)


def reshard(modules: Iterable[nn.Module]) -> None:
    """Have FSDP2 put its own parameters back.

    After a forward pass with no backward, a module may still hold gathered copies, and a change
    to those would be lost.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not _is_distributed():
        return
    sharded = [module for module in modules if isinstance(module, fsdp.FSDPModule)]
    if not any(map(_internals.is_running, sharded)):
        for module in sharded:
            module.reshard()


def check_unwrapped(parameters: Sequence[tuple[str, Tensor]]) -> None:
    """Refuse to replace parameters that DDP has taken note of."""
    for _, held in _wrappers() if parameters else ():
        for path, parameter in parameters:
            if id(parameter) in held:
                raise SliceError(
                    f"{path}: DistributedDataParallel has wrapped it, and would not synchronise "
                    "its new leaves. Make this change before wrapping, or delete the wrapper first."
                )


def check_flags(changes: Sequence[tuple[str, Tensor, bool]]) -> None:
    """Refuse a change of `requires_grad` that would let DDP's ranks drift apart."""
    changes = [change for change in changes if change[1].requires_grad != change[2]]
    for wrapper, held in _wrappers() if changes else ():
        paused = _paused.setdefault(wrapper, set())
        for address, parameter, trains in (c for c in changes if id(c[1]) in held):
            if trains and id(parameter) not in paused:
                raise SliceError(
                    f"{address}: it was frozen when DistributedDataParallel wrapped the model, so "
                    "its gradient would not be averaged, and the ranks would drift apart. Delete "
                    "the wrapper, unfreeze, and wrap again."
                )
            if not wrapper.find_unused_parameters:
                raise SliceError(
                    f"{address}: DistributedDataParallel would wait for its gradient. Freeze it "
                    "before wrapping, or wrap with find_unused_parameters=True."
                )
            paused.add(id(parameter))


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _wrappers() -> list[tuple[DistributedDataParallel, set[int]]]:
    """Each live DDP wrapper, with its parameters' ids. Callers often pass the module inside it."""
    if not _is_distributed() or not _instances():
        return []
    gc.collect()  # a deleted wrapper may linger in a reference cycle
    return [(wrapper, set(map(id, wrapper.parameters()))) for wrapper in _instances()]


def _instances() -> list[DistributedDataParallel]:
    classes = [DistributedDataParallel, *DistributedDataParallel.__subclasses__()]
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
