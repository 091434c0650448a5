"""slicenn for PyTorch."""

from slicenn._core.errors import SliceError
from slicenn._core.pattern import pattern
from slicenn._core.region import Region, at
from slicenn.torch._freezing import freeze, leaf, leaves, train_only, unfreeze
from slicenn.torch._groups import param_groups
from slicenn.torch._growth import grow
from slicenn.torch._layers import SlicedEmbedding, SlicedLinear, SlicedTensor
from slicenn.torch._surgery import merge, set_state_dict_format, split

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
    "merge",
    "param_groups",
    "pattern",
    "set_state_dict_format",
    "split",
    "train_only",
    "unfreeze",
]
