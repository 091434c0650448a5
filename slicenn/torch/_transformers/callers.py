"""The only place where what slicenn does depends on the stack.

Four callers in other libraries offer no hook and pass nothing that tells who they are, and each
would lose training in silence if a split module did not recognise it:

- the saving of a whole model: `save_pretrained`, and accelerate's helpers for state dicts;
- transformers' `Trainer`;
- transformers' `resize_token_embeddings`;
- PEFT's `get_peft_model_state_dict`.

Only a split module's own methods ask, so other models never pay for it.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Literal

from slicenn.torch._compat.libraries import ancestor

if TYPE_CHECKING:
    from transformers import Trainer

Saving = Literal["export", "checkpoint", "parameters"]


def _frame(package: str, *functions: str) -> FrameType | None:
    """The innermost running call of one of these functions of that package."""
    if package not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name not in functions:
            continue
        if frame.f_globals.get("__name__", "").startswith(package):
            return frame
    return None


def saving_a_model() -> Saving | None:
    """What transformers or accelerate wants a state dict for, if one of them is asking.

    An `"export"` is for stock models, so it has their keys and no other. A `"checkpoint"` has the
    stock keys, and beside them the regions that those cannot hold exactly. FSDP2's helpers
    broadcast a full state dict, and need each of its keys to name one of the `"parameters"`.
    """
    if _frame("accelerate", "fsdp2_prepare_model"):
        return "parameters"
    if frame := _frame("accelerate", "save_fsdp_model", "load_fsdp_model"):
        options = frame.f_locals.get("sd_options")
        return "parameters" if options is not None and options.full_state_dict else None
    if _frame("transformers", "save_pretrained", "save_model"):
        return "checkpoint" if _frame("transformers", "_save_checkpoint") else "export"
    return "checkpoint" if _frame("accelerate", "get_state_dict") else None


def running_trainer() -> Trainer | None:
    """The `Trainer` whose training step is running, if one is. It never shows itself to a model."""
    if "transformers.trainer" not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "training_step":
            caller = frame.f_locals.get("self")
            if ancestor(type(caller), "transformers", "Trainer"):
                return caller
    return None


def resumed_checkpoint() -> str | None:
    """The folder that the running `Trainer` resumes from. Its callbacks are not told."""
    frame = _frame("transformers", "train")
    return None if frame is None else frame.f_locals.get("resume_from_checkpoint")


def resizing_embeddings() -> bool:
    """Whether `resize_token_embeddings` is running. It would unfreeze the whole table."""
    return _frame("transformers", "_resize_token_embeddings") is not None


def saving_an_adapter() -> bool:
    """Whether PEFT is saving an adapter. It takes the whole state dict and keeps its own keys."""
    return _frame("peft", "get_peft_model_state_dict") is not None
