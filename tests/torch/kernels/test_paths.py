"""Every tuned path against the stock layer, for any regions and any choice of frozen leaves."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import slicenn.torch as snn
from slicenn import at
from slicenn._core import plan
from slicenn.torch._kernels import linear, lookup, overlay
from tests import strategies
from tests.torch.helpers import assert_same_function, backward, bf16_autocast, grad_of

SIZES = st.integers(2, 12)


def check(split, data, stock, x, partitions=strategies.partitions):
    regions, masks = data.draw(partitions(tuple(stock.weight.shape)))
    model = split.twin(stock.double(), "", regions)
    assert_same_function(model, stock, x)
    with torch.no_grad():
        assert_close(model(x), stock(x))

    masks["rest"] = ~np.any(list(masks.values()), axis=0)
    frozen = data.draw(st.sets(st.sampled_from([n for n in masks if masks[n].any()]), min_size=1))
    snn.freeze(model, *(f"weight:{name}" for name in frozen))
    model.zero_grad()
    expected = stock.weight.grad.to_dense() * torch.tensor(
        ~np.any([masks[n] for n in frozen], axis=0)
    )
    assert_close(backward(model, x), backward(stock, x))
    assert_close(grad_of(model.weight).clone(), expected)
    assert all(snn.leaf(model, f"weight:{name}").grad is None for name in frozen)


@pytest.fixture(scope="module", params=["as planned", "by runs and points"])
def thresholds(request):
    """Small weights take the paths of large ones once the plan's thresholds are lowered."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "as planned":
            for name, value in {
                "_LONG_RUN": 1,
                "_MOST_IN_POINTS": 1,
                "_MOST_IN_BLOCKS": 1,
                "_SPARE_RUNS": 0,
            }.items():
                patch.setattr(plan, name, value)
        yield


@pytest.mark.parametrize("make", [nn.Linear, Conv1D])
@given(
    data=st.data(),
    sizes=st.tuples(SIZES, SIZES),
    batch=st.sampled_from([(), (1, 1), (2,), (3, 50), (0,)]),
)
def test_linear(split, thresholds, make, data, sizes, batch):
    stock = make(*sizes) if make is nn.Linear else make(*sizes[::-1])
    nn.init.normal_(stock.bias)
    if make is Conv1D and 0 in batch:
        batch = (20,)
    check(split, data, stock, torch.randn(*batch, sizes[0], dtype=torch.float64))


@given(
    data=st.data(),
    sizes=st.tuples(SIZES, SIZES),
    options=st.fixed_dictionaries(
        {
            "padding_idx": st.sampled_from([None, 0, -1]),
            "max_norm": st.sampled_from([None, 1.0]),
            "scale_grad_by_freq": st.booleans(),
        }
    ),
)
def test_embedding(split, thresholds, data, sizes, options):
    check(split, data, nn.Embedding(*sizes, **options), torch.randint(sizes[0], (3, 4)))


@pytest.mark.parametrize("axis", [0, 1])
@given(data=st.data(), sizes=st.tuples(SIZES, SIZES))
def test_sparse_embedding(split, axis, data, sizes):
    stock = nn.Embedding(*sizes, sparse=True, padding_idx=1)
    check(
        split, data, stock, torch.randint(sizes[0], (5,)), lambda s: strategies.along_axis(s, axis)
    )


@given(data=st.data(), sizes=st.tuples(SIZES, SIZES), padding_idx=st.sampled_from([None, 0, -1]))
def test_lookup_for_accelerators(split, data, sizes, padding_idx):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            lookup, "_gathered_lookup", lambda *a: lookup._masked_lookup(*a[:3], a[3].padding_idx)
        )
        stock = nn.Embedding(*sizes, padding_idx=padding_idx)
        check(
            split, data, stock, torch.randint(sizes[0], (9,)), lambda s: strategies.along_axis(s, 0)
        )


@given(data=st.data(), sizes=st.tuples(SIZES, SIZES))
def test_products_for_devices_with_no_strided_output_and_no_sparse_kernels(split, data, sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_writes_strided", lambda out: False)
        patch.setattr(overlay, "has_sparse_kernels", lambda tensor: False)
        check(split, data, nn.Linear(*sizes), torch.randn(20, sizes[0], dtype=torch.float64))


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv1d(5, 7, 3, padding=2, padding_mode="reflect"), (5, 6)),
        (lambda: nn.Conv2d(5, 7, 2, stride=2), (2, 5, 4, 4)),
        (lambda: nn.Conv2d(4, 6, 2, groups=2), (2, 4, 3, 3)),
        (lambda: nn.Conv3d(3, 4, 2, bias=False), (1, 3, 3, 3, 3)),
        (lambda: nn.ConvTranspose2d(5, 7, 2, stride=2, output_padding=1), (2, 5, 3, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 2, groups=2), (2, 4, 3)),
    ],
)
@given(data=st.data())
def test_convolutions(split, make, size, data):
    check(split, data, make(), torch.randn(size, dtype=torch.float64))


REGIONS = {
    "rows": at[2:5],
    "scattered rows": at[[9, 1, 4]],
    "columns": at[:, -3:],
    "scattered columns": at[:, [7, 0, 3]],
    "block": at[[1, 5]] & at[:, 2:4],
    "mask": at[np.eye(12, 10, dtype=bool)],
}


