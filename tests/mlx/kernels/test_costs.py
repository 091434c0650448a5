"""A frozen region costs no copy and no gradient. Memory shows both, and is not noisy."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest

import slicenn.mlx as snn
from slicenn.mlx import at
from tests.mlx.helpers import random

pytestmark = pytest.mark.usefixtures("quick_collections")

SIZE = 512
WEIGHT = SIZE * SIZE * 4
X, IDS = random(2, SIZE), mx.array([3, SIZE - 1])


def peak_of_a_gradient(model, loss):
    def run():
        mx.eval(nn.value_and_grad(model, loss)(model))
        mx.synchronize()

    run()
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    run()
    return mx.get_peak_memory() - before


@pytest.mark.parametrize(
    "region", [at[-8:], at[100:108], at[::64], at[:, 100:108], at[:, ::64], at[8:16, 8:16]], ids=str
)
def test_a_linear_layer(region):
    layer = snn.SlicedLinear(SIZE, SIZE, regions={"part": region})
    assert peak_of_a_gradient(layer, lambda m: m(X).sum()) > WEIGHT / 2
    snn.train_only(layer, "part")
    assert peak_of_a_gradient(layer, lambda m: m(X).sum()) < WEIGHT / 8


@pytest.mark.parametrize(
    "loss",
    [lambda m: m.as_linear(m(IDS)).sum(), lambda m: (m.weight[IDS] @ m.weight.T).sum()],
    ids=["by calls", "by reading the weight"],
)
def test_a_tied_table(loss):
    table = nn.Embedding(SIZE, SIZE)
    snn.split(table, "", {"old": [9, 3]})
    snn.grow(table, "", 4)
    snn.train_only(table, "old", "new")
    assert peak_of_a_gradient(table, loss) < WEIGHT / 8


def test_a_quantized_table():
    table = nn.QuantizedEmbedding(SIZE, SIZE)
    snn.split(table, "", {"old": [9, 3]})
    assert peak_of_a_gradient(table, lambda m: m.as_linear(m(IDS)).sum()) < WEIGHT / 16


@pytest.mark.parametrize("region", [at[: SIZE // 2], at[:8], at[:1]], ids=str)
def test_leaves_do_not_keep_the_old_weight_alive(region):
    table = nn.Embedding(SIZE, SIZE)
    mx.eval(table.parameters())
    mx.synchronize()
    gc.collect()
    before = mx.get_active_memory()
    snn.split(table, "", {"part": region})
    table.apply(lambda leaf: leaf + 1 if len(leaf) >= SIZE // 2 else leaf)  # as a step would
    mx.eval(table.parameters())
    mx.synchronize()
    first_values = snn.leaf(table, "part").nbytes
    assert mx.get_active_memory() - before - first_values < WEIGHT / 8


def test_an_overlay_copies_no_weight():
    layer = nn.Linear(SIZE, SIZE, bias=False)
    mx.eval(layer.parameters())
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    snn.choose(layer, "", share=1 / 64)
    snn.train_only(layer, "chosen")
    mx.eval(nn.value_and_grad(layer, lambda: layer(mx.ones((4, SIZE))).sum())())
    with snn.disabled(layer):
        mx.eval(layer(mx.ones((4, SIZE))))
    snn.unload(layer)
    assert mx.get_peak_memory() - before < WEIGHT / 4


def test_a_table_of_two_gibibytes_splits():
    table = nn.Embedding(1, 1)
    table.weight = mx.broadcast_to(mx.ones(4096, mx.bfloat16), (2**18 + 8, 4096))
    snn.grow(table, "", 1, init=2.0)
    assert table(mx.array([0, 2**18 + 8]))[:, 0].tolist() == [1, 2]


def test_a_compiled_step_notices_disabled():
    layer, x = nn.Linear(8, 8), mx.ones((2, 8))
    stock = layer(x)
    snn.choose(layer, "", share=0.5)
    snn.train_only(layer, "chosen")
    snn.leaf(layer, "chosen")[:] = 1
    compiled = mx.compile(lambda x: layer(x), inputs=layer.state)
    trained = compiled(x)
    with snn.disabled(layer):
        assert mx.allclose(compiled(x), stock, atol=1e-6)
    assert mx.array_equal(compiled(x), trained)

    def reference(x):
        with snn.disabled(layer):
            return layer(x)

    assert mx.allclose(mx.compile(reference, inputs=layer.state)(x), stock, atol=1e-6)
    assert not mx.allclose(layer(x), stock)
