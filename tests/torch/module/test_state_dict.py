import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at


def make(regions=None, dtype=torch.float32, stored=None, format="dense"):
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6)}).to(dtype)
    model.head.weight = model.embed.weight
    if regions:
        snn.split(model, "embed", regions, dtype=stored)
    snn.set_state_dict_format(model, format)
    return model


def wide(format="dense"):
    model = make({"new": at[-2:]}, torch.bfloat16, torch.float32, format)
    for leaf in snn.leaves(model, "new").values():
        leaf.data += 1e-4 * torch.rand_like(leaf)
    return model


def assert_identical(a, b):
    assert_close(a, b, rtol=0, atol=0)


def test_dense_keys_move_between_any_splits():
    source, other, stock = make({"a": at[[4, 1]]}), make({"b": at[1:3, :2]}), make()
    other.load_state_dict(source.state_dict())
    stock.load_state_dict(other.state_dict())
    assert list(source.state_dict()) == list(stock.state_dict())
    assert torch.equal(stock.embed.weight, source.embed.weight)
    saved = source.state_dict()
    assert saved["embed.weight"] is saved["head.weight"]
    assert {type(value) for value in copy.deepcopy(saved).values()} == {torch.Tensor}


@pytest.mark.parametrize("saved_as", ["dense", "regions"])
@pytest.mark.parametrize("loaded_as", ["dense", "regions"])
@pytest.mark.parametrize("assign", [False, True])
def test_wide_regions_lose_no_bits(saved_as, loaded_as, assign):
    source, target = wide(saved_as), wide(loaded_as)
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    assert_identical(snn.leaves(target, "embed"), snn.leaves(source, "embed"))
    assert_identical(snn.leaves(target.head), snn.leaves(source.head))


def test_wide_region_adds_one_key_and_the_dense_key_wins():
    source, target = wide(), wide()
    saved = copy.deepcopy(source.state_dict())
    assert [key.partition("@")[0] for key in saved] == [
        "embed.weight",
        "embed.weight:new",
        "head.weight",
        "head.bias",
        "head.bias:new",
    ]
    saved["embed.weight"][5] = 7
    target.load_state_dict(saved)
    assert torch.equal(snn.leaf(target, "embed:new")[0], snn.leaf(source, "embed:new")[0])
    assert snn.leaf(target, "embed:new")[1].tolist() == [7] * 4


def test_stock_checkpoint_resets_the_low_bits():
    model = wide()
    model.load_state_dict(
        {key: value for key, value in model.state_dict().items() if ":" not in key}
    )
    rows = snn.leaf(model, "embed:new")
    assert torch.equal(rows, rows.bfloat16().float())


def test_assign_takes_the_checkpoints_dtype_but_keeps_wide_regions():
    model = make({"new": at[-2:]}, stored=torch.float32)
    model.load_state_dict(make(dtype=torch.bfloat16).state_dict(), assign=True)
    assert [p.dtype for p in model.embed.parameters()] == [torch.bfloat16, torch.float32]
    assert model.head.weight is model.embed.weight


def test_missing_and_misshapen_keys_are_reported_under_the_dense_name():
    model = make({"new": at[-2:]})
    report = model.load_state_dict({"head.bias": torch.ones(6), "other": 1}, strict=False)
    assert report == (["embed.weight", "head.weight"], ["other"])
    with pytest.raises(RuntimeError, match=r"size mismatch for head.bias: .*\(7,\)"):
        model.load_state_dict({"head.bias": torch.ones(7)}, strict=False)


def test_region_keys_are_live_and_later_splits_follow():
    model = make({"new": at[-2:]}, format="regions")
    model["late"] = nn.Linear(2, 2)
    snn.split(model, "late", {"a": at[0]})
    assert list(model.state_dict()) == [
        name for name, _ in model.named_parameters(remove_duplicate=False)
    ]
    for value in model.state_dict().values():
        value.zero_()
    assert not any(p.any() for p in model.parameters())


