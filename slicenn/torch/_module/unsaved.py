"""The warning that a PEFT adapter is being saved without the regions that trained beside it."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from slicenn._core.errors import listing
from slicenn._core.partition import REST
from slicenn.torch._compat.distributed import local_part
from slicenn.torch._storage.state import Leaves, SplitState

# For each leaf's name, what `_state` gave when the leaf was last saved or loaded.
_in_file: WeakKeyDictionary[SplitState, dict[str, int]] = WeakKeyDictionary()
# The weights whose regions follow each saved adapter anyway, as under a `RegionsCallback`.
saved_with_adapters: WeakSet[SplitState] = WeakSet()


def note_in_file(split: SplitState, leaves: Mapping[str, Tensor]) -> None:
    _in_file.setdefault(split, {}).update({name: _state(leaf) for name, leaf in leaves.items()})


def warn_if_unsaved(split: SplitState, leaves: Leaves) -> None:
    in_file = _in_file.get(split, {})
    unsaved = [
        name
        for name, leaf in zip(split.names, leaves, strict=True)
        if (name != REST or leaf.requires_grad) and in_file.get(name) != _state(leaf)
    ]
    if unsaved and split not in saved_with_adapters:
        warnings.warn(
            f"{split.path}: {listing(unsaved)} is in no file, and is no part of a PEFT adapter. "
            "Call save_tokens() or save_regions() before saving the adapter. Make a Trainer from "
            "slicenn.hf.with_regions(), or give it slicenn.hf.RegionsCallback().",
            stacklevel=2,
        )


def _state(leaf: Tensor) -> int:
    """A checksum, since fused optimizers and writes through `.data` leave the version as it is."""
    if leaf.is_meta or not leaf.numel():
        return 0
    values = local_part(leaf.detach()).cpu()
    if values.is_floating_point() and values.itemsize < 4:
        values = values.float()  # widening a model does not change its values
    return zlib.crc32(np.from_dlpack(values.contiguous().view(-1).view(torch.uint8)).data)
