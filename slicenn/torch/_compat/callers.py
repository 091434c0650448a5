"""Looks at the stack, for calls in other libraries that offer no hook and pass nothing telling.

Only a split weight's own methods ask, so other models never pay for it.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any


def _frame(package: str, *functions: str) -> FrameType | None:
    if package not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in functions and module.startswith(package):
            return frame
    return None


def saving_an_adapter() -> bool:
    """PEFT saves an adapter by taking the whole state dict and keeping its own keys."""
    return _frame("peft", "get_peft_model_state_dict") is not None


def only_inspects_pointer() -> bool:
    """Whether the caller of `data_ptr` is known to read no memory there.

    PEFT's `merge_and_unload` compares the embedding's with the head's. On older torch,
    transformers checks the alignment of fused experts.
    """
    merging = _frame("peft", "_unload_and_optionally_merge")
    return (merging or _frame("transformers", "_can_use_grouped_mm")) is not None


def resizing_embeddings() -> bool:
    """`resize_token_embeddings` gives a layer its weight's one flag, even if the size is kept."""
    return _frame("transformers", "_resize_token_embeddings") is not None


def distributing() -> bool:
    """Whether `distribute_tensor` is running."""
    return _frame("torch.distributed.tensor", "distribute_tensor") is not None


def checkpoint_options() -> Any:
    """The `StateDictOptions` of the `set_model_state_dict` call that is running, if one is."""
    frame = _frame("torch.distributed.checkpoint.state_dict", "_load_model_state_dict")
    return None if frame is None else frame.f_locals["info"]


def resumed_checkpoint() -> str | None:
    """A `Trainer`'s callback is not told which checkpoint is resumed."""
    frames = traceback.walk_stack(sys._getframe())
    folders = (frame.f_locals.get("resume_from_checkpoint") for frame, _ in frames)
    return next((folder for folder in folders if folder and not isinstance(folder, bool)), None)
