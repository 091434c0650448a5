"""An overlay's product, against the stock layer that has the regions' values written into it."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import slicenn.mlx as snn
from slicenn.mlx import at
from tests.contract.backends import MLX
from tests.mlx.helpers import close, random, same

REGIONS = {
    "columns": {"a": at[:, [5, 1]]},
    "a run of columns": {"a": at[:, 2:4]},
    "two sets of columns": {"a": at[:, [5, 1]], "b": at[:, 2:4]},
    "many columns": {f"c{n}": at[:, n] for n in (6, 0, 3, 1, 5)},
    "rows": {"a": at[[4, 0]], "b": at[2]},
    "a block and columns": {"a": at[[4, 0], 2:4], "b": at[:, 7]},
    "single elements": {"a": at[0, 0] | at[3, 2]},
}
each_kind = pytest.mark.parametrize("regions", REGIONS.values(), ids=REGIONS)


def trained(regions):
    """A layer whose regions have moved away from what `rest` has under them, and its weight."""
    layer = MLX.seeded(nn.Linear(8, 6, bias=False))
    expected = np.array(layer.weight)
    snn.split(layer, "", regions, overlay=True)
    for name, region in regions.items():
        snn.leaf(layer, name)[:] += 1
        expected[region.mask(expected.shape)] += 1
    return layer, mx.array(expected)


@each_kind
@pytest.mark.parametrize("rest_trains", [False, True])
@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 8)])
def test_values_and_gradients(regions, rest_trains, shape):
    (layer, weight), x = trained(regions), random(*shape)
    if not rest_trains:
        snn.freeze(layer, "rest")
    close(layer(x), x @ weight.T)
    of_x, of_weight = mx.grad(lambda x, w: mx.tanh(x @ w.T).sum(), (0, 1))(x, weight)
    close(mx.grad(lambda x: mx.tanh(layer(x)).sum())(x), of_x)
    stock = nn.Linear(8, 6, bias=False).update({"weight": of_weight})
    snn.split(stock, "", regions, overlay=True)  # lays the stock gradient out as the leaves
    found = MLX.gradients(layer, lambda m: mx.tanh(m(x)).sum())
    for name in regions:
        close(found[f"weight:{name}"], snn.leaf(stock, name))
    if rest_trains:
        covered = np.any([region.mask((6, 8)) for region in regions.values()], axis=0)
        close(found["weight:rest"], np.where(covered, 0, of_weight))
        assert not found["weight:rest"][covered].any()


@each_kind
def test_transforms(regions):
    (layer, weight), x = trained(regions), random(3, 8)
    snn.freeze(layer, "rest")

    def slope(f):
        return mx.grad(lambda x: mx.tanh(f(x)).sum())

    for transformed in (
        lambda f: mx.vmap(f)(x),
        lambda f: mx.vmap(slope(f))(x),
        lambda f: slope(mx.vmap(f))(x),
        lambda f: mx.jvp(f, [x], [x + 1])[1][0],
        lambda f: slope(slope(f))(x),
        lambda f: slope(mx.checkpoint(f))(x),
        lambda f: f(x[:0]),
    ):
        close(transformed(layer), transformed(lambda x: x @ weight.T), 1e-4)


def test_the_gradient_of_a_region_can_be_differentiated_by_the_input():
    (layer, weight), x = trained(REGIONS["columns"]), random(3, 8)
    snn.freeze(layer, "rest")

    def split(x):
        _, grads = nn.value_and_grad(layer, lambda: mx.tanh(layer(x)).sum())()
        return sum(grad.square().sum() for grad in grads.values())

    def stock(x):
        return mx.grad(lambda w: mx.tanh(x @ w.T).sum())(weight)[:, [5, 1]].square().sum()

    close(mx.grad(split)(x), mx.grad(stock)(x), 1e-4)


@each_kind
def test_growth_along_both_axes(regions):
    layer, weight = trained(regions)
    for name, axis, shape in (("low", 0, (2, 8)), ("wide", 1, (8, 1)), ("lower", 0, (1, 9))):
        snn.grow(layer, "", shape[axis], name=name, axis=axis, init=random(*shape))
        weight = mx.concatenate([weight, random(*shape)], axis)
    snn.freeze(layer, "rest")
    close(layer(random(3, 9)), random(3, 9) @ weight.T)


@each_kind
def test_disabled_is_the_stock_pass_bit_for_bit(regions):
    layer, x = trained(regions)[0], random(3, 8)
    with snn.disabled(layer):
        same(layer(x), MLX.seeded(nn.Linear(8, 6, bias=False))(x))


@pytest.mark.parametrize("inputs", [mx.bfloat16, mx.float32], ids=str)
def test_wide_regions_in_a_half_precision_layer(inputs):
    layer, x = MLX.seeded(nn.Linear(8, 6)), random(3, 8).astype(inputs)
    layer.set_dtype(mx.bfloat16)
    expected = layer(x)
    snn.choose(layer, "", share=0.25, dtype=mx.float32)
    snn.train_only(layer, "chosen")
    assert layer(x).dtype == expected.dtype
    close(layer(x), expected, 2e-2)
    _, grads = nn.value_and_grad(layer, lambda: layer(x).sum())()
    (grad,) = grads.values()
    assert grad.dtype == mx.float32
    assert grad.any()
