"""snapshot, against differences of whole weights taken by hand."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import slicenn.torch as snn
from slicenn import SliceError, at

POINTS = np.zeros((6, 4), bool)
POINTS[[0, 5], [1, 2]] = True
SPLITS = {
    "plain": {},
    "rows": {"a": at[[4, 1]]},
    "columns": {"b": at[:, :1]},
    "block": {"c": at[2:4, 2:4]},
    "points": {"d": at[POINTS]},
    "no rest": {"e": at[:3], "f": at[3:]},
}


def arrange(split, layer, regions):
    snn.merge(layer)
    if regions:
        split(layer, "weight", regions)


@torch.no_grad()
def nudge(tensor, key, amount=1.0):
    tensor[key] += amount


def test_it_is_a_copy_and_not_an_alias():
    layer = nn.Linear(2, 1)
    nn.init.zeros_(layer.weight)
    layer.bias.requires_grad = False
    before = snn.snapshot(layer)
    assert before.moved() == {}
    before.assert_unchanged()
    layer(torch.tensor([1.0, -4.0])).backward()
    torch.optim.SGD(layer.parameters(), lr=0.5).step()
    assert before.moved() == {"weight": 2.0}
    before.assert_unchanged("bias")
    for selectors in ((), ("weight",), ("bias", "w*"), (["bias", "weight"],)):
        with pytest.raises(AssertionError, match="weight moved by 2"):
            before.assert_unchanged(*selectors)


@pytest.mark.parametrize(
    ("then", "now"), [(a, b) for a in SPLITS for b in SPLITS if SPLITS[a] or SPLITS[b]]
)
def test_across_any_split_or_merge(split, then, now):
    layer = nn.Linear(4, 6, bias=False)
    old = layer.weight.detach().double()
    arrange(split, layer, SPLITS[then])
    before = snn.snapshot(layer)
    arrange(split, layer, SPLITS[now])
    assert before.moved() == {}
    nudge(layer.weight, ..., torch.randn(6, 4))
    gaps = (layer.weight.detach().double() - old).abs().cpu().numpy()
    masks = {f"weight:{name}": region.mask((6, 4)) for name, region in SPLITS[now].items()}
    masks["weight:rest" if masks else "weight"] = ~sum(masks.values(), np.zeros((6, 4), bool))
    assert before.moved() == {name: gaps[mask].max() for name, mask in masks.items() if mask.any()}


@pytest.mark.parametrize("now", SPLITS)
def test_a_selection_is_followed_element_by_element(split, now):
    layer = split(nn.Linear(4, 6), "", {"kept": at[2:4, 2:4]})
    kept, others = snn.snapshot(layer, "kept"), snn.snapshot(layer, "rest")
    arrange(split, layer, SPLITS[now])
    nudge(layer.weight, (3, 1))
    assert (kept.moved(), list(others.moved().values())) == ({}, [pytest.approx(1)])
    kept.assert_unchanged("kept")
    nudge(layer.weight, (3, 3), 5)
    assert [*kept.moved().values(), *others.moved().values()] == pytest.approx([5, 1])
    with pytest.raises(AssertionError, match="weight:kept moved by 5"):
        kept.assert_unchanged("kept")


def test_a_weight_that_was_never_split():
    layer = nn.Linear(4, 6, bias=False)
    old, before = layer.weight.detach().double(), snn.snapshot(layer)
    snn.merge(layer)
    assert before.moved() == {}
    nudge(layer.weight, ..., torch.randn(6, 4))
    assert before.moved() == {"weight": (layer.weight.detach().double() - old).abs().max().item()}


def test_a_selector_means_the_present_region_if_there_is_one(split):
    layer = split(nn.Linear(4, 6), "", {"a": at[0]})
    before = snn.snapshot(layer)
    split(layer, "", {"b": at[1]})
    nudge(layer.weight, 1)
    before.assert_unchanged("rest", "a")
    with pytest.raises(AssertionError, match="weight:b"):
        before.assert_unchanged("b")


def test_the_holes_of_rest_are_no_elements(split):
    layer = split(nn.Linear(4, 6), "", {"block": at[2:4, 2:4]})
    before = snn.snapshot(layer)
    nudge(snn.leaf(layer, "weight:rest"), (2, 2))
    assert before.moved() == {}
    split(layer, "weight", {"row": at[0]})
    assert before.moved() == {}


def test_grown_entries_are_no_part_of_it():
    table = nn.Embedding(5, 2)
    before = snn.snapshot(table)
    snn.grow(table, "", 2)
    nudge(table.weight, -1)
    assert before.moved() == {}
    with pytest.raises(SliceError, match="holds nothing of 'new'"):
        before.assert_unchanged("new")
    snn.merge(table)
    before.assert_unchanged()
    nudge(table.weight, 4)
    assert before.moved() == {"weight": pytest.approx(1)}


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ([math.nan, math.inf, 0.0], [math.nan, math.inf, -0.0], None),
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 3.0], 2),
        ([1.0, 1.0], [math.nan, 2.0], math.inf),
        ([math.nan], [1.0], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([2.0**127], [-(2.0**127)], 2.0**128),
        ([0.0], [2.0**-149], 2.0**-149),
        ([1 + 1j], [4 + 5j], 5),
        ([2**60], [2**60 + 1], 1),
        ([True], [False], 1),
        (1.0, 1.5, 0.5),
        ([], [], None),
    ],
)
def test_special_values(old, new, change):
    model = nn.ParameterList([nn.Parameter(torch.tensor(old), requires_grad=False)])
    before = snn.snapshot(model)
    model[0].copy_(torch.tensor(new))
    assert before.moved() == ({} if change is None else {"0": change})


def test_mixed_dtypes(split):
    table = nn.Embedding.from_pretrained(torch.ones(4, 2, dtype=torch.bfloat16))
    first = snn.snapshot(table)
    split(table, "", {"wide": at[-1]}, dtype=torch.float32)
    assert first.moved() == {}
    nudge(snn.leaf(table, "wide"), 0, 2.0**-20)
    assert first.moved() == {"weight:wide": 2.0**-20}
    second = snn.snapshot(table)
    snn.merge(table)  # rounds the change away
    table.double()
    assert (first.moved(), second.moved()) == ({}, {"weight": 2.0**-20})


def test_a_tied_weight_is_reported_once_and_followed_when_untied():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    before = snn.snapshot(model, "1")
    nudge(model[1].weight, 0)
    assert list(before.moved()) == ["0.weight"]
    with pytest.raises(AssertionError):
        before.assert_unchanged("1.weight")
    before = snn.snapshot(model)
    model[1].weight = nn.Parameter(model[0].weight.detach() + 2)
    assert before.moved() == {"1.weight": pytest.approx(2)}


def test_a_weight_that_has_shrunk_or_gone():
    layer = nn.Linear(2, 3)
    before = snn.snapshot(layer)
    layer.weight, layer.bias = nn.Parameter(layer.weight[:1].detach()), None
    assert before.moved() == {"weight": math.inf, "bias": math.inf}
    with pytest.raises(AssertionError, match="bias"):
        before.assert_unchanged("bias")


def test_what_cannot_be_answered_is_refused():
    with pytest.raises(SliceError, match="Did you mean 'weight'"):
        snn.snapshot(nn.Linear(2, 2)).assert_unchanged("wieght")
    with pytest.raises(SliceError, match="holds nothing of 'bias'"):
        snn.snapshot(nn.Linear(2, 2), "weight").assert_unchanged("bias")
    for layer in (nn.Linear(2, 2, device="meta"), nn.LazyLinear(2)):
        with pytest.raises(SliceError, match="weight: it has no values"):
            snn.snapshot(layer)
