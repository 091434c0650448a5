"""Sharded leaves, and the changes that are unsafe once a model is spread over processes."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor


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
