"""Adding tokens to a tokenizer. They are tried on a copy first, and only `commit` changes it."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

from slicenn._core.errors import SliceError, listing
from slicenn._core.tokenizer import decoding
from slicenn._core.tokenizer._compat import list_as_special
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.llama_cpp import remember_stock
from slicenn._core.tokenizer.subwords import Learned, check_changeable, subwords_of
from slicenn._core.tokenizer.texts import check_unicode, encode_each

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
    from tokenizers import AddedToken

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
    additions, trial, failures = _try_on_copy(tokenizer, vocabulary, listed)
    # A plain string that fails gets a second try, in which the normalizer leaves it alone.
    if plain := {token for token in listed if isinstance(token, str) and token in failures}:
        listed = [AddedToken(str(t), normalized=False) if str(t) in plain else t for t in listed]
        additions, trial, failures = _try_on_copy(tokenizer, vocabulary, listed)
    if failures:
        raise SliceError(_describe_failures(failures))
    additions.warnings.extend(_check_shadowing(tokenizer, trial, _added(additions.missing)))
    return additions


def saved_additions(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: Sequence[Token]
) -> Additions:
    """Find the ids that a file's tokens will get. They are trained, so a flaw only warns."""
    additions, _, failures = _try_on_copy(tokenizer, vocabulary, list(tokens))
    if failures:
        additions.warnings.append(_describe_failures(failures))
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
        check_unicode(str(token))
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
        for token, ids in zip(tokens, encode_each(tokenizer, map(str, tokens)), strict=True)
    ]


def _try_on_copy(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], tokens: list[Token]
) -> tuple[Additions, Tokenizer, dict[str, str]]:
    """Add the tokens to a copy of the tokenizer, and return that too, and their failures in it.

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
    warnings = decoding.saving_warnings(tokenizer, _added(tokens))
    failures = _round_trip_failures(trial, {text: vocabulary[text] for text in _added(missing)})
    return Additions(tokens, ids, missing, warnings), trial, failures


def _already_known(
    tokenizer: Tokenizer, vocabulary: Mapping[str, int], known: Sequence[str]
) -> SliceError:
    """The error for tokens that exist. In a byte-level vocabulary, "é" spells another byte."""
    for text in known:
        if len(text) == 1 and tokenizer.decode([vocabulary[text]]) != text:
            (ids,) = encode_each(tokenizer, [text])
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
    """The texts of those that are added tokens, and not learned ones."""
    return [str(token) for token in tokens if not isinstance(token, Learned)]


def _apply(tokenizer: Tokenizer, tokens: Sequence[Token], missing: Sequence[Token]) -> None:
    for learned, run in itertools.groupby(missing, lambda token: isinstance(token, Learned)):
        if learned:
            subwords_of(tokenizer).extend([token for token in run if isinstance(token, Learned)])
        else:
            tokenizer.add_tokens(list(run))
    # `tokenizer.add_tokens` does not put a special token in `all_special_tokens`.
    special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
    special.difference_update(tokenizer.all_special_tokens)
    if unlisted := [text for text in _added(tokens) if text in special]:
        list_as_special(tokenizer, unlisted)
    decoding.fix_decoder(tokenizer, _added(tokens))


def _describe_failures(failures: Mapping[str, str]) -> str:
    first, *others = failures
    more = f" So would {listing(others)} fail." if others else ""
    return (
        f"token {first!r} would {failures[first]}.{more} Spell it as ordinary text, or, if the "
        "tokenizer's normalizer changes it, pass AddedToken(..., normalized=False)."
    )


def _check_shadowing(before: Tokenizer, trial: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Check whether added tokens, which are matched first, put old ids out of reach.

    Raises if a new token is the very word of an old id. Returns a warning if one is only matched
    inside such words. `before` is the tokenizer without the new tokens, and `trial` has them.
    """
    if not texts:
        return []
    suspects = _entries_with(before, {_normalized(before, text).strip() or text for text in texts})
    old, new = encode_each(before, suspects.values()), encode_each(trial, suspects.values())
    lost = {
        token_id: word
        for (token_id, word), was, now in zip(suspects.items(), old, new, strict=True)
        if was == [token_id] and token_id not in now
    }
    taken = {
        text: ids[0]
        for text, ids in zip(texts, encode_each(before, texts), strict=True)
        if len(ids) == 1 and ids[0] in lost
    }
    if taken:
        first, token_id = next(iter(taken.items()))
        raise SliceError(
            f"the tokenizer already has one token for {listing(taken)}: adding {first!r} would "
            f"take {lost[token_id]!r} away from its trained id {token_id}. Leave such words out, "
            "and train their rows with split_tokens()."
        )
    if not lost:
        return []
    return [
        f"the new tokens are matched inside {listing(lost.values())}, which no longer encode to "
        "their trained ids. Leave out those that the vocabulary has after a space, pass the "
        "others as AddedToken(..., single_word=True), or use extend_vocabulary()."
    ]


def _entries_with(tokenizer: Tokenizer, parts: set[str]) -> dict[int, str]:
    """By id, the text of each entry of the vocabulary that holds one of `parts`."""
    lengths, words = sorted(set(map(len, parts))), {}
    for piece, token_id in tokenizer.get_vocab().items():
        if len(piece.encode()) >= lengths[0]:  # no spelling is shorter than its text
            word = tokenizer.convert_tokens_to_string([piece])
            normal = _normalized(tokenizer, word)
            inner = (normal[at : at + n] for n in lengths for at in range(len(normal) - n + 1))
            if not parts.isdisjoint(inner):
                words[token_id] = word
    return dict(sorted(words.items()))


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return text.lower() if getattr(tokenizer, "do_lower_case", False) else text
    normalizer = backend.normalizer
    return text if normalizer is None else normalizer.normalize_str(text).replace("▁", " ")


def _round_trip_failures(trial: Tokenizer, ids: Mapping[str, int]) -> dict[str, str]:
    """For each text that does not encode to its id or decode back, what happens instead."""
    failures, decode = {}, functools.partial(trial.decode, clean_up_tokenization_spaces=False)
    for (text, token_id), encoded in zip(ids.items(), encode_each(trial, ids), strict=True):
        decoded = decode([token_id])
        if text.isspace():  # a decoder may strip the start of a text
            decodes = decode([token_id, token_id]).endswith(text)
        else:
            decodes = decoded.strip() in _spellings(trial, text)
        if token_id not in encoded:
            failures[text] = f"encode to {encoded}, not to its id {token_id}"
        elif not decodes:
            failures[text] = f"decode to {decoded!r}"
    return failures


def _spellings(tokenizer: Tokenizer, text: str) -> list[str]:
    """What a token may decode to: its text, or its normalized text if that is spaced alike."""
    text, normal = text.strip(), _normalized(tokenizer, text).strip()
    is_spaced_alike = re.findall(r"\s+", normal) == re.findall(r"\s+", text)
    return [text, normal] if normal and is_spaced_alike else [text]
