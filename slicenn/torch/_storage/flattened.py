"""FSDP1 and DeepSpeed ZeRO-3, which leave each rank only a flat piece of a leaf between passes.

Regions train under both, but a dense state dict cannot be made from pieces. The user is warned when
the engine takes the model, and a piece is never saved as if it were the leaf.
"""

from __future__ import annotations

from torch import Tensor, nn

from slicenn._core.errors import SliceError, warn
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import FSDP1, ZERO_3, ZERO_3_MARK, flattened_by
from slicenn.torch._storage.state import Leaves, SplitState

_WARNED = "_slicenn_warned_of_fsdp1"  # set on a module
_CONSEQUENCES = {
    FSDP1: "its checkpoints and save_regions() fail. Use FSDP2 or DDP.",
    ZERO_3: "dense state dicts and checkpoints fail. Make a Trainer from "
    "slicenn.hf.with_regions(), or call set_state_dict_format(model, 'regions') first.",
}


def explanation(engine: str) -> str:
    """The message that says what fails under that engine, and the remedy."""
    return f"{engine} keeps only a flat piece of each region on a rank, so {_CONSEQUENCES[engine]}"


def note_set(module: nn.Module, attribute: str) -> None:
    """Warn if setting this attribute shows that ZeRO-3 is taking a module in the dense format."""
    if attribute == ZERO_3_MARK and module._slicenn_format == "dense":
        warn(explanation(ZERO_3))


def note_deleted(module: nn.Module, leaf: Tensor) -> None:
    """Warn once if FSDP1 is deleting this leaf, as it does when it wraps the model."""
    if _WARNED not in vars(module) and flattened_by(leaf) == FSDP1:
        vars(module)[_WARNED] = True
        warn(explanation(FSDP1))


def is_managed(leaf: Tensor) -> bool:
    """Whether an engine will free the leaf's memory, even if it is whole for now."""
    return flattened_by(leaf) is not None


def check_whole(split: SplitState, leaves: Leaves) -> None:
    """Raise if a leaf is a flat shard, as it is outside `summon_full_params` or its like."""
    engine = flattened_by(leaves[0])
    named = zip(split.names, leaves, strict=True)
    if engine and any(_is_piece(split, name, leaf) for name, leaf in named):
        raise SliceError(explanation(engine))


def _is_piece(split: SplitState, name: str, leaf: Tensor) -> bool:
    is_packed = name == REST and split.quantization is not None
    return not is_packed and leaf.shape != split.partition.elements[name].shape
