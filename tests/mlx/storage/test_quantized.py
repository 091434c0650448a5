import copy

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import slicenn.mlx as snn
from slicenn.mlx import SliceError, at
from tests.contract.backends import MLX
from tests.mlx.helpers import close, random, same, same_parameters, stepper

IDS, X = mx.array([[0, 5, 2], [7, 5, 1]]), random(3, 64)


@pytest.fixture(params=[{"bits": 4}, {"bits": 3, "group_size": 32}, {"mode": "mxfp4"}], ids=str)
def table(request):
    return MLX.seeded(nn.Embedding(8, 64)).to_quantized(**request.param)


def unpacked(layer):
    options = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
    return mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **options)


def trained(table):
    """Splits, grows and trains `table`. Returns the floats that it should now stand for."""
    expected = unpacked(table)
    snn.split(table, "", {"rows": [5, 2]}, dtype=mx.float32)
    snn.grow(table, "", 2, dtype=mx.float32)
    stepper(table, optim.Adam(0.1), lambda m: (m.as_linear(m(IDS)) ** 2).sum())()
    expected[[5, 2]] = snn.leaf(table, "rows")
    return mx.concatenate([expected, snn.leaf(table, "new").astype(expected.dtype)])


@pytest.mark.parametrize("region", [at[[5, 2]], at[:]])
def test_a_split_changes_nothing_and_merges_back_bit_for_bit(table, region):
    stock = copy.deepcopy(table)
    snn.split(table, "", {"rows": region})
    same(table(IDS), stock(IDS))
    close(table.as_linear(X), stock.as_linear(X), 1e-4)
    snn.merge(table, requantize=True)
    same_parameters(table, stock)
    assert type(table) is nn.QuantizedEmbedding
    assert not table.trainable_parameters()


def test_regions_train_as_floats_while_rest_stays_packed(table):
    packed, before = mx.array(table.weight), snn.snapshot(table)
    expected = trained(table)
    same(snn.leaf(table, "rest"), packed)
    same(table(mx.arange(10)), expected)
    close(table.as_linear(X), X @ expected.T, 2e-2 if table.mode == "mxfp4" else 1e-4)
    assert list(before.moved()) == ["weight:rows"]
    assert table.num_embeddings == 10
    assert (snn.summary(table).trainable, snn.summary(table).total) == (4 * 64, 10 * 64)


def test_a_linear_layer_has_the_gradients_of_its_floats():
    layer = MLX.seeded(nn.Linear(64, 6)).to_quantized()
    floats = nn.Linear(64, 6).update({"weight": unpacked(layer), "bias": layer.bias})
    for each in (layer, floats):
        snn.split(each, "", {"rows": at[::2]})
        snn.grow(each, "", 1)
        snn.train_only(each, "rows", "new")
    found, expected = (
        MLX.gradients(each, lambda m: mx.tanh(m(X)).sum()) for each in (layer, floats)
    )
    assert list(found) == list(expected)
    for address in expected:
        close(found[address], expected[address], 1e-4)
    close(*(mx.grad(lambda x, m=m: (m(x) ** 2).sum())(X) for m in (layer, floats)), 1e-3)
    assert "output_dims=7" in repr(layer)
    with pytest.raises(SliceError, match="'bias' is still split"):
        snn.merge(layer, "weight", requantize=False)
    snn.merge(layer, requantize=False)
    assert type(layer) is nn.Linear
    close(layer(X), floats(X))


def test_merging_needs_a_choice(table):
    old = unpacked(table)
    expected = trained(table)
    with pytest.raises(SliceError, match=r"weight: it is quantized.*requantize=False.*=True"):
        snn.merge(table)
    packed = copy.deepcopy(table)
    snn.merge(packed, requantize=True)
    others, changed = [0, 1, 3, 4, 6, 7], [2, 5, 8, 9]
    same(unpacked(packed)[others], old[others])
    options = {"group_size": table.group_size, "bits": table.bits, "mode": table.mode}
    same(packed.weight[changed], mx.quantize(expected[changed], **options)[0])
    snn.merge(table, requantize=False)
    assert type(table) is nn.Embedding
    assert list(table.parameters()) == ["weight"]
    same(table.weight, expected)


