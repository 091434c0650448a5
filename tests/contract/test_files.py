"""Files, from each back end to each."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slicenn import SliceError, at
from tests import strategies
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, fit, normal


@pytest.fixture
def file(tmp_path):
    return tmp_path / "regions.safetensors"


def trained(b, split, *selectors):
    model = b.mlp()
    split(model, "a", {"rows": [4, 1]})
    split(model, "b", {"block": at[1:3, ::2], "dots": np.eye(6, k=-3, dtype=bool)})
    b.snn.grow(model, "c", 2)
    b.snn.train_only(model, "rows", "dots", "new", "b.bias", *selectors)
    b.train(model, b.optimizer(model, "SGD", 0.1), fit(b), 2)
    return model


@pytest.mark.parametrize("spell", [str, lambda path: path.with_suffix(".rows")])
def test_a_fresh_base_becomes_the_trained_model(b, other, split, file, spell):
    model, base = trained(b, split), other.mlp()
    b.snn.save_regions(model, spell(file))
    other.snn.freeze(base, "*")
    other.snn.load_regions(base, spell(file))
    assert_equal(other.values(base), b.values(model))
    assert other.trainable(base) == b.trainable(model)
    assert_close(other.numpy(fit(other)(base)), b.numpy(fit(b)(model)))
    assert len(list(file.parent.iterdir())) == 1


def test_every_save_of_a_model_has_the_same_bytes(b, split, file):
    model, found = trained(b, split), set()
    for _ in range(12):
        b.snn.save_regions(model, file)
        found.add(file.read_bytes())
    assert len(found) == 1


@settings(max_examples=15)
@given(st.data())
def test_any_regions_load(b, other, split, tmp_path_factory, data):
    shape = data.draw(strategies.shapes())
    regions, masks = data.draw(strategies.partitions(shape))
    file, start = tmp_path_factory.mktemp("any") / "regions.safetensors", normal(*shape)
    model, base = b.bare(start), other.bare(start)
    split(model, "table", regions)
    b.snn.train_only(model, *regions)
    b.step(model, b.optimizer(model, "SGD", 1.0), lambda m: (m() ** 2).sum())
    b.snn.save_regions(model, file)
    other.snn.load_regions(base, file)
    assert_close(other.numpy(base()), np.where(sum(masks.values()), -start, start))


def test_a_rest_that_trained_and_was_then_frozen_is_kept(b, other, split, file):
    model, base = trained(b, split, "rest"), other.mlp()
    b.snn.freeze(model, "rest")
    b.snn.save_regions(model, file)
    other.snn.load_regions(base, file)
    other.snn.save_regions(base, file)  # and by a second save too
    again = b.mlp()
    b.snn.load_regions(again, file)
    assert_equal(b.values(again), b.values(model))


def test_loading_into_a_model_split_that_way(b, split, file):
    model = trained(b, split)
    b.snn.save_regions(model, file, "new")
    saved = b.values(model)
    b.step(model, b.optimizer(model, "SGD", 0.1), fit(b))
    b.snn.load_regions(model, file)
    same = {address for address, v in b.values(model).items() if (v == saved[address]).all()}
    assert same & b.trainable(model) == {"c.weight:new", "c.bias:new"}


def test_wide_rows_of_a_half_precision_table_stay_exact_and_small(b, other, file):
    table, base = (e.cast(e.seeded(e.nn.Embedding(2000, 16)), e.bfloat16) for e in (b, other))
    rows = normal(3, 16)
    b.snn.grow(table, "", 3, init=b.array(rows), dtype=b.float32)
    b.snn.train_only(table, "new")
    b.snn.save_regions(table, file)
    other.snn.load_regions(base, file)
    assert_equal(other.values(base)["weight:new"], rows)
    assert base.weight.dtype == other.bfloat16
    assert file.stat().st_size < 4000


def test_a_cast_is_not_training(b, split, file):
    table = split(b.nn.Embedding(2000, 16), "", {"new": at[-1]})
    b.snn.train_only(table, "new")
    b.snn.save_regions(b.cast(table, b.bfloat16), file)
    assert file.stat().st_size < 4000


def test_another_base_is_refused(b, other, split, file):
    b.snn.save_regions(trained(b, split), file)
    base = other.mlp(seed=1)
    before = other.everything(base)
    with pytest.raises(SliceError, match="differ from those of the base"):
        other.snn.load_regions(base, file)
    assert other.everything(base) == before
    other.snn.load_regions(base, file, check_base=False)
    assert other.read(base, "c.weight").shape == (5, 6)


def test_paths(b, other, split, file):
    model = trained(b, split)
    b.snn.save_regions(model, file, "new")
    base = other.chain(head=other.mlp().c)
    with pytest.raises(SliceError, match=r"c\.weight: the file holds it, but the model does not"):
        other.snn.load_regions(base, file)
    other.snn.load_regions(base, file, paths={"c": "head"})
    assert_equal(other.read(base, "head.weight"), b.read(model, "c.weight"))


def test_bad_files(b, split, file):
    model = b.mlp()
    with pytest.raises(SliceError, match="cannot write there"):
        b.snn.save_regions(model, file / "inside")
    b.snn.save_regions(trained(b, split), file, "c.weight:new")
    before = b.everything(model)
    with pytest.raises(SliceError, match=r"c\.bias: it grew with its weight"):
        b.snn.load_regions(model, file)
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(SliceError, match="cut short"):
        b.snn.load_regions(model, file)
    assert b.everything(model) == before
    b.snn.freeze(model, "*")
    with pytest.raises(SliceError, match="nothing to save"):
        b.snn.save_regions(model, file)


def convolution(b, kind):
    """The same layer with a batch norm in either framework, and its output, channels first."""
    weight, x = normal(4, 3, 2, 5), normal(2, 3, 6, 7, seed=1)  # outputs, inputs, height, width
    norm = b.nn.BatchNorm2d(4) if b is TORCH else b.nn.BatchNorm(4)
    model = b.seeded(b.chain(conv=getattr(b.nn, kind)(3, 4, (2, 5)), norm=norm))
    order = (0, 2, 3, 1) if b is MLX else (0, 1, 2, 3) if kind == "Conv2d" else (1, 0, 2, 3)
    b.set(model, "conv.weight", weight.transpose(order))
    x = b.array(x.transpose(0, 2, 3, 1) if b is MLX else x)
    return (
        model,
        x,
        lambda: b.numpy(model.eval()(x)).transpose((0, 3, 1, 2) if b is MLX else range(4)),
    )


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
@pytest.mark.parametrize("selection", ["channels", "mask"])
def test_convolutions_change_layout_and_bring_their_statistics(
    b, other, split, file, kind, selection
):
    model, x, output = convolution(b, kind)
    base, _, loaded = convolution(other, kind)
    region = at[[2, 0]] if selection == "channels" else normal(*model.conv.weight.shape) > 1
    split(model, "conv", {"part": region})
    b.snn.train_only(model, "part")
    b.train(model, b.optimizer(model, "Adam", 0.5), lambda m: (m(x) ** 3).sum(), 2)
    b.snn.save_regions(model, file)
    assert abs(loaded() - output()).max() > 0.1
    other.snn.load_regions(base, file)
    assert_close(loaded(), output(), 1e-4)
