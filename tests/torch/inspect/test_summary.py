"""summary and plot, on torch models."""

import pytest
import torch
from matplotlib import pyplot
from torch import nn

import slicenn.torch as snn
from slicenn import SliceError, at


@pytest.fixture
def model():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8), nn.Linear(8, 100, bias=False))
    model[2].weight = model[0].weight
    model.bfloat16()
    snn.split(model, "0", {"new": at[-3:]}, dtype=torch.float32)
    snn.split(model, "1", {"block": at[:2, :3]})
    snn.train_only(model, "new", "block")
    yield model
    pyplot.close("all")


def test_rows_count_each_element_once(model):
    summary = snn.summary(nn.DataParallel(model))
    assert [(r.address, r.selection, r.shape, r.dtype, r.count, r.trainable) for r in summary] == [
        ("0.weight:rest", "[0:97, :]", (97, 8), "bfloat16", 776, False),
        ("0.weight:new", "[97:100, :]", (3, 8), "float32", 24, True),
        ("1.weight:rest", "all else", (8, 8), "bfloat16", 58, False),
        ("1.weight:block", "[0:2, 0:3]", (2, 3), "bfloat16", 6, True),
        ("1.bias", "all", (8,), "bfloat16", 8, False),
    ]
    assert "first owner: '2.weight'" in str(summary)
    snn.merge(model)
    assert (summary.trainable, summary.total) == (30, sum(p.numel() for p in model.parameters()))


def test_rates_are_the_present_ones_and_a_forgotten_leaf_is_flagged(model):
    first = torch.optim.SGD(snn.param_groups(model, {"0": {"lr": 0.5}}, default=False))
    torch.optim.lr_scheduler.ConstantLR(first, factor=0.5)
    summary = snn.summary(model, first)
    assert [(r.lr, r.in_optimizer) for r in summary] == [(0.25, True)] * 2 + [(None, False)] * 3
    flagged = [line.split()[0] for line in str(summary).splitlines() if "NOT IN OPTIMIZER" in line]
    assert flagged == ["1.weight:block"]

    second = torch.optim.Adam(model[1].parameters(), lr=torch.tensor(2.0))
    summary = snn.summary(model, [first, second])
    assert [row.lr for row in summary] == [0.25, 0.25, 2, 2, 2]
    assert "not in" not in str(summary).lower()


def test_a_model_with_no_values_or_no_parameters():
    assert snn.summary(nn.Linear(3, 2, device="meta")).total == 8
    assert "0 of 0 elements" in str(snn.summary(nn.ReLU()))
    assert "scalar" in str(snn.summary(nn.ParameterList([torch.tensor(1.0)])))


@pytest.mark.parametrize("path", ["0", "2.weight"])
def test_plot_takes_any_owners_path(model, path):
    (axes,) = snn.plot(model, path).axes
    assert axes.get_title() == "0.weight  (100 x 8)"
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "rest (frozen): [0:97, :]",
        "new (trainable): [97:100, :]",
    ]


def test_plot_of_an_unsplit_parameter(model):
    (text,) = snn.plot(model, "1.bias").axes[0].get_legend().get_texts()
    assert text.get_text() == "whole weight (frozen)"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: snn.summary(model, "adam"), "takes an optimizer"),
        (lambda model: snn.summary(model.state_dict()), "expected a torch.nn.Module"),
        (lambda _: snn.summary(nn.LazyLinear(2)), "weight: it has no shape yet"),
        (lambda _: snn.plot(nn.LazyLinear(2), ""), "weight: it has no shape yet"),
        (lambda model: snn.plot(model, "*.weight"), "names 2 weights"),
        (lambda model: snn.plot(model, "1.wieght"), "Did you mean '1.weight'"),
    ],
)
def test_bad_input_is_refused(model, call, cause):
    with pytest.raises(SliceError, match=cause):
        call(model)
    assert pyplot.get_fignums() == []
