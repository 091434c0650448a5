"""Finding leaves, and choosing which of them train."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from slicenn._core.errors import SliceError
from slicenn._core.model import base, refusals
from slicenn._core.partition import REST
from slicenn._core.selector import select_one, select_some
from slicenn.torch._compat import ddp
from slicenn.torch._compat.quantized import repacks_in_eval_mode
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._transformers.beside_peft import note_frozen


def leaves(model: nn.Module, *selectors: str) -> dict[str, nn.Parameter]:
    """The selected leaves by address, each once. Without selectors, all of them.

    Examples:
        >>> from slicenn import SlicedLinear, at, leaves
        >>> layer = SlicedLinear(4, 10, regions={"last": at[-3:]})
        >>> {address: tuple(p.shape) for address, p in leaves(layer, "last").items()}
        {'weight:last': (3, 4), 'bias:last': (3,)}

    A selector is a region's name, the path of a parameter or module, or `path:region`. It may
    hold globs. An unsplit parameter counts as a leaf, and its address is its path.

    Raises:
        SliceError: If a selector matches nothing, or is both a region and a path.
    """
    return {leaf.address: leaf.array for leaf in ModelIndex(model).leaves(selectors)}


def leaf(model: nn.Module, selector: str) -> nn.Parameter:
    """The one leaf that `selector` matches.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, leaf
        >>> leaf(SlicedEmbedding(100, 8, regions={"new": at[-3:]}), "new").shape
        torch.Size([3, 8])

    Raises:
        SliceError: Unless exactly one leaf matches.
    """
    return select_one(ModelIndex(model).leaves(), selector).array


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

    Raises:
        SliceError: If a selector matches nothing, or DDP would wait for these gradients.
    """
    index = ModelIndex(model)
    set_trainable(index, [], select_some(index.leaves(), selectors, "freeze"))


def unfreeze(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train. The optimizer must hold them; `param_groups` sees to that.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, freeze, summary, unfreeze
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> freeze(table, "weight")
        >>> unfreeze(table, "new")
        >>> summary(table).trainable
        24

    Raises:
        SliceError: If a selector matches nothing, or a leaf cannot train: it is quantized or holds
            integers, or was frozen when DDP wrapped it.
    """
    index = ModelIndex(model)
    set_trainable(index, select_some(index.leaves(), selectors, "unfreeze"), [])


def train_only(model: nn.Module, *selectors: str) -> None:
    """Let the selected leaves train, and freeze every other parameter, split or not.

    Examples:
        >>> from slicenn import at, split, train_only
        >>> model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 2))
        >>> split(model, "0", {"new": at[-3:]})
        >>> train_only(model, "new")
        >>> sum(p.numel() for p in model.parameters() if p.requires_grad)
        24

    Raises:
        SliceError: As `freeze` and `unfreeze` do.
    """
    index = ModelIndex(model)
    everything = index.leaves()
    chosen = select_some(everything, selectors, "train_only")
    kept = set(chosen)
    set_trainable(index, chosen, [leaf for leaf in everything if leaf not in kept])


def set_trainable(index: ModelIndex, train: Sequence[Leaf], frozen: Sequence[Leaf]) -> None:
    """Check, then set the flags. Every verb that changes what trains goes through here."""
    for leaf in train:
        if leaf.name == REST and leaf.weight.packed:
            raise SliceError(
                f"{leaf.address}: it is quantized, and packed values cannot train. Narrow the "
                "selector; choose() and split() make regions of floats in it."
            )
        if not (leaf.array.is_floating_point() or leaf.array.is_complex()):
            raise refusals.cannot_train(leaf.address, leaf.array.dtype)
    changes = [(leaf.address, leaf.array, True) for leaf in train]
    ddp.check_flags(index.model, changes + [(leaf.address, leaf.array, False) for leaf in frozen])
    ddp.note_change()
    base.before_training(index, train)
    for leaf in train:
        leaf.array.requires_grad = True
    for leaf in frozen:
        leaf.array.requires_grad = False
        leaf.array.grad = None
    for leaf in (*train, *frozen):
        if leaf.region is not None:
            for module, attribute in leaf.weight.attributes:
                note_frozen(module, attribute, leaf.name, not leaf.array.requires_grad)


@contextlib.contextmanager
def eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A block in which these modules are in eval mode. Afterwards each has its own mode again."""
    modes = [(module, module.training) for module in modules]
    try:
        for module, _ in modes:
            module.training = repacks_in_eval_mode(module)
        yield
    finally:
        for module, training in modes:
            module.training = training
