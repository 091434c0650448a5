"""slicenn for MLX. `slicenn.mlx.lm` adds tokens to mlx-lm's models."""

from slicenn._core.errors import SliceError
from slicenn._core.errors import needs_extra as _needs_extra
from slicenn._core.pattern import pattern
from slicenn._core.region import Region, at

with _needs_extra("mlx"):
    from slicenn.mlx import lm as lm
    from slicenn.mlx._checkpoints import extend_module as _extend_module
    from slicenn.mlx._files import load_regions, save_regions
    from slicenn.mlx._freezing import freeze, leaf, leaves, train_only, unfreeze
    from slicenn.mlx._gradients import scale_gradient, stop_gradient
    from slicenn.mlx._graph import reach
    from slicenn.mlx._groups import optimizer
    from slicenn.mlx._growth import grow
    from slicenn.mlx._layers import SlicedEmbedding, SlicedLinear, SlicedTensor
    from slicenn.mlx._snapshot import snapshot
    from slicenn.mlx._summary import plot, summary
    from slicenn.mlx._surgery import merge, split

_extend_module()

__all__ = [
    "Region",
    "SliceError",
    "SlicedEmbedding",
    "SlicedLinear",
    "SlicedTensor",
    "at",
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
]
