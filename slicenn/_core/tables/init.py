"""Which existing tokens a user names, and the values that `init=` gives tokens' rows."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from slicenn._core.errors import SliceError
from slicenn._core.model.edits import WeightInfo
from slicenn._core.model.weight import Values, W
from slicenn._core.region import IndexLike
from slicenn._core.tables import rows, untrained
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer import pieces
from slicenn._core.tokenizer.additions import Additions, vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.texts import check_unicode, encode_each

_ROWS_FOR_UNKNOWN = 3


def for_new_tokens(
    vocabulary: Vocabulary[W],
    tables: Sequence[WeightInfo[W]],
    tokenizer: Tokenizer,
    additions: Additions,
    init: object,
) -> dict[WeightInfo[W], tuple[Sequence[int], Values]]:
    """By table, the rows that do not start as the mean: their ids and values."""
    if init is None:
        return {}
    embedding = vocabulary.tables[0]
    if isinstance(init, Mapping):
        sources = pieces.ids_of_descriptions(tokenizer, additions, init)
        if any(max(ids) >= embedding.row_count for ids in sources.values()):
            raise SliceError("init has text with a token that the model has no row for. Reword it.")
        return _averaged_rows(vocabulary, tables, sources)
    if isinstance(init, str) and init == "pieces":
        sources = pieces.ids_of_old_spelling(tokenizer, additions, embedding.row_count)
        size = min(embedding.row_count, *additions.ids)
        return _averaged_rows(vocabulary, tables, _without_unknown(sources, tokenizer, size))
    return _given_rows(vocabulary, additions.ids, init, '"pieces"')


def for_existing_tokens(
    vocabulary: Vocabulary[W],
    tables: Sequence[WeightInfo[W]],
    tokenizer: Tokenizer | None,
    ids: Sequence[int],
    init: object,
) -> dict[WeightInfo[W], tuple[Sequence[int], Values]]:
    """By table, the rows of existing tokens that `init` overwrites: their ids and values."""
    size = vocabulary.tables[0].row_count
    if init is None:
        return {}
    if isinstance(init, Mapping):
        sources = ids_of_descriptions(init, ids, tokenizer, size)
        return _averaged_rows(vocabulary, tables, sources)
    if isinstance(init, str) and init == "pieces":
        return _averaged_rows(vocabulary, tables, ids_of_pieces(ids, tokenizer, size))
    if not isinstance(init, str) or init != "mean":
        return _given_rows(vocabulary, ids, init, '"mean", "pieces"')
    known = range(size) if tokenizer is None else list(vocabulary_of(tokenizer).values())
    trained = np.setdiff1d(known, vocabulary.untrained_ids(tokenizer))
    found: dict[WeightInfo[W], tuple[Sequence[int], Values]] = {}
    for table in tables:
        own = trained[trained < table.row_count]
        if not len(own):
            raise SliceError(f"{table.paths[0]}: none of its rows is trained. Give another init.")
        mean = untrained.mean_row(vocabulary.row_reader(table), own)
        values = vocabulary.as_array(np.expand_dims(mean, table.token_axis or 0))
        found[table] = ([i for i in ids if i < table.row_count], values)
    return found


def _without_unknown(
    sources: Mapping[int, list[int]], tokenizer: Tokenizer, size: int
) -> dict[int, list[int]]:
    """A few random ids below `size` replace an unknown piece, or a new script's rows were equal."""
    result = {}
    for number, ids in sources.items():
        known = [i for i in ids if i != tokenizer.unk_token_id]
        count = _ROWS_FOR_UNKNOWN * (len(ids) - len(known))
        result[number] = known * (_ROWS_FOR_UNKNOWN if count else 1)
        result[number] += random.Random(number).choices(range(size), k=count)
    return result


def _given_rows(
    vocabulary: Vocabulary[W], ids: Sequence[int], init: object, words: str
) -> dict[WeightInfo[W], tuple[Sequence[int], Values]]:
    """The embedding's rows from an array. `words` are the strings that `init` might have been."""
    embedding = vocabulary.tables[0]
    shape = (len(ids), embedding.shape[1])
    remedy = f"Give {words}, a dict of token to text, or a tensor of shape {shape}."
    try:
        values = vocabulary.as_array(init)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SliceError(f"init is a {type(init).__name__}. {remedy}") from error
    if tuple(values.shape) not in (shape, shape[1:], (1, shape[1])):
        raise SliceError(f"init has shape {tuple(values.shape)}. {remedy}")
    return {embedding: (ids, values.reshape(-1, shape[1]))}


def _averaged_rows(
    vocabulary: Vocabulary[W], tables: Sequence[WeightInfo[W]], sources: Mapping[int, list[int]]
) -> dict[WeightInfo[W], tuple[Sequence[int], Values]]:
    found: dict[WeightInfo[W], tuple[Sequence[int], Values]] = {}
    for table in tables:
        groups = {
            number: held
            for number, ids in sources.items()
            if (held := [i for i in ids if i < table.row_count])
            and (table not in vocabulary.fixed_tables or number < table.row_count)
        }
        if groups:
            found[table] = (list(groups), vocabulary.mean_rows(table, list(groups.values())))
    return found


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
        found[number] = encode_each(tokenizer, [text])[0] if isinstance(text, str) else []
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
        check_unicode(text)
        ids = [vocabulary[text]] if text in vocabulary else encode_each(tokenizer, [text])[0]
        if len(ids) != 1 or (text not in vocabulary and ids[0] == tokenizer.unk_token_id):
            raise SliceError(
                f"{text!r} is not one token: it encodes to {tokenizer.convert_ids_to_tokens(ids)}. "
                "Name those, or make it a token with add_tokens()."
            )
        found[text] = ids[0]
    return found
