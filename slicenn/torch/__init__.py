"""slicenn for PyTorch."""

from slicenn._core.errors import SliceError
from slicenn._core.pattern import pattern
from slicenn._core.region import Region, at
from slicenn.torch._files import load_regions, save_regions
from slicenn.torch._freezing import freeze, leaf, leaves, train_only, unfreeze
from slicenn.torch._gradients import gate, scale_gradient, stop_gradient
from slicenn.torch._graph import backward, can_backward, reach
from slicenn.torch._groups import param_groups
from slicenn.torch._growth import grow
from slicenn.torch._layers import SlicedEmbedding, SlicedLinear, SlicedTensor
from slicenn.torch._snapshot import snapshot
from slicenn.torch._summary import plot, summary
from slicenn.torch._surgery import merge, set_state_dict_format, split

__all__ = [
    "Region",
    "SliceError",
    "SlicedEmbedding",
    "SlicedLinear",
    "SlicedTensor",
    "at",
    "backward",
    "can_backward",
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
]
