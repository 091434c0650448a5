"""The scripts, such as Cyrillic or Han, that a corpus or a token is written in."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import regex

# The scripts in wide use (Unicode's UAX #31). Others have few tokens, and count as no script.
_NAMES = """
    Arabic Armenian Bengali Cyrillic Devanagari Ethiopic Georgian Greek Gujarati Gurmukhi Han Hangul
    Hebrew Kannada Khmer Lao Latin Malayalam Myanmar Oriya Sinhala Tamil Telugu Thaana Thai Tibetan
"""
_SCRIPT = regex.compile(
    "".join(rf"(?P<{name}>\p{{Script={name}}})|" for name in _NAMES.split())
    + r"(?P<Kana>[\p{Script=Hiragana}\p{Script=Katakana}])"  # Japanese needs both
)
# A foreign letter that stands alone, such as pi in a formula, is no word.
_WORD = regex.compile(r"\p{Script=Latin}+|[^\p{Script=Latin}\p{Script=Common}]{2,}")
_LEAST_SHARE = 0.001  # of a corpus's letters, for a script to count as one of its own
_LEAST_LATIN_SHARE = 0.02  # names and addresses are in Latin letters in any language
_UNSEEN_LETTER = 0.01  # how much less likely it is than the others of its script


def count_letters(text: str) -> Counter[str]:
    """How often the words of `text` have each character."""
    return Counter("".join(_WORD.findall(text)))


def letter_weights(letters: Counter[str]) -> Callable[[str], float]:
    """A function that says how much a corpus with those letters needs a character, from 0 to 1.

    That is the share that its script has of the corpus: 0 if it is foreign, and 1 if it has none.
    """
    counts = Counter[str]()
    for letter, count in letters.items():
        if script := _script_of(letter):
            counts[script] += count
    total = counts.total()
    shares = {script: n / total for script, n in counts.items() if n >= _LEAST_SHARE * total}
    shares["Latin"] = max(shares.get("Latin", 0), _LEAST_LATIN_SHARE)

    @functools.cache
    def weight(character: str) -> float:
        if (script := _script_of(character)) is None:
            return 1
        is_seen = character.isascii() or character in letters or character.lower() in letters
        return shares.get(script, 0) * (1 if is_seen else _UNSEEN_LETTER)

    return weight


def _script_of(character: str) -> str | None:
    match = _SCRIPT.match(character)
    return None if match is None else match.lastgroup
