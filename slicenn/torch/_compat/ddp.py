"""Changes that would let the ranks of `DistributedDataParallel` drift apart.

DDP takes note of the trainable parameters once, when it wraps a model. A verb that is given the
wrapper refuses such a change at once. A verb that is given the module inside cannot see the
wrapper, so the wrapper's next forward pass refuses it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slicenn._core.errors import SliceError
from slicenn.torch._compat.distributed import is_distributed

# The wrappers that have passed the check since a verb last changed any model.
_checked_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


FlagChange = tuple[str, Tensor, bool]  # a parameter's address, itself, and whether it is to train


def note_change() -> None:
    """Have every wrapper checked again at its next forward pass."""
    _checked_wrappers.clear()


def check_running_wrapper() -> None:
    """Inside a wrapper's forward pass, refuse trainable parameters that it would not average."""
    if torch.compiler.is_compiling():
        return
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper in _checked_wrappers:
        return
    flags = [(name, p, p.requires_grad) for name, p in wrapper.module.named_parameters()]
    # A pass with everything frozen, as through a GAN's discriminator, starts no averaging.
    if any(trains for _, _, trains in flags):
        _check(wrapper, flags)
    _checked_wrappers.add(wrapper)


def check_flags(model: nn.Module, changes: Sequence[FlagChange]) -> None:
    """Refuse changes of `requires_grad` that a wrapper in `model` could not follow."""
    changes = [(address, p, trains) for address, p, trains in changes if p.requires_grad != trains]
    if changes:
        for wrapper in _wrappers(model):
            _check(wrapper, changes)


def check_unwrapped(model: nn.Module, parameters: Sequence[tuple[str, Tensor]]) -> None:
    """Refuse to replace parameters, given with their paths, that a wrapper in `model` holds."""
    for wrapper in _wrappers(model):
        held = set(map(id, wrapper.parameters()))
        for path, parameter in parameters:
            if id(parameter) in held:
                raise SliceError(
                    f"{path}: DistributedDataParallel has wrapped it, and would not synchronise "
                    "its new leaves. Make this change before wrapping, or delete the wrapper first."
                )


def rewrap(model: nn.Module, new: Sequence[Tensor]) -> None:
    """Have each wrapper in `model` average the parameters that train now. Every rank must call it.

    The `new` ones get the first rank's values. A wrapper builds a new reducer when it is unpickled.
    """
    for wrapper in _wrappers(model):
        for parameter in new:
            dist.broadcast(parameter.detach(), group=wrapper.process_group, group_src=0)
        hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
        wrapper._has_rebuilt_buckets = False
        wrapper.__setstate__(wrapper.__getstate__())
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)


def _wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    if not is_distributed():
        return []
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _check(wrapper: DistributedDataParallel, changes: Iterable[FlagChange]) -> None:
    """Raise if DDP would skip a trainable parameter, or wait for a frozen one's gradient."""
    named = wrapper.module.named_parameters()
    managed = {id(p) for name, p in named if name not in wrapper.parameters_to_ignore}
    averaged = _averaged(wrapper)
    for address, parameter, trains in changes:
        if trains and id(parameter) in managed and id(parameter) not in averaged:
            raise SliceError(
                f"{address}: it was frozen, or not yet made, when DistributedDataParallel wrapped "
                "the model, so its gradient would not be averaged, and the ranks would drift "
                "apart. Delete the wrapper, make the change, and wrap again."
            )
        if not trains and id(parameter) in averaged and not wrapper.find_unused_parameters:
            raise SliceError(
                f"{address}: DistributedDataParallel would wait for its gradient. Freeze it "
                "before wrapping, or wrap with find_unused_parameters=True."
            )


def _averaged(wrapper: DistributedDataParallel) -> set[int]:
    """The ids of the parameters whose gradients the wrapper averages. Only its reducer knows."""
    if not hasattr(wrapper, "reducer"):  # every parameter is in `delay_all_reduce_named_params`
        return set()
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
