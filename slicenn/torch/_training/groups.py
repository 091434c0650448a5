"""Optimizer groups by selector."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from slicenn._core.errors import SliceError
from slicenn._core.selector import Groups, claim
from slicenn.torch._module.weights import Leaf, ModelIndex

_OTHER_SPELLINGS = {
    "learning_rate": "lr",
    "rate": "lr",
    "lrate": "lr",
    "wd": "weight_decay",
    "decay": "weight_decay",
    "epsilon": "eps",
}
# Real options of optimizers outside torch, which are spelled much like torch's.
_NOT_TYPOS = {"beta", "beta1", "beta2", "beta3", "eps2"}


def param_groups(
    model: nn.Module,
    groups: Groups[Mapping[str, object]],
    *,
    default: bool = True,
    frozen: bool = True,
) -> list[dict[str, Any]]:
    """Parameter groups for `torch.optim`, with options for each selector.

    Examples:
        >>> from slicenn import SlicedLinear, at, param_groups
        >>> layer = SlicedLinear(10, 10, regions={"left": at[:, :5]})
        >>> optimizer = torch.optim.Adam(param_groups(layer, {"left": {"lr": 0.01}}), lr=0.001)
        >>> [(group["name"], group["lr"]) for group in optimizer.param_groups]
        [('left', 0.01), ('default', 0.001)]

    Args:
        model: The model whose leaves are grouped.
        groups: A selector, or a tuple of them, to that group's options. A leaf may be claimed
            only once.
        default: Whether a last group, `"default"`, holds all the other parameters.
        frozen: Whether frozen leaves are included, so that a later `unfreeze` needs no new
            optimizer. Adagrad allocates state for them.

    Raises:
        SliceError: If a selector matches nothing, a leaf is claimed twice, or an option is
            misspelt.
    """
    check_options(groups)
    shares, others = claim(ModelIndex(model).leaves(), groups)

    def parameters(share: list[Leaf]) -> list[nn.Parameter]:
        return [leaf.array for leaf in share if frozen or leaf.array.requires_grad]

    made = [
        {"params": parameters(share), "name": key, **options}
        for (key, options), share in zip(groups.items(), shares, strict=True)
    ]
    if default and parameters(others):
        made.append({"params": parameters(others), "name": "default"})
    return made


def check_options(groups: object) -> None:
    """torch ignores an option it does not know. Refuse near misses, and let others through."""
    if not isinstance(groups, Mapping):
        raise SliceError("groups must map selectors to options, as in {'new': {'lr': 0.01}}.")
    spellings = {name: name for name in _known_options()} | _OTHER_SPELLINGS
    for key, options in groups.items():
        if not isinstance(options, Mapping) or "params" in options:
            raise SliceError(
                f"the options for {key!r} must be a dict without 'params', such as {{'lr': 0.01}}."
            )
        for option in set(options) - _known_options() - _NOT_TYPOS:
            if near := difflib.get_close_matches(str(option).lower(), spellings, n=1, cutoff=0.84):
                raise SliceError(
                    f"the options for {key!r} hold {option!r}, which torch's optimizers would "
                    f"ignore. Write {spellings[near[0]]!r}."
                )


@functools.cache
def _known_options() -> set[str]:
    classes = (c for c in vars(torch.optim).values() if isinstance(c, type))
    return {name for c in classes for name in inspect.signature(c).parameters} | {"initial_lr"}
