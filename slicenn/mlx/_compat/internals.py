"""Reads and writes of MLX's and mlx-lm's private state, and a count of references."""

from __future__ import annotations

import sys
from typing import Any

import mlx.nn as nn


def frozen_keys(module: nn.Module) -> set[str]:
    """The live set of names that `freeze()` has marked in the module itself."""
    return module._no_grad


def set_frozen_keys(module: nn.Module, keys: set[str]) -> None:
    """Replace the set in which the module keeps its frozen names."""
    vars(module)["_no_grad"] = keys


def is_held_once(container: Any, key: str | int) -> bool:
    """Whether nothing but `container` refers to that item, so that no other path leads to it."""
    probe = [object()]
    return sys.getrefcount(container[key]) == sys.getrefcount(probe[0])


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
