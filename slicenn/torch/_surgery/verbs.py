"""`split`, `grow` and `merge`, and the state dict format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.index import Array
from slicenn._core.model import surgery
from slicenn._core.region import RegionLike
from slicenn.torch._module.owner import set_format, slots
from slicenn.torch._module.weights import modules
from slicenn.torch._surgery.editor import Editor
from slicenn.torch._surgery.optimizers import Optimizers

Init = Array | Sequence[object] | float | Callable[[Tensor], object] | None


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike],
    *,
    dtype: torch.dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Store a parameter as one leaf for each named region, and `rest` for what they leave.

    Examples:
        >>> from slicenn import at, leaves, split
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 10))
        >>> split(model, "0", {"last": at[-3:]})
        >>> list(leaves(model))
        ['0.weight:rest', '0.weight:last', '0.bias:rest', '0.bias:last']

    The model computes what it did before, and the leaves inherit `requires_grad`. Every owner of
    a tied weight follows. On a weight that is already split, the regions are cut from `rest`.

    Args:
        model: Changed in place.
        path: Dotted, and may hold globs. It names parameters, or linear, convolution and
            embedding layers (`""` is the model itself). A layer means its weight, and its bias
            follows the regions that are whole output units.
        regions: Name to region.
        dtype: How these regions are stored, if wider than the weight. The layer still computes
            in the weight's dtype.
        optimizer: One or a list. The leaves take the old parameter's group and state.

    Raises:
        SliceError: If the path or a region does not fit, or regions overlap; if the weight is
            sharded, wrapped by DDP, hooked, or tied to a module outside `model`; or if an
            optimizer's state cannot be divided.
    """
    surgery.split(Editor(model, optimizer, path), path, regions, dtype)


def grow(
    model: nn.Module,
    path: str,
    count: int,
    *,
    name: str = "new",
    axis: int = 0,
    init: Init = None,
    dtype: torch.dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Append `count` entries along `axis` of a weight, as a trainable region. Nothing is frozen.

    Examples:
        >>> from slicenn import grow, leaf
        >>> head = torch.nn.Linear(8, 10)
        >>> grow(head, "", 2, name="task2")
        >>> head.out_features, leaf(head, "weight:task2").shape, head.bias.shape
        (12, torch.Size([2, 8]), torch.Size([12]))

    The layer's size attributes follow, and its bias grows with its outputs.

    Args:
        model: Changed in place.
        path: As for `split`.
        count: How many classes, positions, channels or other entries to add.
        name: The new region's name. Growing again needs another.
        axis: An axis of the weight as it is stored.
        init: The weight's new values: a tensor, or a function that fills one, like those of
            `nn.init`. By default new outputs and embedding rows are the mean of the old, and new
            inputs and biases are zero. In a bare parameter, axis 0 counts as the outputs.
        dtype: How the region is stored, if wider than the weight.
        optimizer: One or a list. The region joins the weight's group, with fresh state.

    Raises:
        SliceError: If the name is taken, `count`, `axis` or `init` does not fit, or the layer
            cannot grow so: a grouped convolution, a kernel axis, a norm. Also where `split` does.
    """
    surgery.grow(Editor(model, optimizer, path), path, count, name, axis, init, dtype)


def merge(model: nn.Module, path: str | None = None, *, optimizer: Optimizers = None) -> None:
    """Turn split weights back into plain parameters, and their layers into the original classes.

    Examples:
        >>> from slicenn import SlicedLinear, at, merge
        >>> layer = SlicedLinear(4, 10, regions={"last": at[-3:]})
        >>> merge(layer)
        >>> layer
        Linear(in_features=4, out_features=10, bias=True)

    Ties are kept, and the result needs no slicenn to run or unpickle. A weight requires grad if
    any of its leaves did. Regions stored wider are rounded to the weight's dtype.

    Args:
        model: Changed in place.
        path: A parameter, or a module with all that is beneath it; it may hold globs. The
            default is the whole model.
        optimizer: One or a list. The leaves of a weight must share a group and a step count.

    Raises:
        SliceError: If the path matches nothing, the weight is sharded, wrapped or tied outside
            `model`, or the optimizer treats its leaves differently.
    """
    editor = Editor(model, optimizer, path)
    surgery.merge(editor, surgery.to_merge(editor.index, path))


def set_state_dict_format(model: nn.Module, format: Literal["dense", "regions"]) -> None:
    """Choose the keys that `state_dict()` gives for split weights. Loading accepts both.

    Examples:
        >>> from slicenn import SlicedTensor, at, set_state_dict_format
        >>> vector = SlicedTensor(torch.zeros(6), {"ends": at[[0, -1]]})
        >>> list(vector.state_dict())
        ['weight']
        >>> set_state_dict_format(vector, "regions")
        >>> list(vector.state_dict()) == [name for name, _ in vector.named_parameters()]
        True

    `"dense"`, the default, has the stock layer's keys, and each entry is a copy. `"regions"` has
    one live entry for each leaf, which in-place averaging and sharded checkpoints need. Weights
    that are split later follow the others.

    Raises:
        SliceError: For another format, or for `"regions"` in a model with no split weight.
    """
    if format not in ("dense", "regions"):
        raise SliceError(f"{format!r} is not a state dict format. Use 'dense' or 'regions'.")
    owners = [module for _, module in modules(model) if slots(module)]
    if not owners and format == "regions":
        raise SliceError("the model has no split weight to set a format for. Call split() first.")
    for owner in owners:
        set_format(owner, format)
