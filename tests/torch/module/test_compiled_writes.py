"""Inside `torch.compile`, a write to a split weight is refused, and never lost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn


class Constrained(nn.Linear):
    def __init__(self, constrain):
        super().__init__(4, 6)
        self.constrain = constrain

    def forward(self, x):
        with torch.no_grad():
            self.constrain(self)
        return F.linear(x, self.weight)


def assign_data(layer):
    layer.weight.data = layer.weight.data.renorm(2, 0, 0.1)


WRITES = {
    "method": lambda layer: layer.weight.clamp_(-0.1, 0.1),
    "data": lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    "view": lambda layer: layer.weight.T[:2].zero_(),
    "chunk": lambda layer: layer.weight.data.chunk(2)[0].zero_(),
    "out": lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
    "assignment": assign_data,
}


def compiled(constrain, **options):
    torch.compiler.reset()
    stock = Constrained(constrain)
    model = nn.Sequential(copy.deepcopy(stock))
    snn.split(model, "0", {"top": snn.at[:2]})
    return stock, torch.compile(model, backend="eager", **options)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(write):
    _, model = compiled(WRITES[write])
    with pytest.raises(snn.SliceError, match=r"torch\.compiler\.disable"):
        model(torch.ones(4))


def test_the_remedy_gives_the_stock_result():
    stock, model = compiled(torch.compiler.disable(WRITES["method"]))
    assert_close(model(torch.ones(4)), stock(torch.ones(4)))


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_a_copy_of_the_weight_compiles_whole(inference):
    stock, model = compiled(lambda layer: layer.weight[[0, 1]].zero_(), fullgraph=True)
    with torch.inference_mode(inference):
        assert_close(model(torch.ones(4)), stock(torch.ones(4)))
