"""Teach a classifier two new classes, and check at each step what learns.

A probe reads the same hidden layer through a gate. Once the valve is closed, the probe's loss
trains the probe alone.
"""

import torch
import torch.nn.functional as F
from torch import nn

import slicenn.torch as snn

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "body": nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()),
        "head": nn.Linear(32, 4),
        "probe": nn.Linear(32, 1),
    }
)
snn.grow(model, "head", 2, name="new")
snn.train_only(model, "body.2", "new", "probe")
optimizer = torch.optim.AdamW(snn.param_groups(model, {"new": {"lr": 3e-2}}), lr=3e-3)
print(snn.summary(model, optimizer), end="\n\n")

x = torch.randn(256, 16)
labels, side = 4 + (x[:, 0] > 0).long(), x[:, 1:2]
before = snn.snapshot(model)

for step in range(300):
    hidden = model["body"](x)
    seen, valve = snn.gate(hidden)
    logits = model["head"](hidden)
    losses = [F.cross_entropy(logits, labels), F.mse_loss(model["probe"](seen), side)]
    valve.close()
    if step == 0:
        print("What the probe's loss reaches:")
        for address, state in snn.reach(model, losses[1]).items():
            print(f"  {address:18} {state}")
    optimizer.zero_grad()
    snn.backward(losses)
    optimizer.step()

accuracy = (logits.argmax(1) == labels).float().mean()
print(f"\nAccuracy on the new classes: {accuracy:.0%}. What moved:")
for address, change in before.moved().items():
    print(f"  {address:18} {change:.3f}")
before.assert_unchanged("body.0", "head:rest")
assert accuracy > 0.95
