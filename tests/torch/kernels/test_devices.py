"""What would be wrong or slow on a GPU, seen on the `meta` device."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import slicenn.torch as snn
from slicenn import at

SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim"}
NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "scalar_tensor")
PRODUCTS = {"mm", "addmm", "addmm_", "addmv_", "baddbmm_", "bmm"}


@functools.cache
def declarations():
    file = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {f["func"].partition("(")[0]: f for f in yaml.load(file.read_text(), yaml.CSafeLoader)}


def has_kernel(name, backend):
    entry = declarations()[name]
    keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if backend in keys or any(key.startswith("CompositeExplicit") for key in keys):
        return True
    if "structured_delegate" in entry:
        return has_kernel(entry["structured_delegate"], backend)
    # Those with inner loops get their kernels from a generator.
    return not keys or "CompositeImplicitAutograd" in keys or "ufunc_inner_loop" in entry


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults, self.launches = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        written = kwargs.get("out", args[0] if name.endswith("_") else None)
        full_name = func.__name__.removesuffix(".default")
        found = {
            "a sync": name in SYNCS or str(kwargs.get("device")) == "cpu",
            "a CPU operand": any(t.is_cpu and t.dim() for t in tensors),
            "a strided output": name in PRODUCTS
            and written is not None
            and not written.is_contiguous(),
            "no kernel": not all(has_kernel(full_name, backend) for backend in ("CUDA", "MPS")),
        }
        self.faults |= {f"{fault}: {name}" for fault, seen in found.items() if seen}
        if not func.is_view and name not in NO_LAUNCH:
            self.launches.append(name)
        return 0 if name in SYNCS else func(*args, **kwargs)


def test_the_watch_sees_each_fault():
    x = torch.ones(4, 4, device="meta")
    index = torch.ones(2, dtype=torch.long, device="cpu")
    with Watch() as watch:
        x.sum().item()
        x[index]
        torch.mm(x, x[:, :2], out=x[:, :2])
        torch.linalg.eig(x)
    faults = {fault.partition(":")[0] for fault in watch.faults}
    assert faults == {"a sync", "a CPU operand", "a strided output", "no kernel"}


SOME = [40, 3, 17, 29]
REGIONS = {
    "rows": {"a": at[-3:]},
    "scattered rows": {"a": at[SOME]},
    "columns": {"a": at[:, :4]},
    "scattered columns": {"a": at[:, SOME]},
    "block": {"a": at[SOME] & at[:, 8:16]},
    "mask": {"a": np.eye(1024, dtype=bool)},
    "31 heads": {f"h{i}": at[32 * i : 32 * i + 32] for i in range(31)},
}
LAYERS = {
    "linear": (lambda: nn.Linear(1024, 1024, bias=False), lambda: torch.ones(16, 1024)),
    "lookup": (lambda: nn.Embedding(1024, 1024), lambda: torch.ones(16, dtype=torch.long)),
    "convolution": (lambda: nn.Conv1d(1024, 1024, 1, bias=False), lambda: torch.ones(2, 1024, 4)),
}
# The most launches for a forward pass, and for a forward and backward pass: split, then overlaid.
# A stock layer has 1, and 2 or 3. A LoRA layer has 5 and 12.
BUDGETS = {
    ("linear", "rows"): [(4, 7), (3, 7)],
    ("linear", "scattered rows"): [(5, 9), (3, 8)],
    ("linear", "columns"): [(2, 8), (4, 8)],
    ("linear", "scattered columns"): [(3, 10), (4, 8)],
    ("linear", "block"): [(5, 12), (5, 11)],
    ("linear", "mask"): [(4, 7), (4, 7)],
    ("linear", "31 heads"): [(5, 9), (4, 8)],
    ("lookup", "rows"): [(6, 8), (6, 8)],
    ("lookup", "scattered rows"): [(6, 8), (6, 8)],
    ("lookup", "scattered columns"): [(3, 5), (5, 7)],
    ("lookup", "31 heads"): [(7, 9), (7, 9)],
    ("convolution", "scattered rows"): [(3, 8), (3, 8)],
    ("convolution", "scattered columns"): [(5, 12), (6, 12)],
    ("convolution", "31 heads"): [(4, 9), (4, 9)],
}


@pytest.mark.parametrize("overlay", [False, True], ids=["plain", "overlay"])
@pytest.mark.parametrize(("kind", "regions"), BUDGETS)
def test_a_fast_path_suits_a_gpu(kind, regions, overlay):
    with torch.device("meta"):
        layer, x = (make() for make in LAYERS[kind])
    x.requires_grad_(x.is_floating_point())
    snn.split(layer, "", REGIONS[regions], overlay=overlay)
    snn.train_only(layer, *REGIONS[regions])
    y = layer(x)  # the first pass may copy indices to the device
    with Watch() as forward, torch.no_grad():
        layer(x)
    with Watch() as both:
        torch.autograd.grad(layer(x), [t for t in (x, *layer.parameters()) if t.requires_grad], y)
    assert not forward.faults | both.faults
    most_forward, most_both = BUDGETS[kind, regions][overlay]
    assert len(forward.launches) <= most_forward, forward.launches
    assert len(both.launches) <= most_both, both.launches
