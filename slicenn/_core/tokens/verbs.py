"""Adding, splitting, saving and loading tokens, for transformers and mlx-lm alike."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic

from slicenn._core.cells import as_axis
from slicenn._core.errors import SliceError, about
from slicenn._core.files import manifest, transfer
from slicenn._core.files.loading import Fill, Load, WeightInfo, describe
from slicenn._core.files.manifest import File, dtype_code
from slicenn._core.index import IndexLike
from slicenn._core.model import refusals
from slicenn._core.model.weights import DType, Leaf, Values, W, dtype_name
from slicenn._core.steps import slab
from slicenn._core.tokens import rows
from slicenn._core.tokens.tokenizer import Additions, Tokenizer, commit, initial_ids, new_tokens


class Vocabulary(ABC, Generic[W]):
    """A model's tables, and whatever else records how many tokens it has."""

    store: transfer.Store[W]
    size: int
    _tables: dict[W, WeightInfo[W]]

    @property
    def tables(self) -> list[WeightInfo[W]]:
        """The input embedding comes first."""
        return list(self._tables.values())

    def describe(self, weight: W) -> WeightInfo[W]:
        return self._tables.get(weight) or describe(weight)

    @abstractmethod
    def check_growth(self, size: int) -> None:
        """Refuse to grow the tables if something else would have to grow, and cannot."""

    @abstractmethod
    def follow(self, size: int) -> None:
        """Once the tables have grown, bring along what else records their size."""

    @abstractmethod
    def mean_rows(self, table: WeightInfo[W], groups: Sequence[Sequence[int]]) -> Values:
        """For each group of ids, the mean of their rows, stacked along the table's token axis."""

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
    additions = new_tokens(tokenizer, tokens)
    loads = _plan(vocabulary, name, additions.ids, dtype, fresh=True)
    tensors = {}
    for table, (numbers, values) in _initial_rows(vocabulary, tokenizer, additions, init).items():
        tensors[table.paths[0]], axes = values, tuple(range(len(table.shape)))
        into = slab(table.shape, table.token_axis or 0, as_axis(numbers)).key()
        loads[vocabulary.tables.index(table)].fills.append(
            Fill(name, table.paths[0], True, axes, (), into)
        )
    transfer.run_loads(vocabulary.store, loads, tensors)
    _finish(vocabulary, loads, tokenizer, additions)
    return additions.ids


def split_tokens(
    vocabulary: Vocabulary[W], ids: IndexLike, name: str, dtype: DType | None
) -> list[int]:
    with about(vocabulary.tables[0].paths[0]):
        found = rows.existing_ids(ids, vocabulary.size)
    transfer.run_loads(vocabulary.store, _plan(vocabulary, name, found, dtype, fresh=False), {})
    vocabulary.store.set_trainable([Leaf(table.weight, name) for table in vocabulary.tables], [])
    return found


def save_tokens(
    vocabulary: Vocabulary[W], tokenizer: Tokenizer, file: File, selectors: Sequence[str]
) -> None:
    rows.check_split(vocabulary.tables)
    chosen = transfer.to_save(vocabulary.store, selectors)
    save_chosen(vocabulary, tokenizer, file, chosen, everything=not selectors)


def save_chosen(
    vocabulary: Vocabulary[W],
    tokenizer: Tokenizer,
    file: File,
    chosen: Sequence[Leaf[W]],
    everything: bool,
) -> None:
    tokens = functools.partial(rows.saved_tokens, tokenizer)
    transfer.save(vocabulary.store, file, chosen, everything, vocabulary.describe, tokens)


def load_tokens(
    vocabulary: Vocabulary[W], tokenizer: Tokenizer, file: File, name: str | None, check_base: bool
) -> list[int]:
    file = manifest.located(file)
    found = manifest.read(file)
    weights = list(map(vocabulary.describe, vocabulary.store.index.weights))
    loads, additions, ids = rows.plan_tokens(found, weights, tokenizer, name, check_base)
    _check_growth(vocabulary, loads)
    transfer.load(vocabulary.store, file, found, loads)
    _finish(vocabulary, loads, tokenizer, additions)
    return ids


def _size_after(loads: Sequence[Load]) -> int:
    return max(rows.length(load) for load in loads if load.info.token_axis is not None)


def _check_growth(vocabulary: Vocabulary[W], loads: Sequence[Load]) -> None:
    if _size_after(loads) != vocabulary.size:
        vocabulary.check_growth(_size_after(loads))


def _finish(
    vocabulary: Vocabulary[W], loads: Sequence[Load], tokenizer: Tokenizer, additions: Additions
) -> None:
    if _size_after(loads) != vocabulary.size:
        vocabulary.follow(_size_after(loads))
    commit(tokenizer, additions)


def _plan(
    vocabulary: Vocabulary[W], name: str, ids: list[int], dtype: DType | None, *, fresh: bool
) -> list[Load]:
    loads = []
    for table in vocabulary.tables:
        load, weight = rows.plan_rows(table, name, ids, fresh=fresh), table.weight
        if dtype is not None:
            with about(weight.path):
                vocabulary.store.check_dtype(weight, dtype)
                if not load.steps and weight.array(name).dtype != dtype:
                    raise refusals.already_stored(name, weight.array(name).dtype)
            wide = {} if dtype == weight.dtype else {name: dtype_code(dtype_name(dtype))}
            load = load._replace(dtypes=wide)
        loads.append(load)
    _check_growth(vocabulary, loads)
    transfer.check_loads(vocabulary.store, loads)
    return loads


def _initial_rows(
    vocabulary: Vocabulary[W], tokenizer: Tokenizer, additions: Additions, init: object
) -> dict[WeightInfo[W], tuple[Sequence[int], Values]]:
    """By table, the rows that do not start as the mean: their numbers in the region, and values."""
    if init is None:
        return {}
    if isinstance(init, Mapping):
        texts = initial_ids(tokenizer, additions, init)
        if any(max(ids) >= vocabulary.size for ids in texts.values()):
            raise SliceError("init has text with a token that the model has no row for. Reword it.")
        tables, groups = vocabulary.tables if texts else [], list(texts.values())
        return {table: (list(texts), vocabulary.mean_rows(table, groups)) for table in tables}
    embedding = vocabulary.tables[0]
    shape = (len(additions.ids), embedding.shape[1])
    remedy = f"Give a dict of token to text, or a tensor of shape {shape}."
    try:
        values = vocabulary.as_array(init)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SliceError(f"init is a {type(init).__name__}. {remedy}") from error
    if tuple(values.shape) not in (shape, shape[1:], (1, shape[1])):
        raise SliceError(f"init has shape {tuple(values.shape)}. {remedy}")
    return {embedding: (range(shape[0]), values.reshape(-1, shape[1]))}
