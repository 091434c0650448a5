"""`disabled`, `unload`, and files that are switched and combined."""

import copy
import pickle

import numpy as np
import pytest

from slicenn import SliceError, at
from tests.contract.backends import assert_close, assert_equal, fit, normal

PATHS = [f"{layer}.{name}" for layer in "abc" for name in ("weight", "bias")]


def weights(b, model):
    return {path: b.read(model, path) for path in PATHS}


def trained(b, split, regions=None, rate=0.1):
    model = b.mlp()
    regions = regions or {
        "a": {"rows": [4, 1]},
        "b": {"left": at[:, ::3], "dots": np.eye(6, k=1, dtype=bool) & (np.arange(6) % 3 > 0)},
    }
    for path, named in regions.items():
        split(model, path, named)
    b.snn.train_only(model, *(name for named in regions.values() for name in named))
    b.train(model, b.optimizer(model, "SGD", rate), fit(b), 2)
    return model


def test_disabled_nests_and_survives_an_exception(b, split):
    model, stock = trained(b, split), b.mlp()
    now, loss = weights(b, model), b.numpy(fit(b)(model))
    with pytest.raises(KeyError), b.snn.disabled(model, "rows"):
        partly = weights(b, stock) | {"b.weight": now["b.weight"]}
        with b.snn.disabled(model):
            assert_equal(weights(b, model), weights(b, stock))
            assert_close(b.numpy(fit(b)(model)), b.numpy(fit(b)(stock)))
        assert_equal(weights(b, model), partly)
        raise KeyError
    assert_equal(weights(b, model), now)
    assert_equal(b.numpy(fit(b)(model)), loss)


def test_a_reference_between_a_forward_pass_and_its_backward_pass(b, split):
    model, stock, x = trained(b, split), b.mlp(), b.array(normal(5, 4))

    def loss(model):
        y = model(x)
        with b.snn.disabled(model):
            return ((y - model(x)) ** 2).sum()

    target = b.array(b.numpy(stock(x)))
    expected = b.gradients(model, lambda m: ((m(x) - target) ** 2).sum())
    assert_close(b.gradients(model, loss), expected)


def test_nothing_is_saved_or_changed_while_disabled(b, split, tmp_path):
    model, file = trained(b, split), tmp_path / "file"
    b.snn.save_regions(model, file)
    before = b.everything(model)
    for call in (
        lambda: b.snn.save_regions(model, file),
        lambda: b.snn.load_regions(model, file),
        lambda: split(model, "c", {"top": at[0]}),
        lambda: b.snn.merge(model),
        lambda: b.snn.unload(model),
        lambda: pickle.dumps(model.a),
    ):
        with b.snn.disabled(model), pytest.raises(SliceError, match="its regions are disabled"):
            call()
    assert b.everything(model) == before


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_unload_gives_the_stock_model(b, split, clone):
    model, stock = trained(b, split), b.mlp()
    b.snn.grow(model, "c", 2)
    b.snn.grow(model, "c", 1, name="last")
    model, now = clone(model), weights(b, model)
    with pytest.raises(SliceError, match="has since grown by region 'last'"):
        b.snn.unload(model, "new")
    b.snn.unload(model, "last", "left")
    mask = np.broadcast_to(np.arange(6) % 3 == 0, (6, 6))
    expected = np.where(mask, b.read(stock, "b.weight"), now["b.weight"])
    assert_equal(b.read(model, "b.weight"), expected)
    assert_equal(b.read(model, "c.weight"), now["c.weight"][:5])
    b.snn.unload(model)
    b.snn.freeze(stock, "*")
    assert b.everything(model)[:2] == b.everything(stock)[:2]
    assert [type(layer) for layer in (model.a, model.b, model.c)] == [b.nn.Linear] * 3
    assert repr(model) == repr(stock)


def test_first_values_follow_a_cast_and_a_pickle(b, split):
    layer, stock = (b.seeded(b.nn.Linear(4, 6)) for _ in range(2))
    split(layer, "", {"top": at[:2]})
    b.set(layer, "weight:top", normal(2, 4))
    layer = pickle.loads(pickle.dumps(b.cast(layer, b.bfloat16)))
    b.snn.unload(layer)
    assert_equal(b.values(layer), b.values(b.cast(stock, b.bfloat16)))


