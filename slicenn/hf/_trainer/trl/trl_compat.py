"""Everything that goes past TRL's and torch's public interfaces for TRL's trainers.

TRL has no hook for its fused head, nor a way to pass a reference that shares the model's weights.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from slicenn._core.errors import SliceError
from slicenn.torch._compat.distributed import is_sharded, local_part, reshard

_MODULE, _NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"

HeadResults = tuple[Tensor | None, ...]  # the log-probabilities, the entropy, and further metrics
HeadApply = Callable[..., HeadResults]


class HeadCall(NamedTuple):
    """The arguments of `trl.kernels.ChunkedLogProbFunction`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    options: tuple[object, ...]  # all that follow, such as `support_ids`. None turns each off

    @property
    def arguments(self) -> tuple[object, ...]:
        return *self[:-1], *self.options


_NAMED = HeadCall._fields[:-1]


@contextlib.contextmanager
def replacing_head(head: Callable[[HeadApply, HeadCall], HeadResults]) -> Iterator[None]:
    """A block in which TRL calls `head(stock_apply, call)` in place of its fused head.

    It changes nothing if TRL has no fused head, or one that takes other arguments.
    """
    module = sys.modules.get(_MODULE)
    before = getattr(module, _NAME, None)
    stock = before.stock if isinstance(before, _StandIn) else before
    takes = () if stock is None else tuple(inspect.signature(stock.forward).parameters)[1:]
    if stock is None or takes[: len(_NAMED)] != _NAMED:
        yield
        return
    try:
        setattr(module, _NAME, _StandIn(stock, head))
        yield
    finally:
        setattr(module, _NAME, before)


class _StandIn(NamedTuple):
    """Takes the place of TRL's autograd function, of which TRL calls only `apply`."""

    stock: type[torch.autograd.Function]
    head: Callable[[HeadApply, HeadCall], HeadResults]

    def apply(self, *args: Any) -> HeadResults:
        if len(args) < len(_NAMED):
            return self.stock.apply(*args)
        call = HeadCall._make([*args[: len(_NAMED)], args[len(_NAMED) :]])
        return self.head(self.stock.apply, call)


@contextlib.contextmanager
def swapped_values(model: nn.Module, pairs: list[tuple[nn.Parameter, Tensor]]) -> Iterator[None]:
    """A block in which each parameter has the values that it is paired with.

    It bumps no tensor's version, since a pending backward pass may still need the model.
    """
    current = [(p, p.data.clone() if is_sharded(p) else p.data) for p, _ in pairs]
    try:
        _set_values(pairs)
        yield
    finally:
        reshard(model.modules())
        _set_values(current)


def _set_values(pairs: list[tuple[nn.Parameter, Tensor]]) -> None:
    for parameter, values in pairs:
        if is_sharded(parameter):  # FSDP2 gathers from that very memory
            local_part(parameter).data.copy_(local_part(values))
        else:
            parameter.data = values
    torch.clear_autocast_cache()  # it knows a parameter by identity


class HiddenAttribute:
    """An attribute of a trainer that reads as `blank` while TRL's constructor runs."""

    def __init__(self, blank: object) -> None:
        self.blank = blank

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Trainer | None, owner: type | None = None) -> object:
        if trainer is None or self.name not in vars(trainer):
            raise AttributeError(self.name)
        return self.blank if trainer._slicenn_hidden else vars(trainer)[self.name]

    def __set__(self, trainer: Trainer, value: object) -> None:
        vars(trainer)[self.name] = value


@contextlib.contextmanager
def hiding_reference(trainer: Trainer, settings: TrainingArguments) -> Iterator[None]:
    """A block in which TRL's constructor sees no reference to load, and none to sync.

    TRL's syncing needs a second model, so a callback in `reference.py` does it instead.
    """
    syncs = getattr(settings, "sync_ref_model", False)
    # TRL refuses these two with it, and still should.
    syncs = syncs and settings.beta != 0 and not getattr(settings, "precompute_ref_log_probs", 0)
    trainer._slicenn_hidden = True
    try:
        if syncs:
            settings.sync_ref_model = False
        yield
    finally:
        trainer._slicenn_hidden = False
        if syncs:
            settings.sync_ref_model = True


def is_from_trl(cls: type) -> bool:
    """Whether a trainer's class is one of TRL's, or derives from one. They tokenize their data."""
    return any(base.__module__.startswith("trl.") for base in cls.__mro__)


def check_version(stock: type) -> None:
    version = sys.modules["trl"].__version__
    if version.startswith("0.") or ".experimental." in stock.__module__:
        raise SliceError(
            f"the {stock.__name__} of TRL {version} finds its reference model in ways that "
            "with_regions() cannot follow. Upgrade TRL."
        )
