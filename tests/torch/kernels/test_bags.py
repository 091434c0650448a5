"""`nn.EmbeddingBag` on a split table, against the stock layer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import at
from tests.torch.helpers import assert_same_function, backward, twins
from tests.torch.kernels.test_costs import Allocations

REGIONS = {"rows": {"a": at[[7, 2]], "b": at[-2:]}, "columns": {"a": at[:, 1:3]}}
IDS = torch.tensor([11, 2, 2, 5, 7, 0, 2, 10, 5, 3, 11, 11])
OFFSETS = torch.tensor([0, 3, 3, 4, 9])
OPTIONS = [
    {"mode": "sum"},
    {"mode": "mean"},
    {"mode": "max"},
    {"mode": "sum", "sparse": True, "padding_idx": 5},
    {"mode": "mean", "sparse": True},
    {"mode": "mean", "padding_idx": 2},
    {"mode": "max", "padding_idx": -1},
    {"mode": "mean", "max_norm": 1.0, "padding_idx": 1},
    {"mode": "sum", "max_norm": 1.0, "sparse": True},
    {"mode": "sum", "scale_grad_by_freq": True},
    {"mode": "mean", "include_last_offset": True},
]


@pytest.mark.parametrize("regions", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_bags_and_gradients_are_the_stock_ones(split, options, regions):
    stock = nn.EmbeddingBag(12, 4, **options)
    bag = split.twin(stock, "", regions)
    offsets = F.pad(OFFSETS, (0, 1), value=12) if stock.include_last_offset else OFFSETS
    calls = [(IDS, offsets), (IDS.int(), offsets.int()), (IDS.view(3, 4),), (IDS[:0], offsets * 0)]
    if stock.mode == "sum":
        calls.append((IDS, offsets, torch.randn(12)))
    for inputs in calls:
        assert_same_function(bag, stock, *inputs)
        assert {leaf.grad.is_sparse for leaf in bag.parameters()} == {stock.sparse}
    assert_close(bag.weight.clone(), stock.weight)


def test_a_sparse_gradient_names_only_the_rows_that_were_read(split):
    bag = split(nn.EmbeddingBag(12, 4, sparse=True, padding_idx=10), "", {"new": at[-3:]})
    bag(IDS, OFFSETS).sum().backward()
    assert snn.leaf(bag, "new").grad.coalesce().indices().tolist() == [[2]]


def test_nested_bags_and_the_function_take_the_same_path():
    stock = nn.EmbeddingBag(12, 4)
    bag = twins(stock, "", REGIONS["rows"])
    nested = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 5, 12]))
    assert_close(bag(nested), stock(nested))
    assert_close(F.embedding_bag(IDS, bag.weight, OFFSETS), stock(IDS, OFFSETS))


@pytest.mark.on_cpu
@pytest.mark.parametrize(
    "inputs",
    [
        (IDS,),
        (IDS, OFFSETS + 1),
        (IDS.view(3, 4), OFFSETS),
        (IDS, OFFSETS, torch.ones(3)),
        (IDS + 1, OFFSETS),
        (IDS - 1, OFFSETS),
    ],
)
def test_what_the_stock_layer_rejects_raises(inputs):
    stock = nn.EmbeddingBag(12, 4, mode="sum")
    for layer in (stock, twins(stock, "", REGIONS["rows"])):
        with pytest.raises((ValueError, RuntimeError, IndexError)):
            layer(*inputs)


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_no_second_table_is_made(split, options):
    bag = split(nn.EmbeddingBag(1000, 16, **options), "", {"new": at[[11, 2]]})
    snn.train_only(bag, "new")
    with Allocations() as seen:
        backward(bag, IDS, OFFSETS)
    assert seen.largest <= 16 * (len(IDS) + 1)


def test_rows_that_are_stored_wider_train_in_a_half_precision_table():
    stock = nn.EmbeddingBag(12, 4, mode="sum").bfloat16()
    bag = twins(stock, "", REGIONS["rows"], dtype=torch.float32)
    assert_same_function(bag, stock, IDS, OFFSETS, torch.randn(12).bfloat16(), atol=0.05, rtol=0.02)


def test_a_compiled_bag_applies_max_norm():
    stock = nn.EmbeddingBag(12, 4, max_norm=0.5)
    bag = twins(stock, "", REGIONS["rows"])
    assert_same_function(bag, stock, IDS, OFFSETS, run=torch.compile(bag, backend="eager"))
    assert_close(bag.weight.clone(), stock.weight)
