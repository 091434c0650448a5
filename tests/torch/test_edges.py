"""Uses of a split model that are rare, but that a stock one allows."""

import copy
import sys

import bitsandbytes as bnb
import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import backward, bf16_autocast
from tests.torch.kernels.test_costs import Allocations

each_region = pytest.mark.parametrize("region", [at[:2], at[:, [3, 0]], at[1:3, 1:3]], ids=str)


def test_a_view_does_not_follow_its_list(split):
    stock, shape = nn.Linear(4, 6), [3, 8]
    view = split.twin(stock, "", {"top": at[:2]}).weight.view(shape)
    shape[:] = [24]
    assert_close(view + 0, stock.weight.view(3, 8))


@each_region
def test_a_write_sets_all_bits_of_a_wide_region_and_no_neighbours(split, region):
    layer = split.twin(nn.Linear(4, 6).bfloat16(), "weight", {"part": region}, dtype=torch.float32)
    leaf = snn.leaf(layer, "part")
    leaf.data.fill_(1.003)
    nn.init.ones_(layer.weight)
    assert (leaf == 1).all()
    nn.init.constant_(layer.weight, -0.0)
    layer.weight.data[1, 1] = 5
    assert layer.weight.detach().signbit().sum() == 23


@each_region
@pytest.mark.parametrize("make", [nn.Linear, lambda i, o: nn.Conv1d(i, o, 1)])
def test_fp16_under_bf16_autocast(split, region, make):
    stock, x = make(4, 6).half(), torch.randn(20, 4, 4).half()
    layer = split.twin(stock, "", {"part": region})
    results = [backward(bf16_autocast()(m), x) for m in (layer, stock)]
    assert_close(*results, atol=0.05, rtol=0.05)


@each_region
def test_safetensors_saves_a_slice(split, region, tmp_path):
    stock = nn.Linear(4, 6)
    layer = split.twin(stock, "", {"part": region})
    safetensors.torch.save_file({"x": layer.weight[1:4].detach().cpu()}, tmp_path / "x")
    assert_close(safetensors.torch.load_file(tmp_path / "x")["x"], stock.weight[1:4].cpu())


def test_a_replica_of_an_lstm(split, monkeypatch):
    """`DataParallel` replicates only onto GPUs, so its broadcast is stood in for."""
    replicate = nn.parallel.replicate
    module = sys.modules[replicate.__module__]
    monkeypatch.setattr(module, "_get_device_index", lambda *args: 0)
    monkeypatch.setattr(
        module, "_broadcast_coalesced_reshape", lambda ts, *a, **k: [[t + 0 for t in ts]]
    )
    stock, x = nn.LSTM(4, 3), torch.randn(5, 2, 4)
    (replica,) = replicate(split.twin(stock, "weight_*", {"top": at[:2]}), [0])
    assert_close(replica(x), stock(x))


def step(layer, optimizer, x):
    optimizer.zero_grad()
    layer(x).square().sum().backward()
    optimizer.step()


def test_merging_with_a_frozen_rest_keeps_the_regions_state(split):
    layer = split.twin(nn.Linear(4, 6, bias=False), "", {"top": at[:2]})
    snn.train_only(layer, "top")
    optimizer = torch.optim.Adam(snn.param_groups(layer, {"top": {"lr": 0.5}}))
    step(layer, optimizer, torch.randn(3, 4))
    expected = F.pad(optimizer.state[snn.leaf(layer, "top")]["exp_avg"], (0, 0, 0, 4))
    snn.merge(layer, optimizer=optimizer)
    assert_close(optimizer.state[layer.weight]["exp_avg"], expected)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, bnb.optim.Adam8bit])
