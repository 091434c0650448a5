"""Who else holds a parameter. Nothing in torch leads from a parameter to its modules.

Counting references costs nothing, and usually shows that no one else does. Only when it does not
is the heap scanned.
"""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

from slicenn.torch._compat import internals

T = TypeVar("T")


def references(table: Mapping[str, Tensor], keys: Sequence[str], beyond: int) -> dict[str, int]:
    """How many Python references these parameters have, where that is more than `beyond`."""
    # Some versions of torch add a reference for as long as C++ code has one, as a view does.
    probes = {False: nn.Parameter(), True: nn.Parameter()}
    _view = probes[True].view(-1)
    extra = {held: sys.getrefcount(probes[held]) - 1 for held in probes}
    counts = {key: n for key in keys if (n := sys.getrefcount(table[key])) - extra[False] > beyond}
    return {key: n - extra[internals.is_held_by_autograd(table[key])] for key, n in counts.items()}


def held_by_other_module(parameters: Sequence[Tensor], known: Collection[nn.Module]) -> int | None:
    """The number of one of `parameters` that a live module outside `known` holds."""
    if _held_by_other_module(parameters, known) is None:
        return None
    gc.collect()  # a module that is garbage does not count
    return _held_by_other_module(parameters, known)


def _held_by_other_module(parameters: Sequence[Tensor], known: Collection[nn.Module]) -> int | None:
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
    ours = {id(internals.own_parameters(module)) for module in known}
    tables = [t for t in gc.get_referrers(*parameters) if isinstance(t, dict) and id(t) not in ours]
    for holder in gc.get_referrers(*tables) if tables else ():
        attributes = vars(holder) if issubclass(type(holder), nn.Module) else holder
        for table in tables if isinstance(attributes, dict) else ():
            if internals.holds_parameters(attributes, table):
                return next(numbers[id(value)] for value in table.values() if id(value) in numbers)
    return None


def instances(cls: type[T]) -> list[T]:
    """The live instances of `cls` and of its direct subclasses."""
    classes = [cls, *cls.__subclasses__()]
    if not any(type(found) in classes for found in gc.get_referrers(*classes)):
        return []
    gc.collect()  # a deleted one may linger in a reference cycle
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def warn_if_blind(path: str, doubt: str) -> None:
    """Say so if `gc.freeze()` hides objects from a scan that has found nothing."""
    # Python 3.12 freezes a few objects of its own, so the count alone does not tell.
    if gc.get_freeze_count() and not any(found is sys.modules for found in gc.get_referrers(sys)):
        warnings.warn(f"{path}: after gc.freeze(), slicenn cannot tell {doubt}", stacklevel=2)
