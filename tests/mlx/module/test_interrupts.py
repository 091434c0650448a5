"""Ctrl-C in a verb leaves a working model, and running the verb again finishes it."""

import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

import slicenn.mlx as snn
from slicenn.mlx import at
from tests.contract.backends import MLX
from tests.mlx.helpers import close, same_parameters, stepper

PACKAGE = str(Path(snn.__file__).parents[1])
IDS = mx.array([0, 3])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.vocab_size = 4
        self.table = nn.Embedding(4, 32)
        self.gains = [mx.ones(32)]
        self.mix, self.gate = nn.Linear(32, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 4)

    def __call__(self, ids):
        return self.head(self.gate(self.mix(self.table(ids) * self.gains[0])))


def prepared(grouped):
    model = MLX.seeded(Model())
    model.head = model.head.to_quantized(32).unfreeze(keys="bias")
    snn.split(model, "head", {"top": at[0]})
    snn.split(model, "gains.0", {"top": at[0]})
    snn.grow(model, "table", 1)
    snn.train_only(model, "top", "new")
    optimizer = snn.optimizer(model, {}, optim.Adam(0.1)) if grouped else optim.Adam(0.1)
    stepper(model, optimizer, lambda m: m(IDS).square().sum())()
    return model, optimizer


VERBS = {
    "merge": lambda m, o: snn.merge(m, optimizer=o, requantize=False),
    "merge and pack": lambda m, o: snn.merge(m, "head", requantize=True),
    "merge a region": lambda m, o: snn.merge(m, "new"),
    "split": lambda m, o: snn.split(m, "head", {"low": at[3]}, optimizer=o),
    "grow": lambda m, o: snn.grow(m, "table", 1, name="more", optimizer=o),
    "grow a layer": lambda m, o: snn.grow(m, "head", 1, optimizer=o),
    "choose": lambda m, o: snn.choose(m, "mix", "gate", share=0.25, optimizer=o),
    "unload": lambda m, o: snn.unload(m),
}


def run(call, interrupt_at=None):
    """The lines of slicenn that `call` ran, in order. It is interrupted at the given step."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            if len(lines) == interrupt_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return lines


def summary(model, optimizer):
    state = {key: array.tolist() for key, array in tree_flatten(optimizer.state)}
    return [type(m) for m in model.modules()], model.vocab_size, MLX.trainable(model), state


@pytest.mark.parametrize(
    ("name", "grouped"), [*((name, True) for name in VERBS), ("merge", False), ("grow", False)]
)
def test_an_interrupted_verb(name, grouped):
    verb = VERBS[name]
    before = prepared(grouped)[0](IDS)
    verb(*prepared(grouped))  # fills the caches, so that every later call runs the same lines
    finished = prepared(grouped)
    lines = run(lambda: verb(*finished))
    after = finished[0](IDS)
    for step in range(len(lines) - 1, 0, -(len(lines) // 30)):
        model, optimizer = prepared(grouped)
        with pytest.raises(KeyboardInterrupt):
            run(lambda: verb(model, optimizer), step)  # noqa: B023
        output = model(IDS)
        close(output, after if mx.array_equal(output, after) else before, 1e-4)
        if list(snn.leaves(model)) != list(snn.leaves(finished[0])):
            verb(model, optimizer)
        same_parameters(model, finished[0])
        assert summary(model, optimizer) == summary(*finished)
