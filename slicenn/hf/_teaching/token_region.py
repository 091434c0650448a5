"""The tokens that `train_tokens` trains: their ids and leaves, and the tokenizer without them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
from tokenizers import Token
from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.errors import SliceError, listing, suggest, warn
from slicenn._core.model.edits import WeightInfo
from slicenn._core.tables.rows import token_regions
from slicenn._core.tokenizer.pieces import backend_without
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._module.weights import Weight

_SAMPLED_ROWS = 2048


class TokenRegion:
    """A named region of token rows. `new` and `old` tokenize with its tokens and without them."""

    def __init__(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        self.vocabulary, self.tokenizer = Vocabulary(model, tokenizer), tokenizer
        regions = token_regions(self.vocabulary.tables[0])
        if name not in regions:
            raise SliceError(
                f"the model has no tokens named {name!r}. {suggest(name, regions)} add_tokens() "
                "and extend_vocabulary() make them."
            )
        self.ids: list[int] = regions[name].tolist()
        if not set(self.ids) <= set(tokenizer.get_vocab().values()):
            raise SliceError(
                f"the tokenizer lacks the tokens of {name!r}. Pass the one that they were added to."
            )
        tables = [table for table in self.vocabulary.tables if name in token_regions(table)]
        if any(t.weight.is_sharded or is_partitioned(t.weight.first_leaf) for t in tables):
            raise SliceError("the model is sharded. Call train_tokens() before sharding it.")
        self.leaves: dict[WeightInfo[Weight], nn.Parameter] = {
            table: table.weight.array(name) for table in tables
        }
        self.new, self.old = backend_without(tokenizer, ()), backend_without(tokenizer, self.ids)

    def table(self, role: str) -> WeightInfo[Weight] | None:
        """The "embedding", the "head" or the head's "bias", if the region has rows there."""
        return next((table for table in self.leaves if role in table.roles), None)

    def old_pieces(self) -> list[list[int]]:
        """The old ids that spell each learned token. An added token's text may mean nothing."""
        added, unknown = self.tokenizer.added_tokens_decoder, self.tokenizer.unk_token_id
        spellings: Iterable[list[Token]] = (
            [] if number in added else self.old.model.tokenize(self.new.id_to_token(number))
            for number in self.ids
        )
        pieces = ([piece.id for piece in spelling] for spelling in spellings)
        return [[] if unknown in ids else ids for ids in pieces]

    def spread(self, table: WeightInfo[Weight]) -> float:
        """The standard deviation of a table's values about its mean row."""
        stride = max(table.row_count // _SAMPLED_ROWS, 1)
        rows = self.vocabulary.row_reader(table)(np.arange(0, table.row_count, stride))
        return float((rows - rows.mean(0)).std())

    def report_absent(self, counts: Collection[int]) -> None:
        """Warn of the tokens that the texts never use, or refuse if that is all of them."""
        tokenizer, seen = self.tokenizer, set(self.ids).intersection(counts)
        if not seen:
            raise SliceError(
                f"texts hold none of the new tokens, such as {tokenizer.decode(self.ids[0])!r}. "
                "Give some text that uses them."
            )
        # A merge that only leads to longer tokens is in the texts, though no split ends in it.
        used = "\0".join(tokenizer.convert_ids_to_tokens(sorted(seen)))
        absent = [
            tokenizer.decode(number)
            for number in self.ids
            if tokenizer.convert_ids_to_tokens(number).removeprefix("##") not in used
        ]
        if absent:
            warn(f"texts never use {listing(absent)}, so the model cannot learn to read them.")
