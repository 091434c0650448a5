"""More tokens for a Unigram tokenizer, which takes the split whose scores have the largest sum.

A new token scores barely more than its parts together. So it wins just where the old split had
those parts in a row, and as with BPE the new tokenizer only joins some of the old pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.subwords import Learned, Subwords, cannot_make

_BONUS = 2**-13  # small beside the gaps between scores, and not lost in a sum of 32-bit floats


class Unigram(Subwords):
    def pieces(self, word: str) -> list[str]:
        return self._split_at_unknown(word, self._split)

    def new_token(self, parts: tuple[str, ...]) -> Learned:
        token = super().new_token(parts)
        scores = [self._scores.get(part, self._lowest_score) for part in parts]
        self._scores[token.content] = score = sum(scores) + _BONUS
        return token._replace(score=score)

    def existing_token(self, content: str) -> Learned:
        return Learned(content, (), self._scores[content])

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        for token in tokens:
            if token.score is None:
                raise cannot_make(token)
        # A token's id is its place in this list.
        entries, scores = list(self._model["vocab"]), {t.content: t.score for t in tokens}
        later = {n: content for content, n in self._numbered(tokens).items() if n >= len(entries)}
        for number, content in sorted(later.items()):
            if number != len(entries):
                raise SliceError(
                    f"the tokenizer's ids skip {len(entries)}. Fill each such hole with an unused "
                    "entry in the tokenizer's vocabulary file."
                )
            entries.append((content, scores.get(content, self._lowest_score)))
        return {"vocab": entries}

    def _split(self, word: str) -> list[str]:
        return [token.value for token in self._live.model.tokenize(word)]

    @functools.cached_property
    def _scores(self) -> dict[str, float]:
        """The score of each token, with those that `new_token` has made."""
        return dict(self._model["vocab"])

    @functools.cached_property
    def _lowest_score(self) -> float:
        return min(score for _, score in self._model["vocab"])
