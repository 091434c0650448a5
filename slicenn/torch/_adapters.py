"""PEFT's checkpoints hold the adapter alone. Say so when one is about to drop a trained region."""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any

# In a layout's notes, once a file or a `RegionsCallback` looks after that weight's regions.
KEPT = "kept_in_a_file"


def warn_if_left_out(owner: Any) -> None:
    """PEFT has no hook for a save: it takes the whole state dict and keeps its own keys."""
    if "peft" not in sys.modules:
        return
    for slot in owner._slicenn_slots.values():
        trains = any(leaf.requires_grad for leaf in slot.leaves(owner))
        if trains and KEPT not in slot.layout.notes and _adapter_is_being_saved():
            warnings.warn(
                f"{slot.layout.path}: its regions train, but are no part of a PEFT adapter. Call "
                "save_tokens() or save_regions() before save_pretrained(), and give a Trainer "
                "slicenn.hf.RegionsCallback().",
                stacklevel=2,
            )


def _adapter_is_being_saved() -> bool:
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "get_peft_model_state_dict" for frame, _ in frames)
