"""Looks at the stack, for calls in other libraries that offer no hook and pass nothing telling.

Only a split weight's own methods ask, so other models never pay for it.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any, Literal

from slicenn.torch._compat.libraries import ancestor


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


Purpose = Literal["export", "checkpoint", "parameters"]


def state_dict_purpose() -> Purpose | None:
    """What transformers, accelerate or the ONNX exporter wants a state dict for, if one does.

    An `"export"` is for stock models, so it has their keys and no other. So does a `"checkpoint"`,
    with the wide leaves beside them. FSDP2's helpers and the exporter need each key to name one of
    the `"parameters"`.
    """
    if "torch.onnx" in sys.modules and sys.modules["torch.onnx"].is_in_onnx_export():
        return "parameters"
    if "transformers" not in sys.modules and "accelerate" not in sys.modules:
        return None
    frames = {
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name): frame
        for frame, _ in traceback.walk_stack(sys._getframe())
    }
    if ("accelerate", "fsdp2_prepare_model") in frames:
        return "parameters"
    for function in ("save_fsdp_model", "load_fsdp_model"):
        if frame := frames.get(("accelerate", function)):
            options = frame.f_locals.get("sd_options")
            return "parameters" if options is not None and options.full_state_dict else None
    if ("accelerate", "save_state") in frames:
        return None
    if ("transformers", "_save_checkpoint") in frames:
        return "checkpoint"
    if ("transformers", "save_pretrained") in frames or ("transformers", "save_model") in frames:
        return "export"
    return "checkpoint" if ("accelerate", "get_state_dict") in frames else None


def running_trainer() -> Any:
    """The `Trainer` whose training step is running, if one is. It never shows itself to a model."""
    frame = sys._getframe() if "transformers.trainer" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "training_step":
            caller = frame.f_locals.get("self")
            if ancestor(type(caller), "transformers", "Trainer"):
                return caller
        frame = frame.f_back
    return None


def only_inspects_pointer() -> bool:
    """Whether the caller of `data_ptr` is known to read no memory there.

    PEFT's `merge_and_unload` compares the embedding's with the head's. On older torch,
    transformers checks the alignment of fused experts.
    """
    merging = _frame("peft", "_unload_and_optionally_merge")
    return (merging or _frame("transformers", "_can_use_grouped_mm")) is not None


def serializing() -> bool:
    """safetensors reads a tensor's memory by its address, and writes none of it."""
    return _frame("safetensors", "save_file", "save", "save_model") is not None


def resizing_embeddings() -> bool:
    """`resize_token_embeddings` gives a layer its weight's one flag, even if the size is kept."""
    return _frame("transformers", "_resize_token_embeddings") is not None


def distributing() -> bool:
    """Whether `distribute_tensor` is running."""
    return _frame("torch.distributed.tensor", "distribute_tensor") is not None


def flattening() -> bool:
    """Whether FSDP1 is putting views of its flat parameter in place of a module's own."""
    views = ("_use_sharded_views", "_use_unsharded_views")
    return _frame("torch.distributed.fsdp", *views) is not None


def checkpoint_options() -> Any:
    """The `StateDictOptions` of the `set_model_state_dict` call that is running, if one is."""
    frame = _frame("torch.distributed.checkpoint.state_dict", "_load_model_state_dict")
    return None if frame is None else frame.f_locals["info"]


def resumed_checkpoint() -> str | None:
    """A `Trainer`'s callback is not told which checkpoint is resumed."""
    frames = traceback.walk_stack(sys._getframe())
    folders = (frame.f_locals.get("resume_from_checkpoint") for frame, _ in frames)
    return next((folder for folder in folders if folder and not isinstance(folder, bool)), None)
