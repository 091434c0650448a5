"""`choose`, functions as regions, and merging single regions."""

import numpy as np
import pytest

from slicenn import SliceError, at
from tests.contract.backends import MLX, TORCH, assert_close, assert_equal, fit, normal

AXES = {"inputs": 0, "outputs": 1, "elements": ()}  # those that a unit spans


def best(scores, unit, count):
    """The mask of the `count` units with the greatest norm."""
    norms = np.square(scores.astype(float)).sum(AXES[unit], keepdims=True)
    return np.broadcast_to(norms >= np.sort(norms, None)[-count], scores.shape)


@pytest.mark.parametrize("unit", AXES)
def test_a_share_trains_as_it_would_under_a_mask(b, unit):
    model, stock = b.mlp(), b.mlp()
    b.snn.choose(model, share=1 / 3, unit=unit)
    assert_close(b.numpy(fit(b)(model)), b.numpy(fit(b)(stock)))
    assert len(b.trainable(model)) == len(b.snn.leaves(model))
    b.snn.train_only(model, "chosen")
    mask, gradient = b.mask(model, "b.weight", "chosen"), b.gradients(stock, fit(b))["b.weight"]
    assert mask.sum() == 12
    assert_close(b.gradients(model, fit(b))["b.weight:chosen"].ravel(), gradient[mask])
    assert ("b.bias:chosen" in b.trainable(model)) == (unit == "outputs")
    b.train(model, b.optimizer(model, "AdamW", 0.1, weight_decay=0.5), fit(b), 3)
    assert_equal(b.read(model, "b.weight") != b.read(stock, "b.weight"), mask)


@pytest.mark.parametrize("unit", AXES)
def test_a_seed_gives_one_choice_in_both_back_ends(unit):
    def chosen(b, seed, noise):
        model = b.chain(a=b.nn.Linear(40, 30), b=b.nn.Linear(40, 30))
        b.seed(noise)
        b.snn.choose(model, share=0.2, unit=unit, seed=seed)
        drawn = b.read(b.nn.Linear(2, 2), "weight")
        b.seed(noise)
        assert_equal(b.read(b.nn.Linear(2, 2), "weight"), drawn)
        return np.array([b.mask(model, f"{layer}.weight", "chosen") for layer in "ab"])

    first = chosen(TORCH, 1, 0)
    assert_equal(chosen(MLX, 1, 5), first)
    assert (chosen(TORCH, 2, 0) != first).any()
    assert (first[0] != first[1]).any()


@pytest.mark.parametrize("unit", AXES)
@pytest.mark.parametrize("by", ["magnitude", "gradient", "function"])
def test_the_highest_scores_win(b, unit, by):
    model, stock = b.mlp(), b.mlp()
    batches = [b.array(normal(5, 4, seed=seed)) for seed in range(3)]

    def loss(model, x):
        return (model(x) ** 2).sum()

    weight = b.read(stock, "b.weight")
    scores, options = {
        "magnitude": (weight, {"by": by}),
        "function": (weight + 9, {"by": lambda values: values + 9}),
        "gradient": (
            b.gradients(stock, lambda m: sum(loss(m, x) for x in batches))["b.weight"],
            {"by": by, "loss": loss, "batches": iter(batches)},
        ),
    }[by]
    b.snn.freeze(model, "a")
    b.snn.choose(model, share=1 / 3, unit=unit, **options)
    count = 12 if unit == "elements" else 2
    assert_equal(b.mask(model, "b.weight", "chosen"), best(scores, unit, count))
    assert model.training
    assert {a for a in b.trainable(model) if a.startswith("a.")} <= set(
        b.snn.leaves(model, "chosen")
    )


def test_gradients_choose_in_a_quantized_layer(b):
    packed, floats = b.quantized(b.seeded(b.nn.Linear(64, 8)))
    x = normal(5, 64)
    gradient = 2 * (x @ floats.T + b.read(packed, "bias")).T @ x
    options = {"loss": lambda m, x: (m(x) ** 2).sum(), "batches": [b.array(x)]}
    b.snn.choose(packed, "", share=1 / 8, by="gradient", **options)
    assert_equal(b.mask(packed, "weight", "chosen"), best(gradient, "inputs", 8))


def test_a_second_choice_takes_what_is_left(b):
    layer = b.nn.Linear(10, 4)
    b.snn.choose(layer, "", share=0.6)
    b.snn.choose(layer, "", share=0.3, name="more")
    assert (b.mask(layer, "weight", "chosen") | b.mask(layer, "weight", "more")).sum() == 36


def test_the_head_and_embeddings_are_left_out(b):
    parts = {"table": b.nn.Embedding(9, 4), "mix": b.nn.Linear(4, 4), "lm_head": b.nn.Linear(4, 9)}
    model = b.cast(b.chain(**parts), b.bfloat16)
    b.snn.choose(model)
    ((address, leaf),) = b.snn.leaves(model, "chosen").items()
    assert (address, tuple(leaf.shape), leaf.dtype) == ("mix.weight:chosen", (4, 1), b.float32)


