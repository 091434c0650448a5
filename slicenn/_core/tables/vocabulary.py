"""What the token verbs need to know of a model. transformers and mlx-lm each have a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Generic

import numpy as np

from slicenn._core.model.editor import Editor
from slicenn._core.model.edits import WeightInfo, describe
from slicenn._core.model.weight import Values, W
from slicenn._core.tables import rows, untrained
from slicenn._core.tokenizer.additions import Additions, vocabulary_of
from slicenn._core.tokenizer.aliases import Tokenizer

_FRAMING = ("bos", "cls", "sep", "pad", "mask")


class Vocabulary(ABC, Generic[W]):
    """A model's tables, and whatever else records how many tokens it has."""

    editor: Editor[W]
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

    def mean_rows(self, table: WeightInfo[W], groups: Sequence[Sequence[int]]) -> Values:
        """For each group of ids, the mean of their rows, stacked along the table's token axis."""
        values = self.row_reader(table)(np.concatenate(groups))
        parts = np.split(values, np.cumsum(list(map(len, groups)))[:-1])
        return self.as_array(np.stack([part.mean(0) for part in parts], table.token_axis or 0))

    def untrained_ids(self, tokenizer: Tokenizer | None) -> list[int]:
        """The ids whose row looks untrained in the embedding or in the head."""
        added = () if tokenizer is None else tokenizer.added_tokens_decoder.keys()
        # A model may never have to write the tokens that frame a text, nor read the last one.
        last = {getattr(tokenizer, "eos_token_id", None)}
        frame = {getattr(tokenizer, f"{kind}_token_id", None) for kind in _FRAMING} - last
        tables = [table for table in self.tables if {"embedding", "head"} & set(table.roles)]
        flagged = set[int]()
        for table in tables:
            ids = np.flatnonzero(
                untrained.untrained_rows(self.row_reader(table), table.row_count, added)
            )
            unused = () if len(tables) == 1 else frame if "head" in table.roles else last
            flagged |= set(ids.tolist()).difference(unused)
        return sorted(flagged)

    def tokenizer_for_rows(self, given: Tokenizer | None) -> Tokenizer | None:
        """A tokenizer that has tokens for every region of rows, or None if none is known.

        That is `given`, or else the one that the model's tokens were added to.
        """
        starts = [ids.min() for table in self.tables for ids in rows.token_regions(table).values()]
        if not starts:
            return given
        for tokenizer in (given, remembered_tokenizer(self.tables[0].weight.owners[0].module)):
            if tokenizer is not None and max(starts) <= max(vocabulary_of(tokenizer).values()):
                return tokenizer
        return None

    def remember(self, tokenizer: Tokenizer) -> None:
        """Keep the tokenizer that got the model's tokens, for `tokenizer_for_rows`."""
        embedding: object = self.tables[0].weight.owners[0].module
        vars(embedding)[_ATTRIBUTE] = _TokenizerReference(tokenizer)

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
    def row_reader(self, table: WeightInfo[W]) -> untrained.ReadRows:
        """A function that reads some of the table's rows, for going through it in chunks."""

    @abstractmethod
    def as_array(self, values: object) -> Values:
        """A copy of an array, in any spelling, as the back end's own type."""


_ATTRIBUTE = "_slicenn_tokenizer"


class _TokenizerReference:
    """The tokenizer that a model's tokens were added to, kept on its embedding layer.

    A trainer that was given no tokenizer can then still save which string each new row belongs to.
    Copies of the model share the tokenizer, and a pickle holds None in its place.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __deepcopy__(self, memo: object) -> _TokenizerReference:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def forget_tokenizer(embedding: object) -> None:
    vars(embedding).pop(_ATTRIBUTE, None)


def remembered_tokenizer(embedding: object) -> Tokenizer | None:
    reference = vars(embedding).get(_ATTRIBUTE)
    return None if reference is None else reference.tokenizer
