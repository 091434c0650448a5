import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicenn import SliceError, at
from tests import strategies
from tests.contract.backends import assert_close, assert_equal, normal


def sliced(b, split, stock, regions):
    """The drop-in layer, or else a split stock one, since a drop-in layer takes no `overlay=`."""
    if split.overlay:
        return split(stock, "", regions)
    return getattr(b.snn, f"Sliced{type(stock).__name__}").from_module(stock, regions)


def assert_leaf_gradients(b, layer, loss, masks, truth):
    """Each leaf's gradient holds the elements of `truth` under its mask."""
    found = b.gradients(layer, loss)
    for name, mask in masks.items():
        assert_close(np.sort(found[f"weight:{name}"], None), np.sort(truth[mask]), 1e-4)
    assert_close(
        sum(np.abs(g).sum() for a, g in found.items() if "weight" in a), abs(truth).sum(), 1e-4
    )


@given(st.data())
def test_a_linear_layer_computes_what_numpy_does(b, split, data):
    outputs, inputs = shape = data.draw(strategies.shapes(2, 2))
    regions, masks = data.draw(strategies.partitions(shape))
    stock = b.seeded(b.nn.Linear(inputs, outputs))
    weight, bias = b.read(stock, "weight"), b.read(stock, "bias")
    layer = sliced(b, split, stock, regions)
    x, upstream = normal(2, 3, inputs), normal(2, 3, outputs, seed=1)
    truth = np.einsum("abo,abi->oi", upstream, x)

    def loss(model, x=x):
        return (model(b.array(x) if isinstance(x, np.ndarray) else x) * b.array(upstream)).sum()

    assert_leaf_gradients(b, layer, loss, masks, truth)
    b.snn.train_only(layer, *regions)  # a frozen `rest` takes other paths
    assert_close(b.numpy(layer(b.array(x))), x @ weight.T + bias)
    assert_close(b.gradient(lambda x: loss(layer, x), x), upstream @ weight)
    assert_leaf_gradients(b, layer, loss, masks, truth * sum(masks.values()))


@given(st.data())
def test_an_embedding_computes_what_numpy_does(b, split, data):
    rows, width = shape = data.draw(strategies.shapes(2, 2))
    regions, masks = data.draw(strategies.partitions(shape))
    stock = b.seeded(b.nn.Embedding(rows, width))
    weight, table = b.read(stock, "weight"), sliced(b, split, stock, regions)
    ids, upstream = np.random.default_rng(0).integers(rows, size=(2, 5)), normal(2, 5, width)
    truth = np.zeros(shape, np.float32)
    np.add.at(truth, ids, upstream)
    assert_equal(b.numpy(table(b.array(ids))), weight[ids])
    assert_close(b.numpy(b.tied_head(table, b.array(upstream))), upstream @ weight.T)
    assert_leaf_gradients(
        b, table, lambda m: (m(b.array(ids)) * b.array(upstream)).sum(), masks, truth
    )


def test_many_thin_regions_some_of_them_frozen(b, split):
    stock = b.seeded(b.nn.Embedding(40, 3))
    weight = b.read(stock, "weight")
    table = sliced(b, split, stock, {f"r{i}": at[37 - 3 * i] for i in range(9)})
    b.snn.freeze(table, "r1", "r4", "rest")
    ids, x = b.array(np.arange(40)), normal(2, 3)
    assert_equal(b.numpy(table(ids)), weight)
    assert_close(b.numpy(b.tied_head(table, b.array(x))), x @ weight.T)
    found = b.gradients(table, lambda m: (m(ids) ** 2).sum())
    assert_close(found, {f"weight:r{i}": 2 * weight[[37 - 3 * i]] for i in {*range(9)} - {1, 4}})


@pytest.mark.parametrize("kind", ["Linear", "Embedding"])
def test_a_layer_is_the_stock_one_from_the_same_seed(b, kind):
    b.seed(3)
    stock = getattr(b.nn, kind)(6, 5)
    b.seed(3)
    layer = getattr(b.snn, f"Sliced{kind}")(6, 5, regions={"top": at[:2]})
    assert isinstance(layer, type(stock))
    assert_equal({path: b.read(layer, path) for path in b.values(stock)}, b.values(stock))
    b.snn.merge(layer)
    assert type(layer) is type(stock)


def test_the_bias_is_split_only_if_every_region_is_whole_rows(b):
    rows = b.snn.SlicedLinear(4, 6, regions={"top": at[:2]})
    mixed = b.snn.SlicedLinear(4, 6, regions={"top": at[:2], "corner": at[5, :2]})
    assert list(b.snn.leaves(rows, "bias")) == ["bias:rest", "bias:top"]
    assert list(b.snn.leaves(mixed, "bias")) == ["bias"]
    assert list(b.snn.leaves(b.snn.SlicedLinear(4, 6))) == ["weight", "bias"]


def test_from_module_copies(b):
    stock = b.seeded(b.nn.Linear(4, 6))
    before = b.everything(stock)
    layer = b.snn.SlicedLinear.from_module(stock, {"top": at[:2]})
    b.set(layer, "weight:top", np.zeros((2, 4), np.float32))
    assert isinstance(layer, b.snn.SlicedLinear)
    assert b.everything(stock) == before
    with pytest.raises(SliceError, match=r"expected an nn\.Embedding, not a Linear"):
        b.snn.SlicedEmbedding.from_module(stock, {"top": at[:2]})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(b, split, clone):
    layer = b.seeded(b.nn.Linear(4, 6))
    split(layer, "", {"odd": at[1::2]})
    b.snn.freeze(layer, "rest")
    before, twin = b.everything(layer), clone(layer)
    assert b.everything(twin) == before
    b.snn.unfreeze(twin, "rest")
    b.set(twin, "weight:odd", np.zeros((3, 4), np.float32))
    assert b.everything(layer) == before
    assert not b.read(twin, "weight")[1::2].any()


def test_a_sliced_tensor_needs_floats(b):
    with pytest.raises(SliceError, match=r"weight: .*int.* cannot train"):
        b.snn.SlicedTensor(b.array([1, 2, 3]), {"first": at[0]})
