"""Frozen means frozen, and each region follows its own optimizer group."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, pattern
from tests.torch.helpers import state, twins


def fit(optimizer, loss, steps, **zero_grad):
    for _ in range(steps):
        optimizer.zero_grad(**zero_grad)
        loss().backward()
        optimizer.step()


def test_only_the_middle_of_a_vector_converges():
    start, target = torch.randn(10), torch.arange(10.0)
    vector = snn.SlicedTensor(start, {"middle": at[2:-2]})
    snn.train_only(vector, "middle")
    fit(
        torch.optim.SGD(vector.parameters(), lr=0.25),
        lambda: (vector() - target).square().sum(),
        40,
    )
    assert_close(vector()[2:-2], target[2:-2])
    assert torch.equal(vector()[[0, 1, -2, -1]], start[[0, 1, -2, -1]])


def test_frozen_block_of_a_3d_tensor_stays_and_all_else_trains():
    start = torch.randn(4, 12, 3)
    tensor = snn.SlicedTensor(start, {"block": at[1:3, 5:10, :]})
    snn.freeze(tensor, "block")
    fit(torch.optim.AdamW(tensor.parameters()), lambda: tensor().sum(), 3)
    assert torch.equal(tensor() == start, torch.tensor(at[1:3, 5:10].mask(start.shape)))


def test_two_rates_in_one_layer():
    layer = snn.SlicedLinear(10, 10, regions={"left": at[:, :5], "right": at[:, 5:]})
    before = layer.weight.clone()
    optimizer = torch.optim.Adam(snn.param_groups(layer, {"left": {"lr": 1}}), lr=0.001)
    fit(optimizer, lambda: layer(torch.ones(10)).sum(), 1)
    assert_close(before - layer.weight, torch.tensor([1] * 5 + [0.001] * 5).expand(10, 10))


def test_frozen_rows_do_not_drift_under_decay_as_masked_ones_do():
    masked, x = nn.Linear(3, 4), torch.randn(16, 3)
    start, layer = masked.weight.clone(), twins(masked, "", {"old": at[:2]})
    snn.freeze(layer, "old")
    masked.weight.register_hook(lambda grad: grad * torch.tensor([[0], [0], [1], [1]]))
    for net in (layer, masked):
        fit(torch.optim.AdamW(net.parameters(), weight_decay=0.1), lambda n=net: n(x).sum(), 20)
    assert torch.equal(layer.weight[:2], start[:2])
    assert (masked.weight[:2] != start[:2]).all()
    assert_close(layer.weight[2:].clone(), masked.weight[2:])


@pytest.mark.parametrize("frozen", ["1", "1:part"])
def test_gradient_flows_through_a_frozen_layer(frozen):
    stock, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(16, 4)
    model = twins(stock, "1", {"part": at[:2]})
    snn.freeze(model, frozen)
    for net in (model, stock):
        net(x).square().sum().backward()
    assert_close(model[0].weight.grad, stock[0].weight.grad)


def test_optimizer_state_covers_only_what_trains():
    table = snn.SlicedEmbedding(1000, 8, regions={"two": [3, 500]})
    snn.train_only(table, "two")
    optimizer = torch.optim.AdamW(snn.param_groups(table, {}))
    fit(optimizer, lambda: table(torch.arange(1000)).sum(), 1)
    assert [s["exp_avg"].shape for s in optimizer.state.values()] == [(2, 8)]


def test_old_classes_stay_when_new_ones_train():
    head, x = nn.Linear(4, 3), torch.randn(16, 4)
    before = copy.deepcopy(head.state_dict())
    snn.grow(head, "", 2)
    snn.train_only(head, "new")
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    fit(optimizer, lambda: nn.functional.cross_entropy(head(x), torch.full((16,), 4)), 10)
    assert_close({k: v[:3] for k, v in head.state_dict().items()}, before, rtol=0, atol=0)
    assert head.bias[4] > 0.1


def test_freeze_in_mid_run_holds_when_gradients_are_zeroed_in_place():
    layer, x = snn.SlicedLinear(3, 4, regions={"top": at[:2]}), torch.randn(16, 3)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1)
    fit(optimizer, lambda: layer(x).sum(), 3, set_to_none=False)
    snn.freeze(layer, "top")
    before = layer.weight.clone()
    fit(optimizer, lambda: layer(x).sum(), 3, set_to_none=False)
    assert (layer.weight == before).all(1).tolist() == [True, True, False, False]


def test_freeze_between_forward_and_backward_holds():
    layer = snn.SlicedLinear(3, 4, regions={"top": at[:2]})
    loss = layer(torch.randn(16, 3)).sum()
    snn.freeze(layer, "top")
    loss.backward()
    assert all(leaf.grad is None for leaf in snn.leaves(layer, "top").values())


@pytest.mark.parametrize("sizes", [[4, 4, 4], [6, 2, 3, 1]])
def test_muon_on_a_fused_weight_follows_separate_layers(sizes):
    fused, x = nn.Linear(5, 12, bias=False), torch.randn(16, 5)
    parts = [nn.Parameter(part.clone()) for part in fused.weight.detach().split(sizes)]
    regions = {f"p{i}": at[sum(sizes[:i]) : sum(sizes[: i + 1])] for i in range(len(sizes))}
    snn.split(fused, "", pattern("(p d) i", p=3).each("p") if len(sizes) == 3 else regions)
    fit(
        torch.optim.Muon(snn.param_groups(fused, {"p*": {}}, default=False)),
        lambda: fused(x).sin().sum(),
        4,
    )
    fit(torch.optim.Muon(parts), lambda: (x @ torch.cat(parts).T).sin().sum(), 4)
    assert_close(fused.weight.clone(), torch.cat(parts))


def test_fp32_rows_take_updates_that_bf16_rows_lose():
    moved = {}
    for dtype in (None, torch.float32):
        table = twins(nn.Embedding(10, 500).bfloat16(), "", {"new": at[-2:]}, dtype=dtype)
        rows = snn.leaf(table, "new")
        before = rows.detach().clone()
        fit(torch.optim.AdamW([rows], lr=1e-5), lambda t=table: t(torch.tensor([8, 9])).sum(), 1)
        moved[dtype] = (rows != before).float().mean()
        assert table(torch.tensor([9])).dtype == table.weight.dtype == torch.bfloat16
    assert moved[torch.float32] == 1
    assert moved[None] < 0.1


@pytest.fixture
def model():
    model = nn.Sequential(nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    snn.split(model, "0", {"new": at[-2:]})
    return model


def trainable(model):
    return [address for address, leaf in snn.leaves(model).items() if leaf.requires_grad]


def test_verbs_set_the_flags(model):
    snn.train_only(model, "2:new")
    assert trainable(model) == ["0.weight:new", "2.bias:new"]
    snn.unfreeze(model, "1")
    snn.freeze(model, "*.bias")
    assert trainable(model) == ["0.weight:new", "1.weight"]
    assert snn.leaf(model, "2.weight:new") is snn.leaf(model, "0:new")


@pytest.mark.parametrize("verb", [snn.freeze, snn.unfreeze, snn.train_only])
@pytest.mark.parametrize("selectors", [("new", "1", "nwe"), ()])
def test_one_bad_selector_changes_nothing(model, verb, selectors):
    snn.freeze(model, "1")
    before = state(model)
    with pytest.raises(SliceError, match=r"Did you mean 'new'|needs a selector"):
        verb(model, *selectors)
    assert state(model) == before


def test_groups_come_in_order_with_frozen_leaves(model):
    snn.freeze(model, "rest")
    addresses = {id(leaf): address for address, leaf in snn.leaves(model).items()}

    def groups(**options):
        made = snn.param_groups(
            model, {("1.bias", "2.bias"): {"lr": 1}, "0:new": {"use_muon": True}}, **options
        )
        return [{**g, "params": [addresses[id(p)] for p in g["params"]]} for g in made]

    assert groups() == [
        {"name": ("1.bias", "2.bias"), "lr": 1, "params": ["1.bias", "2.bias:rest", "2.bias:new"]},
        {"name": "0:new", "use_muon": True, "params": ["0.weight:new"]},
        {"name": "default", "params": ["0.weight:rest", "1.weight"]},
    ]
    assert [g["params"] for g in groups(default=False, frozen=False)] == [
        ["1.bias", "2.bias:new"],
        ["0.weight:new"],
    ]
    assert [g["name"] for g in snn.param_groups(model, {"*": {}})] == ["*"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"new": {}, "2": {}}, "claimed by both"),
        ({"new": {"learning_rate": 1}}, "Write 'lr'"),
        ({"new": {"LR": 1}}, "Write 'lr'"),
        ({"new": {"weightdecay": 1}}, "Write 'weight_decay'"),
        ({"new": {"momentun": 1}}, "Write 'momentum'"),
        ({"new": 0.1}, "must be a dict"),
        (["new"], "must map selectors"),
    ],
)
def test_group_refusals(model, groups, message):
    with pytest.raises(SliceError, match=message):
        snn.param_groups(model, groups)


def test_wrappers_are_left_out_of_paths(model):
    expected = list(snn.leaves(model))
    model[2] = checkpoint_wrapper(model[2])
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert list(snn.leaves(wrapped)) == expected
    assert list(snn.leaves(nn.ModuleDict({"module": nn.PReLU()}))) == ["module.weight"]


def test_a_cast_to_double_is_no_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    stock = copy.deepcopy(model).cpu().double()
    snn.choose(model, share=0.5)
    snn.unload(model.cpu().double())
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    nn.init.constant_(model[1].weight, 1 + 1e-12)
    with pytest.raises(SliceError, match="cannot be undone"):
        snn.unload(model)
