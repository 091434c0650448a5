"""Selectors, freezing and optimizers."""

import numpy as np
import pytest

from slicenn import SliceError, at
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, fit, normal

A = {"a.weight:rest", "a.weight:top", "a.bias:rest", "a.bias:top"}


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["top"], {"a.weight:top", "a.bias:top", "c.weight:top"}),
        (["a"], A),
        (["a:top", "c.bias"], {"a.weight:top", "a.bias:top", "c.bias"}),
        (["*.bias"], {"a.bias:rest", "a.bias:top", "b.bias", "c.bias"}),
        (["*weight:t*"], {"a.weight:top", "c.weight:top"}),
        (["rest"], {"a.weight:rest", "a.bias:rest", "c.weight:rest"}),
    ],
)
def test_selectors(b, split, selectors, expected):
    model = b.mlp()
    split(model, "a", {"top": at[:2]})
    split(model, "c.weight", {"top": at[:1]})
    everything = set(b.snn.leaves(model))
    assert set(b.snn.leaves(model, *selectors)) == expected
    b.snn.freeze(model, *selectors)
    assert b.trainable(model) == everything - expected
    b.snn.unfreeze(model, *selectors)
    assert b.trainable(model) == everything
    b.snn.train_only(model, *selectors)
    assert set(b.gradients(model, fit(b))) == expected


def test_a_name_that_is_both_a_region_and_a_path(b, split):
    model = b.mlp()
    split(model, "a", {"b": at[:2]})
    with pytest.raises(SliceError, match="both a region and a path"):
        b.snn.freeze(model, "b")


def test_the_middle_of_a_vector_converges(b):
    start, target = normal(10), normal(10, seed=1)
    vector = b.snn.SlicedTensor(b.array(start), {"middle": at[2:-2]})
    b.snn.train_only(vector, "middle")
    b.train(
        vector, b.optimizer(vector, "SGD", 0.4), lambda m: ((m() - b.array(target)) ** 2).sum(), 12
    )
    found = b.numpy(vector())
    assert_close(found[2:-2], target[2:-2])
    assert_equal(found[[0, 1, 8, 9]], start[[0, 1, 8, 9]])


def test_a_frozen_block_of_a_3d_tensor(b, split):
    start = normal(4, 12, 2)
    tensor = split(b.bare(start), "table", {"block": at[1:3, 5:10, :]})
    b.snn.freeze(tensor, "block")
    b.train(tensor, b.optimizer(tensor, "AdamW", 0.1), lambda m: m().sum(), 2)
    assert_equal(b.numpy(tensor()) == start, at[1:3, 5:10, :].mask(start.shape))


def test_two_rates_in_one_layer(b):
    layer = b.snn.SlicedLinear(10, 10, regions={"left": at[:, :5], "right": at[:, 5:]})
    before = b.read(layer, "weight")
    b.step(layer, b.optimizer(layer, "Adam", 1e-3, {"left": 1.0}), fit(b, (3, 10)))
    assert_close(
        abs(b.read(layer, "weight") - before), np.tile([1.0] * 5 + [1e-3] * 5, (10, 1)), 1e-4
    )


def test_frozen_rows_do_not_drift_under_weight_decay(b, split):
    layer = split(b.nn.Linear(3, 4), "", {"kept": at[:2]})
    before = b.read(layer, "weight")
    b.snn.freeze(layer, "kept")
    b.train(layer, b.optimizer(layer, "AdamW", 0.01, weight_decay=0.1), fit(b, (5, 3)), 20)
    assert_equal(b.read(layer, "weight")[:2], before[:2])
    assert (b.read(layer, "weight")[2:] != before[2:]).all()


@pytest.mark.parametrize("frozen", ["b", "b:top", "b:rest"])
def test_gradients_flow_through_what_is_frozen(b, split, frozen):
    model = b.mlp()
    expected = b.gradients(b.mlp(), fit(b))["a.weight"]
    split(model, "b", {"top": at[:2]})
    b.snn.freeze(model, frozen)
    assert_close(b.gradients(model, fit(b))["a.weight"], expected)


def test_state_covers_only_what_trains(b, split):
    table = split(b.nn.Embedding(1000, 8), "", {"new": at[-2:]})
    b.snn.train_only(table, "new")
    optimizer = b.optimizer(table, "Adam", 0.1)
    b.step(table, optimizer, lambda m: m(b.array([3, 999])).sum())
    assert b.state_size(optimizer) == 2 * (2 * 8)


def test_a_leaf_claimed_twice(b):
    layer = b.snn.SlicedLinear(3, 4, regions={"top": at[:2]})
    with pytest.raises(SliceError, match="bias:top is claimed by both 'top' and 'bias'"):
        b.optimizer(layer, "SGD", 0.1, {"top": 1.0, "bias": 2.0})


