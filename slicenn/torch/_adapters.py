"""Two calls in PEFT and transformers that would harm regions unseen, and that offer no hook."""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any

# In a layout's notes, once a file or a `RegionsCallback` looks after that weight's regions.
KEPT = "kept_in_a_file"


def warn_if_left_out(owner: Any) -> None:
    """PEFT saves an adapter by taking the whole state dict and keeping its own keys."""
    if "peft" not in sys.modules:
        return
    for slot in owner._slicenn_slots.values():
        trains = any(leaf.requires_grad for leaf in slot.leaves(owner))
        if trains and KEPT not in slot.layout.notes and _called_from("get_peft_model_state_dict"):
            warnings.warn(
                f"{slot.layout.path}: its regions train, but are no part of a PEFT adapter. Call "
                "save_tokens() or save_regions() before save_pretrained(), and give a Trainer "
                "slicenn.hf.RegionsCallback().",
                stacklevel=2,
            )


def is_resizing() -> bool:
    """`resize_token_embeddings` gives a layer its weight's one flag, even if the size is kept.

    On a split layer that would unfreeze `rest`.
    """
    return "transformers" in sys.modules and _called_from("_resize_token_embeddings")


def _called_from(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))
