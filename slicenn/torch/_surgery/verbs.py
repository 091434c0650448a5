"""The verbs that make and remove regions, and the state dict format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model import choosing, surgery, undoing
from slicenn._core.model.choosing import By, Unit
from slicenn._core.region import Array, RegionLike
from slicenn.torch._compat.internals import never_compiled
from slicenn.torch._module.split_module import set_format
from slicenn.torch._module.weights import ModelIndex, modules
from slicenn.torch._storage.state import splits
from slicenn.torch._surgery.optimizers import Optimizers
from slicenn.torch._surgery.weight_editor import Editor

Init = Array | Sequence[object] | float | Callable[[Tensor], object] | None


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike | Callable[[Tensor], RegionLike]],
    *,
    overlay: bool = False,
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
        regions: Name to region, or to a function of the weight that returns one.
        overlay: Whether the regions lie over the weight. `rest` is then the weight as it was,
            with its memory, and a layer costs one product and a thin one however the regions are
            scattered. A later split follows the first. Regions are always overlays in a quantized
            weight, and where what they leave is no block.
        dtype: How these regions are stored, if wider than the weight. The layer still computes
            in the weight's dtype. The default is fp32 for an overlay on a half-precision weight.
        optimizer: One or a list. The leaves take the old parameter's group and state.

    Raises:
        SliceError: If the path or a region does not fit, or regions overlap; if the weight is
            sharded, wrapped by DDP, hooked, or tied to a module outside `model`; or if an
            optimizer's state cannot be divided.
    """
    surgery.split(Editor(model, optimizer), path, regions, dtype, overlay)


def choose(
    model: nn.Module,
    *paths: str,
    share: float = 0.02,
    unit: Unit = "inputs",
    by: By = "random",
    loss: Callable[[Any, Any], Tensor] | None = None,
    batches: Iterable[Any] | None = None,
    name: str = "chosen",
    seed: int = 0,
    dtype: torch.dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Make a share of each weight a trainable, overlaid region. Nothing is frozen.

    Examples:
        >>> from slicenn import choose, summary, train_only
        >>> model = nn.Sequential(nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 10))
        >>> choose(model, share=0.1)
        >>> train_only(model, "chosen")
        >>> summary(model).trainable
        550

    Args:
        model: Changed in place.
        paths: As for `split`. The default is every linear layer and all fused experts, but for
            the output head and whatever is tied to an embedding.
        share: Of each weight, rounded, and at least one unit. It is taken from what no region
            holds yet.
        unit: `"inputs"`, `"outputs"` or `"elements"`. A bias follows its outputs.
        by: `"random"`, `"magnitude"`, `"gradient"`, or a function of the weight that scores each
            element. A unit's score is the norm of its elements', and the highest win.
        loss: For `"gradient"`: `loss(model, batch)` gives one number. It runs in eval mode, up to
            eight times a batch, so that only some gradients are held at once. Ranks add theirs up.
        batches: For `"gradient"`.
        name: The regions' name.
        seed: It gives the same choice on every rank, run and back end.
        dtype: How the regions are stored. The default is fp32, also after a cast of the model to
            half precision.
        optimizer: One or a list. A region takes the group of a merged one of its name, or else
            that of its weight.

    Raises:
        SliceError: If `share` is not in (0, 1], there is no linear layer, the name is taken,
            scores have the wrong shape or are not finite, or the loss reaches no weight. Also
            where `split` does.
    """
    editor = Editor(model, optimizer)
    choosing.choose(editor, paths, share, unit, by, loss, batches, name, seed, dtype)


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

    The layer's size attributes follow, and its bias grows with its outputs. In a model of
    transformers or diffusers, the config follows too.

    Args:
        model: Changed in place.
        path: As for `split`.
        count: How many classes, positions, channels or other entries to add.
        name: The new region's name. Growing again needs another.
        axis: An axis of the weight as it is stored.
        init: The weight's new values: a tensor, or a function that fills one, like those of
            `nn.init`. By default new outputs and embedding rows are the mean of the old, and new
            inputs and biases are zero. In a bare parameter, axis 0 counts as the outputs.
        dtype: How the region is stored. The default is fp32 in a half-precision weight.
        optimizer: One or a list. The region joins the weight's group, with fresh state.

    Raises:
        SliceError: If the name is taken, `count`, `axis` or `init` does not fit, or the layer
            cannot grow so: a grouped convolution, a kernel axis, a norm. Also where `split` does.
    """
    surgery.grow(Editor(model, optimizer), path, count, name, axis, init, dtype)


