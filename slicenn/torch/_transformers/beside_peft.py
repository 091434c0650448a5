"""Notes by which to tell that PEFT has frozen a region, or is saving an adapter without it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from slicenn._core.errors import listing, warn
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import local_part
from slicenn.torch._storage.measuring import Measurer
from slicenn.torch._storage.state import Leaves, SplitState

FROZEN = "_slicenn_frozen"  # on a module: its regions that slicenn froze, as "weight:region"


def note_frozen(module: nn.Module, attribute: str, region: str, frozen: bool) -> None:
    """Record that slicenn has set a region's `requires_grad`, so that PEFT's changes show."""
    entry, known = {f"{attribute}:{region}"}, set(vars(module).pop(FROZEN, ()))
    if known := known | entry if frozen else known - entry:
        vars(module)[FROZEN] = tuple(sorted(known))


def is_frozen_on_purpose(module: nn.Module, attribute: str, region: str) -> bool:
    """Whether `freeze`, `train_only` or a loaded file was the last of slicenn to set its flag."""
    return f"{attribute}:{region}" in vars(module).get(FROZEN, ())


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
