"""slicenn leaves alone what has no regions, and its checks ignore the rest of the heap."""

import copy
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.testing import assert_close

import slicenn
import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import state

ROW = {"new": at[-1]}


def run(code, data=b""):
    command = [sys.executable, "-W", "error::UserWarning", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, input=data, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def tied():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    return model


each_change = pytest.mark.parametrize(
    "change",
    [
        lambda model: snn.split(model, "", ROW),
        lambda model: snn.split(model, "", ROW, overlay=True),
        lambda model: snn.grow(model, "", 1),
    ],
    ids=["split", "overlay", "grow"],
)


@each_change
def test_a_tied_layer_that_was_left_behind_is_caught_and_can_be_tied_again(change):
    model, ids = tied().requires_grad_(False), torch.arange(6)
    change(model[0])
    with pytest.raises(SliceError, match=r"1\.weight: .* tied to a module outside"):
        snn.train_only(model, "new")
    snn.leaf(model[0], "new").data += 1
    with pytest.raises(SliceError, match="tied to a module outside"):
        model(ids)
    model[1].weight = model[0].weight
    table = model[0].weight.clone()
    assert_close(model(ids), table[ids] @ table.T)


@each_change
def test_the_old_parameter_can_still_be_read(change):
    layer = nn.Linear(4, 6)
    old, expected = layer.weight, layer.weight.detach().clone()
    change(layer)
    snn.leaf(layer, "weight:new").data += 1
    assert torch.equal(old, expected)
    assert torch.equal(old[:5], layer.weight[:5])
    assert not torch.equal(old, layer.weight)
    assert type(pickle.loads(pickle.dumps(old))) is nn.Parameter
    assert torch.equal(F.linear(torch.eye(4), old.detach()), expected.T)


def test_a_split_weight_is_not_untied_from_a_module_outside():
    model = tied()
    snn.split(model, "0", ROW)
    with pytest.raises(SliceError, match="tied to a module outside"):
        snn.merge(model[0])
    table = model[0]
    del model
    snn.merge(table)
    assert type(table) is nn.Embedding


def test_the_package_uses_none_of_the_forbidden_tricks():
    sources = {path: path.read_text() for path in Path(slicenn.__file__).parent.rglob("*.py")}

    def using(pattern):
        return [path.name for path, text in sources.items() if re.search(pattern, text)]

    assert sorted(using(r"_getframe|walk_stack|inspect\.(stack|currentframe)")) == [
        "callers.py",
        "errors.py",
    ]
    assert not using(r"ctypes|set(trace|profile)|gc\.get_|getrefcount|sys\.modules\[.*\] =")


def test_an_unpickled_table_ties_to_a_new_head_in_a_new_process():
    model = tied()
    snn.split(model, "0", ROW)
    code = """
        import pickle, sys, torch
        model = pickle.load(sys.stdin.buffer)
        model[1] = torch.nn.Linear(4, 6, bias=False)
        model[1].weight = model[0].weight
        assert [tuple(p.shape) for p in model.parameters()] == [(5, 4), (1, 4)]
        assert list(map(id, model[1].parameters())) == list(map(id, model[0].parameters()))
    """
    run(code, pickle.dumps(model))


def test_a_tie_that_another_hook_refuses_changes_nothing():
    def refuse(module, name, value):
        raise PermissionError

    table, head = snn.SlicedEmbedding(6, 4, regions=ROW), nn.Linear(4, 6)
    weight, before = table.weight, state(head)
    with register_module_parameter_registration_hook(refuse), pytest.raises(PermissionError):
        head.weight = weight
    assert state(head) == before
    assert torch.equal(pickle.loads(pickle.dumps(head)).weight, copy.deepcopy(head).weight)
    head.bias = nn.Parameter(torch.ones(6))
    head.weight = weight
    assert head.weight is table.weight
    assert head.bias.tolist() == [1] * 6


def test_an_unrelated_optimizer_need_not_be_hashable():
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self is other

    layer, other = nn.Linear(4, 6), nn.Linear(1, 1, bias=False)
    stale = torch.optim.SGD(layer.parameters())
    snn.split(layer, "", ROW)
    other.weight.grad = torch.ones(1, 1)
    expected = other.weight - 1
    Comparable(other.parameters(), lr=1).step()
    assert torch.equal(other.weight, expected)
    with pytest.warns(UserWarning, match="Pass optimizer="):
        stale.step()


def test_global_hooks_are_there_only_when_needed():
    run("""
        import torch, slicenn.torch as snn
        from torch.nn.modules.module import _global_parameter_registration_hooks as on_assignment
        from torch.optim.optimizer import _global_optimizer_pre_hooks as on_step

        layer = torch.nn.Linear(4, 6)
        optimizer = torch.optim.Adam(layer.parameters())
        snn.split(layer, "", {"a": [0]}, optimizer=optimizer)
        snn.grow(layer, "", 1, optimizer=optimizer)
        layer(torch.ones(4)).sum().backward()
        optimizer.step()
        assert not on_step and not on_assignment
        snn.merge(layer)
        assert len(on_step) == 1
        del optimizer
        import gc; gc.collect()
        assert not on_step
    """)


def test_an_optimizer_that_never_stepped_is_told_of_a_grown_region():
    layer = snn.SlicedLinear(4, 6, regions=ROW)
    optimizer = torch.optim.SGD(layer.parameters())
    snn.grow(layer, "", 1, name="more")
    with pytest.warns(UserWarning, match="Pass optimizer="):
        optimizer.step()


def test_optimizers_that_share_out_the_leaves_are_not_told_of_a_grown_region():
    layer = snn.SlicedLinear(4, 6, bias=False, regions=ROW)
    snn.grow(layer, "", 1, name="more")
    before = snn.snapshot(layer)
    layer(torch.ones(4)).sum().backward()
    for selectors in (["rest"], ["new", "more"]):
        torch.optim.SGD(snn.leaves(layer, *selectors).values()).step()
    assert len(before.moved()) == 3
