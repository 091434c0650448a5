"""Gradient flow, and the tools that show what trains."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

from slicenn import SliceError, at
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, fit, normal

X = np.float32([1, 2, 3])


def test_stop_gradient(b):
    for where in (at[2], at[-1:], [2], slice(2, 3), np.array([False, False, True]), b.array(X > 2)):
        stop = lambda x, where=where: b.snn.stop_gradient(x, where)  # noqa: E731
        assert_equal(b.numpy(stop(b.array(X))), X)
        assert_close(b.gradient(lambda x, stop=stop: (stop(x) ** 3).sum(), X), [3, 12, 0])
    assert_equal(b.gradient(lambda x: (b.snn.stop_gradient(x) * x).sum(), X), X)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_stopped_gradient_is_exactly_zero(b, bad):
    upstream = b.array(np.float32([2, bad, bad]))
    assert_equal(
        b.gradient(lambda x: (b.snn.stop_gradient(x, at[1:]) * upstream).sum(), X), [2, 0, 0]
    )


def test_scale_gradient(b):
    x, columns = normal(2, 3), np.array([True, False, True])
    assert_equal(b.numpy(b.snn.scale_gradient(b.array(x), -3.0)), x)
    assert_close(b.gradient(lambda x: (b.snn.scale_gradient(x, -3) ** 2).sum(), x), -6 * x)
    found = b.gradient(lambda x: b.snn.scale_gradient(x, b.array(X), columns).sum(), x)
    assert_equal(found, [[1, 1, 3]] * 2)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("int.*no gradient", lambda b: b.snn.stop_gradient(b.array([1, 2, 3]), at[2])),
        ("int.*no gradient", lambda b: b.snn.scale_gradient(b.array([1, 2, 3]), 2)),
        ("does not broadcast", lambda b: b.snn.stop_gradient(b.array(X), b.array([True, False]))),
        ("out of range", lambda b: b.snn.stop_gradient(b.array(X), at[3])),
        ("neither booleans nor", lambda b: b.snn.stop_gradient(b.array(X), b.array(X))),
        ("finite real number", lambda b: b.snn.scale_gradient(b.array(X), np.nan)),
    ],
)
def test_bad_input(b, message, call):
    with pytest.raises(SliceError, match=message):
        call(b)


def test_reach(b, split):
    model, x = b.mlp(), b.array(normal(2, 4))
    split(model, "b.weight", {"top": at[:2]})
    b.snn.freeze(model, "rest", "c.bias")
    before = b.everything(model)
    assert b.reach(model, lambda m: m.b(b.snn.stop_gradient(m.a(x))).sum()) == {
        "a.weight": "unreached",
        "a.bias": "unreached",
        "b.weight:rest": "frozen",
        "b.weight:top": "reached",
        "b.bias": "reached",
        "c.weight": "unreached",
        "c.bias": "frozen",
    }
    assert b.everything(model) == before


def test_a_snapshot_is_a_copy_and_follows_a_split(b, split):
    model = b.mlp()
    before, start = b.snn.snapshot(model), b.read(model, "b.weight")
    split(model, "b.weight", {"block": at[1:3, 2:]})
    b.snn.train_only(model, "block")
    assert before.moved() == {}
    b.step(model, b.optimizer(model, "SGD", 0.1), fit(b))
    b.set(model, "c.bias", b.read(model, "c.bias") + 2)
    change = abs(b.read(model, "b.weight") - start).max()
    assert_close(before.moved(), {"b.weight:block": change, "c.bias": 2})
    before.assert_unchanged("rest", "a")
    with pytest.raises(AssertionError, match=r"b\.weight:block moved"):
        before.assert_unchanged("b")


def summarised(b, split):
    model = b.mlp()
    split(model, "b", {"block": at[1:3, 2:]})
    b.snn.grow(model, "c", 2)
    b.snn.train_only(model, "block", "new")
    return b.snn.summary(model, b.optimizer(model, "SGD", 0.001, {"new": 0.1}))


def test_summary(b, split):
    summary = summarised(b, split)
    assert (summary.trainable, summary.total) == (8 + 2 * 7, 6 * 5 + 6 * 7 + 5 * 7)
    found = [(r.address, r.selection, r.shape, r.dtype, r.lr) for r in summary if r.trainable]
    assert found == [
        ("b.weight:block", "[1:3, 2:6]", (2, 4), "float32", 0.001),
        ("c.weight:new", "[3:5, :]", (2, 6), "float32", 0.1),
        ("c.bias:new", "[3:5]", (2,), "float32", 0.1),
    ]


def test_a_summary_prints_alike_in_both(split):
    assert str(summarised(MLX, split)) == str(summarised(TORCH, split))


def pixels(b, split, frozen):
    matplotlib.use("agg")
    model = b.mlp()
    split(model, "b", {"top": at[:2], "block": at[3:, :2]})
    b.snn.freeze(model, frozen)
    figure = b.snn.plot(model, "b")
    figure.canvas.draw()
    drawn = np.array(figure.canvas.buffer_rgba())
    pyplot.close(figure)
    return drawn


def test_a_plot_shows_what_is_frozen_and_is_alike_in_both(split):
    drawn = pixels(MLX, split, "top")
    assert np.array_equal(drawn, pixels(TORCH, split, "top"))
    assert not np.array_equal(drawn, pixels(MLX, split, "block"))


def test_a_plot_is_of_one_weight(b):
    with pytest.raises(SliceError, match="names 3 weights"):
        b.snn.plot(b.mlp(), "*.weight")
