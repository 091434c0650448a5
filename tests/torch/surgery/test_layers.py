import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import assert_same_function


def from_one_seed(sliced, stock, *args, regions, **kwargs):
    torch.manual_seed(3)
    made = sliced(*args, **kwargs, regions=regions)
    torch.manual_seed(3)
    return made, stock(*args, **kwargs)


@pytest.mark.parametrize(
    ("sliced", "stock"), [(snn.SlicedLinear, nn.Linear), (snn.SlicedEmbedding, nn.Embedding)]
)
def test_constructors_take_the_stock_arguments(sliced, stock):
    def arguments(cls):
        return [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]

    assert issubclass(sliced, stock)
    assert arguments(sliced) == [*arguments(stock), ("regions", None)]


@pytest.mark.parametrize("regions", [None, {"a": at[:2], "b": at[2:]}, {"a": at[:, [2, 0]]}])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"dtype": torch.float64, "device": "cpu"}, {"dtype": torch.complex64}],
)
def test_linear_options(regions, options):
    layer, stock = from_one_seed(snn.SlicedLinear, nn.Linear, 3, 5, regions=regions, **options)
    assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_same_function(layer, stock, torch.randn(20, 3, dtype=stock.weight.dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 4},
        {"padding_idx": -5},
        {"max_norm": 0.5, "norm_type": 1.0},
        {"scale_grad_by_freq": True},
        {"sparse": True},
        {"dtype": torch.float64},
        {"_weight": torch.ones(5, 3), "_freeze": True},
    ],
)
def test_embedding_options(options):
    regions = {"new": at[-2:]}
    layer, stock = from_one_seed(
        snn.SlicedEmbedding, nn.Embedding, 5, 3, regions=regions, **options
    )
    assert_same_function(layer, stock, torch.tensor([[0, 4, 4], [3, 1, 1]], dtype=torch.int32))
    assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_sparse_adam_moves_only_the_rows_that_were_read():
    layer, stock = from_one_seed(
        snn.SlicedEmbedding, nn.Embedding, 6, 3, sparse=True, regions={"new": at[-2:]}
    )
    for table in (layer, stock):
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for ids in ([0, 4], [5], [1, 5]):
            optimizer.zero_grad()
            table(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
    assert_close(layer.state_dict(), stock.state_dict())


@pytest.mark.parametrize("freeze", [True, False])
def test_from_pretrained(freeze):
    values = torch.randn(5, 3)
    layer = snn.SlicedEmbedding.from_pretrained(values, freeze, 1, regions={"new": [4, 2]})
    assert (type(layer), layer.padding_idx) == (snn.SlicedEmbedding, 1)
    assert torch.equal(snn.leaf(layer, "new"), values[[4, 2]])
    assert [p.requires_grad for p in layer.parameters()] == [not freeze] * 2


@pytest.mark.parametrize(
    ("cls", "stock"),
    [(snn.SlicedLinear, nn.Linear(3, 5)), (snn.SlicedEmbedding, nn.Embedding(5, 3))],
)
def test_from_module_copies(cls, stock):
    layer = cls.from_module(stock, {"new": at[-1]})
    assert type(layer) is cls
    assert_close(layer.state_dict(), stock.state_dict(), rtol=0, atol=0)
    nn.init.zeros_(layer.weight)
    assert stock.weight.all()
    with pytest.raises(SliceError, match="not a ReLU"):
        cls.from_module(nn.ReLU(), {"new": at[-1]})


def test_bias_is_split_only_when_every_region_is_rows():
    assert "bias:a" in snn.leaves(snn.SlicedLinear(4, 4, regions={"a": at[0], "b": at[[3, 1]]}))
    assert "bias" in snn.leaves(snn.SlicedLinear(4, 4, regions={"a": at[0], "b": at[1, :2]}))


def test_names_of_module_methods_can_name_regions():
    names = ["values", "train", "half", "weight", "apply", "größe"]
    layer = snn.SlicedLinear(2, 6, regions={name: at[i] for i, name in enumerate(names)})
    assert list(snn.leaves(layer.half().train(), "bias")) == [f"bias:{name}" for name in names]


def test_sliced_tensor_copies_its_source():
    source = np.arange(4.0)
    vector = snn.SlicedTensor(source, {"all": at[::-1]})
    snn.leaf(vector, "weight:all").data[0] = 9
    assert (vector().tolist(), source[3]) == ([0, 1, 2, 9], 3)
    snn.merge(vector)
    assert vector().tolist() == [0, 1, 2, 9]
    with pytest.raises(SliceError, match="cannot train"):
        snn.SlicedTensor(torch.arange(4), {"a": at[0]})


def test_indices_and_masks_may_be_tensors():
    mask = torch.tensor([False, True, True])
    for region in (mask, torch.tensor([1, 2]), at[torch.tensor(1) :], [torch.tensor(1), 2]):
        assert snn.leaf(snn.SlicedTensor(torch.arange(3.0), {"a": region}), "a").tolist() == [1, 2]
