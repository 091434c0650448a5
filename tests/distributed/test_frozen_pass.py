"""A pass through a DDP wrapper while all of it is frozen, as a GAN makes through its critic."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import at


def frozen_pass_then_training():
    critic = nn.Linear(4, 6)
    snn.split(critic, "", {"part": at[:, :2]})
    wrapped = DistributedDataParallel(critic)
    x = torch.full((1, 4), float(dist.get_rank()), requires_grad=True)

    critic.requires_grad_(False)
    wrapped(x).sum().backward()
    assert_close(x.grad[0], critic.weight.sum(0))

    critic.requires_grad_(True)
    wrapped(x).sum().backward()
    assert_close(snn.leaf(critic, "part").grad, torch.full((6, 2), 0.5))


def test_a_frozen_pass_is_not_refused(on_two_ranks):
    on_two_ranks(frozen_pass_then_training)
