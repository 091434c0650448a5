"""Calls in PEFT and transformers that need a word from a split weight, and that offer no hook."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from slicenn._core.errors import listing
from slicenn._core.partition import REST
from slicenn.torch import _internals
from slicenn.torch._layout import Layout


def note_in_file(layout: Layout | None, leaves: Mapping[str, Tensor]) -> None:
    """These leaves, by name, have just been saved or loaded."""
    if layout is not None:
        layout.notes.setdefault("in_file", {}).update({n: _writes(t) for n, t in leaves.items()})


def note_callback(layout: Layout | None, active: bool) -> None:
    """Whether a `RegionsCallback` follows each saved adapter with the regions."""
    if layout is not None:
        layout.notes["callback"] = active


def warn_if_left_out(owner: Any) -> None:
    """PEFT saves an adapter by taking the whole state dict and keeping its own keys."""
    if "peft" not in sys.modules or not _called_from("get_peft_model_state_dict"):
        return
    for slot in owner._slicenn_slots.values():
        layout, in_file = slot.layout, slot.layout.notes.get("in_file", {})
        unsaved = [
            name
            for name, leaf in zip(layout.names, slot.leaves(owner), strict=True)
            if (name != REST or leaf.requires_grad) and in_file.get(name) != _writes(leaf)
        ]
        if unsaved and not layout.notes.get("callback"):
            warnings.warn(
                f"{layout.path}: {listing(unsaved)} is in no file, and is no part of a PEFT "
                "adapter. Call save_tokens() or save_regions() before saving the adapter, and give "
                "a Trainer slicenn.hf.RegionsCallback().",
                stacklevel=2,
            )


def only_inspects_pointer() -> bool:
    """Whether the caller of `data_ptr` is known to read no memory there.

    PEFT's `merge_and_unload` compares the embedding's with the head's. On older torch,
    transformers checks the alignment of fused experts.
    """
    return _called_from("_unload_and_optionally_merge") or _called_from("_can_use_grouped_mm")


def is_resizing() -> bool:
    """`resize_token_embeddings` gives a layer its weight's one flag, even if the size is kept.

    On a split layer that would unfreeze `rest`.
    """
    return "transformers" in sys.modules and _called_from("_resize_token_embeddings")


def _called_from(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


def _writes(leaf: Tensor) -> int:
    return 0 if leaf.is_inference() else _internals.version(leaf)
