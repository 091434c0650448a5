"""`save_weights`, `load_weights` and `set_dtype`."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import slicenn.mlx as snn
from slicenn.mlx import SliceError, at
from tests.contract.backends import MLX
from tests.mlx.helpers import random, same, same_parameters


@pytest.fixture(params=["weights.npz", "weights.safetensors"])
def file(request, tmp_path):
    return str(tmp_path / request.param)


def stock():
    return nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 3))


def sliced(rows=(4, 1)):
    """The outer module is a stock one, which slicenn has never been handed."""
    table = snn.SlicedEmbedding(6, 4, regions={"rows": list(rows)})
    return nn.Sequential(table, snn.SlicedLinear(4, 3, regions={"block": at[:2, 1:3]}))


@pytest.mark.parametrize("strict", [True, False])
def test_checkpoints_move_both_ways(file, strict):
    source, model, back = stock(), sliced(), stock()
    snn.train_only(model, "rows")
    source.save_weights(file)
    assert model.load_weights(file, strict=strict) is model
    same(snn.leaf(model, "rows"), source.layers[0].weight[[4, 1]])
    assert MLX.trainable(model) == {"layers.0.weight:rows"}
    model.save_weights(file)
    same_parameters(back.load_weights(file), source)


def test_leaf_keys_load_only_into_the_same_elements():
    source, model = sliced(), sliced()
    adapter = tree_flatten(source.parameters())  # as mlx-lm's trainer saves it
    model.load_weights(adapter)
    for loaded, saved in zip(model.layers, source.layers, strict=True):
        same(loaded.weight, saved.weight)
    for other in (sliced(rows=(4, 2)), stock()):
        before = MLX.everything(other)
        with pytest.raises(SliceError, match="hold other elements than this model's"):
            other.load_weights(adapter, strict=False)
        assert MLX.everything(other) == before


def test_wrong_checkpoints_change_nothing():
    model, weights = sliced(), tree_flatten(stock().parameters())
    before = MLX.everything(model)
    with pytest.raises(SliceError, match=r"layers\.1\.weight: the checkpoint has \(1, 4\)"):
        model.load_weights([weights[0], ("layers.1.weight", mx.zeros((1, 4)))], strict=False)
    with pytest.raises(SliceError, match=r"'layers\.0\.weight': missing"):
        model.load_weights(weights[1:])
    with pytest.raises(ValueError, match="not in model"):
        model.load_weights([*weights, ("other", mx.zeros(1))])
    assert MLX.everything(model) == before


def wide(region=at[-2:]):
    model = stock()
    model.set_dtype(mx.bfloat16)
    snn.split(model, "layers.0", {"new": region}, dtype=mx.float32)
    return model


def test_a_wide_region_adds_a_key_and_loses_no_bits(file):
    model, resumed, plain = wide(), wide(), stock()
    snn.leaf(model, "new")[:] = random(2, 4)
    model.save_weights(file)
    same_parameters(resumed.load_weights(file), model)
    assert len(mx.load(file)) == len(tree_flatten(plain.parameters())) + 1
    same(
        plain.load_weights(file, strict=False).layers[0].weight[-2:],
        random(2, 4).astype(mx.bfloat16),
    )
    edited = mx.load(file) | {"layers.0.weight": mx.ones((6, 4), mx.bfloat16)}
    same(snn.leaf(resumed.load_weights(list(edited.items())), "new"), mx.ones((2, 4)))


@pytest.mark.parametrize("region", [at[-2:], at[:]], ids=["with rest", "without"])
def test_set_dtype_keeps_a_wide_region(region):
    model, ids = wide(region), mx.array([5])
    rows = random(*snn.leaf(model, "new").shape)
    snn.leaf(model, "new")[:] = rows
    for dtype in (mx.float16, mx.float32, mx.bfloat16):
        model.set_dtype(dtype)
        same(model.layers[0](ids), rows[-1:].astype(dtype))
        assert model(ids).dtype == dtype
    same(snn.leaf(model, "new"), rows)
    model.layers[0].weight[0] = 0
    same(snn.leaf(model, "new")[1:], rows[1:])


def test_set_dtype_casts_other_regions():
    model = sliced()
    model.set_dtype(mx.float16)
    assert all(leaf.dtype == mx.float16 for leaf in snn.leaves(model).values())


def test_files_of_float64_are_refused(tmp_path):
    with mx.stream(mx.cpu):
        tensor = snn.SlicedTensor(mx.ones(3, mx.float64), {"first": at[0]})
        with pytest.raises(SliceError, match="no files of float64"):
            snn.save_regions(tensor, tmp_path / "regions.safetensors")