def test_packed_rows_never_wake(table):
    snn.grow(table, "", 1)
    table.unfreeze()
    assert not any("rest" in key for key in table.trainable_parameters())
    with pytest.raises(SliceError, match=r"weight:rest: .*uint32 cannot train"):
        snn.unfreeze(table, "rest")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "weight: .* must be whole rows",
            lambda t, _: snn.split(t, "", {"two": at[0, 0] | at[1, 1]}),
        ),
        ("weight: .* must be whole rows", lambda t, _: snn.grow(t, "", 64, name="more", axis=1)),
        ("scales: it is part of how", lambda t, _: snn.split(t, "scales", {"top": at[0]})),
        ("weight: it is partly packed", lambda t, _: t.weight.T),
        ("weight: it is partly packed", lambda t, _: t.weight[0]),
        ("weight: it is partly packed", lambda t, _: t.update({"weight": None}, strict=False)),
        ("weight:rest: .* no packed rows", lambda t, file: snn.save_regions(t, file, "*")),
    ],
)
def test_refusals(tmp_path, message, call):
    table = nn.QuantizedEmbedding(8, 64)
    snn.grow(table, "", 1)
    before = MLX.everything(table)
    with pytest.raises(SliceError, match=message):
        call(table, tmp_path / "regions.safetensors")
    assert MLX.everything(table) == before


def test_quantizing_after_a_split_packs_rest_alone():
    model = MLX.seeded(nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 4)))
    stock = copy.deepcopy(model)
    nn.quantize(stock)
    snn.split(model, "layers.?", {"top": at[:2]})
    snn.grow(model, "layers.0", 1)
    snn.train_only(model, "top")
    expected = [unpacked(layer) for layer in stock.layers]
    expected[0] = mx.concatenate([expected[0], snn.leaf(model, "new")])
    for rows, layer in zip(expected, model.layers, strict=True):
        rows[:2] = layer.weight[:2]
    flags, bias = MLX.trainable(model), model.layers[1].bias
    nn.quantize(model)
    assert isinstance(model.layers[0], nn.QuantizedEmbedding)
    assert snn.leaf(model, "layers.1.weight:rest").dtype == mx.uint32
    close(model(mx.arange(9)), expected[0] @ expected[1].T + bias, 1e-4)
    assert MLX.trainable(model) == flags


def test_quantizing_raises_for_single_elements():
    points = {"two": at[0, 0] | at[1, 1]}
    model = nn.Sequential(nn.Linear(64, 64), snn.SlicedLinear(64, 4, regions=points))
    before = MLX.everything(model)
    with pytest.raises(
        SliceError, match="weight: on a quantized layer, regions must be whole rows"
    ):
        nn.quantize(model)
    assert MLX.everything(model) == before
    rows = snn.SlicedLinear(64, 4, bias=False, regions={"top": at[0]})
    with pytest.raises(SliceError, match="weight: a QQLinear cannot hold regions"):
        rows.to_quantized(mode="nvfp4", quantize_input=True)


def test_checkpoints(table, tmp_path):
    file, stock = str(tmp_path / "weights.safetensors"), copy.deepcopy(table)
    resumed, base = copy.deepcopy(table), copy.deepcopy(table)
    expected = trained(table)
    table.save_weights(file)
    snn.split(resumed, "", {"rows": [5, 2]}, dtype=mx.float32)
    stock.save_weights(str(tmp_path / "stock.npz"))
    snn.leaf(resumed, "rows")[:] = 0
    same(resumed.load_weights(str(tmp_path / "stock.npz"))(IDS), stock(IDS))
    snn.grow(resumed, "", 2, dtype=mx.float32)
    same(resumed.load_weights(file)(mx.arange(10)), expected)
    same(snn.leaf(resumed, "new"), snn.leaf(table, "new"))
    snn.save_regions(table, tmp_path / "regions.safetensors")
    snn.load_regions(base, tmp_path / "regions.safetensors")
    same(base(mx.arange(10)), expected)


