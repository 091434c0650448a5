"""Tokens that a model has already: their ids, and the rows that they can start afresh from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from slicenn._core.errors import SliceError
from slicenn._core.index import IndexLike
from slicenn._core.tables import rows
from slicenn._core.tokenizer import pieces, round_trip
from slicenn._core.tokenizer.additions import vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer


def ids_of(tokens: IndexLike | Iterable[str], tokenizer: Tokenizer | None, size: int) -> list[int]:
    """The ids of tokens that are given as ids or strings, checked against a table's size."""
    if isinstance(tokens, set | frozenset):
        raise SliceError("a set has no order, so the rows would differ from run to run. Sort it.")
    given = tokens.tolist() if isinstance(tokens, np.ndarray) and tokens.size else tokens
    listed = list(given) if isinstance(given, list | tuple) else [given]
    texts = [str(token) for token in listed if _is_text(token)]
    if not texts:
        return rows.existing_ids(tokens, size)  # type: ignore[arg-type]
    found = _ids_of_texts(_required(tokenizer, f"the token {texts[0]!r}"), texts)
    ids = [found[str(token)] if _is_text(token) else token for token in listed]
    return rows.existing_ids(ids, size)  # type: ignore[arg-type]


def ids_of_descriptions(
    texts: Mapping[str | int, str], ids: Sequence[int], tokenizer: Tokenizer | None, size: int
) -> dict[int, list[int]]:
    """By a token's id, the ids of the text that describes it. `ids` are those being split."""
    tokenizer, found, allowed = _required(tokenizer, "init's text"), {}, set(ids)
    numbers = ids_of(list(texts), tokenizer, size) if texts else []  # type: ignore[arg-type]
    for number, (token, text) in zip(numbers, texts.items(), strict=True):
        if number not in allowed:
            raise SliceError(f"init names {token!r}, which is not among the tokens. Leave it out.")
        found[number] = (
            round_trip.encode_each(tokenizer, [text])[0] if isinstance(text, str) else []
        )
        if not found[number] or max(found[number]) >= size:
            raise SliceError(
                f"init gives {text!r} for {token!r}. Give some text that describes it, in tokens "
                "that the model has rows for."
            )
    return found


def ids_of_pieces(
    ids: Sequence[int], tokenizer: Tokenizer | None, size: int
) -> dict[int, list[int]]:
    """By a token's id, the ids that would spell it if the tokenizer had none of `ids`."""
    tokenizer = _required(tokenizer, 'init="pieces"')
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SliceError('init="pieces" needs a fast tokenizer. Give "mean", or a text for each.')
    contents = {number: content for content, number in vocabulary_of(tokenizer).items()}
    backend, added = pieces.backend_without(tokenizer, ids), tokenizer.added_tokens_decoder
    found = {}
    for number in ids:
        content = contents.get(number, "")
        if number in added:  # it is plain text, where the others are spelled as the vocabulary is
            spelling = backend.encode(content, add_special_tokens=False).ids
        else:
            spelling = [piece.id for piece in backend.model.tokenize(content)] if content else []
        found[number] = [i for i in spelling if i < size and i != tokenizer.unk_token_id]
        if not found[number]:
            raise SliceError(f'no other tokens spell {content or number!r}. Give init="mean".')
    return found


def _is_text(token: object) -> bool:
    return isinstance(token, str) or hasattr(token, "content")


def _required(tokenizer: Tokenizer | None, what: str) -> Tokenizer:
    if tokenizer is None:
        raise SliceError(f"{what} needs a tokenizer. Pass tokenizer=tokenizer too.")
    return tokenizer


def _ids_of_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, int]:
    """Each text is a token as the vocabulary spells it, "ĠHaus", or else as text does, " Haus"."""
    vocabulary, found = vocabulary_of(tokenizer), {}
    for text in texts:
        round_trip.check_unicode(text)
        ids = (
            [vocabulary[text]]
            if text in vocabulary
            else round_trip.encode_each(tokenizer, [text])[0]
        )
        if len(ids) != 1 or (text not in vocabulary and ids[0] == tokenizer.unk_token_id):
            raise SliceError(
                f"{text!r} is not one token: it encodes to {tokenizer.convert_ids_to_tokens(ids)}. "
                "Name those, or make it a token with add_tokens()."
            )
        found[text] = ids[0]
    return found
