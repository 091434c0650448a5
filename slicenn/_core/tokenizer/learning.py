"""Learning more tokens for a tokenizer: count the words of some texts, then join frequent pairs.

The trainers of the tokenizers library start from single characters, and cannot go on from a
vocabulary. Here each word starts as the pieces that the tokenizer gives it now.
"""

from __future__ import annotations

import heapq
import itertools
import re
import string
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from slicenn._core.progress import progress
from slicenn._core.tokenizer.llama_cpp import tokens_to_avoid
from slicenn._core.tokenizer.subwords import Learned, Subwords
from slicenn._core.tokenizer.texts import chunks, composed, each_text

_SPACE = "▁"
# A SentencePiece-style tokenizer may leave a whole text as one word, though its merges stay
# within words.
_WORD = re.compile(f"{_SPACE}*[^{_SPACE}\\s]+")
# A character that becomes the unknown token is lost to the model, which is worse than a long
# spelling. So each occurrence counts as this many of a pair.
_WEIGHT_OF_LOSS = 30
_SAMPLED_WORDS = 10_000  # distinct ones, on which to look for obstacles
# The shares of words from which an obstacle is worth a warning. An uncased BERT confuses about
# 1% of German words, by their umlauts.
_MOST_CUT, _MOST_DAMAGED = 0.25, 0.05


def learn(
    subwords: Subwords, texts: Iterable[str], count: int, for_gguf: bool
) -> tuple[list[Learned], list[str]]:
    """Up to `count` tokens, the most frequent first, and warnings of what no token can mend.

    Ties go by spelling, so the order of the texts does not matter.
    """
    words, sample = Counter[str](), Counter[str]()
    for text in progress(each_text(texts), "Counting words", unit="text"):
        for chunk in chunks(composed(text)):
            split = subwords.words(chunk)
            words.update(split if subwords.byte_level else _WORD.findall(" ".join(split)))
            if len(sample) < _SAMPLED_WORDS:
                sample.update(chunk.split())
    pairs = _PairCounts(subwords, words, tokens_to_avoid(subwords) if for_gguf else set())
    tokens = itertools.islice(pairs.tokens(), min(count, sys.maxsize))
    learned = list(progress(tokens, "Learning tokens", unit="token"))
    return learned, _obstacles(subwords, sample)


class _PairCounts:
    """How often each pair of neighbouring pieces occurs, kept up to date through the merges."""

    def __init__(self, subwords: Subwords, words: Mapping[str, int], avoided: set[str]) -> None:
        self._subwords, self._taken = subwords, {*subwords.vocabulary, *avoided}
        weight = _WEIGHT_OF_LOSS if subwords.loses_characters else 1
        self._words: list[tuple[list[str], int]] = []
        # A character that the vocabulary lacks is a candidate of one part. It is at least as
        # frequent as any pair that holds it, and wins a tie, so it is learned before them.
        self._counts: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._words_with: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for word, times in words.items():
            pieces = subwords.pieces(word)
            for piece in pieces:
                if piece and piece not in subwords.vocabulary:
                    self._counts[piece,] += times * weight
            if len(pieces) > 1:
                for pair in itertools.pairwise(pieces):
                    self._count(pair, times, len(self._words))
                self._words.append((pieces, times))

    def tokens(self) -> Iterator[Learned]:
        heap = [(-times, len(parts), parts) for parts, times in self._counts.items()]
        heapq.heapify(heap)
        while heap:
            listed, size, parts = heapq.heappop(heap)
            times = self._counts[parts]
            if times != -listed:  # other merges have taken some of its occurrences
                if times:
                    heapq.heappush(heap, (-times, size, parts))
                continue
            content = self._subwords.joined(parts)
            if content in self._taken or (size == 2 and not self._may_join(*parts)):
                continue
            self._taken.add(content)
            yield self._subwords.new_token(parts)
            if size == 2:
                for pair in self._merge(parts, content):
                    if self._counts[pair]:
                        heapq.heappush(heap, (-self._counts[pair], 2, pair))

    def _may_join(self, left: str, right: str) -> bool:
        """Whether two pieces may merge. Letters and punctuation stay apart.

        Digits join nothing, so that a model reads numbers as it was trained to.
        """
        if not (left and right):
            return False
        if self._subwords.byte_level:  # its pre-tokenizer has drawn the other borders
            return left[-1] not in string.digits and right[0] not in string.digits
        after = _kind(self._subwords.joined(("", right))[:1])
        return after != "N" and (left == _SPACE or _kind(left[-1]) == after)

    def _merge(self, pair: tuple[str, ...], joined: str) -> set[tuple[str, str]]:
        """Join the pair in every word that has it. Returns the pairs that this creates."""
        left, right = pair
        made = set()
        for number in self._words_with.pop(pair):
            (pieces, times), at = self._words[number], 0
            while at < len(pieces) - 1:
                if pieces[at] == left and pieces[at + 1] == right:
                    start = max(at - 1, 0)
                    for old in itertools.pairwise(pieces[start : at + 3]):
                        self._counts[old] -= times
                    pieces[at : at + 2] = [joined]
                    for new in itertools.pairwise(pieces[start : at + 2]):
                        self._count(new, times, number)
                        made.add(new)
                at += 1
        return made

    def _count(self, pair: tuple[str, str], times: int, word: int) -> None:
        self._counts[pair] += times
        places = self._words_with[pair]
        if not places or places[-1] != word:
            places.append(word)


