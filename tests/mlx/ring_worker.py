"""One rank of the run in test_distributed.py."""

import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

import slicenn.mlx as snn

IDS = mx.array([[8, 1, 9], [0, 2, 3]])  # the second rank sees no new token


def train(ids, average):
    mx.random.seed(0)
    model = nn.Module()
    model.table, model.mix = nn.Embedding(8, 4), nn.Linear(4, 4)
    snn.grow(model, "table", 2, init=nn.init.normal())
    snn.split(model, "mix", {"row": snn.at[1]})
    snn.train_only(model, "new")
    optimizer = snn.optimizer(model, {"new": optim.Adam(0.05)}, optim.SGD(0.1, momentum=0.9))

    def loss():
        logits = model.table.as_linear(model.mix(model.table(ids[:, :-1])))
        return nn.losses.cross_entropy(logits, ids[:, 1:], reduction="mean")

    for step in range(4):
        if step == 2:
            snn.unfreeze(model, "row")
        optimizer.update(model, average(nn.value_and_grad(model, loss)()[1]))
        mx.eval(model.state, optimizer.state)
    return snn.leaves(model)


if __name__ == "__main__":
    world = mx.distributed.init(strict=True, backend="ring")
    assert world.size() == 2
    share = IDS[world.rank()][None]
    mx.save_safetensors(sys.argv[1], train(share, lambda g: nn.average_gradients(g, world)))
