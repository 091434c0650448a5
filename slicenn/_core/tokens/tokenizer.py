"""The ids that tokens have, or would get, in a tokenizer. Only `commit` changes one."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from slicenn._core.errors import SliceError, listing

Tokenizer = Any  # of transformers, which the core does not import


class Additions(NamedTuple):
    ids: list[int]  # of all the tokens that were asked for, in that order
    absent: list[Any]  # those of them that the tokenizer lacks, for `commit`


def new_tokens(tokenizer: Tokenizer, tokens: Any) -> Additions:
    """The ids that `tokens`, strings or `AddedToken`s, are going to get."""
    if isinstance(tokens, set | frozenset):
        raise SliceError("a set has no order, so the ids would differ from run to run. Sort it.")
    tokens = list(tokens) if isinstance(tokens, Iterable) and not _is_token(tokens) else [tokens]
    if not tokens or not all(_is_token(token) and str(token) for token in tokens):
        raise SliceError("tokens must be strings that are not empty, as in ['<plural>'].")
    tokens = [str(token) if isinstance(token, str) else token for token in tokens]
    contents, vocabulary = [str(token) for token in tokens], vocabulary_of(tokenizer)
    if len(set(contents)) < len(contents):
        twice = next(content for content in contents if contents.count(content) > 1)
        raise SliceError(f"token {twice!r} is listed twice. List each token once.")
    known = [content for content in contents if content in vocabulary]
    if known:
        raise SliceError(
            f"the vocabulary already has {listing(known)}. To train such rows, use "
            "split_tokens(model, tokenizer.convert_tokens_to_ids(tokens))."
        )
    return additions_for(tokenizer, vocabulary, tokens)


def commit(tokenizer: Tokenizer, additions: Additions) -> None:
    if additions.absent:
        tokenizer.add_tokens(additions.absent)


def initial_ids(
    tokenizer: Tokenizer, additions: Additions, texts: Mapping[str, str]
) -> dict[int, list[int]]:
    """By a new token's number among the additions, the ids whose rows are averaged for it."""
    numbers = {str(token): number for number, token in enumerate(additions.absent)}
    found = {}
    for token, text in texts.items():
        if str(token) not in numbers:
            raise SliceError(f"init names {token!r}, which is not being added. Leave it out.")
        ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else []
        if not ids:
            raise SliceError(
                f"init gives {text!r} for {token!r}. Give some text that describes it."
            )
        found[numbers[str(token)]] = ids
    return found


def _is_token(value: object) -> bool:
    return isinstance(value, str) or hasattr(value, "content")


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise SliceError(
            f"expected a transformers tokenizer, not a {type(tokenizer).__name__}. For a "
            "processor, pass its .tokenizer."
        )
    return tokenizer.get_vocab()


def additions_for(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Any]
) -> Additions:
    """Tokenizers differ in how they number tokens, and cannot drop one, so a copy is asked."""
    absent = [token for token in tokens if str(token) not in vocabulary]
    if absent:
        trial = copy.deepcopy(tokenizer)
        trial.add_tokens(absent)
        added, used = trial.get_added_vocab(), set(vocabulary.values())
        lost = [str(t) for t in absent if added.get(str(t)) is None or added[str(t)] in used]
        if lost:
            raise SliceError(
                f"the tokenizer would give {listing(lost)} no id of their own. Spell them as it "
                "normalises them, or pass each as AddedToken(..., normalized=False)."
            )
        vocabulary = {**vocabulary, **added}
    return Additions([vocabulary[str(token)] for token in tokens], absent)
