"""`optimizer=`: a run that changes its regions half way matches one that never did."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import state

X = torch.linspace(-2, 2, 60, dtype=torch.float64).view(12, 5).sin()
OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1),
    "Adam": functools.partial(optim.Adam, lr=0.05, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.05, weight_decay=0.1, fused=True),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "NAdam": optim.NAdam,
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


class Run:
    def __init__(self, make, layer=None):
        torch.manual_seed(0)
        self.layer = nn.Linear(5, 6).double() if layer is None else layer
        self.optimizer = make(snn.param_groups(self.layer, {"weight": {}, "bias": {"lr": 0.01}}))
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    def steps(self, count=3):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.layer(X.to(self.layer.weight.dtype)).sin().sum().backward()
            self.optimizer.step()
            self.scheduler.step()
        return self


@each_optimizer
def test_split_twice_then_merge(split, make):
    run = Run(make).steps()
    split(run.layer, "", {"rows": [4, 1]}, optimizer=run.optimizer)
    split(run.steps().layer, "", {"block": at[2:4, 2:4]}, optimizer=[run.optimizer])
    snn.merge(run.steps().layer, optimizer=run.optimizer)
    expected = Run(make).steps(12)
    assert_close(run.steps().layer.state_dict(), expected.layer.state_dict())
    assert_close(run.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])


@each_optimizer
def test_grown_leaves_start_fresh_and_old_ones_go_on(make):
    run = Run(make).steps()
    snn.grow(run.layer, "", 2, init=nn.init.ones_, optimizer=run.optimizer)
    fresh = Run(make, nn.Linear(5, 2).double())
    fresh.layer.load_state_dict({"weight": torch.ones(2, 5), "bias": torch.zeros(2)})
    for mine, theirs in zip(fresh.optimizer.param_groups, run.optimizer.param_groups, strict=True):
        mine["lr"] = theirs["lr"]
    old, new = Run(make).steps(6).layer.state_dict(), fresh.steps().layer.state_dict()
    assert_close(run.steps().layer.state_dict(), {k: torch.cat([old[k], new[k]]) for k in old})


def test_block_frozen_after_adam_has_run(split):
    run, reference = Run(optim.Adam).steps(), Run(optim.Adam).steps()
    split(run.layer, "weight", {"block": at[2:4, 2:4]}, optimizer=run.optimizer)
    snn.freeze(run.layer, "block")
    block = reference.layer.weight[2:4, 2:4].clone()
    for _ in range(5):
        reference.steps(1).layer.weight.data[2:4, 2:4] = block
    assert torch.equal(run.steps(5).layer.weight[2:4, 2:4], block)
    assert_close(run.layer.state_dict(), reference.layer.state_dict())


def test_wide_regions_resume_exactly(split):
    def start():
        run = Run(OPTIMIZERS["Adam"], nn.Linear(5, 6).bfloat16()).steps(1)
        split(run.layer, "", {"wide": at[:2]}, dtype=torch.float32, optimizer=run.optimizer)
        return run

    unbroken, resumed = start().steps(), start()
    assert (
        unbroken.optimizer.state[snn.leaf(unbroken.layer, "bias:wide")]["exp_avg"].dtype
        == torch.float32
    )
    for part in ("layer", "optimizer", "scheduler"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(unbroken, part).state_dict()))
    assert_close(
        snn.leaves(resumed.steps().layer), snn.leaves(unbroken.steps().layer), rtol=0, atol=0
    )


def test_groups_keep_the_models_order_so_that_a_new_optimizer_can_resume(split):
    layer = nn.Linear(5, 6)
    optimizer = optim.Adam(layer.named_parameters())
    for row, (grown, carved) in enumerate(["ab", "cd"]):
        snn.grow(layer, "", 1, name=grown, optimizer=optimizer)
        split(layer, "", {carved: at[row]}, optimizer=optimizer)
    group = optimizer.param_groups[0]
    assert list(map(id, group["params"])) == list(map(id, layer.parameters()))
    assert group["param_names"] == list(snn.leaves(layer))


def test_channels_last_lasts_through_a_run(split):
    results = []
    for changes in (True, False):
        torch.manual_seed(0)
        conv, x = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), torch.randn(2, 3, 4, 4)
        optimizer = optim.Adam(conv.parameters(), fused=True)
        for change in (
            functools.partial(split, path="", regions={"a": at[:2]}),
            snn.merge,
            None,
        ):
            y = conv(x)
            assert y.is_contiguous(memory_format=torch.channels_last)
            y.sin().sum().backward()
            optimizer.step()
            if changes and change:
                change(conv, optimizer=optimizer)
        results.append(conv.weight)
    assert_close(*results, check_stride=True)


def test_gradient_for_a_replaced_parameter_warns(split):
    layer = nn.Linear(5, 6, bias=False)
    loss = layer(X.float()).sum()
    split(layer, "", {"a": at[0]})
    with pytest.warns(UserWarning, match="not to the model"):
        loss.backward()


def test_parameter_names_stay_in_step():
    layer = nn.Linear(5, 6)
    optimizer = optim.SGD(layer.named_parameters())
    snn.grow(layer, "", 1, optimizer=optimizer)
    assert optimizer.param_groups[0]["param_names"] == list(snn.leaves(layer))
    snn.merge(layer, optimizer=optimizer)
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]


def assert_an_earlier_optimizer_warns(layer, change):
    optimizer = optim.SGD(layer.parameters())
    optimizer.step()
    change(layer)
    with pytest.warns(UserWarning, match="Pass optimizer="):
        optimizer.step()
    optim.SGD(layer.parameters()).step()


@pytest.mark.parametrize("already_split", [False, True])
def test_stepping_an_optimizer_from_before_a_split_warns(split, already_split):
    layer = snn.SlicedLinear(5, 6)
    if already_split:
        split(layer, "", {"a": at[0]})
    assert_an_earlier_optimizer_warns(layer, lambda m: split(m, "", {"b": at[1]}))


@pytest.mark.parametrize("change", [lambda m: snn.grow(m, "", 1), snn.merge], ids=["grow", "merge"])
def test_stepping_an_optimizer_from_before_a_split_layer_changed_warns(split, change):
    assert_an_earlier_optimizer_warns(split(nn.Linear(5, 6), "", {"a": at[0]}), change)


def test_stepping_an_optimizer_from_before_a_first_growth_warns():
    assert_an_earlier_optimizer_warns(snn.SlicedLinear(5, 6), lambda m: snn.grow(m, "", 1))


def refused(layer, message, change):
    before = state(layer)
    with pytest.raises(SliceError, match=message):
        change()
    assert state(layer) == before


def test_state_that_cannot_be_divided_raises(split):
    run = Run(optim.Adafactor).steps()
    for optimizer in (run.optimizer, optim.LBFGS(run.layer.parameters())):
        refused(
            run.layer,
            "cannot be divided",
            lambda o=optimizer: split(run.layer, "", {"a": at[0]}, optimizer=o),
        )


def test_merging_unlike_leaves_raises(split):
    run = Run(optim.Adam, split(nn.Linear(5, 6), "", {"a": at[0]})).steps()
    snn.freeze(run.layer, "bias:a")
    refused(
        run.steps().layer,
        "bias: .*step counts",
        lambda: snn.merge(run.layer, optimizer=run.optimizer),
    )
    grouped = optim.SGD(snn.param_groups(run.layer, {"a": {"lr": 1}}))
    refused(run.layer, "same optimizer group", lambda: snn.merge(run.layer, optimizer=grouped))


def test_growing_a_weight_that_the_optimizer_lacks_raises():
    layer = nn.Linear(5, 6)
    refused(
        layer,
        "no group to join",
        lambda: snn.grow(layer, "", 1, optimizer=optim.SGD([layer.weight])),
    )
