"""What no count of learned tokens can mend: the steps that come before a tokenizer's model.

slicenn names these and does not change them, since servers such as llama.cpp have them built in.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections import Counter
from collections.abc import Mapping

from slicenn._core.tokenizer.subwords import Subwords

# The shares of words from which each is worth a warning. An uncased BERT confuses about 1% of
# German words, by their umlauts.
_CUT, _DAMAGED = 0.25, 0.05


def obstacles(subwords: Subwords, sample: Mapping[str, int]) -> list[str]:
    """A message for each step that harms a text. `sample` counts what lies between its spaces."""
    words = Counter[str]()
    for stretch, times in sample.items():
        for is_word, characters in itertools.groupby(stretch.lower(), _is_in_word):
            if is_word:
                words["".join(characters)] += times
    return list(filter(None, [_cuts(subwords, words), _drops(subwords, words)]))


def _cuts(subwords: Subwords, words: Counter[str]) -> str | None:
    parts = {word: list(subwords.words(word)) for word, _ in words.most_common()}
    cut = [word for word in parts if len(parts[word]) > 1]
    if sum(words[word] for word in cut) <= _CUT * words.total():
        return None
    least = sum(len(parts[word]) * times for word, times in words.items()) / words.total()
    return (
        f"the tokenizer's pre-tokenizer cuts inside words, such as {cut[0]!r} into "
        f"{len(parts[cut[0]])} parts, and no token can span a cut. So no count of tokens and no "
        f"further text gets below {least:.2f} tokens a word. To go lower, start from a model whose "
        "tokenizer was made for this script."
    )


def _drops(subwords: Subwords, words: Counter[str]) -> str | None:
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
    if sum(words[word] for word in damaged) <= _DAMAGED * words.total():
        return None
    return (
        f"the tokenizer's normalizer drops accents or vowel signs, so that "
        f"{next(iter(damaged.values()))}. New tokens cannot bring them back. Start from a cased or "
        "multilingual model, whose tokenizer keeps them."
    )


def _is_in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _count_marks(word: str) -> int:
    return sum(unicodedata.category(character)[0] == "M" for character in word)
