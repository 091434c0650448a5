"""Nothing writes to the base, and the elements that regions cover keep their initial values."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

import slicenn.mlx as snn
from slicenn.mlx import SliceError, at
from tests.contract.backends import MLX, assert_equal
from tests.mlx.helpers import close, random, same, same_parameters, stepper

X = random(3, 64)


def stock(packed=False):
    layer = MLX.seeded(nn.Linear(64, 8, bias=False))
    return layer.to_quantized() if packed else layer


def train(layer, *names):
    snn.train_only(layer, *names)
    stepper(layer, optim.AdamW(0.1), lambda m: (m(X) ** 2).sum())()
    return layer


@pytest.fixture(
    params=[
        lambda layer: snn.choose(layer, "", share=0.25, name="part"),
        lambda layer: snn.split(layer, "", {"part": at[[5, 2]]}, overlay=True),
        lambda layer: snn.split(layer, "", {"part": at[1:3, 8:24]}),  # it leaves no block
    ],
    ids=["columns", "rows", "block"],
)
def overlay(request):
    """Lays the region `part` over a layer, and trains it."""

    def run(layer):
        request.param(layer)
        return train(layer, "part")

    return run


@pytest.mark.parametrize("packed", [False, True])
def test_a_model_that_shares_the_base_never_changes(overlay, packed, tmp_path):
    layer, other = stock(packed), stock(packed)
    other.update(layer.parameters())
    base = layer.weight
    overlay(layer).save_weights(str(tmp_path / "weights.npz"))
    snn.save_regions(layer, tmp_path / "regions.safetensors")
    assert snn.leaf(layer, "rest") is base
    snn.merge(layer, requantize=True)
    assert layer.weight is not base
    assert not mx.allclose(layer(X), other(X))
    same_parameters(other, stock(packed))


@pytest.mark.parametrize("packed", [False, True])
def test_unload_gives_back_the_same_array_and_spares_saved_parameters(overlay, packed):
    layer = stock(packed)
    base = layer.weight
    state, expected = overlay(layer).parameters(), layer(X)
    snn.unload(layer)
    assert layer.weight is base
    snn.train_only(overlay(layer), "part")
    snn.leaf(layer, "part")[:] = 0
    same(layer.update(state)(X), expected)


def test_a_thread_serves_while_another_saves(overlay):
    layer = overlay(stock())
    expected, inputs = np.array(layer(X)), np.array(X)
    mx.eval(layer.state)

    def save():
        snn.save_regions(layer, file := io.BytesIO())
        return len(file.getvalue())

    size = save()
    with ThreadPoolExecutor(1) as server:
        served = server.submit(lambda: [np.array(layer(mx.array(inputs))) for _ in range(100)])
        assert {save() for _ in range(10)} == {size}
    for output in served.result():
        assert_equal(output, expected)


def test_an_average_kept_by_writing_into_parameters(overlay):
    average, online = overlay(stock()), train(overlay(stock()), "part")
    expected = (average(X) + online(X)) / 2

    def mix(own, other):
        own[:] = (own + other) / 2

    tree_map(mix, average.parameters(), online.parameters())
    close(average(X), expected)


def test_a_write_to_rest_shows_at_once_and_cannot_be_unloaded(overlay):
    layer = overlay(stock())
    with snn.disabled(layer):
        layer(X)
    snn.leaf(layer, "rest")[:] *= 0.5
    close(layer(X), mx.matmul(X, layer.weight.transpose()))
    with pytest.raises(SliceError, match="outside any region"):
        snn.unload(layer)


def by_assignment(layer, source, file):
    layer.weight = source.weight


def by_stock_checkpoint(layer, source, file):
    layer.load_weights([("weight", mx.array(source.weight))])


def by_leaves(layer, source, file):
    layer.load_weights(tree_flatten(source.parameters()))


def by_file(layer, source, file):
    snn.save_regions(source, file, "*")
    snn.load_regions(layer, file)


@pytest.mark.parametrize("write", [by_assignment, by_stock_checkpoint, by_leaves, by_file])
def test_new_values_leave_covered_elements_alone(overlay, write, tmp_path):
    layer, source = overlay(stock()), train(overlay(stock()), "part")
    covered = mx.array(source.weight) != stock().weight
    rest = snn.leaf(source, "rest")
    rest[:] = mx.where(covered, 0, rest)  # as slicenn 0.2 stored it
    write(layer, source, tmp_path / "regions.safetensors")
    same(layer.weight, source.weight)
    same(snn.leaf(layer, "rest"), stock().weight)


def test_a_packed_checkpoint_leaves_covered_rows_alone():
    layer = stock(packed=True)
    snn.split(layer, "", {"part": [5, 2]})
    merged = train(copy.deepcopy(layer), "part")
    snn.merge(merged, requantize=True)
    layer.load_weights(tree_flatten(merged.parameters()))
    close(layer(X), merged(X), 1e-4)
    snn.unload(layer)
    same_parameters(layer, stock(packed=True))


def test_a_packed_matrix_loads_under_the_key_of_a_weight_cut_by_rows():
    """slicenn 0.1 and 0.2 gave it the digest of the rows that the region leaves."""
    source, layer = stock(packed=True), stock(packed=True)
    for each in (source, layer):
        snn.split(each, "", {"part": [5, 2]})
    arrays = train(source, "part").parameters()
    (key,) = (key for key in arrays if ":rest@" in key)
    arrays["weight:rest@891e13e6"] = arrays.pop(key)
    same_parameters(layer.load_weights(list(arrays.items())), source)


def test_initial_values_survive_changes_between_blocks_and_an_overlay():
    layer = stock()
    for name, region, rest_shape in [
        ("top", at[:2], (6, 64)),
        ("corner", at[2:4, :8], (8, 64)),
        ("beside", at[2:4, 8:], (4, 64)),
    ]:
        snn.split(layer, "", {name: region})
        assert snn.leaf(train(layer, name), "rest").shape == rest_shape
        with snn.disabled(layer):
            same(layer.weight, stock().weight)
    snn.unload(layer, "beside")
    same(snn.leaf(layer, "rest"), stock().weight)
    snn.unload(layer, "corner")
    snn.unload(layer)
    same_parameters(layer, stock())


@pytest.mark.parametrize("packed", [False, True])
def test_a_method_that_was_kept_from_before_a_change(packed):
    table = MLX.seeded(nn.Embedding(8, 64))
    table = table.to_quantized() if packed else table
    before = table.as_linear
    snn.choose(table, "", share=0.25)
    snn.leaf(table, "chosen")[:] = 1
    during, expected = table.as_linear, table.as_linear(X)
    if packed:  # the stock method would hand the packed kernel floats
        with pytest.raises(SliceError, match="kept from before the split"):
            before(X)
    else:
        same(before(X), expected)
    snn.merge(table, requantize=False)
    close(during(X), expected, 1e-4)
