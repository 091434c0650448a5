"""torch's side of `choose`: which layers are linear, and their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model.choosing import Batch, Loss
from slicenn._core.model.weight import HostArray
from slicenn.torch._compat.distributed import is_distributed
from slicenn.torch._compat.libraries import conv1d_class
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import Weight
from slicenn.torch._storage.assemble import dense, to_numpy
from slicenn.torch._surgery.weight_editor import Editor


class Chooser(Editor):
    """An editor that also finds linear layers and takes their gradients, for `choose`."""

    @cached_property
    def _heads(self) -> set[int]:
        modules: Iterable[Any] = self.index.modules().values()
        models = (m for m in modules if hasattr(type(m), "get_output_embeddings"))
        return {id(model.get_output_embeddings()) for model in models}

    def is_linear(self, weight: Weight) -> bool:
        return all(
            name == "weight"
            and (isinstance(module, nn.Linear) or conv1d_class(type(module)))
            and id(module) not in self._heads
            for module, name, _ in weight.owners
        )

    def expert_axis_order(self, weight: Weight) -> str | None:
        """transformers says which way round its experts are. Otherwise the model's width tells."""
        module, name, _ = weight.owners[0]
        if not type(module).__name__.endswith("Experts") or len(weight.shape) != 3:
            return None
        transposed = getattr(module, "is_transposed", None)
        width = getattr(module, "hidden_size", None) or getattr(module, "hidden_dim", None)
        if transposed is None and (weight.shape[1] == width) != (weight.shape[2] == width):
            transposed = weight.shape[2 if "down" in name else 1] == width
        return "EIO" if transposed else "EOI"

    def gradients(
        self, weights: Sequence[Weight], loss: Loss, batches: Iterable[Batch]
    ) -> Mapping[Weight, HostArray]:
        model, sums = self.index.model, dict[Weight, Tensor]()
        with _without_side_effects(model), contextlib.ExitStack() as hooks:
            probes = [_probe(weight, hooks) for weight in weights]
            for batch in batches:
                value = loss(model, batch)
                if not isinstance(value, Tensor) or value.numel() != 1:
                    given = getattr(value, "shape", f"a {type(value).__name__}")
                    raise SliceError(f"loss gave {given}. Return a tensor of one number.")
                grads = (
                    torch.autograd.grad(value, probes, allow_unused=True)
                    if value.requires_grad
                    else ()
                )
                for weight, grad in zip(weights, grads, strict=False):
                    if grad is not None:
                        grad = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32))
                        sums[weight] = sums[weight] + grad if weight in sums else grad
        if is_distributed():
            sums = _summed_over_ranks(sums, dict(zip(weights, probes, strict=True)))
        return {weight: to_numpy(_whole(weight, grad)) for weight, grad in sums.items()}


@contextlib.contextmanager
def _without_side_effects(model: nn.Module) -> Iterator[None]:
    """The model in eval mode with nothing trainable, and afterwards with no trace of a pass."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = {parameter.device.index for parameter, _ in flags if parameter.is_cuda}
    try:
        model.eval()
        for parameter, _ in flags:
            parameter.requires_grad = False
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(list(gpus)):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, trains in flags:
            parameter.requires_grad = trains
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if not (buffer.is_meta or torch.equal(buffer, values)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values)


def _probe(weight: Weight, hooks: contextlib.ExitStack) -> Tensor:
    """A tensor whose gradient is that of the weight's `rest`."""
    if is_partitioned(weight.first_leaf):
        raise SliceError(
            f"{weight.path}: DeepSpeed has partitioned it, so it has no gradient to choose by. "
            "Use another by=."
        )
    if not weight.packed:
        return weight.first_leaf.requires_grad_()
    # Packed values take no gradient, so zeros that do are added to them.
    zeros = torch.zeros(weight.shape, device=weight.first_leaf.device, requires_grad=True)

    def add(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if isinstance(module, nn.Embedding):
            return output + F.embedding(inputs[0], zeros).to(output.dtype)
        return output + F.linear(inputs[0].float(), zeros).to(output.dtype)

    for module in {owner.module for owner in weight.owners}:
        hooks.enter_context(module.register_forward_hook(add))
    return zeros


def _summed_over_ranks(
    sums: Mapping[Weight, Tensor], probes: Mapping[Weight, Tensor]
) -> dict[Weight, Tensor]:
    """All ranks' gradients added up, so that ranks with batches of their own choose alike."""
    found = {}
    for weight, probe in probes.items():
        dtype = torch.promote_types(probe.dtype, torch.float32)
        total = sums.get(weight, torch.zeros_like(probe, dtype=dtype)).contiguous()
        dist.all_reduce(total)
        if total.any():
            found[weight] = total
    return found


def _whole(weight: Weight, grad: Tensor) -> Tensor:
    """A gradient of `rest` in the shape of the whole weight, with zeros for the regions."""
    if grad.shape == weight.shape:
        return grad
    return dense(weight.partition, [grad, *[None] * len(weight.leaves[1:])], grad.dtype)
