"""Recognising other libraries' modules without importing those libraries."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PEFT_WRAPPERS = {"base_model": "PeftModel", "model": "BaseTuner", "base_layer": "BaseTunerLayer"}
WRAPPED_NAMES = ("module", *_WRAPPED, *_PEFT_WRAPPERS)


def ancestor(cls: type, package: str, name: str) -> type | None:
    """The base of `cls` with that name from that package: `issubclass` without an import."""
    bases = reversed(cls.__mro__)
    return next((b for b in bases if b.__name__ == name and b.__module__.startswith(package)), None)


def conv1d_class(cls: type) -> type | None:
    """transformers' `Conv1D`, a linear layer with a transposed weight, if `cls` derives from it."""
    return ancestor(cls, "transformers", "Conv1D")


def holds_adapters(module: nn.Module) -> bool:
    """Whether PEFT has put adapters into it. PEFT 0.18 leaves `peft_config` behind on a merge."""
    packages = (cls.__module__ for inner in module.modules() for cls in type(inner).__mro__)
    return bool(vars(module).get("peft_config")) and any(p.startswith("peft.") for p in packages)


def wraps(module: nn.Module, child: str) -> bool:
    """Whether `module` is a wrapper (DDP, compile, FSDP or PEFT) around the child of that name."""
    if child == "module":
        return isinstance(
            module, nn.parallel.DistributedDataParallel | nn.DataParallel | AveragedModel
        )
    if child in _PEFT_WRAPPERS:
        return ancestor(type(module), "peft", _PEFT_WRAPPERS[child]) is not None
    return child in _WRAPPED


def is_exporting_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate keeps the module's parameters elsewhere between passes."""
    return getattr(getattr(module, "_hf_hook", None), "offload", False)


def offloaded_values(module: Any, name: str) -> Tensor:
    """The values of an offloaded module's parameter, from wherever accelerate keeps them."""
    return module._hf_hook.weights_map[name]
