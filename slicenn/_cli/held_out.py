"""Holding some texts out of training, to measure a model on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from slicenn._core.tokenizer.texts import composed

_MOST_TEXTS = 200
_ONE_IN = 10  # of the distinct texts, at most
_LONGEST = 300  # characters of each that are measured


class HeldOut:
    """A tenth of the distinct texts, up to 200: those whose hashes are the smallest.

    So the choice does not depend on the texts' order, and takes little memory. `text in held_out`
    is also true of a copy that differs only in its spaces or its Unicode form.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        smallest: dict[bytes, str] = {}
        enough = _MOST_TEXTS * _ONE_IN
        for text in texts:
            smallest.setdefault(_hash(text), text.strip()[:_LONGEST])
            if len(smallest) > 2 * enough:
                smallest = dict(sorted(smallest.items())[:enough])
        count = min(len(smallest) // _ONE_IN, _MOST_TEXTS)
        self._starts = dict(sorted(smallest.items())[:count])

    @property
    def lines(self) -> list[str]:
        """The start of each text, in the form that tokens are learned from."""
        return list(map(composed, self._starts.values()))

    def partners(self, pairs: Iterable[tuple[str, str]]) -> list[str]:
        """For each of `lines`, the start of what `pairs` have beside its text."""
        by_hash = {key: other for text, other in pairs if (key := _hash(text)) in self._starts}
        return [by_hash[key].strip()[:_LONGEST] for key in self._starts]

    def __contains__(self, text: str) -> bool:
        return bool(self._starts) and _hash(text) in self._starts


def _hash(text: str) -> bytes:
    return hashlib.sha256(" ".join(composed(text).split()).encode()).digest()
