"""Whether a parameter that is not split still has the base model's values.

A module keeps what is known in plain numbers, so it can be copied and unpickled without slicenn.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from slicenn.torch._compat import internals
from slicenn.torch._compat.distributed import gathered, is_sharded
from slicenn.torch._storage import checksums

_KEY = "_slicenn_origins"


def note(module: nn.Module, name: str, parameter: Tensor) -> None:
    """Remember its values before it first trains. One rank alone cannot read a sharded one."""
    if name in vars(module).get(_KEY, ()) or nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return
    if internals.tracing():  # a compiler's tensors have no values
        return
    if is_sharded(parameter):
        note_changed(module, name)
    elif type(parameter) is nn.Parameter and not parameter.is_sparse:
        _set(module, name, checksums.digests(parameter.detach()))


def note_changed(module: nn.Module, name: str) -> None:
    _set(module, name, ())


def forget(module: nn.Module, name: str) -> None:
    _set(module, name, None)


def changed(module: nn.Module, name: str, parameter: Tensor) -> bool:
    known = vars(module).get(_KEY, {}).get(name)
    if known is None or parameter.is_meta:
        return False
    if known and not (type(parameter) is nn.Parameter or is_sharded(parameter)):
        return False  # it has been quantized since, so its values cannot be compared
    if not known:
        return True
    values = gathered(parameter.detach())
    if checksums.digest(values) in known:
        return False
    widened = values.dtype == torch.float64 and torch.equal(values.float().double(), values)
    return not (widened and checksums.digest(values.float()) in known)


def _set(module: nn.Module, name: str, known: tuple[int, ...] | None) -> None:
    """The dict is replaced, never edited, since shallow copies share it."""
    origins = {
        k: v for k, v in (vars(module).pop(_KEY, {}) | {name: known}).items() if v is not None
    }
    if origins:
        vars(module)[_KEY] = origins