def merge(
    model: nn.Module,
    path: str | None = None,
    *,
    optimizer: Optimizers = None,
    requantize: bool | None = None,
) -> None:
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
            default is the whole model. Given a selector of regions, such as a name, only those
            return to `rest`, with their trained values, and `rest` keeps its flag.
        optimizer: One or a list. The leaves of a weight that train must share a group and a step
            count.
        requantize: Required for a quantized layer. `False` makes it a layer of floats, and `True`
            packs it again, with some loss.

    Raises:
        SliceError: If the path matches nothing, the weight is sharded, wrapped or tied outside
            `model`, a quantized layer lacks `requantize`, or the optimizer treats a weight's
            leaves differently.
    """
    undoing.merge(Editor(model, optimizer), path, requantize)


def unload(model: nn.Module, *selectors: str) -> None:
    """Remove regions, and put back what was under them, bit for bit. The default is all of them.

    Examples:
        >>> from slicenn import grow, unload
        >>> head = nn.Linear(8, 10)
        >>> grow(head, "", 2)
        >>> unload(head, "new")
        >>> head
        Linear(in_features=8, out_features=10, bias=True)

    Grown entries go, last first, and a model's config follows. A tokenizer is not touched.
    Whole parameters that a file overwrote go back to the base too, and so do running statistics.

    With selectors, a whole parameter goes back if it is selected, or if all the regions of the file
    that brought it are.

    Raises:
        SliceError: If a region has no initial values, a later growth stays, or training or a merge
            has changed a parameter outside the regions. Also where `merge` does.
    """
    undoing.unload(Editor(model), selectors)


def disabled(model: nn.Module, *selectors: str) -> AbstractContextManager[None]:
    """A block in which the model computes with these regions' initial values, or with those of all.

    Examples:
        >>> from slicenn import at, disabled, leaf, split
        >>> layer = nn.Linear(4, 4, bias=False)
        >>> stock = layer.weight.detach().clone()
        >>> split(layer, "", {"top": at[:1]})
        >>> _ = nn.init.ones_(leaf(layer, "top"))
        >>> with disabled(layer):
        ...     torch.equal(layer.weight, stock)
        True

    Initial values are what the weight held when it was split, or what grown entries started as.
    Running statistics, and unsplit parameters that a file overwrote, are the base's in the block.
    Blocks nest, and one may stand between a forward pass and its backward pass.

    Raises:
        SliceError: If a region has no initial values, or training or a merge has changed a
            parameter outside the regions. Inside the block, saving or changing regions raises it.
    """
    return _Disabled(model, selectors)


class _Disabled(ContextDecorator):
    """A compiler leaves the checks and the switching to Python, since they read values."""

    @never_compiled
    def __init__(self, model: nn.Module, selectors: Sequence[str]) -> None:
        self._index, self._selectors = ModelIndex(model), selectors
        self._blocks: list[AbstractContextManager[None]] = []

    @never_compiled
    def __enter__(self) -> None:
        block = undoing.disabled(self._index, self._selectors)
        block.__enter__()
        self._blocks.append(block)

    @never_compiled
    def __exit__(self, *_: object) -> None:
        self._blocks.pop().__exit__(None, None, None)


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

    `"dense"`, the default, has the stock layer's keys, and a split weight's entry is assembled when
    it is read. `"regions"` has one ordinary tensor for each leaf, which sharded checkpoints need.
    Weights that are split later follow the others.

    Raises:
        SliceError: For another format, or for `"regions"` in a model with no split weight.
    """
    if format not in ("dense", "regions"):
        raise SliceError(f"{format!r} is not a state dict format. Use 'dense' or 'regions'.")
    owners = [module for _, module in modules(model) if splits(module)]
    if not owners and format == "regions":
        raise SliceError("the model has no split weight to set a format for. Call split() first.")
    for owner in owners:
        set_format(owner, format)
