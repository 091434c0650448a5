"""Optimise the middle of a vector, with its ends fixed and no mask in the loss."""

import torch

import slicenn.torch as snn
from slicenn import at

vector = snn.SlicedTensor(torch.ones(10), {"middle": at[2:-2]})
snn.train_only(vector, "middle")
target = torch.arange(10.0)

optimizer = torch.optim.SGD(vector.parameters(), lr=0.1, momentum=0.5)
for _ in range(50):
    optimizer.zero_grad()
    (vector() - target).square().sum().backward()
    optimizer.step()

print([round(value, 3) for value in vector().tolist()])
