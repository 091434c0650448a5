"""Parameters that DeepSpeed's ZeRO manages.

Under stage 3 each rank keeps a flat piece of a parameter, and the parameter itself is empty until
it is gathered. Every rank must call the functions that gather. Under every stage, the optimizer
updates an fp32 copy of each parameter that trains.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from slicenn._core.errors import SliceError


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO-3 has left the parameter empty for now."""
    status = getattr(parameter, "ds_status", None)
    return status is not None and status.name != "AVAILABLE"


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def whole(parameter: Tensor) -> Tensor:
    """The parameter itself, or a gathered copy if it is partitioned."""
    if not is_partitioned(parameter):
        return parameter
    with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


@contextlib.contextmanager
def editing(leaves: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
    """A block in which a weight's `leaves()` are whole, and may be written to or replaced.

    A new first leaf, which has the bulk of the weight, is partitioned afterwards. DeepSpeed
    partitions the others when it takes the model.
    """
    partitioned = list(filter(is_partitioned, leaves())) if "deepspeed" in sys.modules else []
    if not partitioned:
        yield
        return
    old, partition = set(leaves()), vars(partitioned[0])["convert_to_zero_parameters"]
    with sys.modules["deepspeed"].zero.GatheredParameters(partitioned, modifier_rank=0):
        yield
    for leaf in leaves():
        if leaf not in old:
            _remove_zero_attributes(leaf)
    if leaves()[0] not in old:
        partition(param_list=leaves()[:1])


def _remove_zero_attributes(leaf: Tensor) -> None:
    """Remove the ZeRO attributes that a new leaf inherited from the parameter it was cut from."""
    for name, value in list(vars(leaf).items()):
        if name.startswith(("ds_", "_ds_")) or name == "nvme_swapper" or callable(value):
            delattr(leaf, name)


def check_not_running(module: nn.Module, parameter: Tensor) -> None:
    """Refuse to change a partitioned parameter once an engine has hooked its module."""
    if is_partitioned(parameter) and "ds_id" in vars(module):
        raise SliceError(
            "DeepSpeed's engine has taken it, and would not follow the change. Make the change "
            "before deepspeed.initialize() or Trainer.train()."
        )


def updated_values(parameter: Tensor) -> Tensor:
    """The fp32 master copy that the engine updates, gathered; or else the parameter."""
    if not _has_master_copy(parameter):
        return whole(parameter)
    return sys.modules["deepspeed.utils"].safe_get_full_fp32_param(parameter)


def set_updated_values(parameter: Tensor, values: Tensor) -> None:
    """Set the fp32 master copy, if there is one, to rank 0's `values`."""
    if _has_master_copy(parameter):
        values = values.to(parameter.device, torch.float32).contiguous()
        dist.broadcast(values, src=0)
        sys.modules["deepspeed.utils"].safe_set_full_fp32_param(parameter, values)


def refresh(parameter: Tensor) -> None:
    """Copy the fp32 master copy into the parameter, as a step of the optimizer would."""
    if _has_master_copy(parameter):
        values = updated_values(parameter)
        with editing(lambda: [parameter]):
            parameter.data.copy_(values)


def _has_master_copy(parameter: Tensor) -> bool:
    return parameter.requires_grad and not {"_z3_optimizer", "_hp_mapping"}.isdisjoint(
        vars(parameter)
    )
