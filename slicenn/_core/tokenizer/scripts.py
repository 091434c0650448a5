"""The scripts, such as Cyrillic or Han, that a corpus or a token is written in."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping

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


def count_letters(text: str) -> Counter[str]:
    """How many letters the words of `text` have in each script."""
    letters = Counter[str]()
    for letter, count in Counter("".join(_WORD.findall(text))).items():
        if script := _script_of(letter):
            letters[script] += count
    return letters


def script_shares(letters: Counter[str]) -> dict[str, float]:
    """The scripts of a corpus, each with its share of the letters. Latin is always among them."""
    total = letters.total()
    shares = {script: n / total for script, n in letters.items() if n >= _LEAST_SHARE * total}
    return shares | {"Latin": max(shares.get("Latin", 0), _LEAST_LATIN_SHARE)}


def share_of(text: str, shares: Mapping[str, float]) -> float:
    """The least of `shares` among the scripts in `text`: 0 if one is foreign, 1 if it has none."""
    scripts = filter(None, set(map(_script_of, text)))
    return min((shares.get(script, 0) for script in scripts), default=1)


@functools.cache
def _script_of(character: str) -> str | None:
    match = _SCRIPT.match(character)
    return None if match is None else match.lastgroup
