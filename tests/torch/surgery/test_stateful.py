"""Random sequences of slicenn's verbs, against a reference that is plain NumPy."""

import contextlib
import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import slicenn.torch as snn
from slicenn import at
from tests import strategies

pytestmark = pytest.mark.on_cpu
RATE, MOMENTUM, DECAY = 0.05, 0.9, 0.1


def loss_of(lookup, product, rows):
    return product(lookup(torch.arange(12) % rows).tanh()).sin().mean()


class TiedTable(RuleBasedStateMachine):
    """A table tied to a head, under SGD with momentum and decay."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = self.stock((5, 4))
        self.optimizer = self.fresh_optimizer()
        self.values = self.model[0].weight.detach().numpy().copy()
        self.velocity = np.zeros((5, 4))
        self.owner = np.full((5, 4), "rest", dtype=object)
        snn.train_only(self.model, "0")  # so that its values are noted
        self.frozen, self.count, self.saved = set(), 0, None
        # Each element's first value, the growths in order, and whether `rest` may have changed.
        self.first, self.grown, self.changed = self.values.copy(), [], False
        self.reloaded = False  # after which it may have gone back, or changed unseen
        self.forgotten = set()  # the regions that have no first values

    @staticmethod
    def stock(shape):
        model = nn.Sequential(nn.Embedding(*shape), nn.Linear(*shape[::-1], bias=False)).double()
        model[1].weight = model[0].weight
        return model

    @initialize(frozen=st.booleans())
    def start(self, frozen):
        if frozen:
            snn.freeze(self.model, "0")
            self.frozen = {"rest"}

    def fresh_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), RATE, MOMENTUM, weight_decay=DECAY)

    def fresh_name(self):
        self.count += 1
        return f"r{self.count}"

    def names(self):
        return sorted(set(self.owner.flat))

    def current(self):
        return self.model[1].weight.detach().numpy().copy()

    def regions(self):
        return [name for name in self.names() if name != "rest"]

    def under(self, names):
        return np.isin(self.owner, list(names))

    def add(self, name, mask):
        self.owner[mask], self.first[mask] = name, self.values[mask]
        if "rest" not in self.names():
            self.forgotten |= set(self.names())

    @rule(data=st.data(), path=st.sampled_from(["0", "1.weight"]), overlay=st.booleans())
    def split(self, data, path, overlay):
        region, mask = data.draw(strategies.regions(self.values.shape))
        free = self.owner == "rest"
        if (mask & free).any():
            name, region = self.fresh_name(), region if free[mask].all() else region & at[free]
            snn.split(self.model, path, {name: region}, overlay=overlay, optimizer=self.optimizer)
            self.frozen |= {name} if "rest" in self.frozen else set()
            self.add(name, mask & free)

    @precondition(lambda self: "rest" in self.names())
    @rule()
    def choose(self):
        name, free = self.fresh_name(), self.owner == "rest"
        options = {"unit": "elements", "by": "magnitude", "optimizer": self.optimizer}
        snn.choose(self.model, "0", share=1e-9, name=name, **options)
        best = np.where(free, abs(self.current()), -1).argmax()
        self.add(name, np.arange(free.size).reshape(free.shape) == best)

    @rule(axis=st.integers(0, 1), count=st.integers(1, 2))
    def grow(self, axis, count):
        name, shape = self.fresh_name(), list(self.values.shape)
        shape[axis] = count
        init = torch.randn(shape, dtype=torch.float64)
        snn.grow(self.model, "0", count, name=name, axis=axis, init=init, optimizer=self.optimizer)
        self.values = np.concatenate([self.values, init], axis)
        self.first, self.grown = (
            np.concatenate([self.first, init], axis),
            [*self.grown, (name, axis, count)],
        )
        self.forgotten |= set() if "rest" in self.names() else {name}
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
        self.changed |= bool((self.current() != before)[self.owner == "rest"].any())
        assert self.current()[~trains].tobytes() == before[~trains].tobytes()

    @rule()
    def merge(self):
        before = self.current()
        snn.merge(self.model, optimizer=self.optimizer)
        self.frozen = set() if set(self.names()) - self.frozen else {"rest"}
        self.changed |= self.differs(self.regions())
        self.owner[:], self.grown = "rest", []
        assert self.current().tobytes() == before.tobytes()

    def differs(self, names):
        """Whether these regions would leave `rest` other than the base's."""
        unknown = self.forgotten | {name for name, _, _ in self.grown}
        moved = ~np.isclose(self.values, self.first, rtol=0, atol=1e-12)
        return not unknown.isdisjoint(names) or bool(moved[self.under(names)].any())

    def carved(self):
        return [name for name in self.regions() if name not in [g[0] for g in self.grown]]

    @precondition(lambda self: self.carved() and "rest" in self.names())
    @rule(data=st.data())
    def merge_one(self, data):
        name = data.draw(st.sampled_from(self.carved()))
        snn.merge(self.model, name, optimizer=self.optimizer)
        self.changed |= self.differs([name])
        if "rest" in self.frozen:
            self.velocity[self.under([name])] = 0
        self.owner[self.under([name])] = "rest"

    def can_undo(self, name):
        return not self.changed and name not in self.forgotten

    @precondition(lambda self: self.regions() and not self.reloaded)
    @rule(data=st.data())
    def disable(self, data):
        name = data.draw(st.sampled_from(self.regions()))
        expected = np.where(self.under([name]), self.first, self.values)
        with self.refused_unless(self.can_undo(name)), snn.disabled(self.model, name):
            np.testing.assert_allclose(
                self.model[1](torch.eye(expected.shape[1]).double()).detach().T,
                expected,
                atol=1e-10,
            )
            np.testing.assert_allclose(self.current(), expected, atol=1e-10)

    @precondition(lambda self: self.regions() and not self.reloaded)
    @rule(data=st.data())
    def unload(self, data):
        name = data.draw(st.sampled_from(self.carved() + [g[0] for g in self.grown[-1:]]))
        with self.refused_unless(self.can_undo(name)):
            snn.unload(self.model, name)
        if not self.can_undo(name):
            return
        if name in self.carved():
            self.values[self.under([name])] = self.first[self.under([name])]
            self.owner[self.under([name])] = "rest"
        else:
            _, axis, count = self.grown.pop()
            for key in ("values", "first", "owner"):
                setattr(self, key, np.delete(getattr(self, key), np.s_[-count:], axis))
        self.optimizer, self.velocity = self.fresh_optimizer(), np.zeros(self.values.shape)

    @staticmethod
    def refused_unless(allowed):
        return contextlib.nullcontext() if allowed else pytest.raises(snn.SliceError)

    @precondition(lambda self: self.regions() and not self.reloaded)
    @rule()
    def the_base_and_a_file_give_the_model(self):
        if sum(g[2] for g in self.grown) == sum(self.values.shape) - 9:
            torch.manual_seed(0)
            base, file = self.stock((5, 4)), io.BytesIO()
            snn.save_regions(self.model, file)
            snn.load_regions(base, io.BytesIO(file.getvalue()))
            np.testing.assert_array_equal(base[1].weight.detach(), self.current())

    @rule()
    def save(self):
        stock = self.stock(self.values.shape)
        stock.load_state_dict(self.model.state_dict())
        self.saved = (copy.deepcopy(stock.state_dict()), self.values.copy())

    @precondition(lambda self: self.saved and self.saved[1].shape == self.values.shape)
    @rule()
    def load(self):
        before = self.current()
        self.model.load_state_dict(self.saved[0])
        self.reloaded |= bool((self.current() != before)[self.owner == "rest"].any())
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
TestTiedTable.settings = settings(max_examples=120, stateful_step_count=25)
