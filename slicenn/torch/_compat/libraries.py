"""Recognising torch's stock layers, and other libraries' modules without importing them."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from slicenn._core.axes import kernel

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


CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class LayerKind(NamedTuple):
    """What the axes of a stock layer's `weight` mean."""

    axis_order: str  # see `slicenn._core.axes`
    sizes: tuple[str, str]  # the attributes that hold the sizes of the first two axes


@functools.lru_cache(maxsize=1024)
def layer_kind(cls: type) -> LayerKind | None:
    """None unless it is a linear, convolution or embedding layer."""
    if issubclass(cls, nn.Linear):
        return LayerKind("OI", ("out_features", "in_features"))
    if issubclass(cls, nn.Embedding | nn.EmbeddingBag):
        return LayerKind("OI", ("num_embeddings", "embedding_dim"))
    for ndim, (plain, transposed) in enumerate(zip(CONVOLUTIONS, _TRANSPOSED, strict=True), 3):
        if issubclass(cls, plain):
            return LayerKind("OI" + kernel(ndim), ("out_channels", "in_channels"))
        if issubclass(cls, transposed):
            return LayerKind("IO" + kernel(ndim), ("in_channels", "out_channels"))
    return LayerKind("IO", ("nx", "nf")) if conv1d_class(cls) else None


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
