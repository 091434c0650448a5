"""Whatever is done to a model, its file turns a fresh base into a model with the same outputs."""

import contextlib

import numpy as np
import pytest

from slicenn import SliceError, at
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, normal

LAYERS = ["a", "b", "c"]


def base(b):
    norm = b.nn.BatchNorm1d(6) if b is TORCH else b.nn.BatchNorm(6)
    linear = b.nn.Linear
    return b.seeded(b.chain(a=linear(4, 6), norm=norm, b=linear(6, 6), c=linear(6, 3)))


def inputs(b, dtype):
    x = b.array(normal(8, 4))
    return x.to(dtype) if b is TORCH else x.astype(dtype)


class History:
    """Does random things to a model. What slicenn refuses, such as an overlap, is skipped."""

    def __init__(self, b, seed, file):
        self.b, self.snn, self.file, self.rng = b, b.snn, file, np.random.default_rng(seed)
        self.dtype, self.rounded = b.float32, False
        self.model, self.names, self.done = base(b), [], []
        self.snn.unfreeze(self.model, "*")

    def run(self, length):
        actions = "split split choose grow train train train flags by_hand cast merge merge"
        for _ in range(length):
            action = self.pick([*actions.split(), "write", "unload", "disable", "reload"])
            with contextlib.suppress(SliceError):
                getattr(self, action)()
                self.done.append(action)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def name(self):
        self.names.append(f"r{len(self.names)}")
        return self.names[-1]

    def selector(self):
        return self.pick([*LAYERS, "norm", "rest", *self.names])

    def split(self):
        layer = self.pick(LAYERS)
        mask = self.rng.random(getattr(self.model, layer).weight.shape) < 0.2
        region = self.pick([at[:1], at[[2, 1]], at[:, ::3], at[1:3, 1:3], at[mask]])
        self.snn.split(self.model, layer, {self.name(): region}, overlay=self.pick([False, True]))

    def choose(self):
        unit, paths = self.pick(["inputs", "outputs", "elements"]), self.pick([(), ("b",)])
        self.snn.choose(self.model, *paths, share=0.2, unit=unit, name=self.name())

    def grow(self):
        self.snn.grow(self.model, "c", 2, name=self.name())
        if self.rng.random() < 0.5:
            self.snn.grow(self.model, "b", 1, name=self.name())
            self.snn.grow(self.model, "c", 1, name=self.name(), axis=1)

    def train(self):
        b, x = self.b, inputs(self.b, self.dtype)
        if b.trainable(self.model):
            optimizer = b.optimizer(self.model, "SGD", 0.05, weight_decay=0.1)
            b.step(self.model.train(), optimizer, lambda model: ((model(x) - 0.3) ** 2).sum())

    def flags(self):
        verb = self.pick([self.snn.freeze, self.snn.unfreeze, self.snn.train_only])
        verb(self.model, self.selector())

    def by_hand(self):
        self.model.requires_grad_(False) if self.b is TORCH else self.model.freeze()

    def write(self):
        address, leaf = self.pick(list(self.snn.leaves(self.model).items()))
        self.b.set(self.model, address, self.b.numpy(leaf) + np.float32(0.25))

    def cast(self):
        self.dtype = self.pick([self.b.bfloat16, self.b.float32])
        self.rounded |= self.dtype == self.b.bfloat16
        self.b.cast(self.model, self.dtype)

    def merge(self):
        self.snn.merge(self.model, self.pick([None, self.selector()]))

    def unload(self):
        self.snn.unload(self.model)

    def disable(self):
        with self.snn.disabled(self.model):
            pass

    def reload(self):
        fresh = self.fresh(self.b)
        self.snn.save_regions(self.model, self.file)
        try:
            self.snn.load_regions(fresh, self.file)
        except SliceError as error:
            raise AssertionError("the base refused its own file") from error
        self.model = fresh

    def fresh(self, end):
        """A base in the model's precision, rounded as the model's casts have rounded it."""
        model = base(end)
        if self.rounded:
            end.cast(model, end.bfloat16)
        return end.cast(model, self.dtype_in(end))

    def dtype_in(self, end):
        return end.float32 if self.dtype == self.b.float32 else end.bfloat16


@pytest.mark.parametrize("seed", range(60))
def test_a_file_reproduces_any_history(b, seed, tmp_path):
    history = History(b, seed, tmp_path / "file")
    history.run(12)
    history.snn.grow(history.model, "c", 1, name="last")  # so that there is something to save
    history.snn.save_regions(history.model, history.file)
    expected = b.numpy(history.model.eval()(inputs(b, history.dtype)))
    for end in (TORCH, MLX):
        fresh, x = history.fresh(end), inputs(end, history.dtype_in(end))
        stock = end.values(fresh), end.numpy(fresh.eval()(x))
        end.snn.load_regions(fresh, history.file)
        for path in (f"{layer}.{name}" for layer in LAYERS for name in ("weight", "bias")):
            assert np.array_equal(end.read(fresh, path), b.read(history.model, path)), history.done
        # The weights are equal, but an overlay's product is rounded by what its regions cover.
        assert_close(end.numpy(fresh(x)), expected, 1e-5 if history.dtype == b.float32 else 5e-2)
        split = {address.partition(":")[0] for address in end.values(fresh) if ":" in address}
        if all(f"{path}:rest" in end.values(fresh) for path in split):  # else no initial values
            end.snn.unload(fresh)
            assert_equal(end.values(fresh), stock[0])
            assert_equal(end.numpy(fresh(x)), stock[1])
