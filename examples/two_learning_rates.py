"""A drop-in linear layer whose two halves learn at different rates."""

import torch

import slicenn.torch as snn
from slicenn import at

torch.manual_seed(0)
layer = snn.SlicedLinear(10, 10, regions={"left": at[:, :5], "right": at[:, 5:]})
optimizer = torch.optim.Adam(snn.param_groups(layer, {"left": {"lr": 1e-2}}), lr=1e-3)

before = snn.snapshot(layer, "weight")
layer(torch.randn(32, 10)).square().mean().backward()
optimizer.step()

# Adam's first step moves each element by its learning rate.
for address, distance in before.moved().items():
    print(f"{address} moved by {distance:.3f}")
