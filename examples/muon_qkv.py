"""Muon on the query, key and value of a fused weight, each as a matrix of its own.

Muon orthogonalises each parameter's update as a whole, so a fused weight mixes the three. Split,
they are three 2-D leaves. AdamW takes every other parameter.
"""

import torch

import slicenn.torch as snn
from slicenn import pattern

torch.manual_seed(0)
attention = torch.nn.MultiheadAttention(32, num_heads=4, batch_first=True)
regions = pattern("(qkv d) d_in", qkv=3).each("qkv", names=["q", "k", "v"])
snn.split(attention, "in_proj_weight", regions)

matrices, others = snn.param_groups(attention, {("q", "k", "v"): {}})
optimizers = [torch.optim.Muon([matrices], lr=0.02), torch.optim.AdamW([others], lr=0.01)]
print("Muon holds", [tuple(leaf.shape) for leaf in matrices["params"]])

for step in range(101):
    x = torch.randn(16, 8, 32)
    loss = (attention(x, x, x)[0] - x).square().mean()  # learn to attend to oneself
    attention.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.3f}")
