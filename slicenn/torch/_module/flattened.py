"""FSDP1 and ZeRO-3, which train regions but leave each rank only a flat piece of a leaf.

The user is told when they wrap a model, and a piece is never taken for the leaf.
"""

from __future__ import annotations

import warnings
import weakref

from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import FSDP1, ZERO_3, ZERO_3_MARK, flattened_by
from slicenn.torch._storage.state import Leaves, SplitState

_told: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def cause(engine: str) -> str:
    return (
        f"{engine} keeps only a flat piece of each region on a rank, so its checkpoints and "
        "save_regions() fail. Use FSDP2 or DDP."
    )


def note_set(owner: nn.Module, attribute: str) -> None:
    if attribute == ZERO_3_MARK:
        _tell(owner, ZERO_3)


def note_deleted(owner: nn.Module, leaf: Tensor) -> None:
    """One of its leaves is being deleted, which FSDP1 does as it wraps and in every pass."""
    if owner not in _told and flattened_by(leaf) == FSDP1:
        _tell(owner, FSDP1)


def is_managed(leaf: Tensor) -> bool:
    """Whether an engine will free the leaf's memory, even if it is whole for now."""
    return flattened_by(leaf) is not None


def check_whole(split: SplitState, leaves: Leaves) -> None:
    """They are whole inside `summon_full_params` and `GatheredParameters`."""
    engine = flattened_by(leaves[0])
    named = zip(split.names, leaves, strict=True)
    if engine and any(_is_piece(split, name, leaf) for name, leaf in named):
        raise SliceError(cause(engine))


def _is_piece(split: SplitState, name: str, leaf: Tensor) -> bool:
    is_packed = name == REST and split.quantization is not None
    return not is_packed and leaf.shape != split.partition.elements[name].shape


def _tell(owner: nn.Module, engine: str) -> None:
    _told.add(owner)
    warnings.warn(cause(engine), stacklevel=1)