@pytest.fixture(params=REGIONS)
def pair(request, split):
    stock = nn.Linear(10, 12).double()
    model = split.twin(stock, "weight", {"part": REGIONS[request.param]})
    snn.freeze(model, "rest")
    return model, stock, torch.tensor(REGIONS[request.param].mask((12, 10)))


def test_second_derivatives(pair):
    model, stock, mask = pair
    x = torch.randn(20, 10, dtype=torch.float64, requires_grad=True)
    results = []
    for layer, weight, keep in ((model, snn.leaf(model, "part"), 1), (stock, stock.weight, mask)):
        first = torch.autograd.grad(layer(x).tanh().sum(), [x, weight], create_graph=True)
        (first[0].square().sum() + (first[1] * keep).square().sum()).backward()
        results.append((x.grad, layer.weight.grad * mask, layer.bias.grad))
        x.grad = None
    assert_close(*results)


def test_batched_gradients(pair):
    x = torch.randn(20, 10, dtype=torch.float64)
    assert_close(*(torch.autograd.functional.jacobian(m, x, vectorize=True) for m in pair[:2]))


def test_output_can_be_changed_in_place(pair):
    x = torch.randn(4, 5, 10, dtype=torch.float64)
    assert_close(*(backward(lambda x, m=m: m(x).relu_(), x) for m in pair[:2]))


@pytest.mark.parametrize("inputs", [2, 20])
def test_autocast(pair, inputs):
    x = torch.randn(inputs, 10)
    results = [backward(bf16_autocast()(m.float()), x) for m in pair[:2]]
    assert_close(*results, atol=0.03, rtol=0.03)
    assert snn.leaf(pair[0], "part").grad.dtype == torch.float32


@pytest.mark.parametrize(
    "x", [torch.ones(20, 11).double(), torch.ones(20, 9).double(), torch.ones(20, 10)]
)
def test_wrong_inputs_fail(pair, x):
    with pytest.raises(RuntimeError):
        pair[0](x)


def test_compiled(pair):
    model, stock, mask = pair
    torch.compiler.reset()
    x = torch.randn(20, 10, dtype=torch.float64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(backward(compiled, x), backward(stock, x))
    assert_close(model.weight.grad.clone(), stock.weight.grad * mask)
    snn.unfreeze(model, "rest")
    assert_same_function(model, stock, x, run=compiled)


@pytest.mark.parametrize("strict", [False, True])
def test_exported(pair, strict):
    x = torch.randn(20, 10, dtype=torch.float64)
    assert_close(torch.export.export(pair[0], (x,), strict=strict).module()(x), pair[1](x))


def test_values_stored_under_a_region_do_not_count(pair):
    """A loop over all parameters also fills the holes of an overlay's `rest`."""
    model, stock, _ = pair
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    stock.load_state_dict(model.state_dict())
    x = torch.randn(20, 10, dtype=torch.float64)
    assert_close(backward(model, x), backward(stock, x))


@pytest.mark.parametrize("bad", [10, -1, 10**9])
@pytest.mark.parametrize("region", [at[-2:], at[[7, 1]], at[:, :2], at[1:3, :2]])
@pytest.mark.on_cpu  # on a GPU, a bad id fails an assertion that ends the process's use of it
def test_id_out_of_range_fails_as_in_the_stock_layer(split, region, bad):
    table = split(nn.Embedding(10, 4), "", {"new": region})
    with pytest.raises(IndexError, match="index out of range in self"):
        table(torch.tensor([0, bad]))


def test_leaf_that_no_id_hits_still_gets_a_gradient(split):
    table = split(nn.Embedding(10, 4), "", {"new": at[-2:]})
    snn.train_only(table, "new")
    table(torch.tensor([0, 1])).sum().backward()
    assert torch.equal(snn.leaf(table, "new").grad, torch.zeros(2, 4))


def test_many_bf16_products_are_summed_in_fp32(split):
    stock = nn.Linear(64, 64 * 32, bias=False).bfloat16()
    model = split.twin(stock, "", {f"r{i}": at[32 * i : 32 * i + 32] for i in range(64)})
    x = torch.randn(16, 64).bfloat16()
    got, exact = backward(model, x)[1][0], backward(stock.float(), x.float())[1][0]
    assert (got - exact).norm() / exact.norm() < 0.005


@pytest.mark.parametrize("region", [at[:700], at[:701], at[:, :500]], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_one_vector_through_a_large_layer_on_two_threads(split, region, bias, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    stock = nn.Linear(1100, 1400, bias=bias, dtype=torch.float64)
    x = torch.randn(1, 1, 2200, dtype=torch.float64)[..., ::2]
    with torch.no_grad():
        assert_close(split.twin(stock, "", {"part": region})(x), stock(x))


@pytest.mark.parametrize("region", [at[:2], at[:, :2]], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (1, 5)])
def test_one_vector_with_a_bias_that_broadcasts(split, region, shape):
    stock, x, bias = nn.Linear(4, 5), torch.randn(1, 4), torch.randn(shape)
    model = split.twin(stock, "", {"part": region})
    with torch.no_grad():
        expected = nn.functional.linear(x, stock.weight, bias)
        assert_close(nn.functional.linear(x, model.weight, bias), expected)
