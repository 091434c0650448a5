"""accelerate's hooks keep a layer's bound `forward`, which must follow the layer's class."""

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.storage.test_quantized import FORMATS, X, floats


def hooked(kind):
    """As a model that is spread over several GPUs has them."""
    layer = floats() if kind == "floats" else FORMATS[kind](floats())
    model = nn.Sequential(layer, nn.Tanh())
    return dispatch_model(model, {"0": "cpu", "1": "cpu"}, force_hooks=True)


@pytest.mark.on_cpu
@pytest.mark.parametrize("kind", ["floats", "nf4", "int8"])
@pytest.mark.parametrize("keeps_hooks", [True, False])
def test_a_hooked_layer_trains_and_merges(kind, keeps_hooks):
    model = hooked(kind)
    if not keeps_hooks:
        remove_hook_from_module(model, recurse=True)
    stock, tolerance = model(X), {"atol": 0.03 if kind == "int8" else 1e-5, "rtol": 0}
    snn.choose(model, share=0.1)
    snn.train_only(model, "chosen")

    assert_close(model(X), stock, **tolerance)
    model(X).sum().backward()
    assert snn.leaf(model, "chosen").grad.any()

    snn.leaf(model, "chosen").data += 0.1
    trained = model(X)
    snn.merge(model, requantize=False)
    assert type(model[0]) is nn.Linear
    assert not torch.allclose(trained, stock, atol=0.05)
    assert_close(model(X), trained, **tolerance)


def wrap_forward(layer):
    """As diffusers' hooks do, it keeps the bound method outside the layer."""
    inner = layer.forward
    layer.forward = lambda x: inner(x)


@pytest.mark.parametrize("kind", ["floats", "nf4"])
def test_a_layer_that_was_wrapped_after_its_split_merges(kind):
    layer = floats() if kind == "floats" else FORMATS[kind](floats())
    snn.split(layer, "", {"part": at[:, [1, 5]]})
    wrap_forward(layer)
    expected = layer(X)
    if kind == "floats":
        snn.merge(layer)
    else:
        with pytest.raises(SliceError, match="Remove the wrapper"):
            snn.merge(layer, requantize=False)
        snn.merge(layer, requantize=True)
    assert_close(layer(X), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_packed_layer_whose_forward_is_out_of_reach_is_refused(kind):
    layer = FORMATS[kind](floats())
    wrap_forward(layer)
    expected = layer(X)
    with pytest.raises(SliceError, match="Make the regions first"):
        snn.split(layer, "", {"part": at[:, [1, 5]]})
    assert torch.equal(layer(X), expected)
