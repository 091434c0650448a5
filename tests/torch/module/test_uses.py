"""A split weight notes how it was used, so that an export knows whether a LoRA would run."""

import pytest
import torch
import torch.nn.functional as F

import slicenn.torch as snn
from slicenn.torch._storage.state import splits


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda layer, x: layer(x), {"forward"}),
        (lambda layer, x: F.linear(x, layer.weight), {"product"}),
        (lambda layer, x: x @ layer.weight.T, {"product"}),
        (lambda layer, x: torch.einsum("bi,oi->bo", x, layer.weight), {"other"}),
        (lambda layer, x: x.to(layer.weight.device, layer.weight.dtype), set()),
        (lambda layer, x: layer.state_dict()["weight"].clone(), set()),
    ],
)
def test_uses(use, expected):
    layer = snn.SlicedLinear(4, 6, regions={"left": snn.at[:, :1]})
    use(layer, torch.ones(2, 4))
    assert splits(layer)["weight"].uses == expected
