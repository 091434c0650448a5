"""`split`, `grow` and `merge`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import slicenn.torch as snn
from slicenn import SliceError, at
from tests import strategies
from tests.torch.helpers import assert_same_function, state, twins


def tied():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(6, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 6)}
    )
    model.head.weight = model.embed.weight
    return model


@given(st.data(), strategies.shapes(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_split_then_merge_returns_every_bit(data, shape, dtype):
    regions, masks = data.draw(strategies.partitions(shape))
    values = torch.randn(shape).to(dtype)
    values.view(-1)[0], values.view(-1)[-1] = -0.0, float("nan")
    model = nn.ParameterDict({"w": nn.Parameter(values.clone())})
    for name, region in regions.items():
        snn.split(
            model, "w", {name: region}, dtype=data.draw(st.sampled_from([None, torch.float32]))
        )
        assert snn.leaf(model, name).numel() == masks[name].sum()
    assert_close(model["w"].clone(), values, rtol=0, atol=0, equal_nan=True)
    snn.merge(model)
    assert_close(model["w"], values, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(model["w"].signbit()[values == 0], values.signbit()[values == 0])


def test_tied_head_sees_an_updated_row_at_once():
    model = tied()
    snn.split(model, "embed", {"new": at[-1]})
    snn.split(model, "head", {"new": at[5:]})
    assert list(snn.leaves(model, "new")) == ["embed.weight:new", "head.bias:new"]
    snn.leaf(model, "embed:new").data.fill_(2)
    assert_close(model.head(torch.ones(4))[5], 8 + model.head.bias[5])
    with pytest.raises(SliceError, match="already belongs"):
        snn.split(model, "head", {"new": at[4:]})


@pytest.mark.on_cpu
def test_owner_that_was_untied_is_unaffected_by_the_others_merge():
    model = twins(tied(), "embed", {"new": at[-1]}).to("meta").to_empty(device="cpu")
    snn.merge(model, "embed")
    assert nn.init.ones_(model.head.weight).sum() == 24


def test_bias_follows_a_layer_path_for_whole_outputs_only():
    layer = nn.Linear(4, 6)
    snn.split(layer, "weight", {"a": at[0]})
    snn.split(layer, "", {"b": at[[3, 1]], "c": at[5, :2]})
    assert list(snn.leaves(layer, "bias")) == ["bias:rest", "bias:b"]
    assert torch.equal(snn.leaf(layer, "bias:b"), layer.bias[[3, 1]])


@pytest.mark.parametrize(
    ("layer", "region", "units"),
    [
        (Conv1D(6, 4), at[:, 4:], [4, 5]),
        (nn.Conv2d(4, 6, 3, groups=2), at[1], [1]),
        (nn.ConvTranspose1d(4, 6, 3), at[:, 2], [2]),
        (nn.ConvTranspose1d(4, 6, 3, groups=2), at[:, 2], [2, 5]),
    ],
)
def test_bias_follows_each_kind_of_layer(layer, region, units):
    nn.init.normal_(layer.bias)
    assert torch.equal(snn.leaf(twins(layer, "", {"a": region}), "bias:a"), layer.bias[units])


def test_globs_and_flags():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4).requires_grad_(False)))
    snn.split(model, "*0", {"left": at[:, :2]})
    flags = {address: leaf.requires_grad for address, leaf in snn.leaves(model, "left").items()}
    assert flags == {"0.weight:left": True, "1.0.weight:left": False}
    snn.merge(model, "1")
    assert list(snn.leaves(model, "1")) == ["1.0.weight", "1.0.bias"]
    assert list(snn.leaves(model, "left")) == ["0.weight:left"]


def test_repeating_a_region_changes_nothing():
    model = twins(tied(), "embed", {"new": at[-2:]})
    before = state(model)
    snn.split(model, "embed", {"new": [4, 5]})
    assert state(model) == before


def test_pending_gradients_follow_a_split_and_a_merge():
    stock, x = nn.Linear(4, 6), torch.randn(3, 4)
    layer = copy.deepcopy(stock)
    for change in (lambda: snn.split(layer, "", {"a": at[1:3, :2]}), lambda: snn.merge(layer)):
        for net in (layer, stock):
            net(x).square().sum().backward()
        change()
        assert_close(layer.weight.grad.clone(), stock.weight.grad)


def test_merge_keeps_ties_and_rounds_wide_regions():
    model = tied().bfloat16()
    snn.grow(model, "embed", 1, init=torch.full((1, 4), 1.001), dtype=torch.float32)
    snn.train_only(model, "embed:new")
    snn.merge(model, "embed")
    assert [type(m) for m in model.values()] == [nn.Embedding, nn.LayerNorm, nn.Linear]
    assert model.head.weight is model.embed.weight
    assert_close(model.head.weight[6], torch.ones(4, dtype=torch.bfloat16), rtol=0, atol=0)
    assert (model.head.weight.requires_grad, model.head.bias.requires_grad) == (True, False)


@pytest.mark.parametrize("regions", [{"new": at[-2:]}, {"all": at[:]}])
def test_wide_region_outlasts_casts(regions):
    layer = twins(nn.Linear(4, 6, bias=False), "", regions, dtype=torch.float32)
    wide = snn.leaf(layer, next(iter(regions))).detach().clone()
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.float32):
        layer.to(dtype)
        assert layer(torch.ones(4, dtype=dtype)).dtype == layer.weight.dtype == dtype
        assert torch.equal(snn.leaf(layer, next(iter(regions))), wide)


@pytest.mark.parametrize(
    ("layer", "axis", "bigger", "size"),
    [
        (nn.Linear(4, 6), 0, nn.Linear(4, 9), (2, 4)),
        (nn.Linear(4, 6), -1, nn.Linear(7, 6), (12, 7)),
        (Conv1D(6, 4), 1, Conv1D(9, 4), (12, 4)),
        (nn.Conv2d(3, 5, 2), 1, nn.Conv2d(6, 5, 2), (1, 6, 3, 3)),
        (nn.ConvTranspose1d(3, 5, 2), 1, nn.ConvTranspose1d(3, 8, 2), (1, 3, 3)),
    ],
)
def test_growing_twice_makes_the_larger_layer(layer, axis, bigger, size):
    old = layer.weight.detach().clone()
    snn.grow(layer, "", 1, axis=axis, name="one")
    snn.grow(layer, "weight", 2, axis=axis, name="two", init=nn.init.normal_)
    assert torch.equal(layer.weight.narrow(axis, 0, old.shape[axis]), old)
    bigger.load_state_dict(layer.state_dict())
    assert_same_function(layer, bigger, torch.randn(size))
    snn.merge(layer)
    assert repr(layer) == repr(bigger)


def test_default_values_of_new_entries():
    model = tied().requires_grad_(False)
    old = model.embed.weight.clone()
    snn.split(model, "embed", {"block": at[:2, :2]})
    snn.grow(model, "head", 2)
    assert_close(snn.leaf(model, "embed:new"), old.mean(0).expand(2, 4))
    assert (model.embed.num_embeddings, model.head.out_features) == (8, 8)
    snn.grow(model, "head", 1, axis=1, name="input")
    assert not snn.leaf(model, "input").any()
    assert not snn.leaf(model, "head.bias:new").any()
    assert [a for a, p in snn.leaves(model).items() if p.requires_grad] == [
        "embed.weight:new",
        "embed.weight:input",
        "head.bias:new",
    ]


@pytest.mark.parametrize(
    "init", [torch.ones(1, 2, 3), torch.ones(3), [[1, 1, 1]] * 2, nn.init.ones_, torch.ones_like]
)
def test_bare_parameter_grows_with_any_spelling_of_init(init):
    model = nn.ParameterDict({"positions": nn.Parameter(torch.zeros(1, 4, 3))})
    snn.grow(model, "positions", 2, axis=1, init=init)
    assert model["positions"][0, :, 0].tolist() == [0, 0, 0, 0, 1, 1]


class Quantized(torch.Tensor):
    pass


def awkward():
    model = tied()
    model.update(
        {
            "first": nn.Linear(4, 8),
            "grouped": nn.Conv1d(4, 4, 1, groups=2),
            "batch": nn.BatchNorm1d(4),
            "sparse": nn.Embedding(4, 4, sparse=True),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "hooked": nn.Linear(4, 4),
            "odd": nn.ParameterDict(
                {
                    "empty": nn.Parameter(torch.empty(0)),
                    "scalar": nn.Parameter(torch.tensor(1.0)),
                    "packed": nn.Parameter(torch.ones(4, dtype=torch.int8), False),
                    "subclass": nn.Parameter(torch.ones(4).as_subclass(Quantized)),
                    "shared": nn.Parameter(model.norm.bias.data),
                }
            ),
        }
    )
    model.update({name: nn.Linear(4, 4) for name in ("one", "two")})
    model.two.bias = model.one.bias
    model["bag"] = nn.EmbeddingBag(4, 4, sparse=True)
    model.hooked.weight.register_hook(torch.neg)
    snn.split(model, "embed", {"new": at[-2:]})
    return model


ROW = {"a": at[0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: snn.split(m, "haed", ROW), "Did you mean 'head'"),
        (lambda m: snn.split(m, "norm", ROW), "Name a parameter.*'norm.weight'"),
        (lambda m: snn.split(m, m.head, ROW), "dotted string"),
        (lambda m: snn.split(m.head.bias, "", ROW), "expected a torch.nn.Module"),
        (
            lambda m: snn.split(m, "head", {"a": at[3:5]}),
            "embed.weight: regions 'new' and 'a' overlap",
        ),
        (lambda m: snn.split(m, "[fg]*", {"a": at[7]}), "grouped.weight: region 'a': index 7"),
        (lambda m: snn.split(m, "head", ROW, dtype=torch.float16), "narrower"),
        (lambda m: snn.split(m, "head", ROW, dtype="float64"), "wider torch dtype"),
        (lambda m: snn.split(m, "head", {"new": at[-2:]}, dtype=torch.float64), "already stored"),
        (lambda m: snn.split(m, "head", ROW, optimizer="adam"), "takes an optimizer"),
        (lambda m: snn.split(m.head, "", ROW), "tied to a module outside"),
        (lambda m: snn.merge(m.embed), "tied to a module outside"),
        (lambda m: snn.split(m, "batch.running_mean", ROW), "buffer"),
        (lambda m: snn.split(m, "normed.weight", ROW), "computed tensor"),
        (lambda m: snn.split(m, "normed.bias", ROW), "parametrized"),
        (lambda m: snn.split(m, "hooked", ROW), "gradient hooks"),
        (lambda m: snn.split(m, "sparse", {"a": at[0, 0]}), "sparse gradients"),
        (lambda m: snn.split(m, "bag", {"a": at[0, 0]}), "sparse gradients"),
        (lambda m: snn.grow(m, "one", 1), "shares this bias"),
        (lambda m: snn.split(m, "odd.empty", ROW), "placeholder"),
        (lambda m: snn.split(m, "odd.scalar", ROW), "scalar"),
        (lambda m: snn.split(m, "odd.packed", ROW), "quantized"),
        (lambda m: snn.split(m, "odd.subclass", ROW), "quantized"),
        (lambda m: snn.split(m, "odd.shared", ROW), "share memory"),
        (lambda m: snn.split(nn.LazyLinear(3), "", ROW), "no shape yet"),
        (lambda m: snn.grow(m, "head", 1), "already belongs"),
        (lambda m: snn.grow(m, "first", 0), "positive"),
        (lambda m: snn.grow(m, "first", 1, axis=2), "no axis 2"),
        (lambda m: snn.grow(m, "first", 2, init=torch.ones(3, 4)), r"shape \(2, 4\)"),
        (lambda m: snn.grow(m, "first", 2, init="mean"), "init is a str"),
        (lambda m: snn.grow(m, "first.bias", 1), "without its weight"),
        (lambda m: snn.grow(m, "[fg]*", 2), "grouped convolution"),
        (lambda m: snn.grow(m, "norm.weight", 2), "cannot follow"),
        (lambda m: snn.merge(m, "haed"), "Did you mean 'head'"),
        (lambda m: snn.unfreeze(m, "odd"), "cannot train"),
    ],
)
def test_refusals_leave_the_model_as_it_was(change, message):
    model = awkward()
    before = state(model)
    with pytest.raises(SliceError, match=message):
        change(model)
    assert state(model) == before
