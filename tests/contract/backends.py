"""A thin adapter for each framework, so that one test runs on both. Values cross it as NumPy."""

import functools

import bitsandbytes as bnb
import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import torch
from mlx.utils import tree_flatten

import slicenn.mlx
import slicenn.torch
from slicenn._core.region import Resolved
from slicenn.mlx._module.weights import ModelIndex as MlxIndex
from slicenn.torch._module.weights import ModelIndex as TorchIndex


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Backend:
    def seeded(self, model, seed=0):
        """`model`, with values that depend only on the seed and on its parameters' paths."""
        shapes = sorted((path, tuple(a.shape)) for path, a in self.snn.leaves(model).items())
        for number, (path, shape) in enumerate(shapes):
            self.set(model, path, normal(*shape, seed=[seed, number]) / 2)
        return model

    def chain(self, **layers):
        """A model that applies its layers in turn, with a tanh after each."""

        def forward(model, x):
            for name in layers:
                x = self.tanh(getattr(model, name)(x))
            return x

        return self.model(forward, **layers)

    def mlp(self, seed=0):
        linear = self.nn.Linear
        return self.seeded(self.chain(a=linear(4, 6), b=linear(6, 6), c=linear(6, 3)), seed)

    def bare(self, values):
        """A module with the one parameter `table`."""
        return self.model(lambda model: model.table * 1, table=self.parameter(values))

    def read(self, model, path):
        return self.numpy(functools.reduce(getattr, path.split("."), model))

    def values(self, model):
        """Each leaf's values, with zeros for what an overlay's `rest` holds under its regions."""
        found = {address: self.numpy(a) for address, a in self.snn.leaves(model).items()}
        for weight in (w for w in self.index(model).weights if w.split and not w.packed):
            for hole in weight.partition.covering if weight.partition.stays_overlay else ():
                found[f"{weight.path}:rest"][weight.partition.elements[hole].key()] = 0
        return found

    def mask(self, model, path, name):
        """Where a region lies."""
        (split,) = (w.partition for w in self.index(model).weights if w.path == path)
        return Resolved(split.elements[name]).mask(split.shape)

    def everything(self, model):
        """All that a refusal must leave as it was."""
        values = {address: (v.shape, v.tobytes()) for address, v in self.values(model).items()}
        return values, self.trainable(model), [type(m) for m in model.modules()], repr(model)

    def train(self, model, optimizer, loss, steps=1):
        for _ in range(steps):
            self.step(model, optimizer, loss)


class Torch(Backend):
    snn, nn, index = slicenn.torch, torch.nn, TorchIndex
    float32, bfloat16, tanh = torch.float32, torch.bfloat16, staticmethod(torch.tanh)

    def seed(self, seed):
        torch.manual_seed(seed)

    def dtype(self, name):
        return getattr(torch, name)

    def array(self, values):
        return torch.tensor(np.array(values))

    def parameter(self, values):
        return torch.nn.Parameter(self.array(values))

    def numpy(self, array):
        array = array.detach().to("cpu", copy=True)
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy()

    def model(self, forward, **members):
        model = type("Model", (torch.nn.Module,), {"forward": forward})()
        for name, member in members.items():
            setattr(model, name, member)
        return model

    def set(self, model, address, values):
        with torch.no_grad():
            self.snn.leaves(model)[address].copy_(self.array(values))

    def cast(self, model, dtype):
        return model.to(dtype)

    def quantized(self, layer):
        """A 4-bit copy of a linear layer, and the floats that its weight stands for."""
        packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, quant_type="nf4")
        packed.load_state_dict(layer.state_dict())
        packed.support_avx512bf16_for_cpu = False
        weight = packed.to(layer.weight.device).weight
        return packed, self.numpy(bnb.functional.dequantize_4bit(weight, weight.quant_state))

    def tied_head(self, table, x):
        return torch.nn.functional.linear(x, table.weight)

    def trainable(self, model):
        return {address for address, p in self.snn.leaves(model).items() if p.requires_grad}

    def gradients(self, model, loss):
        model.zero_grad()
        loss(model).backward()
        leaves = self.snn.leaves(model).items()
        return {address: self.numpy(p.grad) for address, p in leaves if p.grad is not None}

    def gradient(self, function, x):
        x = self.array(x).requires_grad_()
        return self.numpy(torch.autograd.grad(function(x), x)[0])

    def reach(self, model, loss):
        return self.snn.reach(model, loss(model))

    def optimizer(self, model, kind, lr, groups=(), **options):
        listed = self.snn.param_groups(model, {key: {"lr": r} for key, r in dict(groups).items()})
        return getattr(torch.optim, kind)(listed, lr=lr, **options)

    def step(self, model, optimizer, loss):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    def state_size(self, optimizer):
        return sum(v.numel() for s in optimizer.state.values() for v in s.values() if v.dim())


