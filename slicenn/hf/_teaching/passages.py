"""Choosing short passages that show each new token, and putting them into batches."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from slicenn._core.tokenizer.aliases import Backend
from slicenn._core.tokenizer.texts import composed, each_text

_PASSAGE = re.compile(r"\S(?:.{0,198}\S)?(?!\S)|\S{200}", re.DOTALL)  # whole words, if they fit
_FOR_EACH_TOKEN = 100  # passages
_OTHERS = 10_000  # passages that stand for the text which needs no new token
_AT_A_TIME = 1_000
_TEXTS_FOR_ONE_KEPT = 5


class Passage(NamedTuple):
    text: str
    length: int  # in tokens, with the new ones


class Batch(NamedTuple):
    texts: list[str]
    kept: list[str]


class Sample:
    """At most so many distinct passages: those with the highest keys, in any order of arrival."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._heap: list[tuple[bytes, Passage]] = []

    def offer(self, entry: tuple[bytes, Passage]) -> None:
        if len(self._heap) < self._size:
            if entry not in self._heap:
                heapq.heappush(self._heap, entry)
        elif entry > self._heap[0] and entry not in self._heap:
            heapq.heapreplace(self._heap, entry)

    def __iter__(self) -> Iterator[Passage]:
        return (passage for _, passage in self._heap)


def choose(
    backend: Backend, texts: Iterable[str], ids: Collection[int], argument: str = "texts"
) -> tuple[list[Passage], list[Passage], set[int]]:
    """Read the texts once, and hold a sample whose size follows the number of `ids`.

    Returns the passages that have some of the ids, those that have none, and the ids that occur.
    """
    wanted = set(ids)
    by_token: dict[int, Sample] = defaultdict(lambda: Sample(_FOR_EACH_TOKEN))
    others = Sample(_OTHERS)
    cut = (m[0] for text in each_text(texts, argument) for m in _PASSAGE.finditer(composed(text)))
    while some := list(itertools.islice(cut, _AT_A_TIME)):
        encodings = backend.encode_batch_fast(some, add_special_tokens=False)
        for text, encoding in zip(some, encodings, strict=True):
            entry = (hashlib.sha256(text.encode()).digest(), Passage(text, len(encoding)))
            samples = [by_token[number] for number in wanted.intersection(encoding.ids)]
            for sample in samples or [others]:
                sample.offer(entry)
    chosen = {passage for sample in by_token.values() for passage in sample}
    return sorted(chosen), sorted(p for p in others if p.length), set(by_token)


def batches(
    backend: Backend,
    passages: Sequence[Passage],
    kept: Sequence[Passage],
    tokens: int,
    seed: int,
) -> Iterator[Batch]:
    """Endless batches of about `tokens` tokens, in each of which the passages are of one length."""
    rng = random.Random(seed)
    to_keep = itertools.cycle(rng.sample(kept, len(kept)))
    while True:
        ordered = sorted(rng.sample(passages, len(passages)), key=lambda passage: passage.length)
        groups: list[list[Passage]] = [[]]
        for passage in ordered:
            if groups[-1] and (len(groups[-1]) + 1) * passage.length > tokens:
                groups.append([])
            groups[-1].append(passage)
        for group in rng.sample(groups, len(groups)):
            others = itertools.islice(to_keep, max(1, round(len(group) / _TEXTS_FOR_ONE_KEPT)))
            starts = [_start(backend, other.text, group[-1].length) for other in others]
            yield Batch([passage.text for passage in group], starts)


def _start(backend: Backend, text: str, length: int) -> str:
    """The text of the first `length` tokens."""
    offsets = backend.encode(text, add_special_tokens=False).offsets
    return text[: offsets[:length][-1][1]]
