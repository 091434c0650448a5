"""Choosing the tokens that stay when a vocabulary is trimmed.

Removing a token that no split of a text goes through leaves that split as it is. BPE goes through
the parents of each merge. WordPiece and Unigram pick their tokens directly.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from slicenn._core.errors import SliceError
from slicenn._core.progress import progress
from slicenn._core.tokenizer import scripts
from slicenn._core.tokenizer.aliases import Json, Tokenizer
from slicenn._core.tokenizer.renumbering import listed_ids, model_tokens
from slicenn._core.tokenizer.subwords import BYTE_TOKEN, backend_from
from slicenn._core.tokenizer.texts import check_unicode
from slicenn._core.tokenizer.token_counts import CorpusCounts, chat_texts, count_corpus

_PLACEHOLDER = re.compile(r"[\[<]unused\d+[\]>]")  # BERT lists these first, though no text has one


class Ranking(NamedTuple):
    """All token ids, in the order in which a corpus needs them."""

    uses: Counter[int]
    native: list[int]  # those that it uses, or that are in its scripts
    foreign: list[int]


class TokenSelector:
    """Chooses the tokens to keep for a corpus.

    `state` is the tokenizer's JSON. `ids` must stay, and so must the tokens that `strings` encode
    to, or that the vocabulary spells as one of them.

    Attributes:
        required: What stays for any corpus: those, and all that is needed to encode any text.
    """

    def __init__(self, tokenizer: Tokenizer, state: Json, ids: set[int], strings: list[str]):
        self._model = state["model"]
        self._tokens, self._parents = model_tokens(self._model), _merge_parents(self._model)
        plain = {"truncation": None, "padding": None, "post_processor": None}
        self._backend = backend_from(state | plain | {"model": self._model | {"dropout": None}})
        if self._model["type"] == "Unigram":  # its scores come back from JSON a bit off at times
            self._backend.model = tokenizer.backend_tokenizer.model
        self._backend.encode_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens
        named = [*tokenizer.all_special_ids, *map(self._backend.token_to_id, strings)]
        encoded = count_corpus(self._backend, [*strings, *chat_texts(tokenizer)]).tokens
        needed = {*ids, *named, *encoded, *listed_ids(state), *self._alphabet()}
        self.required = self._missing({i for i in needed if i is not None}, set())

    def count(self, texts: Iterable[str]) -> CorpusCounts:
        return count_corpus(self._backend, progress(texts, "Counting tokens", unit="text"))

    def rank(self, counts: CorpusCounts) -> Ranking:
        """Order all tokens: the corpus's by frequency, then the likeliest others in its scripts.

        A token moves back as far as its letters are rare in the corpus: if one has a weight of a
        tenth, to ten times its place.
        """
        uses, weight_of = counts.tokens, scripts.letter_weights(counts.letters)
        places, foreign = dict[int, float](), list[int]()
        for place, (token_id, text) in enumerate(self._texts_by_likelihood.items(), 1):
            if token_id in uses:
                continue
            if weight := min(map(weight_of, text), default=1):
                places[token_id] = place / weight
            else:
                foreign.append(token_id)
        used = sorted(uses, key=lambda i: (-uses[i], i))
        return Ranking(uses, used + sorted(places, key=places.__getitem__), foreign)

    def select(self, ranking: Ranking, min_count: int, size: int | None) -> set[int]:
        """The ids that stay, with `min_count` and `size` as `trim_vocabulary` takes them."""
        kept = set(self.required)
        for token_id in ranking.native + ([] if size is None else ranking.foreign):
            if len(kept) == size or ranking.uses[token_id] < min_count:
                break
            missing = self._missing({token_id}, kept)
            if size is None or len(kept) + len(missing) <= size:
                kept |= missing
        return kept

    @functools.cached_property
    def _texts_by_likelihood(self) -> dict[int, str]:
        """Each token's text. Unigram scores its tokens, and others list frequent ones first."""
        ids = sorted(self._tokens, key=lambda i: (-self._score(i), i))
        ids.sort(key=lambda i: bool(_PLACEHOLDER.fullmatch(self._tokens[i])))
        # A byte-level token's part of a character decodes to U+FFFD, which has no script.
        decode = "".join if self._backend.decoder is None else self._backend.decoder.decode
        return {i: decode([self._tokens[i]]) for i in ids}

    def _score(self, token_id: int) -> float:
        return self._model["vocab"][token_id][1] if self._model["type"] == "Unigram" else 0

    def _alphabet(self) -> set[int]:
        """The tokens without which some text would no longer encode as well."""
        known, ids = set(self._tokens.values()), set[int]()
        for token_id, token in self._tokens.items():
            letters = _letters(self._model, token)
            # A character may be known only as a part of longer tokens, which must then stay.
            if len(letters) <= 1 or not known.issuperset(letters) or BYTE_TOKEN.fullmatch(token):
                ids.add(token_id)
        if self._model["type"] == "Unigram":  # the lowest score prices an unknown character
            ids.add(min(self._tokens, key=self._score))
        return ids

    def _missing(self, ids: set[int], kept: set[int]) -> set[int]:
        """What `kept` lacks of `ids`, of their merges' parents, of the parents' own, and so on."""
        missing = ids - kept
        pending = list(missing)
        while pending:
            parents = set(self._parents.get(pending.pop(), ())) - kept - missing
            missing |= parents
            pending += parents
        return missing


def parse_keep(keep: Iterable[str | int] | str | int, size: int) -> tuple[set[int], list[str]]:
    """The ids and the strings in a user's `keep`. Ids must lie below `size`."""
    ids, strings = set[int](), list[str]()
    for token in keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]:
        if isinstance(token, str) or hasattr(token, "content"):
            check_unicode(str(token))
            strings.append(str(token))
            continue
        try:
            token_id = operator.index(token)
        except TypeError:
            token_id = -1
        if not 0 <= token_id < size or "bool" in str(getattr(token, "dtype", type(token))):
            raise SliceError(f"keep holds {token!r}. List strings, or ids from 0 to {size - 1}.")
        ids.add(token_id)
    return ids, strings


def _letters(model: Json, token: str) -> list[str]:
    """The tokens of one character each that spell `token`, such as "##a" and "##b" for "##ab"."""
    prefix = model.get("continuing_subword_prefix") or ""
    suffix = model.get("end_of_word_suffix") or ""
    if not (prefix or suffix):
        return list(token)
    start = prefix if token.startswith(prefix) and token != prefix else ""
    end = suffix if token.endswith(suffix) and token != suffix else ""
    body = token.removeprefix(start).removesuffix(end)
    return [
        (prefix if at else start) + letter + (end if at == len(body) - 1 else "")
        for at, letter in enumerate(body)
    ]


def _merge_parents(model: Json) -> dict[int, list[int]]:
    """By a token's id, the two tokens of every merge that makes it. Only BPE has any."""
    vocabulary, prefix = model["vocab"], model.get("continuing_subword_prefix") or ""
    parents = defaultdict[int, list[int]](list)
    for left, right in model.get("merges", ()):
        joined = vocabulary[left + right.removeprefix(prefix)]
        parents[joined] += [vocabulary[left], vocabulary[right]]
    return parents
