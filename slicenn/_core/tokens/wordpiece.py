"""More tokens for a WordPiece tokenizer, which takes the longest token that fits, from the left."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.subwords import Learned, Subwords


class WordPiece(Subwords):
    def pieces(self, word: str) -> list[str]:
        # The library gives up on the whole word at one unknown character, so it cannot be asked.
        if len(word) > self._model["max_input_chars_per_word"]:
            return []
        pieces, start = [], 0
        while start < len(word):
            prefix, stop = self._prefix if start else "", len(word)
            while stop > start + 1 and prefix + word[start:stop] not in self._model["vocab"]:
                stop -= 1
            pieces.append(sys.intern(prefix + word[start:stop]))
            start = stop
        return pieces

    def existing_token(self, content: str) -> Learned:
        return Learned(content, ())

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        return {"vocab": self._numbered(tokens)}
