"""The warning that a PEFT adapter is being saved without the regions that trained beside it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from slicenn._core.errors import listing, warn
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import local_part
from slicenn.torch._storage.measuring import Measurer
from slicenn.torch._storage.state import Leaves, SplitState


def note_in_file(split: SplitState, leaves: Mapping[str, Tensor], measurer: Measurer) -> None:
    """Note that a file holds these leaves as they are now."""
    split.in_file |= {name: _checksum(leaf, measurer) for name, leaf in leaves.items()}


def warn_if_unsaved(split: SplitState, leaves: Leaves) -> None:
    """Warn of the leaves that have changed since a file last held them."""
    if split.saved_with_adapters:
        return
    measurer = Measurer()
    unsaved = [
        name
        for name, leaf in zip(split.names, leaves, strict=True)
        if name != REST or leaf.requires_grad
        if name not in split.in_file or int(split.in_file[name]) != int(_checksum(leaf, measurer))
    ]
    if unsaved:
        warn(
            f"{split.path}: {listing(unsaved)} is in no file, and is no part of a PEFT adapter. "
            "Call save_tokens() or save_regions() before saving the adapter. Make a Trainer from "
            "slicenn.hf.with_regions(), or give it slicenn.hf.RegionsCallback()."
        )


def _checksum(leaf: Tensor, measurer: Measurer) -> Tensor:
    """Of this rank's part of a leaf, in fp32, since widening a model does not change its values."""
    if leaf.is_meta:
        return torch.zeros((), device="cpu")
    dtype = "float32" if leaf.is_floating_point() else None
    return measurer.checksum(local_part(leaf.detach()), dtype)