def test_a_function_serves_weights_of_many_shapes(b):
    model, stock = b.mlp(), b.mlp()
    b.snn.split(model, "*.weight", {"large": lambda weight: abs(weight) > 0.4}, overlay=True)
    for path in ("a.weight", "c.weight"):
        assert_equal(b.mask(model, path, "large"), abs(b.read(stock, path)) > 0.4)


def test_a_later_split_follows_the_first(b):
    model = b.mlp()
    b.snn.split(model, "a", {"top": at[0]}, overlay=True)
    b.snn.split(model, "b", {"top": at[0]})
    b.snn.split(model, "a", {"next": at[1]})
    b.snn.split(model, "b", {"next": at[1]}, overlay=True)
    assert [len(b.snn.leaf(model, f"{layer}.weight:rest")) for layer in "ab"] == [6, 4]


def test_a_region_moves_in_mid_run(b):
    """Each round equals a fresh choice with a fresh optimizer at the group's own rate."""
    model, twin = b.mlp(), b.mlp()
    b.snn.choose(model, share=0.3)
    b.snn.train_only(model, "chosen")
    optimizer = b.optimizer(model, "SGD", 1e-6, {"chosen": 0.05}, momentum=0.9)
    for seed in range(3):
        b.train(model, optimizer, fit(b), 2)
        b.snn.merge(model, "chosen", optimizer=optimizer)
        assert not b.trainable(model)
        b.snn.choose(model, share=0.3, seed=seed + 1, optimizer=optimizer)

        b.snn.choose(twin, share=0.3, seed=seed)
        b.snn.train_only(twin, "chosen")
        b.train(twin, b.optimizer(twin, "SGD", 0.05, momentum=0.9), fit(b), 2)
        b.snn.merge(twin)
        assert_close(b.read(model, "b.weight"), b.read(twin, "b.weight"))


@pytest.mark.parametrize("frozen", [True, False])
def test_merging_one_region_leaves_the_others_on_their_way(b, split, frozen):
    model, twin = b.mlp(), b.mlp()
    for each in (model, twin):
        split(each, "b", {"top": at[:2], "low": at[[5, 3]]})
        b.snn.grow(each, "c", 1)
        b.snn.train_only(each, "top", "low", "new", *([] if frozen else ["rest"]))
    optimizer, twins = (b.optimizer(each, "Adam", 0.05) for each in (model, twin))
    b.train(model, optimizer, fit(b), 2)
    b.train(twin, twins, fit(b), 2)
    b.snn.merge(model, "top", optimizer=optimizer)
    if frozen:
        b.snn.freeze(twin, "top")
    assert list(b.snn.leaves(model, "b.weight")) == ["b.weight:rest", "b.weight:low"]
    b.train(model, optimizer, fit(b), 2)
    b.train(twin, twins, fit(b), 2)
    for path in ("b.weight", "b.bias", "c.weight"):
        assert_close(b.read(model, path), b.read(twin, path))


def by_gradient(loss, batches=(0,)):
    return {"by": "gradient", "loss": loss, "batches": batches}


REFUSALS = [
    ("share is 0", lambda b: {"share": 0}),
    ("share is 2", lambda b: {"share": 2}),
    ("share is nan", lambda b: {"share": float("nan")}),
    ("share is '2%'", lambda b: {"share": "2%"}),
    ("unit is 'rows'", lambda b: {"unit": "rows"}),
    ("names no method", lambda b: {"by": "size"}),
    ("seed is 0.5", lambda b: {"seed": 0.5}),
    ("a region 'top' already", lambda b: {"name": "top"}),
    ("only 2 of its outputs", lambda b: {"share": 1, "unit": "outputs"}),
    (r"a.weight: by gave .*\(6, 4\)", lambda b: {"by": lambda weight: weight[0]}),
    ("not all finite", lambda b: {"by": lambda weight: weight / 0}),
    ("needs batches", lambda b: {"by": "gradient"}),
    ("are for by='gradient'", lambda b: {"batches": [0]}),
    ("batches is empty", lambda b: by_gradient(lambda m, x: x, [])),
    ("reaches none", lambda b: by_gradient(lambda m, x: b.array(np.float32(1)))),
    ("loss gave", lambda b: by_gradient(lambda m, x: m(b.array(normal(2, 4))))),
]


@pytest.mark.parametrize(("message", "options"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_a_refusal_leaves_the_model_unchanged(b, message, options):
    model = b.mlp()
    b.snn.split(model, "c", {"top": at[:1]})
    before = b.everything(model)
    with pytest.raises(SliceError, match=message):
        b.snn.choose(model, **{"unit": "outputs", **options(b)})
    assert b.everything(model) == before


def test_a_model_with_no_linear_layer(b):
    with pytest.raises(SliceError, match="no linear layer"):
        b.snn.choose(b.nn.Embedding(4, 4))
