"""`disabled` blocks and activation checkpoints: the right gradient, or a refusal."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import SliceError, at

pytestmark = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture
def model(split):
    model = split(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), "0", {"a": at[:2]})
    snn.train_only(model, "a")
    nn.init.normal_(snn.leaf(model, "0.weight:a"))
    return model


def gradient(run, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    x = torch.ones(3, 4, requires_grad=True)
    with forward():
        loss = run(x).square().sum()
    with backward():
        loss.backward()
    return x.grad


@pytest.mark.parametrize("side", ["forward", "backward"])
def test_recomputing_across_a_block_is_refused(model, reentrant, side):
    def run(x):
        return checkpoint(model, x, use_reentrant=reentrant)

    with pytest.raises(SliceError, match=r"0\.weight: a checkpoint is recomputing"):
        gradient(run, **{side: lambda: snn.disabled(model)})
    assert_close(gradient(run), gradient(model))


def test_both_passes_may_be_inside_blocks(model, reentrant):
    def block():
        return snn.disabled(model)

    found = gradient(lambda x: checkpoint(model, x, use_reentrant=reentrant), block, block)
    assert_close(found, gradient(model, block))


def test_a_reference_pass_may_come_between_forward_and_backward(model, reentrant):
    def against_reference(run):
        def difference(x):
            y = run(x)
            with snn.disabled(model):
                return y - run(x).detach()

        return difference

    found = gradient(against_reference(lambda x: checkpoint(model, x, use_reentrant=reentrant)))
    assert_close(found, gradient(against_reference(model)))


def test_a_block_may_be_inside_the_checkpointed_function(model, reentrant):
    def both(x):
        y = model(x)
        with snn.disabled(model):
            return model(y).tanh()

    assert_close(gradient(lambda x: checkpoint(both, x, use_reentrant=reentrant)), gradient(both))
