"""Regions over 4-bit weights: bitsandbytes' NF4 in torch, and MLX's own."""

import copy

import numpy as np
import pytest

from slicenn import SliceError, at
from tests.contract.backends import assert_close, assert_equal, normal

X = normal(5, 64, seed=3)
REGIONS = {
    "inputs": {"part": at[:, [40, 3, 17]]},
    "outputs": {"part": at[[5, 2]]},
    "blocks": {"part": at[[6, 1], 8:24], "left": at[:, :2]},
}
each_kind = pytest.mark.parametrize("regions", REGIONS.values(), ids=REGIONS)


def pair(b):
    """A quantized layer, and the layer of the floats that it stands for."""
    floats = b.seeded(b.nn.Linear(64, 8))
    packed, values = b.quantized(floats)
    b.set(floats, "weight", values)
    return packed, floats


def loss(b):
    return lambda layer: b.tanh(layer(b.array(X)) / 4).sum()


def train(b, layer, regions):
    b.snn.split(layer, "", regions)
    b.snn.grow(layer, "", 2)
    b.snn.train_only(layer, *regions, "new")
    b.train(layer, b.optimizer(layer, "SGD", 0.1, weight_decay=0.1), loss(b), 3)
    return layer


def output(b, layer):
    return b.numpy(layer(b.array(X)))


@each_kind
def test_it_trains_as_its_floats_do_and_unloads_to_its_bytes(b, regions):
    (packed, floats), (stock, _) = pair(b), pair(b)
    snapshot = b.snn.snapshot(packed)
    for layer in (packed, floats):
        train(b, layer, regions)
    assert_close(output(b, packed), output(b, floats), 1e-4)
    inputs = [b.gradient(lambda x, m=m: (m(x) ** 2).sum(), X) for m in (packed, floats)]
    assert_close(*inputs, 1e-3)
    assert_equal(b.values(packed)["weight:rest"], b.values(stock)["weight"])
    assert {a for a in snapshot.moved() if "weight" in a} == {f"weight:{r}" for r in regions}
    counts = [b.snn.summary(layer) for layer in (packed, floats)]
    assert [(each.trainable, each.total) for each in counts] == [(counts[1].trainable, 650)] * 2
    assert b.reach(packed, loss(b))["weight:part"] == "reached"
    assert b.snn.plot(packed, "").axes
    with b.snn.disabled(packed):
        assert_close(output(b, packed)[:, :8], output(b, stock), 1e-6)
    b.snn.unload(packed)
    assert type(packed) is type(stock)
    assert_equal(b.values(packed), b.values(stock))
    assert_equal(output(b, packed), output(b, stock))


@each_kind
@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 1), (1, 0)])
def test_files_go_between_floats_and_packed_weights(b, other, regions, source, target, tmp_path):
    layer = train(b, pair(b)[source], regions)
    b.snn.save_regions(layer, tmp_path / "file")
    original = other.seeded(other.nn.Linear(64, 8))
    base, expected = other.quantized(original)
    base, expected = (base, expected) if target == 0 else (original, other.read(original, "weight"))
    other.snn.load_regions(base, tmp_path / "file")
    expected = np.pad(expected, [(0, 2), (0, 0)])
    for name in [*regions, "new"]:
        saved = b.snn.leaf(layer, f"weight:{name}")
        assert_equal(other.numpy(other.snn.leaf(base, f"weight:{name}")), b.numpy(saved))
        where = b.index(layer).weights[0].partition.elements[name].key()
        expected[where] = b.numpy(saved)
    assert_close(output(other, base), X @ expected.T + b.read(layer, "bias"), 1e-4)


@each_kind
def test_merging(b, regions):
    packed, floats = (train(b, layer, regions) for layer in pair(b))
    again = copy.deepcopy(packed)
    with pytest.raises(SliceError, match="Pass requantize=False"):
        b.snn.merge(packed)
    b.snn.merge(packed, requantize=False)
    assert type(packed) is b.nn.Linear
    assert_close(b.read(packed, "weight"), b.read(floats, "weight"), 1e-4)
    b.snn.merge(again, requantize=True)
    assert type(again) is type(pair(b)[0])
    error = output(b, again) - output(b, floats)
    assert 0 < np.linalg.norm(error) < 0.1 * np.linalg.norm(output(b, floats))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("cannot train", lambda s, m: s.train_only(m, "rest")),
        ("cannot train", lambda s, m: s.unfreeze(m, "weight")),
        ("whole columns or blocks", lambda s, m: s.split(m, "", {"dots": at[1, 1] | at[2, 2]})),
        ("whole inputs or outputs", lambda s, m: s.choose(m, "", unit="elements")),
        ("must be whole rows", lambda s, m: s.grow(m, "", 64, axis=1)),
    ],
)
def test_refusals(b, message, call):
    packed = pair(b)[0]
    b.snn.split(packed, "", {"top": at[0]})
    before = b.everything(packed)
    with pytest.raises(SliceError, match=message):
        call(b.snn, packed)
    assert b.everything(packed) == before


def test_an_unsplit_packed_weight_cannot_be_selected_to_train(b):
    with pytest.raises(SliceError, match="cannot train"):
        b.snn.train_only(pair(b)[0], "weight")
