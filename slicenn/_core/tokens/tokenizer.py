"""The ids that tokens have, or would get, in a tokenizer. Only `commit` changes one."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from slicenn._core.errors import SliceError, listing
from slicenn._core.tokens import decoding, proof
from slicenn._core.tokens._compat import list_as_special
from slicenn._core.tokens.bpe import Bpe, Learned, Tokenizer

Token = Any  # a string, an `AddedToken` or a `Learned`


class Additions(NamedTuple):
    tokens: list[Token]  # all that were asked for, as the vocabulary spells them
    ids: list[int]  # theirs, in that order
    absent: list[Token]  # those that the tokenizer lacks, for `commit`
    notices: list[str]  # what to warn of


def new_tokens(tokenizer: Tokenizer, tokens: Any, size: int) -> Additions:
    """The ids that `tokens` are going to get, each proven. The embedding has `size` rows."""
    listed, vocabulary = _listed(tokens), vocabulary_of(tokenizer)
    listed = _as_spelled(tokenizer, vocabulary, listed, size)
    twice = [content for content, times in Counter(map(str, listed)).items() if times > 1]
    if twice:
        raise SliceError(f"token {twice[0]!r} is listed twice. List each token once.")
    # Tokens from elsewhere may have begun in the spare rows of a padded table.
    first, ids = size, {vocabulary.get(str(token)) for token in listed}
    while size in ids and first - 1 in ids:
        first -= 1
    known = [str(token) for token in listed if vocabulary.get(str(token), first) < first]
    if known:
        raise _already_known(tokenizer, vocabulary, known)
    additions, trial = _tried(tokenizer, vocabulary, listed)
    failed = proof.failures(trial, _absent_ids(additions))
    if any(isinstance(token, str) and token in failed for token in listed):
        listed = [_literal(t) if isinstance(t, str) and t in failed else t for t in listed]
        additions, trial = _tried(tokenizer, vocabulary, listed)
        failed = proof.failures(trial, _absent_ids(additions))
    if failed:
        raise SliceError(proof.explained(failed))
    notices = proof.check_captures(tokenizer, trial, list(_absent_ids(additions)))
    return additions._replace(notices=additions.notices + notices)


def saved_additions(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token]
) -> Additions:
    """As `new_tokens`, for a file's. They were trained as they are, so a flaw is only told."""
    additions, trial = _tried(tokenizer, vocabulary, tokens)
    failed = proof.failures(trial, _absent_ids(additions))
    if failed:
        additions.notices.append(proof.explained(failed))
    return additions


def learned_additions(vocabulary: Mapping[str, int], tokens: list[Learned]) -> Additions:
    first = max(vocabulary.values()) + 1
    return Additions(tokens, list(range(first, first + len(tokens))), tokens, [])


def commit(tokenizer: Tokenizer, additions: Additions) -> None:
    _apply(tokenizer, additions.tokens, additions.absent)


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise SliceError(
            f"expected a transformers tokenizer, not a {type(tokenizer).__name__}. For a "
            "processor, pass its .tokenizer."
        )
    return tokenizer.get_vocab()


def _listed(tokens: Any) -> list[Token]:
    if isinstance(tokens, set | frozenset):
        raise SliceError("a set has no order, so the ids would differ from run to run. Sort it.")
    tokens = list(tokens) if isinstance(tokens, Iterable) and not _is_token(tokens) else [tokens]
    if not tokens or not all(_is_token(token) and str(token) for token in tokens):
        raise SliceError("tokens must be strings that are not empty, as in ['<plural>'].")
    for token in tokens:
        proof.check_unicode(str(token))
    return [str(token) if isinstance(token, str) else token for token in tokens]


def _is_token(value: object) -> bool:
    return isinstance(value, str) or hasattr(value, "content")


def _as_spelled(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token], size: int
) -> list[Token]:
    """A token that lacks only its row may be given as its text: " Haus" for "ĠHaus"."""
    rowless = {number: content for content, number in vocabulary.items() if number >= size}
    if not rowless:
        return tokens
    return [
        rowless.get(ids[0], token) if len(ids) == 1 and str(token) not in vocabulary else token
        for token, ids in zip(tokens, proof.encoded(tokenizer, map(str, tokens)), strict=True)
    ]


def _literal(text: str) -> Token:
    from tokenizers import AddedToken

    return AddedToken(text, normalized=False)


def _absent_ids(additions: Additions) -> dict[str, int]:
    ids = dict(zip(map(str, additions.tokens), additions.ids, strict=True))
    return {str(t): ids[str(t)] for t in additions.absent if not isinstance(t, Learned)}


def _tried(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token]
) -> tuple[Additions, Tokenizer]:
    """Tokenizers differ in how they number tokens, and cannot drop one, so a copy is asked."""
    absent = [token for token in tokens if str(token) not in vocabulary]
    trial = copy.deepcopy(tokenizer) if absent else tokenizer
    if absent:
        _apply(trial, tokens, absent)
        after, used = trial.get_vocab(), set(vocabulary.values())
        lost = [str(t) for t in absent if str(t) not in after or after[str(t)] in used]
        if lost:
            raise _no_own_id(lost, used)
        vocabulary = after
    ids = [vocabulary[str(token)] for token in tokens]
    return Additions(tokens, ids, absent, decoding.notices(tokenizer, _added(tokens))), trial


def _already_known(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], known: Sequence[str]
) -> SliceError:
    """A byte-level vocabulary has "é" as its spelling of one byte, and not as that letter."""
    for text in known:
        if len(text) == 1 and tokenizer.decode([vocabulary[text]]) != text:
            (ids,) = proof.encoded(tokenizer, [text])
            return SliceError(
                f"the vocabulary already has {text!r}, as its spelling of other bytes. It "
                f"encodes to {ids}. Train those rows with split_tokens(), or learn a token for it "
                "with extend_vocabulary()."
            )
    return SliceError(
        f"the vocabulary already has {listing(known)}. To train such rows, use "
        "split_tokens(model, tokenizer.convert_tokens_to_ids(tokens))."
    )


def _no_own_id(lost: Sequence[str], used: set[int]) -> SliceError:
    hole = next((number for number in range(len(used)) if number not in used), None)
    if hole is not None:
        return SliceError(
            f"the tokenizer's ids skip {hole}, and it numbers a new token by its length, so "
            f"{lost[0]!r} would share an id with an old one. Fill each such hole with an unused "
            "entry in the tokenizer's vocabulary file."
        )
    return SliceError(
        f"the tokenizer would give {listing(lost)} no id of their own. Spell them as it "
        "normalises them, or pass each as AddedToken(..., normalized=False)."
    )


def _added(tokens: Iterable[Token]) -> list[str]:
    return [str(token) for token in tokens if not isinstance(token, Learned)]


def _apply(tokenizer: Tokenizer, tokens: Sequence[Token], absent: Sequence[Token]) -> None:
    for learned, run in itertools.groupby(absent, lambda token: isinstance(token, Learned)):
        if learned:
            Bpe(tokenizer).extend(list(run))
        else:
            tokenizer.add_tokens(list(run))
    _list_as_special(tokenizer, _added(tokens))
    decoding.mend(tokenizer, _added(tokens))


def _list_as_special(tokenizer: Tokenizer, contents: Sequence[str]) -> None:
    """A tokenizer's `add_tokens` leaves a special token out of `all_special_tokens`."""
    special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
    special.difference_update(tokenizer.all_special_tokens)
    unlisted = [content for content in contents if content in special]
    if unlisted:
        list_as_special(tokenizer, unlisted)
