"""The models of release 0.2's samples, each built alike in torch and MLX.

The samples were made from these definitions, so what they build must not change.
"""

import re

import bitsandbytes as bnb
import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import torch
from mlx.utils import tree_flatten, tree_unflatten

import slicenn.mlx
import slicenn.torch
from slicenn import at

IDS = np.arange(24).reshape(2, 12) % 10
RATE = 0.01
QUANTIZATION_KEY = re.compile(r"absmax|quant_map|quant_state")


def base_values(path, shape):
    """Values that depend on a parameter's path and shape alone, and on no random generator."""
    angles = np.arange(np.prod(shape)) ** 2 * 0.37 + sum(path.encode())
    return (np.round(np.sin(angles) * 96) / 256).reshape(shape).astype(np.float32)


class Torch:
    name, snn, prefix = "torch", slicenn.torch, ""
    float32, bfloat16 = torch.float32, torch.bfloat16

    def stock(self, kind):
        nn, width = torch.nn, 32 if kind == "quantized" else 8
        layers = [nn.Embedding(10, width), *(nn.Linear(width, width) for _ in range(3))]
        model = nn.Sequential(*layers, nn.Linear(width, 10))
        for path, parameter in model.named_parameters():
            parameter.data = torch.tensor(base_values(path, parameter.shape))
        if kind == "wide":
            model.bfloat16()[4].weight = model[0].weight
        if kind == "quantized":
            for index in (1, 2, 3):
                packed = bnb.nn.Linear4bit(width, width, quant_type="nf4")
                packed.load_state_dict(model[index].state_dict())
                packed.support_avx512bf16_for_cpu = False  # it would repack the weight
                model[index] = packed.to("cpu")
        return model

    def layers(self, model):
        return list(model)

    def optimizer(self, model):
        groups = self.snn.param_groups(model, {"first": {"lr": 2 * RATE}})
        return torch.optim.AdamW(groups, lr=RATE)

    def step(self, model, optimizer):
        optimizer.zero_grad()
        (self.output(model) - 1).square().mean().backward()
        optimizer.step()

    def output(self, model):
        return model(torch.tensor(IDS)).float()

    def numpy(self, tensor):
        tensor = tensor.detach().clone()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def trainable(self, model):
        return {a: self.numpy(p) for a, p in self.snn.leaves(model).items() if p.requires_grad}

    def state(self, model):
        return {key: self.numpy(value) for key, value in model.state_dict().items()}

    def save_checkpoints(self, model, optimizer, folder):
        for format in ("regions", "dense"):
            self.snn.set_state_dict_format(model, format)
            torch.save(model.state_dict(), folder / f"{format}.pt")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    def load_checkpoint(self, model, optimizer, folder, format):
        # A stock Linear4bit also saves the keys of its quantization state, and will not load them.
        state = torch.load(folder / f"{format}.pt")
        model.load_state_dict({k: v for k, v in state.items() if not QUANTIZATION_KEY.search(k)})
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))


class Mlx:
    name, snn, prefix = "mlx", slicenn.mlx, "layers."
    float32, bfloat16 = mx.float32, mx.bfloat16

    def stock(self, kind):
        nn, width = mlx.nn, 32 if kind == "quantized" else 8
        layers = [nn.Embedding(10, width), *(nn.Linear(width, width) for _ in range(3))]
        model = nn.Sequential(*layers, nn.Linear(width, 10))
        parameters = tree_flatten(model.parameters())
        model.load_weights([(path, mx.array(base_values(path, a.shape))) for path, a in parameters])
        if kind == "wide":
            model.set_dtype(mx.bfloat16)
            model.layers[3] = model.layers[1]  # MLX's only tie is a module that is used twice
        if kind == "quantized":
            model.layers[:4] = [layer.to_quantized(32, 4) for layer in model.layers[:4]]
        return model

    def layers(self, model):
        return model.layers

    def optimizer(self, model):
        adam = mlx.optimizers.Adam
        return self.snn.optimizer(model, {"first": adam(2 * RATE)}, default=adam(RATE))

    def step(self, model, optimizer):
        _, grads = mlx.nn.value_and_grad(model, lambda: ((self.output(model) - 1) ** 2).mean())()
        optimizer.update(model, grads)
        mx.eval(model.state, optimizer.state)

    def output(self, model):
        return model(mx.array(IDS)).astype(mx.float32)

    def numpy(self, array):
        return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)

    def trainable(self, model):
        training = {id(array) for _, array in tree_flatten(model.trainable_parameters())}
        return {a: self.numpy(x) for a, x in self.snn.leaves(model).items() if id(x) in training}

    def state(self, model):
        return {key: self.numpy(value) for key, value in tree_flatten(model.parameters())}

    def save_checkpoints(self, model, optimizer, folder):
        model.save_weights(str(folder / "dense.safetensors"))
        for name, tree in (("regions", model.parameters()), ("optimizer", optimizer.state)):
            mx.save_safetensors(folder / f"{name}.safetensors", dict(tree_flatten(tree)))

    def load_checkpoint(self, model, optimizer, folder, format):
        model.load_weights(str(folder / f"{format}.safetensors"))
        optimizer.state = tree_unflatten(mx.load(folder / "optimizer.safetensors"))


