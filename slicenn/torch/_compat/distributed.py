"""Leaves that FSDP2 has sharded, or that FSDP1 or DeepSpeed's ZeRO-3 has flattened.

Regions train under all three, but a dense state dict cannot be made from flat pieces. The user is
warned when such an engine takes the model, and a piece is never saved as if it were the leaf.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn.torch._compat import internals, zero

NO_TENSOR_PARALLELISM = (
    "tensor parallelism cannot shard a split layer. Leave this layer out of the parallel plan, or "
    "use fully_shard()."
)
FSDP1, ZERO_3 = "FSDP1", "DeepSpeed ZeRO-3"
ZERO_3_MARK = "ds_id"  # set on each module and each parameter
_FLAT = "keeps only a flat piece of each region on a rank, so"
WHAT_FAILS = {
    FSDP1: f"{FSDP1} {_FLAT} its checkpoints and save_regions() fail. Use FSDP2 or DDP.",
    ZERO_3: f"{ZERO_3} {_FLAT} dense state dicts and checkpoints fail. Make a Trainer from "
    "slicenn.hf.with_regions(), or call set_state_dict_format(model, 'regions') first.",
}
T = TypeVar("T")


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor. If that module was never imported, nothing is one."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(tensor: Any) -> Tensor:
    """All of a tensor's values, on this rank. For a sharded tensor, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_part(tensor: Any) -> Tensor:
    """This rank's share of a tensor's values, in the tensor's own memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(values: Tensor, like: Any) -> Tensor:
    """`values`, which every rank holds, sharded as `like` is. It needs no communication."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)


def on_every_rank(holds: bool, like: Any) -> bool:
    """Whether something holds on all the ranks that share `like`, which must all call this."""
    if not is_sharded(like):
        return holds
    for group in like.device_mesh.get_all_groups():
        answers = [holds] * dist.get_world_size(group)
        dist.all_gather_object(answers, holds, group)
        holds = all(answers)
    return holds


def reshard(modules: Iterable[nn.Module]) -> None:
    """Have FSDP2 put its own parameters back.

    After a forward pass with no backward, a module may still hold gathered copies, and a change
    to those would be lost.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not is_distributed():
        return
    sharded = [module for module in modules if isinstance(module, fsdp.FSDPModule)]
    if not any(map(internals.is_running, sharded)):
        for module in sharded:
            module.reshard()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def flattened_by(parameter: Tensor) -> str | None:
    """`FSDP1` or `ZERO_3` if that engine manages the parameter, and shards it flat."""
    if getattr(parameter, "_fsdp_flattened", False):
        return FSDP1
    return ZERO_3 if hasattr(parameter, ZERO_3_MARK) else None


def is_flat_piece(parameter: Tensor) -> bool:
    """Whether it is FSDP1's `FlatParameter`."""
    return getattr(parameter, "_is_flat_param", False)


def on_first_rank(model: nn.Module, function: Callable[[], T]) -> T:
    """For a distributed model, the other ranks wait for the first one, and share its outcome."""
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    sharded = (is_sharded(p) or zero.is_partitioned(p) for p in model.parameters())
    if not (wrappers or any(sharded)):
        return function()
    group = wrappers[0].process_group if wrappers else dist.group.WORLD
    outcome: list[Any] = [None, None]  # a result, and a failure
    if dist.get_rank(group) == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            # An error from safetensors cannot be sent as it is.
            sendable = isinstance(error, OSError | SliceError)
            outcome[1] = error if sendable else OSError(f"the file was not written: {error!r}")
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
