"""More tokens for a BPE tokenizer.

Every new merge ranks after the old ones and makes a token that did not exist. So the new tokenizer
splits a text as the old one did, and then only joins some of the pieces.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.subwords import Learned, Subwords, backend_from, cannot_make

if TYPE_CHECKING:
    from tokenizers.models import Model

_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Bpe(Subwords):
    def pieces(self, word: str) -> list[str]:
        pieces, unknown = self._split(word), self._model["unk_token"]
        if self.byte_level or ("".join(pieces) == word and unknown not in pieces):
            return pieces
        if self._prefix or self._model["end_of_word_suffix"]:
            return ["" if piece == unknown or _BYTE.fullmatch(piece) else piece for piece in pieces]
        return self._split_at_unknown(word, self._split)

    def existing_token(self, content: str) -> Learned | None:
        parts = self.merges.get(content, ())
        is_byte = not parts and self.byte_level and len(content) == 1
        return None if is_byte else Learned(content, parts)

    @functools.cached_property
    def merges(self) -> dict[str, tuple[str, ...]]:
        """For each token that a merge makes, the parts of the first such merge."""
        return {self.joined(pair): tuple(pair) for pair in reversed(self._model["merges"])}

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        vocabulary = self._numbered(tokens)
        for token in tokens:
            known = all(part in vocabulary for part in token.parts)
            if not known or (token.parts and self.joined(token.parts) != token.content):
                raise cannot_make(token)
        merges = [*self._model["merges"], *(token.parts for token in tokens if token.parts)]
        return {"vocab": vocabulary, "merges": merges}

    def _split(self, word: str) -> list[str]:
        return [sys.intern(token.value) for token in self._without_dropout.tokenize(word)]

    @functools.cached_property
    def _without_dropout(self) -> Model:
        """The model without dropout, which would split a word differently each time."""
        if self._model["dropout"] is None:
            return self._live.model
        return backend_from({"model": self._model | {"dropout": None}}).model
