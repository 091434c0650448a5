"""Reads and writes of MLX's and mlx-lm's private state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer


def frozen_keys(module: nn.Module) -> set[str]:
    """The live set of names that `freeze()` has marked in the module itself."""
    return module._no_grad


def set_frozen_keys(module: nn.Module, keys: set[str]) -> None:
    """Replace the set in which the module keeps its frozen names."""
    vars(module)["_no_grad"] = keys


def inner_tokenizer(tokenizer: Any) -> Any:
    """The transformers tokenizer inside mlx-lm's wrapper."""
    return tokenizer._tokenizer if hasattr(tokenizer, "_detokenizer") else tokenizer


def refresh_detokenizer(tokenizer: Any) -> None:
    """Have mlx-lm list the vocabulary again. It would print a token added after loading as `!`."""
    if inner_tokenizer(tokenizer) is not tokenizer:
        old = tokenizer._detokenizer
        options = {"trim_space": old.trim_space} if hasattr(old, "trim_space") else {}
        tokenizer._detokenizer = type(old)(tokenizer._tokenizer, **options)
        if type(old).__name__ == "BPEStreamingDetokenizer":
            _spell_as_bytes(tokenizer._detokenizer.tokenmap, tokenizer._tokenizer.get_added_vocab())


def _spell_as_bytes(tokenmap: list[str], added: dict[str, int]) -> None:
    """Respell added tokens, which are text, for mlx-lm's BPE detokenizer, which reads bytes."""
    from tokenizers.pre_tokenizers import ByteLevel

    splitter = ByteLevel(add_prefix_space=False, use_regex=False)
    for content, number in added.items():
        if number < len(tokenmap):
            tokenmap[number] = splitter.pre_tokenize_str(content)[0][0]


def dropout_rate(dropout: nn.Dropout) -> float:
    """The layer keeps only the share that it lets through."""
    return round(1 - dropout._p_1, 12)


LEAF_STEP = "leaf_step"  # in a leaf's optimizer state: how many updates it has had


@functools.cache
def wrap(method: Callable[..., object]) -> None:
    """Patch `nn.Module`'s method of that name to call `method(stock, module, ...)`.

    MLX runs such methods on the outermost module, which reads its children without asking them, so
    a split layer cannot override them. `method` must leave other models to `stock`.
    """
    stock = getattr(nn.Module, method.__name__)

    @functools.wraps(stock)
    def wrapped(module: nn.Module, *args: object, **kwargs: object) -> object:
        return method(stock, module, *args, **kwargs)

    setattr(nn.Module, method.__name__, wrapped)


@contextmanager
def counting_by_leaf(inner: Optimizer) -> Iterator[None]:
    """In this block, the optimizer updates each leaf by that leaf's own count of steps.

    Adam's bias correction would be wrong for a leaf that starts late, or was frozen for a while.
    Schedules still see the optimizer's count.
    """
    apply_single = inner.apply_single

    def counted(gradient: mx.array, parameter: mx.array, state: dict[str, mx.array]) -> mx.array:
        shared_step = inner.state["step"]
        inner.state["step"] = state[LEAF_STEP] = state[LEAF_STEP] + 1
        updated = apply_single(gradient, parameter, state)
        inner.state["step"] = shared_step
        return updated

    vars(inner)["apply_single"] = counted
    try:
        yield
    finally:
        del vars(inner)["apply_single"]