def chosen(backend, model, paths):
    """An overlay in each unit that `choose` offers, and one that has two regions."""
    snn = backend.snn
    for path, unit in zip(paths[1:4], ("inputs", "outputs", "elements"), strict=True):
        snn.choose(model, path, share=1 / 4, unit=unit, by="random", seed=0)
    snn.split(model, paths[0], {"first": at[[7, 2]], "corner": at[:2, :3]}, overlay=True)
    snn.train_only(model, "first", "corner", "chosen")


def plain(backend, model, paths):
    """Plain splits by scattered rows, a mask, a block and columns."""
    snn = backend.snn
    regions = [at[[7, 2]], np.eye(8, dtype=bool), at[2:5, 1:4], at[:, :3]]
    for path, region in zip(paths, regions, strict=False):
        snn.split(model, path, {"first": region})
    snn.train_only(model, "first")


def wide(backend, model, paths):
    """A bfloat16 model with a tie and a grown table. Most of its regions are float32."""
    snn = backend.snn
    snn.split(model, paths[0], {"first": at[[7, 2]]}, dtype=backend.float32)
    snn.grow(model, paths[0], 2, init=0.25, dtype=backend.float32)
    snn.split(model, paths[1], {"columns": at[:, [5, 0]]}, overlay=True, dtype=backend.float32)
    snn.split(model, paths[2], {"narrow": at[[6, 3]]}, overlay=True, dtype=backend.bfloat16)
    snn.train_only(model, "first", "new", "columns", "narrow")


def quantized(backend, model, paths):
    """Regions over 4-bit linear layers. In MLX the table is quantized too, and the last is cut."""
    snn = backend.snn
    snn.split(model, paths[0], {"first": at[[7, 2]]}, overlay=True)
    snn.grow(model, paths[0], 1, init=0.25)
    for path, unit in zip(paths[1:3], ("inputs", "outputs"), strict=True):
        snn.choose(model, path, share=1 / 16, unit=unit, by="random", seed=0)
    snn.split(model, paths[3], {"rows": at[[5, 1]]})
    snn.train_only(model, "first", "new", "chosen", "rows")


def whole(backend, model, paths):
    """Training outside the regions: a whole parameter, and `rest` under both kinds of split."""
    snn = backend.snn
    snn.split(model, f"{paths[1]}.weight", {"first": at[:, [5, 0]]}, overlay=True)
    snn.split(model, f"{paths[2]}.weight", {"first": np.eye(8, dtype=bool)})
    snn.train_only(model, "first", "rest", f"{paths[4]}.bias")


BACKENDS = {backend.name: backend for backend in (Torch(), Mlx())}
KINDS = {prepare.__name__: prepare for prepare in (chosen, plain, wide, quantized, whole)}


def prepared(backend, kind):
    """A model of that kind and its optimizer, before any step."""
    model = backend.stock(kind)
    KINDS[kind](backend, model, [f"{backend.prefix}{index}" for index in range(5)])
    return model, backend.optimizer(model)