def test_grown_entries_are_disabled_to_what_they_started_as(b):
    table = b.seeded(b.nn.Embedding(4, 3))
    b.snn.grow(table, "", 2, init=b.array(normal(2, 3)))
    b.set(table, "weight:new", normal(2, 3, seed=1))
    with b.snn.disabled(table):
        assert_equal(b.numpy(table(b.array([4, 5]))), normal(2, 3))


@pytest.mark.parametrize("also", ["a:rest", "c.bias"])
def test_what_cannot_be_undone(b, split, also):
    model = trained(b, split)
    b.snn.unfreeze(model, also)
    b.step(model, b.optimizer(model, "SGD", 0.1), fit(b))
    b.snn.freeze(model, also)
    before = b.everything(model)
    with pytest.raises(SliceError, match="outside any region"):
        b.snn.unload(model)
    with pytest.raises(SliceError, match="outside any region"), b.snn.disabled(model):
        pass
    assert b.everything(model) == before


def test_where_nothing_is_remembered(b, split):
    covered = b.nn.Linear(4, 4)
    split(covered, "", {"top": at[:2], "low": at[2:]})
    for layer in (covered, b.snn.SlicedLinear(4, 4, regions={"top": at[:2]})):
        with pytest.raises(SliceError, match="has no initial values"):
            b.snn.unload(layer)


@pytest.fixture
def two_files(b, split, tmp_path):
    """Each file with the weights that it gives. Their regions overlap."""
    first = trained(b, split, {"b": {"chosen": at[:, [0, 3]]}, "a": {"rows": at[:2]}})
    second = trained(b, split, {"b": {"chosen": at[:, [3, 4]]}}, 0.3)
    for name, model in (("first", first), ("second", second)):
        b.snn.save_regions(model, tmp_path / name)
    return {tmp_path / "first": weights(b, first), tmp_path / "second": weights(b, second)}


def test_overlapping_files_switch(other, two_files):
    model = other.mlp()
    for file, expected in [*two_files.items()] * 2:
        other.snn.load_regions(model, file)
        assert_equal(weights(other, model), expected)
        other.snn.unload(model)
    assert_equal(weights(other, model), weights(other, other.mlp()))


def test_overlapping_files_combine(other, two_files):
    model, base = other.mlp(), weights(other, other.mlp())
    for strengths in ([0.5, -1.5], [1, 1]):  # the second time, over the first
        other.snn.load_regions(model, dict(zip(two_files, strengths, strict=True)))
        pairs = list(zip(strengths, two_files.values(), strict=True))
        expected = {p: base[p] + sum(s * (w[p] - base[p]) for s, w in pairs) for p in PATHS}
        assert_close(weights(other, model), expected)
    other.snn.unload(model)
    assert_equal(weights(other, model), base)


def test_files_that_cannot_combine(b, split, two_files, tmp_path):
    b.snn.save_regions(trained(b, split, {"b": {"other": at[:, 3]}}), tmp_path / "third")
    model = b.mlp()
    before = b.everything(model)
    with pytest.raises(SliceError, match="'chosen' and 'other' overlap"):
        b.snn.load_regions(model, {tmp_path / "first": 1, tmp_path / "third": 1})
    with pytest.raises(SliceError, match="a finite strength"):
        b.snn.load_regions(model, {tmp_path / "first": float("inf")})
    assert b.everything(model) == before


def test_a_file_holds_every_round_of_training(b, other, split, tmp_path):
    model, base = trained(b, split), other.mlp()
    b.snn.merge(model)
    b.snn.train_only(model, "c.bias")
    b.step(model, b.optimizer(model, "SGD", 0.1), fit(b))
    split(model, "c.weight", {"top": at[0]})
    b.snn.train_only(model, "top")
    b.step(model, b.optimizer(model, "SGD", 0.1), fit(b))
    b.snn.save_regions(model, tmp_path / "file")
    other.snn.load_regions(base, tmp_path / "file")
    assert_equal(weights(other, base), weights(b, model))