def test_region_keys_do_not_load_into_other_elements():
    saved = make({"a": at[[1, 2]]}, format="regions").state_dict()
    with pytest.raises(SliceError, match="hold other elements"):
        make({"a": at[[2, 1]]}).load_state_dict(saved, strict=False)


@pytest.mark.parametrize("stored", [None, torch.float64])
def test_an_average_that_is_kept_in_the_state_dict_moves_the_regions(split, stored):
    stock, other = nn.Linear(4, 6), nn.Linear(4, 6)
    average, model = (split.twin(m, "", {"new": at[-2:]}, dtype=stored) for m in (stock, other))
    for ours, theirs in ((average, model), (stock, other)):
        for a, b in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
            a.mul_(0.9).add_(b, alpha=0.1)
    assert_close((average.weight.clone(), average.bias.clone()), (stock.weight, stock.bias))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_a_distributed_checkpoint_loads_in_place(split, tmp_path):
    source, target = (split(nn.Linear(4, 6), "", {"new": at[-2:]}) for _ in range(2))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(target.state_dict(), checkpoint_id=tmp_path)
    assert_identical(snn.leaves(target, "new"), snn.leaves(source, "new"))
    assert torch.equal(target.weight, source.weight)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(dict(state)))


@pytest.mark.parametrize("route", [through_torch, through_safetensors, copy.deepcopy, dict])
@pytest.mark.parametrize("assign", [False, True])
def test_entries_become_a_stock_models_parameters(split, route, assign):
    layer, stock = split(nn.Linear(4, 6), "", {"new": at[-2:]}), nn.Linear(4, 6)
    snn.leaf(layer, "weight:new").data += 1
    stock.load_state_dict(route(layer.state_dict()), assign=assign)
    assert [(type(p), p.requires_grad) for p in stock.parameters()] == [(nn.Parameter, True)] * 2
    assert torch.equal(stock.weight.to(layer.weight.device), layer.weight)


def test_safetensors_finds_the_tie(tmp_path):
    source, stock = make({"new": at[-2:]}), make()
    safetensors.torch.save_model(source, tmp_path / "model")
    assert sorted(safetensors.torch.load_file(tmp_path / "model")) == ["embed.weight", "head.bias"]
    safetensors.torch.load_model(stock, tmp_path / "model")
    assert torch.equal(stock.head.weight, source.head.weight)


def test_an_entry_takes_no_gradient():
    entry = make({"new": at[-2:]}).state_dict()["embed.weight"].requires_grad_()
    with pytest.raises(SliceError, match="cannot take a gradient"):
        entry.sum()


def test_users_load_hooks_see_the_stock_keys():
    layer = snn.SlicedLinear(2, 3, bias=False, regions={"a": at[0]})
    layer.register_load_state_dict_pre_hook(
        lambda _, saved, *args: saved.update(weight=saved.pop("kernel").T)
    )
    layer.load_state_dict({"kernel": torch.ones(2, 3)})
    assert torch.equal(layer.weight, torch.ones(3, 2))


@pytest.mark.parametrize(
    ("format", "message"), [("sparse", "not a state dict format"), ("regions", "no split weight")]
)
def test_format_refusals(format, message):
    with pytest.raises(SliceError, match=message):
        make(format=format)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_assigning_an_entrys_data_leaves_the_model_alone(split, dtype):
    layer = split(nn.Linear(4, 6), "", {"new": at[-2:]})
    expected, state = layer.weight.detach() + 1, layer.state_dict()
    state["weight"].data += 1
    state["weight"].data = torch.zeros(6, 4, dtype=dtype)
    assert_identical(state["weight"], torch.zeros(6, 4, dtype=dtype))
    assert torch.equal(layer.weight, expected)


def test_an_entry_keeps_its_dtype_when_the_model_is_cast():
    model = wide()
    entry = model.state_dict()["embed.weight"]
    expected = entry.clone()
    model.float()
    assert_identical(entry.clone(), expected)
