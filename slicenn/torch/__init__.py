"""slicenn for PyTorch.

Examples:
    >>> import torch
    >>> import slicenn.torch as snn
    >>> layer = torch.nn.Linear(10, 4)
    >>> snn.split(layer, "", {"left": snn.at[:, :5]})
    >>> optimizer = torch.optim.Adam(snn.param_groups(layer, {"left": {"lr": 0.1}}))
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.1, 0.001]
"""

from slicenn._core.errors import SliceError
from slicenn._core.pattern import Pattern, pattern
from slicenn._core.region import Region, RegionLike, at
from slicenn._core.reports.snapshot import Snapshot
from slicenn._core.reports.summary import Summary
from slicenn._migrations.paths import keep_old_paths as _keep_old_paths
from slicenn.torch._files import load_regions, save_regions
from slicenn.torch._reports import plot, reach, snapshot, summary
from slicenn.torch._surgery.verbs import (
    choose,
    disabled,
    grow,
    merge,
    set_state_dict_format,
    split,
    unload,
)
from slicenn.torch._training.freezing import freeze, leaf, leaves, train_only, unfreeze
from slicenn.torch._training.graph import backward, can_backward
from slicenn.torch._training.groups import param_groups
from slicenn.torch.gradients import Valve, gate, scale_gradient, stop_gradient
from slicenn.torch.layers import SlicedEmbedding, SlicedLinear, SlicedTensor

__all__ = [
    "Pattern",
    "Region",
    "RegionLike",
    "SliceError",
    "SlicedEmbedding",
    "SlicedLinear",
    "SlicedTensor",
    "Snapshot",
    "Summary",
    "Valve",
    "at",
    "backward",
    "can_backward",
    "choose",
    "disabled",
    "freeze",
    "gate",
    "grow",
    "leaf",
    "leaves",
    "load_regions",
    "merge",
    "param_groups",
    "pattern",
    "plot",
    "reach",
    "save_regions",
    "scale_gradient",
    "set_state_dict_format",
    "snapshot",
    "split",
    "stop_gradient",
    "summary",
    "train_only",
    "unfreeze",
    "unload",
]

_keep_old_paths(__name__)
