"""The state that a model is in while its rows train. Each block puts back what it changed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from slicenn.torch._training.freezing import eval_mode


@contextlib.contextmanager
def training_only(model: nn.Module, leaves: Collection[nn.Parameter]) -> Iterator[None]:
    """Freeze all else, and turn dropout off. After an error, the leaves get their values back."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    earlier = [(leaf, leaf.detach().clone(), leaf.grad) for leaf in leaves]
    try:
        model.requires_grad_(False)
        for leaf in leaves:
            leaf.requires_grad, leaf.grad = True, None
        with (
            torch.inference_mode(False),
            eval_mode(model.modules()),
            fast_on_cpu(model),
            _checkpointing_in_eval_mode(model),
        ):
            yield
    except Exception:  # Ctrl-C keeps what was learned
        for leaf, values, _ in earlier:
            leaf.detach().copy_(values)
        raise
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag
        for leaf, _, gradient in earlier:
            leaf.grad = gradient


@contextlib.contextmanager
def fast_on_cpu(model: nn.Module) -> Iterator[None]:
    """Compute in float32 on a CPU that would emulate the model's half precision, slowly."""
    tensors = [*model.parameters(), *model.buffers()]
    is_on_cpu = all(tensor.is_cpu for tensor in tensors)
    has_bfloat16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
    )
    slow = {torch.float16} if has_bfloat16 else {torch.float16, torch.bfloat16}
    halves = [(tensor, tensor.data) for tensor in tensors if is_on_cpu and tensor.dtype in slow]
    try:
        for tensor, values in halves:
            tensor.data = values.float()
        yield
    finally:
        for tensor, values in halves:
            tensor.data = values.copy_(tensor.data) if tensor.requires_grad else values


@contextlib.contextmanager
def _checkpointing_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """transformers checkpoints a layer only in training mode, which would turn its dropout on."""
    layers = [
        (layer, vars(layer).get("forward"))  # accelerate's, in a model with a device map
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing
    ]
    for layer, _ in layers:
        vars(layer)["forward"] = functools.partial(
            checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
        )
    try:
        yield
    finally:
        for layer, forward in layers:
            del layer.forward
            if forward is not None:
                vars(layer)["forward"] = forward