def _obstacles(subwords: Subwords, sample: Mapping[str, int]) -> list[str]:
    """Warnings of a pre-tokenizer or normalizer that harms the text. `sample` counts its words.

    slicenn does not change those steps, since servers such as llama.cpp have them built in.
    """
    words = Counter[str]()
    for word, times in sample.items():
        for kind, characters in itertools.groupby(word.lower(), _kind):
            if kind == "L":
                words["".join(characters)] += times
    messages = _check_pre_tokenizer(subwords, words), _check_normalizer(subwords, words)
    return list(filter(None, messages))


def _check_pre_tokenizer(subwords: Subwords, words: Counter[str]) -> str | None:
    parts = {word: list(subwords.words(word)) for word, _ in words.most_common()}
    cut = [word for word in parts if len(parts[word]) > 1]
    if sum(words[word] for word in cut) <= _MOST_CUT * words.total():
        return None
    least = sum(len(parts[word]) * times for word, times in words.items()) / words.total()
    return (
        f"the tokenizer's pre-tokenizer cuts inside words, such as {cut[0]!r} into "
        f"{len(parts[cut[0]])} parts, and no token can span a cut. So no count of tokens and no "
        f"further text gets below {least:.2f} tokens a word. To go lower, start from a model whose "
        "tokenizer was made for this script."
    )


def _check_normalizer(subwords: Subwords, words: Counter[str]) -> str | None:
    """A word is damaged if it loses a vowel sign or its like, or becomes a more frequent word."""
    first_with: dict[str, str] = {}
    confused, shortened = {}, {}
    for word, _ in words.most_common():
        normal = subwords.normalized(word)
        if (other := first_with.setdefault(normal, word)) != word:
            confused[word] = f"{word!r} and {other!r} get the same ids"
        elif _count_marks(normal) < _count_marks(word):
            shortened[word] = f"{word!r} is read as {normal!r}"
    damaged = confused | shortened
    if sum(words[word] for word in damaged) <= _MOST_DAMAGED * words.total():
        return None
    return (
        f"the tokenizer's normalizer drops accents or vowel signs, so that "
        f"{next(iter(damaged.values()))}. New tokens cannot bring them back. Start from a cased or "
        "multilingual model, whose tokenizer keeps them."
    )


def _count_marks(word: str) -> int:
    return sum(unicodedata.category(character)[0] == "M" for character in word)


def _kind(character: str) -> str:
    """A letter or its accent is "L", a digit "N", and anything else "S"."""
    return {"L": "L", "M": "L", "N": "N"}.get(unicodedata.category(character or " ")[0], "S")
