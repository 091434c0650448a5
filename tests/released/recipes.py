"""What a release's fixtures hold. To store them, run this with that release installed:

python -m tests.released.recipes tests/data/release1
"""

import functools
import pickle
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import torch
from mlx.utils import tree_flatten

import slicenn.hf
import slicenn.mlx
import slicenn.torch
from slicenn import at, pattern

IDS = np.arange(24).reshape(2, 12) % 12
DIAGONAL = np.eye(32, dtype=bool)
SHAPE = (12, 4)


def regions():
    heads = pattern("(head d) d_in", head=3)
    return {
        "indexed": at[[5, 1], ...],
        "masked": at[np.eye(*SHAPE, dtype=bool)],
        "combined": (at[:2] | at[-1]) & ~at[:, 0],
        "picked": heads.at(head=[0, 2]),
    }


def torch_model(split=True):
    """A tied and grown table with a wide region, a drop-in layer with a mask, and columns."""
    snn, nn = slicenn.torch, torch.nn
    torch.manual_seed(0)
    masked = snn.SlicedLinear(32, 32, regions={"diagonal": DIAGONAL} if split else None)
    rows = 10 if split else 12
    layers = [nn.Embedding(rows, 32), masked, nn.Linear(32, 32), nn.Linear(32, rows)]
    model = nn.Sequential(*layers).bfloat16()
    model[3].weight = model[0].weight
    if split:
        snn.split(model, "0", {"old": at[[7, 2]]})
        snn.grow(model, "0", 2, dtype=torch.float32)
        snn.split(model, "2", {"left": at[:, :5]})
        snn.train_only(model, "old", "new", "diagonal", "left")
    return model


def torch_optimizer(model):
    return torch.optim.AdamW(slicenn.torch.param_groups(model, {"new": {"lr": 0.1}}), lr=0.01)


def torch_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.tensor(IDS)).float().sin().mean().backward()
    optimizer.step()


def mlx_model():
    """The same kinds of region, with a layer that is used twice and a quantized one."""
    snn, nn = slicenn.mlx, mlx.nn
    mx.random.seed(0)
    shared = snn.SlicedLinear(32, 32, regions={"diagonal": DIAGONAL})
    model = nn.Sequential(
        nn.Embedding(10, 32), shared, shared, nn.QuantizedLinear(32, 8, False, 32)
    )
    model.layers[0].set_dtype(mx.bfloat16)
    snn.split(model, "layers.0", {"old": at[[7, 2]]})
    snn.grow(model, "layers.0", 2, dtype=mx.float32)
    snn.split(model, "layers.3", {"rows": at[[5, 1]]})
    snn.grow(model, "layers.3", 1)
    snn.train_only(model, "old", "new", "diagonal", "rows")
    return model


def mlx_optimizer(model):
    adam = mlx.optimizers.Adam
    return slicenn.mlx.optimizer(model, {"new": adam(0.1)}, default=adam(0.01))


def mlx_step(model, optimizer):
    _, grads = mlx.nn.value_and_grad(model, lambda: mx.sin(model(mx.array(IDS))).mean())()
    optimizer.update(model, grads)
    mx.eval(model.state, optimizer.state)


def values(model):
    """Each leaf as float32, which holds bfloat16 exactly; packed rows as they are."""
    if isinstance(model, torch.nn.Module):
        return {a: p.detach().float().numpy().copy() for a, p in slicenn.leaves(model).items()}
    return {
        address: np.array(leaf.astype(mx.float32) if leaf.dtype == mx.bfloat16 else leaf)
        for address, leaf in slicenn.mlx.leaves(model).items()
    }


def callables():
    """Functions and classes, which a pickle names by their modules."""
    packages = (slicenn.torch, slicenn.hf, slicenn.mlx, slicenn.mlx.lm)
    return {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in packages
        for name in package.__all__
        if callable(getattr(package, name))
    }


def store(folder):
    def dump(name, value):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    def dump_run(name, model, optimizer, step):
        dump(name, (model, optimizer))
        np.savez(folder / f"{name}_saved.npz", **values(model))
        step(model, optimizer)
        np.savez(folder / f"{name}_next.npz", **values(model))

    model = torch_model()
    optimizer = torch_optimizer(model)
    torch_step(model, optimizer)
    summary = slicenn.summary(model, optimizer)
    dump("reports", {"summary": summary, "text": str(summary)})
    dump("regions", {"regions": regions(), "pattern": pattern("(head d) d_in", head=3)})
    dump(
        "callables", callables() | {"partial": functools.partial(slicenn.stop_gradient, where=[0])}
    )
    dump("valve", slicenn.gate(torch.ones(2))[1])
    for format in ("regions", "dense"):
        slicenn.set_state_dict_format(model, format)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / f"torch_{format}.pt")
    dump_run("torch", model, optimizer, torch_step)

    model = mlx_model()
    optimizer = mlx_optimizer(model)
    mlx_step(model, optimizer)
    model.save_weights(str(folder / "mlx_dense.safetensors"))
    for name, tree in (("regions", model.parameters()), ("optimizer", optimizer.state)):
        mx.save_safetensors(folder / f"mlx_{name}.safetensors", dict(tree_flatten(tree)))
    dump_run("mlx", model, optimizer, mlx_step)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
