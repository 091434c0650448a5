"""Finding the linear layers on which a LoRA would not give the result of a changed weight.

PEFT adds its product to the output of the layer's `forward`. That is skipped if the model reads
`layer.weight` and makes the product itself, as `nn.MultiheadAttention` and WavLM do. It is also
wrong if the layer's `forward` is more than a linear map.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType

import torch
import torch.nn.functional as F
from torch import nn

from slicenn._core.errors import SliceError
from slicenn.hf._model.running import sample_inputs
from slicenn.hf._model.settings import pretrained_model
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._surgery.weight_editor import Editor

# Reading these of a weight does not use its values.
_METADATA = frozenset(
    {"device", "dim", "dtype", "is_cuda", "ndim", "requires_grad", "shape", "size"}
)
_SETUP = ("init", "reset", "resize", "prune", "tie_", "load")  # in the names of such methods
_REMEDY = "Leave this layer out, or use save() or export_merged()."


def check_lora_applies(editor: Editor, layers: Mapping[str, nn.Module]) -> None:
    """Refuse the layers, given by path, whose output a LoRA would not reach or not reproduce."""
    modules = editor.index.modules()
    readers = {path: reader for path in layers if (reader := _direct_reader(path, modules))}
    # transformers' models often read a weight only under an option that is off, so a pass decides.
    doubtful = [
        layers[p] for p, cls in readers.items() if cls.__module__.startswith("transformers")
    ]
    called = _called_in_a_pass(editor.index.model, doubtful) if doubtful else set()
    for path, layer in layers.items():
        if path in readers and layer not in called:
            raise SliceError(
                f"{path}: {readers[path].__name__} reads its weight without calling it, so PEFT's "
                f"LoRA would be skipped. {_REMEDY}"
            )
        if not _is_linear_map(editor, layer):
            raise SliceError(
                f"{path}: a {type(layer).__name__} computes more than a linear map, so PEFT's LoRA "
                f"would give another result. {_REMEDY}"
            )


def _direct_reader(path: str, modules: Mapping[str, nn.Module]) -> type | None:
    """The class of a module above `path` whose code reads that layer's weight, if there is one."""
    parts = path.split(".")
    name = next((part for part in reversed(parts) if not part.isdigit()), "")
    for depth in range(len(parts)):
        for cls in type(modules[".".join(parts[:depth])]).__mro__:
            if name in _weights_read_by(cls):
                return cls
    return None


@functools.cache
def _weights_read_by(cls: type) -> frozenset[str]:
    """Each `name` for which a method of the class has `....name.weight` or `.name[i].weight`."""
    methods = [
        inspect.unwrap(value)
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and not any(word in name for word in _SETUP)
    ]
    return frozenset(name for method in methods for name in _weights_read_in(method.__code__))


def _weights_read_in(code: CodeType) -> Iterator[str]:
    holder = None
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname != "LOAD_ATTR":
            continue
        if step.argval != "weight":
            holder = step.argval
        elif holder and not (isinstance(following.argval, str) and following.argval in _METADATA):
            yield holder
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _weights_read_in(constant)


def _called_in_a_pass(model: nn.Module, layers: list[nn.Module]) -> set[nn.Module]:
    """Those of `layers` whose `forward` runs on a sample input. Without such an input, none."""
    pretrained, called = pretrained_model(model), set[nn.Module]()
    inputs = None if pretrained is None else sample_inputs(pretrained)
    if pretrained is None or inputs is None:
        return called
    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(lambda m, _: called.add(m)))
        pretrained(**inputs)
    return called


@torch.no_grad()
def _is_linear_map(editor: Editor, layer: nn.Module) -> bool:
    """Whether a subclass with a `forward` of its own still computes what `nn.Linear` does."""
    stock = ("torch.", "slicenn.", "bitsandbytes.")
    overrides = any(
        "forward" in vars(cls) and not cls.__module__.startswith(stock)
        for cls in type(layer).__mro__
    )
    weight, bias = editor.index.at(layer, "weight"), editor.index.at(layer, "bias")
    if not overrides or conv1d_class(type(layer)) or weight is None or weight.packed:
        return True
    values = editor.values(weight)
    x = torch.randn(1, 4, values.shape[1], generator=torch.Generator().manual_seed(0)).to(values)
    expected = F.linear(x, values, None if bias is None else editor.values(bias)).float()
    try:
        found = layer(x)
    except (TypeError, RuntimeError):  # it takes other arguments
        return False
    if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= 4 * torch.finfo(values.dtype).eps * expected.norm())
