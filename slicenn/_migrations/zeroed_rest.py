"""torch checkpoints of releases 0.1 and 0.2 have zeros or trained values under their regions."""

from __future__ import annotations

import torch
from torch import Tensor

from slicenn.torch._compat.distributed import gathered, sharded_like
from slicenn.torch._storage.state import SplitState


def with_initial_values(split: SplitState, entry: Tensor, rest: Tensor) -> Tensor:
    """A checkpoint's `rest` with the model's values under the regions, if it is that base."""
    if not split.is_overlay or split.quantization is not None:
        return entry
    if getattr(entry, "shape", None) != rest.shape or entry.is_meta or rest.is_meta:
        return entry
    current = gathered(rest)
    kept = split.keep_covered(gathered(entry), current)
    return sharded_like(kept, entry) if torch.equal(kept.to(current), current) else entry
