"""Finding leaves, and choosing which of them train."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from slicenn._core.errors import SliceError
from slicenn._core.selector import Entry, select, select_one, select_some
from slicenn.torch._distributed import check_flags
from slicenn.torch._internals import recheck_when_compiled
from slicenn.torch._weights import Leaf, entries


def leaves(model: nn.Module, *selectors: str) -> dict[str, nn.Parameter]:
    """The selected leaves by address, each once. Without selectors, all of them.

    Examples:
        >>> from slicenn import SlicedLinear, at, leaves
        >>> layer = SlicedLinear(4, 10, regions={"last": at[-3:]})
        >>> {address: tuple(p.shape) for address, p in leaves(layer, "last").items()}
        {'weight:last': (3, 4), 'bias:last': (3,)}

    A selector is a region's name, the path of a parameter or module, or `path:region`. It may
    hold globs. An unsplit parameter counts as a leaf, and its address is its path.
    """
    found = select(entries(model), selectors) if selectors else entries(model)
    return {entry.address: entry.value.parameter for entry in found}


def leaf(model: nn.Module, selector: str) -> nn.Parameter:
    """The one leaf that `selector` matches.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, leaf
        >>> leaf(SlicedEmbedding(100, 8, regions={"new": at[-3:]}), "new").shape
        torch.Size([3, 8])
    """
    return select_one(entries(model), selector).value.parameter


def freeze(model: nn.Module, *selectors: str) -> None:
    """Stop the selected leaves from training, and drop their gradients.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, freeze, leaf
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> freeze(table, "rest")
        >>> leaf(table, "rest").requires_grad, leaf(table, "new").requires_grad
        (False, True)

    Optimizers skip a parameter that has no gradient, so weight decay and momentum leave these
    bit-identical. Gradients still flow through them to earlier layers.
    """
    set_trainable(model, [], select_some(entries(model), selectors, "freeze"))


def unfreeze(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train. The optimizer must hold them; `param_groups` sees to that."""
    set_trainable(model, select_some(entries(model), selectors, "unfreeze"), [])


def train_only(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train, and freeze every other parameter, split or not.

    Examples:
        >>> from slicenn import at, split, train_only
        >>> model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 2))
        >>> split(model, "0", {"new": at[-3:]})
        >>> train_only(model, "new")
        >>> sum(p.numel() for p in model.parameters() if p.requires_grad)
        24
    """
    everything = entries(model)
    chosen = select_some(everything, selectors, "train_only")
    kept = set(chosen)
    set_trainable(model, chosen, [entry for entry in everything if entry not in kept])


def set_trainable(
    model: nn.Module, train: Sequence[Entry[Leaf]], frozen: Sequence[Entry[Leaf]]
) -> None:
    """Check, then set the flags. Every verb that changes what trains goes through here."""
    for entry in train:
        parameter = entry.value.parameter
        if not (parameter.is_floating_point() or parameter.is_complex()):
            raise SliceError(
                f"{entry.address}: {parameter.dtype} cannot train. Narrow the selector."
            )
    check_flags(
        [(e.address, e.value.parameter, share is train) for share in (train, frozen) for e in share]
    )
    for entry in train:
        entry.value.parameter.requires_grad = True
    for entry in frozen:
        entry.value.parameter.requires_grad = False
        entry.value.parameter.grad = None
    for module in {place.module for e in (*train, *frozen) for place in e.value.weight.places}:
        recheck_when_compiled(module)
