"""slicenn for MLX. `slicenn.mlx.lm` adds tokens to mlx-lm's models.

Examples:
    >>> import mlx.nn as nn
    >>> import slicenn.mlx as snn
    >>> layer = nn.Linear(10, 4)
    >>> snn.split(layer, "", {"left": snn.at[:, :5]})
    >>> snn.train_only(layer, "left")
    >>> snn.summary(layer).trainable
    20
"""

from slicenn._core.errors import SliceError
from slicenn._core.errors import needs_extra as _needs_extra
from slicenn._core.pattern import Pattern, pattern
from slicenn._core.region import Region, RegionLike, at
from slicenn._core.reports.snapshot import Snapshot
from slicenn._core.reports.summary import Summary
from slicenn._migrations.paths import keep_old_paths as _keep_old_paths

with _needs_extra("mlx"):
    from slicenn.mlx import lm as lm
    from slicenn.mlx._compat.internals import wrap as _wrap
    from slicenn.mlx._files import load_regions, save_regions
    from slicenn.mlx._module.checkpoints import load_weights as _load_weights
    from slicenn.mlx._reports import plot, reach, snapshot, summary
    from slicenn.mlx._surgery.verbs import choose, disabled, grow, merge, split, unload
    from slicenn.mlx._training.freezing import freeze, leaf, leaves, train_only, unfreeze
    from slicenn.mlx._training.groups import optimizer
    from slicenn.mlx.gradients import scale_gradient, stop_gradient
    from slicenn.mlx.layers import SlicedEmbedding, SlicedLinear, SlicedTensor

_wrap(_load_weights)  # with `strict=False`, a stock model would skip saved leaves in silence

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
    "at",
    "choose",
    "disabled",
    "freeze",
    "grow",
    "leaf",
    "leaves",
    "load_regions",
    "merge",
    "optimizer",
    "pattern",
    "plot",
    "reach",
    "save_regions",
    "scale_gradient",
    "snapshot",
    "split",
    "stop_gradient",
    "summary",
    "train_only",
    "unfreeze",
    "unload",
]

_keep_old_paths(__name__)
