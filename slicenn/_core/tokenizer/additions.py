"""The ids that tokens have, or would get, in a tokenizer. Only `commit` changes one."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

from slicenn._core.errors import SliceError, listing
from slicenn._core.tokenizer import decoding, round_trip
from slicenn._core.tokenizer._compat import list_as_special
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.llama_cpp import remember_stock
from slicenn._core.tokenizer.subwords import Learned, check_changeable, subwords_of

if TYPE_CHECKING:
    from tokenizers import AddedToken

Token: TypeAlias = "str | AddedToken | Learned"


class Additions(NamedTuple):
    """Tokens that are about to be added to a tokenizer. `commit` adds them."""

    tokens: list[Token]  # all that were asked for, as the vocabulary spells them
    ids: list[int]  # of `tokens`
    missing: list[Token]  # those that the tokenizer lacks, for `commit`
    warnings: list[str]


def new_tokens(tokenizer: Tokenizer, tokens: object, size: int) -> Additions:
    """Check a user's tokens and find the ids that they will get. The embedding has `size` rows."""
    check_changeable(tokenizer)
    listed, vocabulary = _as_list(tokens), vocabulary_of(tokenizer)
    listed = _in_vocabulary_spelling(tokenizer, vocabulary, listed, size)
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
    additions, trial = _try_on_copy(tokenizer, vocabulary, listed)
    failed = round_trip.round_trip_failures(trial, _missing_ids(additions))
    if any(isinstance(token, str) and token in failed for token in listed):
        listed = [_unnormalized(t) if isinstance(t, str) and t in failed else t for t in listed]
        additions, trial = _try_on_copy(tokenizer, vocabulary, listed)
        failed = round_trip.round_trip_failures(trial, _missing_ids(additions))
    if failed:
        raise SliceError(round_trip.describe_failures(failed))
    shadowing = round_trip.check_shadowing(tokenizer, trial, list(_missing_ids(additions)))
    return additions._replace(warnings=additions.warnings + shadowing)


def saved_additions(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: Sequence[Token]
) -> Additions:
    """Find the ids that a file's tokens will get. They are trained, so a flaw only warns."""
    additions, trial = _try_on_copy(tokenizer, vocabulary, list(tokens))
    failed = round_trip.round_trip_failures(trial, _missing_ids(additions))
    if failed:
        additions.warnings.append(round_trip.describe_failures(failed))
    return additions


def learned_additions(vocabulary: Mapping[str, int], tokens: Sequence[Learned]) -> Additions:
    """Give learned tokens the next free ids."""
    first = max(vocabulary.values()) + 1
    return Additions(list(tokens), list(range(first, first + len(tokens))), list(tokens), [])


def commit(tokenizer: Tokenizer, additions: Additions) -> None:
    """Add the tokens to the tokenizer."""
    if additions.missing:
        remember_stock(tokenizer)
    _apply(tokenizer, additions.tokens, additions.missing)


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    """The tokenizer's id for each token. Anything but a transformers tokenizer is refused."""
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise SliceError(
            f"expected a transformers tokenizer, not a {type(tokenizer).__name__}. For a "
            "processor, pass its .tokenizer."
        )
    return tokenizer.get_vocab()


def _as_list(tokens: object) -> list[Token]:
    if isinstance(tokens, set | frozenset):
        raise SliceError("a set has no order, so the ids would differ from run to run. Sort it.")
    given = list(tokens) if isinstance(tokens, Iterable) and not _is_token(tokens) else [tokens]
    listed = [token for token in given if _is_token(token) and str(token)]
    if not listed or len(listed) < len(given):
        raise SliceError("tokens must be strings that are not empty, as in ['<plural>'].")
    for token in listed:
        round_trip.check_unicode(str(token))
    return [str(token) if isinstance(token, str) else token for token in listed]


def _is_token(value: object) -> TypeGuard[Token]:
    return isinstance(value, str) or hasattr(value, "content")


def _in_vocabulary_spelling(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token], size: int
) -> list[Token]:
    """Respell text as the vocabulary does, " Haus" as "ĠHaus", for tokens that lack only a row."""
    rowless = {token_id: content for content, token_id in vocabulary.items() if token_id >= size}
    if not rowless:
        return tokens
    return [
        rowless.get(ids[0], token) if len(ids) == 1 and str(token) not in vocabulary else token
        for token, ids in zip(
            tokens, round_trip.encode_each(tokenizer, map(str, tokens)), strict=True
        )
    ]


def _unnormalized(text: str) -> AddedToken:
    from tokenizers import AddedToken

    return AddedToken(text, normalized=False)


def _missing_ids(additions: Additions) -> dict[str, int]:
    ids = dict(zip(map(str, additions.tokens), additions.ids, strict=True))
    return {str(t): ids[str(t)] for t in additions.missing if not isinstance(t, Learned)}


def _try_on_copy(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token]
) -> tuple[Additions, Tokenizer]:
    """Add the tokens to a copy of the tokenizer, and return their ids with that copy.

    Tokenizers differ in how they number new tokens, and cannot drop one again.
    """
    missing = [token for token in tokens if str(token) not in vocabulary]
    trial = copy.deepcopy(tokenizer) if missing else tokenizer
    if missing:
        _apply(trial, tokens, missing)
        after, used = trial.get_vocab(), set(vocabulary.values())
        lost = [str(t) for t in missing if str(t) not in after or after[str(t)] in used]
        if lost:
            raise _id_collision(lost, used)
        vocabulary = after
    ids = [vocabulary[str(token)] for token in tokens]
    return Additions(
        tokens, ids, missing, decoding.saving_warnings(tokenizer, _added(tokens))
    ), trial


def _already_known(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], known: Sequence[str]
) -> SliceError:
    """The error for tokens that exist. In a byte-level vocabulary, "é" spells another byte."""
    for text in known:
        if len(text) == 1 and tokenizer.decode([vocabulary[text]]) != text:
            (ids,) = round_trip.encode_each(tokenizer, [text])
            return SliceError(
                f"the vocabulary already has {text!r}, as its spelling of other bytes. It "
                f"encodes to {ids}. Train those rows with split_tokens(), or learn a token for it "
                "with extend_vocabulary()."
            )
    return SliceError(
        f"the vocabulary already has {listing(known)}. To train such rows, use "
        "split_tokens(model, tokens, tokenizer=tokenizer)."
    )


def _id_collision(lost: Sequence[str], used: set[int]) -> SliceError:
    hole = next((token_id for token_id in range(len(used)) if token_id not in used), None)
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


def _apply(tokenizer: Tokenizer, tokens: Sequence[Token], missing: Sequence[Token]) -> None:
    for learned, run in itertools.groupby(missing, lambda token: isinstance(token, Learned)):
        if learned:
            subwords_of(tokenizer).extend([token for token in run if isinstance(token, Learned)])
        else:
            tokenizer.add_tokens(list(run))
    _list_as_special(tokenizer, _added(tokens))
    decoding.fix_decoder(tokenizer, _added(tokens))


def _list_as_special(tokenizer: Tokenizer, contents: Sequence[str]) -> None:
    """Put special tokens in `all_special_tokens`, which `tokenizer.add_tokens` does not do."""
    special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
    special.difference_update(tokenizer.all_special_tokens)
    unlisted = [content for content in contents if content in special]
    if unlisted:
        list_as_special(tokenizer, unlisted)
