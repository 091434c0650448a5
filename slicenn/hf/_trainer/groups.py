"""Options by selector, for an optimizer that a trainer has made."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from slicenn._core.errors import SliceError
from slicenn._core.selector import Groups
from slicenn.torch._training.groups import param_groups

Options = Groups[Mapping[str, object]]


def check_groups(model: nn.Module, groups: Options) -> None:
    for group in param_groups(model, groups, default=False, frozen=False):
        if not group["params"]:
            raise SliceError(
                f"groups: nothing that {group['name']!r} selects trains. Call unfreeze() before "
                "making the trainer, or leave that group out."
            )


def regroup(optimizer: Optimizer, model: nn.Module, groups: Options) -> None:
    """Divide the optimizer's groups by selector. Each part keeps the options that are not given."""
    claims = param_groups(model, groups, default=False, frozen=False)
    numbers = {id(p): number for number, claim in enumerate(claims, 1) for p in claim["params"]}
    made = list(optimizer.param_groups)
    if not numbers.keys() <= {id(p) for group in made for p in group["params"]}:
        raise no_groups(type(optimizer).__name__)
    optimizer.param_groups.clear()
    # The unclaimed come first, as a trainer logs the rate of the first group.
    for number, options in enumerate([{}, *claims]):
        for group in made:
            share = [p for p in group["params"] if numbers.get(id(p), 0) == number]
            if share:
                optimizer.add_param_group({**group, **options, "params": share})


def no_groups(optimizer: str) -> SliceError:
    return SliceError(
        f"groups: the optimizer {optimizer!r} does not step the leaves by its parameter groups. "
        "Choose another, or leave groups out."
    )