def test_a_block_frozen_in_mid_run_is_like_writing_it_back(b, split):
    model, twin, block = b.mlp(), b.mlp(), np.s_[2:4, 2:4]
    optimizer, twins = b.optimizer(model, "Adam", 0.05), b.optimizer(twin, "Adam", 0.05)
    b.train(model, optimizer, fit(b), 3)
    b.train(twin, twins, fit(b), 3)
    kept = b.read(model, "b.weight")[block]
    split(model, "b", {"block": at[block]}, optimizer=optimizer)
    b.snn.freeze(model, "block")
    for _ in range(3):
        b.step(model, optimizer, fit(b))
        b.step(twin, twins, fit(b))
        restored = b.read(twin, "b.weight")
        restored[block] = kept
        b.set(twin, "b.weight", restored)
    assert_equal(b.read(model, "b.weight")[block], kept)
    assert_close(b.read(model, "b.weight"), b.read(twin, "b.weight"))


def test_splitting_and_merging_in_mid_run_change_no_step(b, split):
    model, twin = b.mlp(), b.mlp()
    optimizer, twins = (b.optimizer(m, "Adam", 0.05, {"a": 0.01}) for m in (model, twin))
    changes = [
        lambda: split(model, "?", {"first": at[0]}, optimizer=optimizer),
        lambda: split(model, "a", {"dots": at[[5, 2], 1::2]}, optimizer=[optimizer]),
        lambda: b.snn.merge(model, optimizer=optimizer),
        lambda: None,
    ]
    for change in changes:
        b.train(model, optimizer, fit(b), 2)
        change()
    b.train(twin, twins, fit(b), 8)
    assert_close(b.values(model), b.values(twin))


def test_merging_leaves_that_an_optimizer_treats_differently(b, split):
    layer = split(b.nn.Linear(4, 4), "", {"top": at[:2]})
    with pytest.raises(SliceError, match="weight: its leaves are not all in the same"):
        b.snn.merge(layer, optimizer=b.optimizer(layer, "Adam", 0.1, {"top": 0.2}))
    optimizer = b.optimizer(layer, "Adam", 0.1)
    b.step(layer, optimizer, fit(b))
    b.snn.freeze(layer, "top")
    b.step(layer, optimizer, fit(b))
    with pytest.raises(SliceError, match="weight: its leaves have different step counts"):
        b.snn.merge(layer, optimizer=optimizer)


def test_state_that_cannot_be_divided(b, split):
    model = b.mlp()
    optimizer = b.optimizer(model, "Adafactor", 0.01)
    b.step(model, optimizer, fit(b))
    before = b.everything(model)
    with pytest.raises(SliceError, match=r"a\.weight: Adafactor's state is not kept element by"):
        split(model, "a", {"top": at[:2]}, optimizer=optimizer)
    assert b.everything(model) == before


def test_an_optimizer_that_was_left_out_warns(b, split):
    model = b.mlp()
    optimizer = b.optimizer(model, "SGD", 0.1)
    split(model, "a.weight", {"top": at[:2]})
    with pytest.warns(UserWarning, match=r"a\.weight.*Pass optimizer="):
        b.step(model, optimizer, fit(b))


def five_steps(b, split, kind, options):
    """A run that uses every verb, and freezes, unfreezes and grows on the way."""

    def forward(model, ids):
        return b.tied_head(model.table, b.tanh(model.mix(model.norm(model.table(ids)))))

    parts = {"table": b.nn.Embedding(9, 4), "norm": b.nn.LayerNorm(4), "mix": b.nn.Linear(4, 4)}
    model, ids = b.seeded(b.model(forward, **parts)), b.array([[0, 7, 2], [8, 2, 5]])
    split(model, "table", {"words": [7, 2]})
    split(model, "mix", {"left": at[:, 0], "dots": np.eye(4, k=1, dtype=bool)})
    split(model, "norm.weight", {"first": at[0]})
    b.snn.train_only(model, "words", "left", "dots", "first", "mix.bias")
    optimizer = b.optimizer(model, kind, 0.01, {("words", "dots"): 0.03}, **options)
    changes = [
        lambda: None,
        lambda: b.snn.freeze(model, "left"),
        lambda: b.snn.grow(model, "table", 2, optimizer=optimizer),
        lambda: b.snn.unfreeze(model, "left", "mix:rest"),
        lambda: None,
    ]
    for change in changes:
        change()
        b.step(model, optimizer, lambda m: ((m(ids) - 0.3) ** 2).mean())
    return b.values(model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("AdamW", {"weight_decay": 0.1})],
)
def test_five_steps_agree_across_back_ends(split, kind, options):
    assert_close(five_steps(MLX, split, kind, options), five_steps(TORCH, split, kind, options))
