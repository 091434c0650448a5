"""Changes that are unsafe once DDP has wrapped a model. Callers often pass the module inside."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slicenn._core.errors import SliceError
from slicenn.torch._compat import heap
from slicenn.torch._compat.distributed import is_distributed, is_sharded

# The ids of parameters that each wrapper synchronises, though they are frozen for now.
_paused: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def check_unwrapped(parameters: Sequence[tuple[str, Tensor]]) -> None:
    """Refuse to replace parameters that DDP has taken note of."""
    for _, held in _wrappers([path for path, _ in parameters]):
        for path, parameter in parameters:
            if id(parameter) in held:
                raise SliceError(
                    f"{path}: DistributedDataParallel has wrapped it, and would not synchronise "
                    "its new leaves. Make this change before wrapping, or delete the wrapper first."
                )


def check_flags(changes: Sequence[tuple[str, Tensor, bool]]) -> None:
    """Refuse a change of `requires_grad` that would let DDP's ranks drift apart."""
    changes = [change for change in changes if change[1].requires_grad != change[2]]
    for wrapper, held in _wrappers([c[0] for c in changes if not is_sharded(c[1])]):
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


def _wrappers(paths: Sequence[str]) -> list[tuple[DistributedDataParallel, set[int]]]:
    """Each live wrapper, with its parameters' ids, if the parameters at `paths` might be in one."""
    if not paths or not is_distributed():
        return []
    found = heap.instances(DistributedDataParallel)
    if not found:
        heap.warn_if_blind(
            paths[0], "whether DistributedDataParallel has wrapped it. Do this before wrapping."
        )
    return [(wrapper, set(map(id, wrapper.parameters()))) for wrapper in found]