class Mlx(Backend):
    snn, nn, index = slicenn.mlx, mlx.nn, MlxIndex
    float32, bfloat16, tanh = mx.float32, mx.bfloat16, staticmethod(mx.tanh)

    def seed(self, seed):
        mx.random.seed(seed)

    def dtype(self, name):
        return getattr(mx, name)

    def array(self, values):
        return mx.array(np.array(values))

    parameter = array

    def numpy(self, array):
        return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)

    def model(self, forward, **members):
        model = type("Model", (mlx.nn.Module,), {"__call__": forward})()
        for name, member in members.items():
            setattr(model, name, member)
        return model

    def set(self, model, address, values):
        self.snn.leaves(model)[address][:] = self.array(values)

    def cast(self, model, dtype):
        model.set_dtype(dtype)
        return model

    def quantized(self, layer):
        packed = layer.to_quantized(32, 4)
        return packed, self.numpy(mx.dequantize(packed.weight, packed.scales, packed.biases, 32, 4))

    def tied_head(self, table, x):
        return table.as_linear(x)

    def _addresses(self, model):
        """The address of each key of the flattened trainable parameters."""
        by_id = {id(array): address for address, array in self.snn.leaves(model).items()}
        return {key: by_id[id(a)] for key, a in tree_flatten(model.trainable_parameters())}

    def trainable(self, model):
        return set(self._addresses(model).values())

    def gradients(self, model, loss):
        addresses = self._addresses(model)
        _, grads = mlx.nn.value_and_grad(model, loss)(model)
        return {addresses[key]: self.numpy(grad) for key, grad in tree_flatten(grads)}

    def gradient(self, function, x):
        return self.numpy(mx.grad(function)(self.array(x)))

    def reach(self, model, loss):
        return self.snn.reach(model, loss)

    def optimizer(self, model, kind, lr, groups=(), **options):
        options |= {"bias_correction": True} if kind.startswith("Adam") else {}
        make = functools.partial(getattr(mlx.optimizers, kind), **options)
        return self.snn.optimizer(model, {k: make(r) for k, r in dict(groups).items()}, make(lr))

    def step(self, model, optimizer, loss):
        _, grads = mlx.nn.value_and_grad(model, loss)(model)
        optimizer.update(model, grads)
        mx.eval(model.state, optimizer.state)

    def state_size(self, optimizer):
        return sum(value.size for _, value in tree_flatten(optimizer.state) if value.ndim)


TORCH, MLX = Torch(), Mlx()


def fit(backend, x_shape=(5, 4)):
    """A loss of a model, on fixed data."""
    x = backend.array(normal(*x_shape, seed=99))
    return lambda model: ((model(x) - 0.3) ** 2).sum()


def assert_close(found, expected, tolerance=1e-5):
    if isinstance(expected, dict):
        assert set(found) == set(expected)
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], tolerance, tolerance, err_msg=key)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, tolerance, tolerance)


def assert_equal(found, expected):
    assert_close(found, expected, 0)
