"""The gradients that `choose(by="gradient")` scores by, taken without changing the model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model.editor import Batch, Loss
from slicenn._core.model.weight import HostArray
from slicenn.torch._compat.distributed import is_distributed
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import ModelIndex, Weight
from slicenn.torch._storage.assemble import to_numpy
from slicenn.torch._training.freezing import eval_mode


def gradients(
    index: ModelIndex, weights: Sequence[Weight], loss: Loss, batches: Iterable[Batch]
) -> Mapping[Weight, HostArray]:
    """The gradients summed over the batches and ranks, of the weights that the loss reaches."""
    model, sums = index.model, dict[Weight, Tensor]()
    with eval_mode(model.modules()), _without_side_effects(model), contextlib.ExitStack() as hooks:
        probes = [_probe(weight, hooks) for weight in weights]
        for batch in batches:
            value = loss(model, batch)
            if not isinstance(value, Tensor) or value.numel() != 1:
                given = getattr(value, "shape", f"a {type(value).__name__}")
                raise SliceError(f"loss gave {given}. Return a tensor of one number.")
            if not value.requires_grad:
                continue
            grads = torch.autograd.grad(value, probes, allow_unused=True)
            for weight, grad in zip(weights, grads, strict=True):
                if grad is not None:
                    grad = grad.to_dense().to(torch.promote_types(grad.dtype, torch.float32))
                    sums[weight] = sums[weight] + grad if weight in sums else grad
    if is_distributed():
        sums = _summed_over_ranks(sums, dict(zip(weights, probes, strict=True)))
    return {weight: to_numpy(grad) for weight, grad in sums.items()}


@contextlib.contextmanager
def _without_side_effects(model: nn.Module) -> Iterator[None]:
    """Freeze the model for the block, then restore its flags, buffers and random state."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = {parameter.device.index for parameter, _ in flags if parameter.is_cuda}
    try:
        for parameter, _ in flags:
            parameter.requires_grad = False
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(list(gpus)):
            yield
    finally:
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
    """All ranks' gradients added up, so that every rank makes the same choice."""
    totals = {}
    for weight, probe in probes.items():
        dtype = torch.promote_types(probe.dtype, torch.float32)
        total = sums.get(weight, torch.zeros_like(probe, dtype=dtype)).contiguous()
        dist.all_reduce(total)
        if total.any():
            totals[weight] = total
    return totals