def test_growing_divides_no_state(kind):
    stock, x = nn.Linear(128, 64, bias=False), torch.randn(3, 128)
    layer = copy.deepcopy(stock)
    optimizers = {each: kind(each.parameters(), lr=0.01) for each in (layer, stock)}
    for each, optimizer in optimizers.items():
        step(each, optimizer, x)
    snn.grow(layer, "", 2, init=1.0, optimizer=optimizers[layer])
    for each, optimizer in optimizers.items():
        step(each, optimizer, x)
    assert_close(snn.leaf(layer, "rest"), stock.weight)
    assert (snn.leaf(layer, "new") != 1).all()


def test_sparse_momentum_is_divided_and_joined(split):
    stock, ids = nn.Embedding(6, 4, sparse=True), torch.tensor([0, 3, 3])
    table = copy.deepcopy(stock)
    mine, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (table, stock))
    for change in (
        lambda: split(table, "", {"top": at[:2]}, optimizer=mine),
        lambda: snn.merge(table, optimizer=mine),
        lambda: None,
    ):
        step(table, mine, ids)
        step(stock, theirs, ids)
        change()
    assert_close(table.weight, stock.weight)


def test_a_sparse_lookup_in_a_block(split):
    stock, ids = nn.Embedding(6, 4), torch.tensor([0, 2, 2])
    table = split.twin(stock, "", {"block": at[1:3, :2]})
    for each in (table, stock):
        F.embedding(ids, each.weight, sparse=True).square().sum().backward()
    assert_close(table.weight.grad.clone().to_dense(), stock.weight.grad.to_dense())


def test_merging_makes_one_weight_and_one_gradient(split):
    table = split.twin(nn.Embedding(2**14, 512), "", {"new": at[-16:]})
    snn.train_only(table, "new")
    table(torch.tensor([2**14 - 1])).sum().backward()
    old = torch.multiprocessing.reductions.StorageWeakRef(snn.leaf(table, "rest").untyped_storage())
    alive = []

    class Watch(Allocations):
        def __torch_dispatch__(self, *args, **kwargs):
            count = len(self.sizes)
            result = super().__torch_dispatch__(*args, **kwargs)
            if max(self.sizes[count:], default=0) > 2**22:
                alive.append(not old.expired())
            return result

    with Watch():
        snn.merge(table)
    assert alive == [True, False]  # the gradient is made once the old table has gone
    assert table.weight.grad.sum() == 512


def test_a_pruned_layer_is_told_what_works(split):
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    for path in ("weight", ""):
        with pytest.raises(SliceError, match=r"prune\.remove"):
            split(layer, path, {"top": at[0]})
    split(prune.remove(layer, "weight"), "weight", {"top": at[0]})
    assert snn.leaf(layer, "top").shape == (1, 4)


def through_onnx(model, ids, dynamo, file):
    torch.onnx.export(model, (ids,), file, dynamo=dynamo, verbose=False)
    session = ReferenceEvaluator(onnx.load(file))
    return lambda ids: torch.tensor(
        session.run(None, {session.input_names[0]: ids.cpu().numpy()})[0]
    )


TRACERS = {
    "fx": lambda model, ids, file: torch.fx.symbolic_trace(model),
    "jit": lambda model, ids, file: torch.jit.trace(model, ids),
    "onnx": lambda model, ids, file: through_onnx(model, ids, True, file),
    "legacy onnx": lambda model, ids, file: through_onnx(model, ids, False, file),
}


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.filterwarnings("ignore")  # each has deprecations and doubts of its own
def test_a_traced_model_serves_other_inputs(split, tracer, tmp_path):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 6), nn.LayerNorm(6)).eval()
    for path, region in {"0": at[-2:], "1": at[:, [2, 0]], "2.weight": at[:2]}.items():
        split(model, path, {"part": region})
    for leaf in snn.leaves(model, "part").values():
        leaf.data += 1
    traced = tracer(model, torch.tensor([[1, 9] * 10]), str(tmp_path / "model.onnx"))
    ids = torch.tensor([[8, 2, 3, 4] * 5])
    assert_close(traced(ids), model(ids))