def test_rows_that_barely_moved_survive_a_checkpoint(table, tmp_path):
    snn.split(table, "", {"rows": at[:]}, dtype=mx.float32)
    resumed = copy.deepcopy(table)
    snn.leaf(table, "rows")[::2] += 1e-4
    table.save_weights(str(tmp_path / "weights.npz"))
    same(
        snn.leaf(resumed.load_weights(str(tmp_path / "weights.npz")), "rows"),
        snn.leaf(table, "rows"),
    )


def test_a_file_with_other_rows_does_not_load_into_packed_ones(tmp_path):
    snn.save_regions(snn.SlicedEmbedding(8, 64, regions={"top": at[0]}), tmp_path / "all", "*")
    with pytest.raises(SliceError, match="weight: the file has values for rows that are packed"):
        snn.load_regions(nn.QuantizedEmbedding(8, 64), tmp_path / "all")


def test_columns_of_a_table_survive_a_checkpoint_and_leave_their_neighbours_alone(table, tmp_path):
    expected = unpacked(table)
    snn.split(table, "", {"columns": at[:, [40, 3]]}, dtype=mx.float32)
    resumed = copy.deepcopy(table)
    stepper(table, optim.Adam(0.5), lambda m: (m.as_linear(m(IDS)) ** 2).sum())()
    expected[:, [40, 3]] = snn.leaf(table, "columns")
    table.save_weights(str(tmp_path / "weights.npz"))
    same(resumed.load_weights(str(tmp_path / "weights.npz"))(mx.arange(8)), expected)


def test_quantizing_after_training_packs_the_base_under_the_regions():
    model = MLX.seeded(nn.Sequential(nn.Linear(64, 8)))
    stock = copy.deepcopy(model)
    snn.choose(model, share=0.1)
    snn.train_only(model, "chosen")
    stepper(model, optim.Adam(0.5), lambda m: (m(X) ** 2).sum())()
    for each in (model, stock):
        nn.quantize(each)
    assert abs(model(X) - stock(X)).max() > 0.1
    snn.unload(model)
    same_parameters(model, stock)


@pytest.mark.parametrize("packed", [False, True])
def test_gradients_choose_in_a_frozen_block_that_is_checkpointed(packed):
    layer = MLX.seeded(nn.Linear(64, 8))
    model = nn.Sequential(layer.to_quantized() if packed else layer, nn.LayerNorm(8))
    model.layers[0].freeze()
    plain, y = copy.deepcopy(model), random(3, 8)
    options = {"share": 0.25, "by": "gradient", "batches": [X, 2 * X]}
    snn.choose(plain, loss=lambda m, x: (m(x) * y).sum(), **options)
    snn.choose(model, loss=lambda m, x: (nn.utils.checkpoint(m)(x) * y).sum(), **options)
    same_parameters(model, plain)
    assert snn.summary(model).trainable == 8 * 16 + 16


def test_columns_keep_their_bits_in_a_checkpoint_that_loads_over_other_values(table, tmp_path):
    other, file = copy.deepcopy(table), str(tmp_path / "weights.safetensors")
    other.weight = mx.zeros_like(other.weight)
    for each in (table, other):
        snn.choose(each, "", share=0.1)
    stepper(table, optim.Adam(0.01), lambda m: (m.as_linear(X) ** 2).sum())()
    table.save_weights(file)
    other.load_weights(file)
    same(snn.leaf(other, "chosen"), snn.leaf(table, "chosen"))

    arrays = {key: 9 + array if ":" in key else array for key, array in mx.load(file).items()}
    other.load_weights(list(arrays.items()))  # the stock keys win
    close(snn.leaf(other, "chosen"), snn.leaf(table, "chosen"), 0.1)
