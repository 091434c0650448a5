"""Random sequences of slicenn's verbs, against a reference that is plain NumPy."""

import copy
import pickle

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn

import slicenn.torch as snn
from slicenn import at
from tests import strategies

RATE, MOMENTUM, DECAY = 0.05, 0.9, 0.1


def loss_of(lookup, product, rows):
    return product(lookup(torch.arange(12) % rows).tanh()).sin().mean()


class TiedTable(RuleBasedStateMachine):
    """A table tied to a head, under SGD with momentum and decay."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = self.stock((5, 4))
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), RATE, MOMENTUM, weight_decay=DECAY
        )
        self.values = self.model[0].weight.detach().numpy().copy()
        self.velocity = np.zeros((5, 4))
        self.owner = np.full((5, 4), "rest", dtype=object)
        self.frozen, self.count, self.saved = set(), 0, None

    @staticmethod
    def stock(shape):
        model = nn.Sequential(nn.Embedding(*shape), nn.Linear(*shape[::-1], bias=False)).double()
        model[1].weight = model[0].weight
        return model

    def fresh_name(self):
        self.count += 1
        return f"r{self.count}"

    def names(self):
        return sorted(set(self.owner.flat))

    def current(self):
        return self.model[1].weight.detach().numpy().copy()

    @rule(data=st.data(), path=st.sampled_from(["0", "1.weight"]))
    def split(self, data, path):
        region, mask = data.draw(strategies.regions(self.values.shape))
        free = self.owner == "rest"
        if (mask & free).any():
            name, region = self.fresh_name(), region if free[mask].all() else region & at[free]
            snn.split(self.model, path, {name: region}, optimizer=self.optimizer)
            self.owner[mask & free] = name
            self.frozen |= {name} if "rest" in self.frozen else set()

    @rule(axis=st.integers(0, 1), count=st.integers(1, 2))
    def grow(self, axis, count):
        name, shape = self.fresh_name(), list(self.values.shape)
        shape[axis] = count
        init = torch.randn(shape, dtype=torch.float64)
        snn.grow(self.model, "0", count, name=name, axis=axis, init=init, optimizer=self.optimizer)
        self.values = np.concatenate([self.values, init], axis)
        self.velocity = np.concatenate([self.velocity, np.zeros(shape)], axis)
        self.owner = np.concatenate([self.owner, np.full(shape, name, dtype=object)], axis)

    @rule(data=st.data())
    def toggle(self, data):
        name = data.draw(st.sampled_from(self.names()))
        verb = snn.unfreeze if name in self.frozen else snn.freeze
        verb(self.model, "0" if self.names() == ["rest"] else name)
        self.frozen ^= {name}

    @precondition(lambda self: set(self.names()) - self.frozen)
    @rule(set_to_none=st.booleans())
    def step(self, set_to_none):
        before, rows = self.current(), len(self.values)
        self.optimizer.zero_grad(set_to_none)
        loss_of(*self.model, rows).backward()
        self.optimizer.step()

        weight = torch.tensor(self.values, requires_grad=True)
        loss_of(lambda ids: weight[ids], lambda x: x @ weight.T, rows).backward()
        trains = ~np.isin(self.owner, list(self.frozen))
        velocity = MOMENTUM * self.velocity + weight.grad.numpy() + DECAY * self.values
        self.velocity = np.where(trains, velocity, self.velocity)
        self.values = np.where(trains, self.values - RATE * velocity, self.values)
        assert self.current()[~trains].tobytes() == before[~trains].tobytes()

    @rule()
    def merge(self):
        before = self.current()
        snn.merge(self.model, optimizer=self.optimizer)
        self.frozen = set() if set(self.names()) - self.frozen else {"rest"}
        self.owner[:] = "rest"
        assert self.current().tobytes() == before.tobytes()

    @rule()
    def save(self):
        stock = self.stock(self.values.shape)
        stock.load_state_dict(self.model.state_dict())
        self.saved = (copy.deepcopy(stock.state_dict()), self.values.copy())

    @precondition(lambda self: self.saved and self.saved[1].shape == self.values.shape)
    @rule()
    def load(self):
        self.model.load_state_dict(self.saved[0])
        self.values = self.saved[1].copy()

    @rule()
    def pickle_and_resume(self):
        self.model, self.optimizer = pickle.loads(pickle.dumps((self.model, self.optimizer)))

    @invariant()
    def values_and_flags_agree(self):
        np.testing.assert_allclose(self.current(), self.values, atol=1e-10)
        flags = {
            a.partition(":")[2] or "rest": p.requires_grad
            for a, p in snn.leaves(self.model).items()
        }
        assert flags == {name: name not in self.frozen for name in self.names()}


TestTiedTable = TiedTable.TestCase
TestTiedTable.settings = settings(max_examples=60, stateful_step_count=25)
