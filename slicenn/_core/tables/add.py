"""Adding and splitting tokens, for transformers and mlx-lm alike."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence

from slicenn._core.elements import as_axis, slab
from slicenn._core.errors import SliceError, about, warn
from slicenn._core.model import refusals
from slicenn._core.model.editor import LeafWrite
from slicenn._core.model.edits import WeightEdit, WeightInfo, apply_edits, check_edits, dtype_code
from slicenn._core.model.weight import DType, Leaf, Values, W, dtype_name
from slicenn._core.region import IndexLike
from slicenn._core.tables import rows
from slicenn._core.tables.init import for_existing_tokens, for_new_tokens, ids_of
from slicenn._core.tables.vocabulary import Vocabulary
from slicenn._core.tokenizer import learning
from slicenn._core.tokenizer.additions import (
    Additions,
    commit,
    learned_additions,
    new_tokens,
    vocabulary_of,
)
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import subwords_of


def add_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    tokens: object,
    name: str,
    init: object,
    dtype: DType | None,
) -> list[int]:
    additions = new_tokens(tokenizer, tokens, vocabulary.tables[0].row_count)
    return _add(vocabulary, tokenizer, additions, name, init, dtype)


def extend_vocabulary(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    texts: Iterable[str],
    count: int,
    name: str,
    dtype: DType | None,
    for_gguf: bool,
) -> list[int]:
    check_count("count", count, 1)
    known, subwords = vocabulary_of(tokenizer), subwords_of(tokenizer)
    # The texts can be read only once, so the model is checked first.
    _plan_region(vocabulary, name, [max(known.values()) + 1], dtype, new_rows=True)
    tokens, obstacles = learning.learn(subwords, texts, int(count), for_gguf)
    if not tokens:
        raise SliceError("the texts give no token that the tokenizer lacks. Give other text.")
    additions = learned_additions(known, tokens)
    additions.warnings.extend(obstacles)
    if len(tokens) < count:
        additions.warnings.append(
            f"the texts give only {len(tokens):,} of the {count:,} tokens, so fewer are added. "
            + ("Ask for fewer." if obstacles else "Give more text, or ask for fewer.")
        )
    return _add(vocabulary, tokenizer, additions, name, "pieces", dtype)


def split_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer | None,
    tokens: IndexLike | Sequence[str],
    name: str,
    init: object,
    dtype: DType | None,
) -> list[int]:
    with about(vocabulary.tables[0].paths[0]):
        ids = ids_of(tokens, tokenizer, vocabulary.tables[0].row_count)
    edits = _plan_region(vocabulary, name, ids, dtype, new_rows=False)
    starts = for_existing_tokens(vocabulary, [edit.info for edit in edits], tokenizer, ids, init)
    # The rows are written after the region is cut, so its initial values are the base's.
    apply_edits(vocabulary.editor, edits, _add_writes(edits, name, ids, starts))
    vocabulary.editor.set_trainable([Leaf(edit.info.weight, name) for edit in edits], [])
    return ids


def _add(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    additions: Additions,
    name: str,
    init: object,
    dtype: DType | None,
) -> list[int]:
    # Of the tokens that the tokenizer had, any between those listed need their rows too.
    span = range(min(additions.ids), max(additions.ids) + 1)
    edits = _plan_region(vocabulary, name, span, dtype, new_rows=True)
    starts = for_new_tokens(vocabulary, [edit.info for edit in edits], tokenizer, additions, init)
    tensors = _add_writes(edits, name, span, starts)
    with adding_tokens(vocabulary, tokenizer, additions, edits):
        apply_edits(vocabulary.editor, edits, tensors)
    return additions.ids


@contextlib.contextmanager
def adding_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    additions: Additions,
    edits: Sequence[WeightEdit],
) -> Iterator[None]:
    """Wrap the applying of `edits`: warn first, then update the config and the tokenizer."""
    for message in [*additions.warnings, *vocabulary.id_warnings(tokenizer, additions)]:
        warn(message)
    size, tails, tensors = rows.size_after(edits), [], {}
    for edit in edits:
        table, name = edit.info, f"tail{size}"
        if any(write.name == name and write.key is None for write in edit.writes):
            # The model indexes these rows from the end of the vocabulary, so they move up with it.
            old = range(table.row_count - (rows.length(edit) - size), table.row_count)
            tensors[table.paths[0]] = vocabulary.mean_rows(table, [[i] for i in old])
            tails.append(WeightEdit(table, [], [_row_write(table, name, range(len(old)))], {}))
    yield
    apply_edits(vocabulary.editor, tails, tensors)
    if size > vocabulary.size:
        vocabulary.update_sizes(size)
    vocabulary.update_id_settings(tokenizer, additions)
    commit(tokenizer, additions)
    vocabulary.remember(tokenizer)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SliceError(f"{name} is {value!r}. Give a whole number, {least} or more.")


def _add_writes(
    edits: Sequence[WeightEdit],
    name: str,
    region_ids: Sequence[int],
    starts: Mapping[WeightInfo[W], tuple[Sequence[int], Values]],
) -> dict[str, Values]:
    """Have each edit write its table's starting rows. Returns the tensors for `apply_edits`."""
    for edit in (edit for edit in edits if edit.info in starts):
        in_table = (i for i in region_ids if i < rows.length(edit))
        places = {i: place for place, i in enumerate(in_table)}
        edit.writes.append(_row_write(edit.info, name, [places[i] for i in starts[edit.info][0]]))
    return {table.paths[0]: values for table, (_, values) in starts.items()}


def _row_write(table: WeightInfo[W], name: str, places: Sequence[int]) -> LeafWrite:
    """A write that sets rows `places` of a region from the tensor stored under the table's path."""
    into = slab(table.shape, table.token_axis or 0, as_axis(places)).key()
    return LeafWrite(name, table.paths[0], True, tuple(range(len(table.shape))), (), into)


def with_growth(vocabulary: Vocabulary[W], edits: list[WeightEdit]) -> list[WeightEdit]:
    """Check that the vocabulary can grow, and extend each edit to its table's new length."""
    size = rows.size_after(edits)
    if size <= vocabulary.size:
        return edits
    vocabulary.check_growth(size)
    grown = []
    for edit in edits:
        grows = edit.info.token_axis is not None and edit.info not in vocabulary.fixed_tables
        wanted = vocabulary.length_for(edit.info, size) if grows else 0
        short = grows and rows.length(edit) < wanted
        grown.append(rows.with_tail(edit, size, wanted) if short else edit)
    return grown


def _plan_region(
    vocabulary: Vocabulary[W], name: str, ids: Sequence[int], dtype: DType | None, *, new_rows: bool
) -> list[WeightEdit]:
    """The checked edits that make `ids` the region `name` in every table that has those rows."""
    edits = []
    for table in vocabulary.tables:
        grows = new_rows and table not in vocabulary.fixed_tables
        table_ids = ids if grows else [i for i in ids if i < table.row_count]
        if not table_ids:
            continue
        edit, weight = rows.plan_rows(table, name, table_ids, start_as_mean=new_rows), table.weight
        if dtype is not None:
            with about(weight.path):
                vocabulary.editor.check_dtype(weight, dtype)
                if not edit.steps and weight.array(name).dtype != dtype:
                    raise refusals.already_stored(name, weight.array(name).dtype)
            wide = {} if dtype == weight.dtype else {name: dtype_code(dtype_name(dtype))}
            edit = edit._replace(dtypes=wide)
        edits.append(edit)
    edits = with_growth(vocabulary, edits) if new_rows else edits
    check_edits(vocabulary.editor, edits)
    return edits
