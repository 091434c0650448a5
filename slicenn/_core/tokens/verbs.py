"""Adding, splitting, saving and loading tokens, for transformers and mlx-lm alike."""

from __future__ import annotations

import contextlib
import functools
import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic

import numpy as np

from slicenn._core.elements import as_axis
from slicenn._core.errors import SliceError, about
from slicenn._core.files import manifest, saving, transfer
from slicenn._core.files.contents import Manifest, dtype_code
from slicenn._core.files.loading import LeafWrite, WeightEdit
from slicenn._core.files.manifest import File
from slicenn._core.files.store import Store
from slicenn._core.files.weight_info import WeightInfo, describe
from slicenn._core.index import IndexLike
from slicenn._core.model import refusals
from slicenn._core.model.weights import DType, Leaf, Values, W, dtype_name
from slicenn._core.steps import slab
from slicenn._core.tokens import existing, learning, memory, pieces, rows, untrained
from slicenn._core.tokens.aliases import Tokenizer
from slicenn._core.tokens.kinds import subwords_of
from slicenn._core.tokens.tokenizer import (
    Additions,
    commit,
    learned_additions,
    new_tokens,
    vocabulary_of,
)

_FRAMING = ("bos", "cls", "sep", "pad", "mask")


class Vocabulary(ABC, Generic[W]):
    """A model's tables, and whatever else records how many tokens it has."""

    store: Store[W]
    size: int  # how many ids have a row in every table that is not fixed
    fixed_tables: Collection[WeightInfo[W]] = ()  # these end before the last id, and never grow
    _tables: dict[W, WeightInfo[W]]

    @property
    def tables(self) -> list[WeightInfo[W]]:
        """Every weight that token ids index. The input embedding comes first."""
        return list(self._tables.values())

    def describe(self, weight: W) -> WeightInfo[W]:
        return self._tables.get(weight) or describe(weight)

    def ids_in_regions(self) -> set[int]:
        """The ids that have a row in one of the user's regions."""
        regions = (ids for table in self.tables for ids in rows.token_regions(table).values())
        return {i for ids in regions for i in ids.tolist()}

    def untrained_ids(self, tokenizer: Tokenizer | None) -> list[int]:
        """The ids whose row looks untrained in the embedding or in the head."""
        added = () if tokenizer is None else tokenizer.added_tokens_decoder.keys()
        # A model may never have to write the tokens that frame a text, nor read the last one.
        last = {getattr(tokenizer, "eos_token_id", None)}
        frame = {getattr(tokenizer, f"{kind}_token_id", None) for kind in _FRAMING} - last
        tables = [table for table in self.tables if {"embedding", "head"} & set(table.roles)]
        found = set[int]()
        for table in tables:
            ids = np.flatnonzero(
                untrained.untrained_rows(self.row_reader(table), table.row_count, added)
            )
            unused = () if len(tables) == 1 else frame if "head" in table.roles else last
            found |= set(ids.tolist()).difference(unused)
        return sorted(found)

    def tokenizer_for_rows(self, given: Tokenizer | None) -> Tokenizer | None:
        """A tokenizer that has tokens for every region of rows, or None if none is known.

        That is `given`, or else the one that the model's tokens were added to.
        """
        starts = [ids.min() for table in self.tables for ids in rows.token_regions(table).values()]
        remembered = memory.remembered_tokenizer(self._embedding) if starts else None
        for tokenizer in (given, remembered):
            if tokenizer is not None and max(starts, default=0) <= max(
                vocabulary_of(tokenizer).values()
            ):
                return tokenizer
        return None

    def remember(self, tokenizer: Tokenizer) -> None:
        """Keep the tokenizer that got the model's tokens, for `tokenizer_for_rows`."""
        memory.remember_tokenizer(self._embedding, tokenizer)

    @property
    def _embedding(self) -> object:
        return self.tables[0].weight.owners[0].module

    def length_for(self, table: WeightInfo[W], size: int) -> int:
        """How many rows the table needs for a vocabulary of `size` tokens."""
        return size

    def id_warnings(self, tokenizer: Tokenizer, additions: Additions) -> list[str]:
        """Warnings for new ids that the model would misread, where no setting can prevent it."""
        return []

    def update_id_settings(self, tokenizer: Tokenizer, additions: Additions) -> None:
        """Change the settings by which the model would misread the new ids."""

    @abstractmethod
    def check_growth(self, size: int) -> None:
        """Refuse to grow the tables if something else would have to grow, and cannot."""

    @abstractmethod
    def update_sizes(self, size: int) -> None:
        """Update the config and whatever else records the size of the tables, which have grown."""

    @abstractmethod
    def mean_rows(self, table: WeightInfo[W], groups: Sequence[Sequence[int]]) -> Values:
        """For each group of ids, the mean of their rows, stacked along the table's token axis."""

    @abstractmethod
    def row_reader(self, table: WeightInfo[W]) -> untrained.ReadRows:
        """A function that reads some of the table's rows, for going through it in chunks."""

    @abstractmethod
    def as_array(self, values: object) -> Values:
        """A copy of an array, in any spelling, as the back end's own type."""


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
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise SliceError(f"count is {count!r}. Ask for a whole number of tokens, one or more.")
    known, subwords = vocabulary_of(tokenizer), subwords_of(tokenizer)
    # The texts can be read only once, so the model is checked first.
    _plan_region(vocabulary, name, [max(known.values()) + 1], dtype, new_rows=True)
    additions = learned_additions(known, learning.learn(subwords, texts, int(count), for_gguf))
    if not additions.ids:
        raise SliceError("the texts give no token that the tokenizer lacks. Give other text.")
    if len(additions.ids) < count:
        additions.warnings.append(
            f"the texts give only {len(additions.ids)} of the {count} tokens, so fewer are added. "
            "Give more text, or ask for fewer."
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
        ids = existing.ids_of(tokens, tokenizer, vocabulary.tables[0].row_count)
    edits, tensors = _plan_region(vocabulary, name, ids, dtype, new_rows=False), {}
    tables = [edit.info for edit in edits]
    # The rows are written after the region is cut, so its initial values are the base's.
    for table, (given, values) in _fresh_rows(vocabulary, tables, tokenizer, ids, init).items():
        places = {i: place for place, i in enumerate(i for i in ids if i < table.row_count)}
        tensors[table.paths[0]] = values
        edits[tables.index(table)].writes.append(
            _row_write(table, name, [places[i] for i in given])
        )
    transfer.apply_edits(vocabulary.store, edits, tensors)
    vocabulary.store.set_trainable([Leaf(edit.info.weight, name) for edit in edits], [])
    return ids


def save_tokens(
    vocabulary: Vocabulary[W], tokenizer: Tokenizer, file: File, selectors: Sequence[str]
) -> None:
    rows.check_split(vocabulary.tables)
    save_with_tokens(vocabulary, tokenizer, file, selectors)


def save_with_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    file: File,
    selectors: Sequence[str] = (),
    adjust: saving.Adjust[W] | None = None,
) -> None:
    """Write a file as `saving.save` does, with the tables' roles and the tokens of their rows."""
    saving.save(
        vocabulary.store,
        file,
        selectors,
        adjust=adjust,
        describe=vocabulary.describe,
        with_tokens=functools.partial(rows.with_tokens, tokenizer),
    )


