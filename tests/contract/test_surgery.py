import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicenn import SliceError, at, pattern
from tests import strategies
from tests.contract.backends import assert_close, assert_equal, fit, normal


@given(st.data())
def test_any_regions_split_and_merge_bit_for_bit(b, split, data):
    shape = data.draw(strategies.shapes())
    regions, masks = data.draw(strategies.partitions(shape))
    values = normal(*shape)
    model = b.bare(values)
    for name, region in regions.items():  # each is carved from what the others left
        split(model, "table", {name: region})
    assert_equal(b.numpy(model()), values)
    found = b.gradients(model, lambda m: (m() ** 2).sum())
    for name, mask in masks.items():
        assert_equal(np.sort(b.values(model)[f"table:{name}"], None), np.sort(values[mask]))
        assert_close(found[f"table:{name}"], 2 * b.values(model)[f"table:{name}"])
    b.snn.merge(model)
    assert_equal(b.values(model), {"table": values})


@pytest.mark.parametrize("key", [np.s_[[4, 1], 1:3], np.s_[1:3, [4, 1]], np.s_[::2, ::-2, 1:]])
def test_gradients_of_a_scattered_block(b, split, key):
    upstream = normal(5, 5, 3)
    tensor = split(b.bare(normal(5, 5, 3, seed=1)), "table", {"block": at[key]})
    found = b.gradients(tensor, lambda m: (m() * b.array(upstream)).sum())
    assert_equal(found["table:block"], upstream[key])


@given(st.data())
def test_a_leaf_is_that_indexing_of_the_weight(b, split, data):
    shape = data.draw(strategies.shapes())
    key, values = data.draw(strategies.keys(shape)), normal(*shape)
    tensor = split(b.bare(values), "table", {"part": at[key]})
    assert_equal(b.numpy(b.snn.leaf(tensor, "part")), strategies.numpy_take(values, key))


def test_every_spelling_of_an_index_gives_one_leaf(b):
    values, picked = normal(6, 2), np.isin(np.arange(6), [1, 3])
    for index in ([1, 3], range(1, 4, 2), np.array([1, 3]), b.array([1, 3]), b.array(picked)):
        tensor = b.snn.SlicedTensor(b.array(values), {"part": index})
        assert_equal(b.numpy(b.snn.leaf(tensor, "part")), values[[1, 3]])


def test_globs_patterns_and_biases(b, split):
    model = b.mlp()
    x, stock = b.array(normal(5, 4)), b.values(model)
    before = b.numpy(model(x))
    split(model, "[ab]", pattern("(qkv d) d_in", qkv=3).each("qkv", names=["q", "k", "v"]))
    split(model, "c.weight", {"top": at[:1]})
    assert_close(b.numpy(model(x)), before)
    expected = {f"{m}.{p}:k": stock[f"{m}.{p}"][2:4] for m in "ab" for p in ("weight", "bias")}
    assert_equal({a: b.numpy(v) for a, v in b.snn.leaves(model, "k").items()}, expected)
    assert list(b.snn.leaves(model, "c")) == ["c.weight:rest", "c.weight:top", "c.bias"]


@pytest.mark.parametrize("name", ["values", "train", "half", "update", "state"])
def test_a_region_may_be_named_like_a_method(b, split, name):
    layer = split(b.nn.Linear(2, 3), "", {name: at[0]})
    b.snn.train_only(layer, name)
    found = b.gradients(layer.train(), fit(b, (1, 2)))
    assert set(found) == {f"weight:{name}", f"bias:{name}"}


def test_leaves_inherit_being_frozen_and_merge_trains_if_any_did(b, split):
    model = b.mlp()
    b.snn.train_only(model, "b")
    split(model, "*.weight", {"top": at[:1]})
    assert b.trainable(model) == {"b.weight:rest", "b.weight:top", "b.bias"}
    b.snn.train_only(model, "c:top")
    b.snn.merge(model)
    assert b.trainable(model) == {"c.weight"}


def test_repeating_a_region_does_nothing(b, split):
    layer = split(b.nn.Linear(4, 6), "", {"top": at[:2]})
    before = b.everything(layer)
    split(layer, "", {"top": [0, 1]})
    assert b.everything(layer) == before


def test_merge_by_path_and_the_result_needs_no_slicenn(b, split):
    model = b.mlp()
    split(model, "[ab]", {"top": at[:2]})
    b.snn.freeze(model, "a.bias")
    b.snn.merge(model, "a")
    assert list(b.snn.leaves(model, "top")) == ["b.weight:top", "b.bias:top"]
    assert type(model.a) is b.nn.Linear
    assert b"slicenn." not in pickle.dumps(model.a)


def test_a_module_used_twice_is_one_weight(b, split):
    shared = b.seeded(b.nn.Linear(4, 4))
    model = b.chain(first=shared, second=shared)
    split(model, "first.weight", {"top": at[:2]})
    split(model, "second.weight", {"top": at[:2]})
    assert list(b.snn.leaves(model, "second:top")) == ["first.weight:top"]
    with pytest.raises(SliceError, match="already belongs"):
        split(model, "second.weight", {"top": at[:3]})


def test_wide_regions_take_updates_that_half_precision_would_lose(b, split):
    layer = b.cast(b.seeded(b.nn.Embedding(6, 4)), b.bfloat16)
    split(layer, "", {"new": at[-2:]}, dtype=b.float32)
    b.snn.train_only(layer, "new")
    before, ids = b.values(layer)["weight:new"], b.array([4, 5])
    b.train(layer, b.optimizer(layer, "SGD", 1e-5), lambda m: m(ids).sum(), 3)
    assert_close(b.values(layer)["weight:new"], before - 3e-5, 1e-6)
    assert layer(ids).dtype == layer.weight.dtype == b.bfloat16
    b.snn.merge(layer)
    assert layer.weight.dtype == b.bfloat16


