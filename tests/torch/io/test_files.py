"""`save_regions` and `load_regions`."""

import copy
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import state

MASK = np.random.default_rng(0).random((6, 4)) < 0.3
SPLITS = {
    "rows": {"a": at[-2:]},
    "shuffled": {"a": at[[4, 1]], "b": at[0]},
    "columns": {"a": at[:, ::2]},
    "block": {"a": at[[3, 0]] & at[:, [1, 3]]},
    "mask": {"a": at[MASK]},
    "covered": {"a": at[MASK], "b": ~at[MASK]},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "regions.safetensors"


def base(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


@torch.no_grad()
def nudge(model):
    """Stands in for training."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter))


def trained(regions=SPLITS["rows"]):
    model = base()
    snn.split(model, "0", regions)
    snn.grow(model, "2", 2)
    snn.train_only(model, "a", "new")
    nudge(model)
    model(torch.randn(5, 4))
    return model


def assert_same(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def keys(file):
    return {key for key in safetensors.torch.load_file(file) if "/" not in key}


@pytest.mark.parametrize("regions", SPLITS.values(), ids=SPLITS)
def test_a_fresh_base_becomes_the_saved_model(regions, file):
    model, fresh = trained(regions), base().requires_grad_(False)
    snn.save_regions(model, str(file))
    snn.load_regions(fresh, file)
    assert_same(fresh, model)
    flags = [[(n, p.requires_grad) for n, p in m.named_parameters()] for m in (fresh, model)]
    assert flags[0] == flags[1]
    assert repr(fresh) == repr(model)


@given(st.lists(st.sampled_from(["carve", "rows", "columns"]), min_size=1, max_size=4), st.data())
def test_any_history_of_splits_and_growth(tmp_path_factory, history, data):
    stock = nn.Linear(4, 5)
    model, free = copy.deepcopy(stock), set(range(20))
    for number, kind in enumerate(history):
        if kind == "carve":
            taken = data.draw(st.sets(st.sampled_from(sorted(free)), min_size=1, max_size=4))
            free -= taken
            mask = np.zeros(model.weight.shape, dtype=bool)
            mask[np.divmod(sorted(taken), 4)] = True
            snn.split(model, "weight", {f"r{number}": mask})
        else:
            snn.grow(model, "", 2, name=f"r{number}", axis=int(kind == "columns"))
    snn.train_only(model, "*:r[0-9]", *data.draw(st.sampled_from([(), ("rest",)])))
    nudge(model)
    file = tmp_path_factory.mktemp("history") / "file"
    snn.save_regions(model, file)
    snn.load_regions(stock, file)
    assert_same(stock, model)


def test_what_is_saved_by_default(file):
    model = trained()
    snn.freeze(model, "new")
    snn.unfreeze(model, "1.bias")
    snn.leaf(model, "2.weight:rest").data[0, 0] += 1e-6
    snn.save_regions(model, file)
    regions = {"0.weight:a", "0.bias:a", "2.weight:new", "2.bias:new"}
    statistics = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert keys(file) == regions | statistics | {"2.weight:rest"}

    fresh = base()
    snn.load_regions(fresh, file)
    snn.train_only(fresh, "1.bias")
    snn.save_regions(fresh, file)
    assert keys(file) == regions | statistics | {"2.weight:rest"}


def test_selectors_save_only_those(file):
    model, fresh = trained(SPLITS["shuffled"]), base()
    snn.save_regions(model, file, "0.weight:b")
    assert keys(file) == {"0.weight:b"}
    snn.load_regions(fresh, file)
    assert torch.equal(snn.leaf(fresh, "0.weight:a"), base()[0].weight[[4, 1]])
    assert fresh[2].out_features == 3
    snn.save_regions(model, file, "1")
    assert keys(file) == {f"1.{key}" for key in model[1].state_dict()}


def test_growth_saved_task_by_task(tmp_path):
    model = base()
    for task in ("one", "two"):
        snn.grow(model, "2", 2, name=task, init=nn.init.normal_)
    for task in ("one", "two"):
        snn.save_regions(model, tmp_path / task, task)
    fresh = base()
    with pytest.raises(SliceError, match="'one', which the file does not hold"):
        snn.load_regions(fresh, tmp_path / "two")
    snn.load_regions(fresh, tmp_path / "one")
    assert fresh[2].out_features == 5
    snn.load_regions(fresh, tmp_path / "two")
    assert_same(fresh, model)


@pytest.mark.parametrize(
    "regions", [(at[:2], at[[5, 3]]), (at[:, :1], at[:, 2:]), (at[MASK], at[0] & ~at[MASK])]
)
def test_two_files_trained_apart_combine(regions, tmp_path):
    both, expected = base(), base()[0].weight.detach().clone()
    for name, region in zip("ab", regions, strict=True):
        model = base()
        snn.split(model, "0.weight", {name: region})
        snn.train_only(model, name)
        nudge(model)
        snn.save_regions(model, tmp_path / name)
        snn.load_regions(both, tmp_path / name)
        mask = region.mask((6, 4))
        expected[mask] = model[0].weight.detach()[mask]
    assert torch.equal(both[0].weight, expected)


def test_a_model_that_is_split_already_keeps_its_leaves(file):
    model = trained()
    snn.save_regions(model, file)
    saved, before = copy.deepcopy(model), list(map(id, model.parameters()))
    nudge(model)
    model(torch.randn(5, 4))
    snn.freeze(model, "a")
    snn.load_regions(model, file)
    assert_same(model, saved)
    assert list(map(id, model.parameters())) == before
    assert snn.leaf(model, "0.weight:a").requires_grad


def test_a_merged_model_takes_its_regions_back(file):
    model = trained()
    snn.save_regions(model, file)
    merged = copy.deepcopy(model)
    snn.merge(merged)
    snn.load_regions(merged, file)
    assert_close(snn.leaves(merged), snn.leaves(model), rtol=0, atol=0)


def test_wide_regions_lose_no_bits(file):
    model, fresh = base().bfloat16(), base().bfloat16()
    snn.split(model, "0", {"a": at[:2]}, dtype=torch.float32)
    snn.split(model, "0", {"b": at[4]})
    snn.grow(model, "2", 1, dtype=torch.float32)
    snn.train_only(model, "a", "b", "new")
    nudge(model)
    snn.save_regions(model, file)
    snn.load_regions(fresh, file)
    assert_close(snn.leaves(fresh), snn.leaves(model), rtol=0, atol=0)


def test_bare_scalar_integer_and_complex_parameters(file):
    def make(value):
        tensors = {"scalar": torch.tensor(value), "waves": torch.full((4, 2), 1 + 2j)}
        holder = nn.ParameterDict(tensors)
        holder["count"] = nn.Parameter(torch.tensor([int(value)]), requires_grad=False)
        return holder

    model, fresh = make(3.0), make(0.0)
    snn.split(model, "waves", {"a": at[1]})
    snn.leaf(model, "a").data *= 1j
    snn.save_regions(model, file, "scalar", "count", "a")
    snn.load_regions(fresh, file)
    assert_same(fresh, model)


def test_ties_are_kept_and_stored_once(file):
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
        model[1].weight = model[0].weight
        return model

    model, fresh = tied(), tied()
    snn.grow(model, "1", 2, init=nn.init.normal_)
    snn.save_regions(model, file, "new")
    snn.load_regions(fresh, file)
    assert keys(file) == {"0.weight:new"}
    assert_same(fresh, model)
    assert (fresh[0].num_embeddings, fresh[1].out_features) == (8, 8)
    assert len(list(fresh.parameters())) == 2


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper])
def test_wrappers_lose_no_region(wrap, file):
    model, plain, wrapped = trained(), base(), base()
    snn.save_regions(wrap(model), file)
    snn.load_regions(plain, file)
    snn.load_regions(wrap(wrapped), file)
    assert_same(plain, model)
    assert_same(wrapped, model)


def test_paths_map_parameters_and_modules(file):
    model, parts = trained(), base()
    snn.save_regions(model, file)
    renamed = nn.ModuleDict({"first": parts[0], "norm": parts[1], "head": parts[2]})
    paths = {"0.weight": "first.weight", "0.bias": "first.bias", "1": "norm", "2": "head"}
    with pytest.raises(SliceError, match="nothing at 'fc'"):
        snn.load_regions(renamed, file, paths=paths | {"fc": "head"})
    snn.load_regions(renamed, file, paths=paths)
    assert_same(parts, model)
    snn.load_regions(nested := nn.ModuleDict({"body": base()}), file, paths={"": "body"})
    assert_same(nested["body"], model)


@pytest.mark.parametrize("regions", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("selectors", [("a", "new"), ("*",)])
def test_linear_loads_into_conv1d(regions, selectors, file):
    linear, conv = nn.Linear(4, 6), Conv1D(6, 4)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    snn.split(linear, "", regions)
    snn.grow(linear, "", 2)
    snn.train_only(linear, *selectors)
    nudge(linear)
    snn.save_regions(linear, file)
    snn.load_regions(conv, file)
    assert torch.equal(conv.weight.T, linear.weight)
    x = torch.randn(3, 4)
    assert_close(conv(x), linear(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_rounded_base_is_the_same_base(dtype, file):
    model, fresh = trained(), base().to(dtype)
    snn.save_regions(model, file)
    snn.load_regions(fresh, file)
    assert torch.equal(fresh[0].weight, model[0].weight.to(dtype))


def changed(edit):
    model = base()
    edit(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: base(seed=1), "0.weight.*check_base=False"),
        (lambda: changed(lambda m: m[2].weight.data[1, 1].add_(0.2)), "2.weight.*differ"),
        (lambda: changed(lambda m: m.__setitem__(2, nn.Linear(7, 3))), r"2.weight.*\(3, 7\)"),
        (lambda: changed(lambda m: m.__setitem__(2, nn.Linear(6, 9))), r"2.weight.*\(9, 6\)"),
        (lambda: changed(lambda m: m.__delitem__(2)), "2.weight.*paths="),
        (lambda: changed(lambda m: m.__setitem__(1, nn.BatchNorm1d(5))), "1.running_mean"),
        (lambda: changed(lambda m: snn.split(m, "0", {"a": at[:1]})), "already belongs"),
        (lambda: changed(lambda m: snn.split(m, "0", {"z": at[-1]})), "overlap"),
        (lambda: changed(lambda m: snn.grow(m, "2", 2, name="other")), "overlap"),
        (lambda: changed(lambda m: m[2].bias.register_hook(print)), "hooks"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(make, message, file):
    snn.save_regions(trained(), file)
    model = make()
    before = state(model)
    with pytest.raises(SliceError, match=message):
        snn.load_regions(model, file)
    assert state(model) == before


def test_the_base_check_can_be_waived(file):
    model, other = trained(), base(seed=1)
    snn.save_regions(model, file)
    snn.load_regions(other, file, check_base=False)
    assert torch.equal(other[0].weight[-2:], model[0].weight[-2:])
    assert torch.equal(other[0].weight[:-2], base(seed=1)[0].weight[:-2])


def test_a_saved_rest_never_overwrites_another_region(file):
    snn.save_regions(trained(), file, "0")
    model = changed(lambda m: snn.split(m, "0", {"mine": at[0]}))
    with pytest.raises(SliceError, match="keeps in other regions"):
        snn.load_regions(model, file)


def test_a_grown_weight_needs_its_bias(file):
    snn.save_regions(trained(), file, "2.weight:new")
    with pytest.raises(SliceError, match=r"2\.bias.*covers both"):
        snn.load_regions(base(), file)


def test_a_model_with_no_values(file):
    snn.save_regions(trained(), file)
    with pytest.raises(SliceError, match="meta"):
        snn.load_regions(base().to("meta"), file, check_base=False)
    with pytest.raises(SliceError, match="meta"):
        snn.save_regions(trained().to("meta"), file)


def test_bad_arguments(tmp_path, file):
    with pytest.raises(SliceError, match="nothing to save"):
        snn.save_regions(nn.Linear(2, 2).requires_grad_(False), file)
    with pytest.raises(SliceError, match="matches no leaf"):
        snn.save_regions(trained(), file, "nwe")
    for target in (tmp_path, tmp_path / "missing" / "file", 3):
        with pytest.raises(SliceError, match=r"folder that exists|str or a Path"):
            snn.save_regions(trained(), target)
    with pytest.raises(FileNotFoundError):
        snn.load_regions(base(), file)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_whole(failure, file, monkeypatch):
    def fail(tensors, path, metadata):
        with open(path, "wb") as partial:
            partial.write(b"half of a fi")
        raise failure

    snn.save_regions(trained(), file)
    before = file.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(failure):
        snn.save_regions(trained(SPLITS["mask"]), file)
    assert file.read_bytes() == before
    assert os.listdir(file.parent) == [file.name]


def test_a_file_gets_ordinary_permissions_and_keeps_its_own(tmp_path, file):
    (tmp_path / "ordinary").touch()
    snn.save_regions(trained(), file)
    assert file.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    file.chmod(0o640)
    snn.save_regions(trained(), file)
    assert file.stat().st_mode & 0o777 == 0o640