def load_tokens(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    file: File,
    name: str | None,
    check_base: bool,
    found: Manifest | None = None,
) -> list[int]:
    """Load a token file. `found` is its manifest, or a part of it, if the caller has read it."""
    file = manifest.located(file)
    found = manifest.read(file) if found is None else found
    weights = list(map(vocabulary.describe, vocabulary.store.index.weights))
    plan = rows.plan_tokens(found, weights, tokenizer, name, check_base, vocabulary.fixed_tables)
    edits = _with_growth(vocabulary, plan.edits)
    with _changing(vocabulary, tokenizer, plan.additions, edits, depth=5):
        transfer.load(vocabulary.store, file, found, edits, check_base=check_base)
    others = [edit.info for edit in edits if edit.info.token_axis is None]
    vocabulary.store.follow_sizes({info.weight: info.shape for info in others})
    return plan.ids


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
    edits, tensors = _plan_region(vocabulary, name, span, dtype, new_rows=True), {}
    tables = [edit.info for edit in edits]
    starts = _initial_rows(vocabulary, tables, tokenizer, additions, init)
    for table, (ids, values) in starts.items():
        tensors[table.paths[0]] = values
        edits[tables.index(table)].writes.append(
            _row_write(table, name, [i - span[0] for i in ids])
        )
    with _changing(vocabulary, tokenizer, additions, edits, depth=6):
        transfer.apply_edits(vocabulary.store, edits, tensors)
    return additions.ids


@contextlib.contextmanager
def _changing(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    additions: Additions,
    edits: Sequence[WeightEdit],
    depth: int,
) -> Iterator[None]:
    """Wrap the applying of `edits`: warn first, then update the config and the tokenizer.

    `depth` is the `stacklevel` of the user's call.
    """
    for message in [*additions.warnings, *vocabulary.id_warnings(tokenizer, additions)]:
        warnings.warn(message, stacklevel=depth)
    size, tails, tensors = rows.size_after(edits), [], {}
    for edit in edits:
        table, name = edit.info, f"tail{size}"
        if any(write.name == name and write.key is None for write in edit.writes):
            # The model finds its own rows by counting on from its last token, so they move up.
            old = range(table.row_count - (rows.length(edit) - size), table.row_count)
            tensors[table.paths[0]] = vocabulary.mean_rows(table, [[i] for i in old])
            tails.append(WeightEdit(table, [], [_row_write(table, name, range(len(old)))], {}))
    yield
    transfer.apply_edits(vocabulary.store, tails, tensors)
    if size > vocabulary.size:
        vocabulary.update_sizes(size)
    vocabulary.update_id_settings(tokenizer, additions)
    commit(tokenizer, additions)
    vocabulary.remember(tokenizer)


def _row_write(table: WeightInfo[W], name: str, places: Sequence[int]) -> LeafWrite:
    """A write that sets rows `places` of a region from the tensor stored under the table's path."""
    into = slab(table.shape, table.token_axis or 0, as_axis(places)).key()
    return LeafWrite(name, table.paths[0], True, tuple(range(len(table.shape))), (), into)


def _with_growth(vocabulary: Vocabulary[W], edits: list[WeightEdit]) -> list[WeightEdit]:
    """Check the growth, and bring each table to the length that the model then gives it."""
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
    edits = []
    for table in vocabulary.tables:
        grows = new_rows and table not in vocabulary.fixed_tables
        own = ids if grows else [i for i in ids if i < table.row_count]
        if not own:
            continue
        edit, weight = rows.plan_rows(table, name, own, start_as_mean=new_rows), table.weight
        if dtype is not None:
            with about(weight.path):
                vocabulary.store.check_dtype(weight, dtype)
                if not edit.steps and weight.array(name).dtype != dtype:
                    raise refusals.already_stored(name, weight.array(name).dtype)
            wide = {} if dtype == weight.dtype else {name: dtype_code(dtype_name(dtype))}
            edit = edit._replace(dtypes=wide)
        edits.append(edit)
    edits = _with_growth(vocabulary, edits) if new_rows else edits
    transfer.check_edits(vocabulary.store, edits)
    return edits


def _initial_rows(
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


def _fresh_rows(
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