def test_growth_by_outputs_is_the_mean_and_by_inputs_zero(b):
    layer = b.seeded(b.nn.Linear(4, 3))
    weight, bias = b.read(layer, "weight"), b.read(layer, "bias")
    b.snn.freeze(layer, "*")
    b.snn.grow(layer, "", 2, name="classes")
    b.snn.grow(layer, "", 1, name="inputs", axis=-1)
    weight = np.pad(np.vstack([weight, weight.mean(0), weight.mean(0)]), [(0, 0), (0, 1)])
    assert_close(b.read(layer, "weight"), weight)
    x = normal(2, 5)
    assert_close(b.numpy(layer(b.array(x))), x @ weight.T + np.pad(bias, (0, 2)))
    assert b.trainable(layer) == {"weight:classes", "bias:classes", "weight:inputs"}


def test_growth_takes_a_tensor_or_a_function(b):
    table = b.nn.Embedding(3, 2)
    b.snn.grow(table, "", 2, name="given", init=b.array(np.float32([1, 2])))
    b.snn.grow(table, "", 1, name="made", init=lambda values: values + 7)
    assert_equal(b.numpy(table(b.array([3, 4, 5]))), [[1, 2], [1, 2], [7, 7]])


REFUSALS = [
    ("matches no parameter or layer", lambda s, m, b: s.split(m, "z.weigth", {"r": at[0]})),
    ("Did you mean 'a.weight'", lambda s, m, b: s.split(m, "a.weigth", {"r": at[0]})),
    ("is a Model, which is not a linear", lambda s, m, b: s.split(m, "", {"r": at[0]})),
    ("a path is a dotted string", lambda s, m, b: s.split(m, m.a, {"r": at[0]})),
    ("c.weight: region 'r': index 4 is out", lambda s, m, b: s.split(m, "?", {"r": at[4]})),
    ("a.weight: regions 'top' and 'r' overlap", lambda s, m, b: s.split(m, "a", {"r": at[0]})),
    ("a.weight: the name 'top' already", lambda s, m, b: s.split(m, "a", {"top": at[3]})),
    ("a.weight: the name 'top' already", lambda s, m, b: s.grow(m, "a", 1, name="top")),
    ("b.weight: .* is empty", lambda s, m, b: s.split(m, "b", {"r": at[2:2]})),
    ("b.weight: the name 'rest' is reserved", lambda s, m, b: s.split(m, "b", {"rest": at[0]})),
    ("b.weight: '_r' cannot name", lambda s, m, b: s.split(m, "b", {"_r": at[0]})),
    ("b.weight: regions must be a dict", lambda s, m, b: s.split(m, "b", at[0])),
    ("b.weight: dtype.* narrower", lambda s, m, b: s.split(m, "b", {"r": 0}, dtype=b.bfloat16)),
    ("b.weight: dtype.* narrower", lambda s, m, b: s.grow(m, "b", 1, dtype="float32")),
    ("optimizer= takes an optimizer", lambda s, m, b: s.split(m, "b", {"r": 0}, optimizer="adam")),
    ("b.weight: cannot grow by 0", lambda s, m, b: s.grow(m, "b", 0)),
    ("b.weight: cannot grow by 1.5", lambda s, m, b: s.grow(m, "b", 1.5)),
    ("b.weight: .* has no axis 2", lambda s, m, b: s.grow(m, "b", 1, axis=2)),
    ("b.bias: a bias cannot grow", lambda s, m, b: s.grow(m, "b.bias", 1)),
    ("b.weight: init has shape", lambda s, m, b: s.grow(m, "?", 1, init=b.array(normal(1, 4)))),
    ("b.weight: init is a str", lambda s, m, b: s.grow(m, "b", 1, init="zeros")),
    ("'z' matches no leaf", lambda s, m, b: s.merge(m, "z")),
    ("'tpo' matches no leaf. Did you mean 'top'", lambda s, m, b: s.freeze(m, "b", "tpo")),
    ("'tpo' matches no leaf", lambda s, m, b: s.train_only(m, "tpo")),
    ("needs a selector", lambda s, m, b: s.train_only(m)),
    ("a selector is a string", lambda s, m, b: s.unfreeze(m, 0)),
    ("'top' selects 2 leaves", lambda s, m, b: s.leaf(m, "top")),
    ("use SlicedTensor", lambda s, m, b: s.split(m.b.weight, "", {"r": at[0]})),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_a_refusal_leaves_the_model_unchanged(b, split, message, call):
    model = b.mlp()
    split(model, "a", {"top": at[:2]})
    before = b.everything(model)
    with pytest.raises(SliceError, match=message):
        call(SimpleNamespace(**vars(b.snn) | {"split": split}), model, b)
    assert b.everything(model) == before


def test_what_cannot_grow(b):
    with pytest.raises(SliceError, match="a LayerNorm's other tensors and sizes cannot follow"):
        b.snn.grow(b.nn.LayerNorm(4), "weight", 1)
    with pytest.raises(SliceError, match="growing a kernel"):
        b.snn.grow(b.nn.Conv2d(2, 2, 3), "", 1, axis=2)
    with pytest.raises(SliceError, match="grouped convolution"):
        b.snn.grow(b.nn.Conv2d(2, 2, 3, groups=2), "", 2)
    with pytest.raises(SliceError, match="table: a scalar has no parts"):
        b.snn.grow(b.bare(np.float32(1)), "table", 1)
