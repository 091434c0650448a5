"""The values that `init=` gives tokens' rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from slicenn._core.errors import SliceError
from slicenn._core.model.weight_info import WeightInfo
from slicenn._core.model.weights import Values, W
from slicenn._core.tables import untrained
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer import pieces
from slicenn._core.tokenizer.additions import Additions, vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokens import existing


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
        return _averaged_rows(
            vocabulary,
            tables,
            pieces.ids_of_old_spelling(tokenizer, additions, embedding.row_count),
        )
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
        sources = existing.ids_of_descriptions(init, ids, tokenizer, size)
        return _averaged_rows(vocabulary, tables, sources)
    if isinstance(init, str) and init == "pieces":
        return _averaged_rows(vocabulary, tables, existing.ids_of_pieces(ids, tokenizer, size))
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
