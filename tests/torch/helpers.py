"""Comparing a split module with its stock twin."""

import copy

import torch
from torch.testing import assert_close

import slicenn.torch as snn


def twins(stock, path, regions, **options):
    """A split copy of `stock`."""
    model = copy.deepcopy(stock)
    snn.split(model, path, regions, **options)
    return model


def bf16_autocast():
    return torch.autocast(torch.get_default_device().type, torch.bfloat16)


def grad_of(parameter):
    grad = parameter.grad
    return torch.zeros(parameter.shape, dtype=parameter.dtype) if grad is None else grad.to_dense()


def backward(module, *inputs):
    """The output and the inputs' gradients, under a fixed random cotangent."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = module(*inputs)
    y = y if isinstance(y, torch.Tensor) else y[0]
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    if y.requires_grad:
        y.backward(cotangent.to(y))
    return y.detach(), [x.grad for x in inputs]


def assert_same_function(model, stock, *inputs, run=None, **tolerances):
    """Outputs, input gradients and every weight's gradient agree. `run` stands in for `model`."""
    model.zero_grad()
    stock.zero_grad()
    assert_close(
        backward(model if run is None else run, *inputs), backward(stock, *inputs), **tolerances
    )
    for name, parameter in stock.named_parameters():
        assert_close(grad_of(model.get_parameter(name)).clone(), grad_of(parameter), **tolerances)


def state(model):
    """Everything that a refused call must leave alone."""
    return (
        [type(module) for module in model.modules()],
        [(name, id(p), p.requires_grad, p.tolist()) for name, p in model.named_parameters()],
        repr(model),
    )
