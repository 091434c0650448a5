"""A small tied model, and the ways to spread it over two ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import slicenn.torch as snn
from slicenn import at

# Only the first half, which rank 0 gets, holds the new token 10.
BATCH = torch.tensor([[10, 3, 7, 10, 1] * 2, [2, 4, 5, 0, 9] * 2])


class Net(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.hidden(self.embed(ids)).tanh())


def base(dtype=torch.float32, tied=True):
    torch.manual_seed(0)
    return Net(tied).to(dtype)


def sliced(dtype=torch.float32, tied=True):
    """One new row, which is fewer than the ranks, and a block of the hidden layer, in fp32."""
    model = base(dtype, tied)
    for path in ["embed"] if tied else ["embed", "head"]:
        snn.grow(model, path, 1, dtype=torch.float32)
    snn.split(model, "hidden", {"block": at[1:3, :2]}, dtype=torch.float32)
    snn.train_only(model, "new", "block")
    return model


def overlaid(kind, dtype=torch.float32):
    """Overlays in both weights: a block and rows by `split`, or else units by `choose`."""
    model = base(dtype)
    if kind == "split":
        for path, region in (("embed", at[[7, 3]]), ("hidden", at[1:3, :2])):
            snn.split(model, path, {"chosen": region}, dtype=torch.float32, overlay=True)
    else:
        snn.choose(model, "embed", "hidden", share=0.3, unit=kind)
    snn.grow(model, "embed", 1, dtype=torch.float32)
    snn.train_only(model, "new", "chosen")
    return model


OVERLAYS = ["split", "inputs", "outputs", "elements"]


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp(model):
    fully_shard(model.hidden, mesh=mesh())
    return fully_shard(model, mesh=mesh())


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fsdp}


def train(model, steps=3, optimizer=None, alone=False):
    """On this rank's share of the batch, or `alone` on each share in turn."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5, 0.9, weight_decay=0.1)
    shares = BATCH.split(1) if alone else [BATCH[dist.get_rank()]]
    for _ in range(steps):
        optimizer.zero_grad()
        for ids in shares:
            logits = model(ids.flatten()).float()
            (nn.functional.cross_entropy(logits, ids.flatten().roll(1)) / len(shares)).backward()
        optimizer.step()
    return model


def values(model, *selectors):
    """The leaves in full, on every rank."""
    found = snn.leaves(model, *selectors).items()
    return {
        a: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for a, p in found
    }
