"""Choosing passages that show each new token, and putting them into batches."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from slicenn._core.tokenizer.aliases import Backend
from slicenn._core.tokenizer.texts import composed, each_text
from slicenn.hf._evaluation.scores import batches

_PASSAGE = re.compile(r"\S(?:.{0,198}\S)?(?!\S)|\S{200}", re.DOTALL)  # whole words, if they fit
_PASSAGES_PER_TOKEN = 100
_WITHOUT_NEW_TOKENS = 10_000  # passages
_ENCODED_AT_A_TIME = 1_000
_FREQUENCY_POWER = 0.6  # how a token's part of the richest passages grows with its frequency


class Passage(NamedTuple):
    text: str
    length: int  # in tokens, with the new ones
    translation: str = ""


class Selection(NamedTuple):
    with_new: list[Passage]  # passages that have a new token
    others: list[Passage]
    counts: Counter[int]  # of every id, in all the passages that had a new token


class Reservoir:
    """At most `size` distinct passages: those with the highest keys, in any order of arrival."""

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


def cut(texts: Iterable[str], argument: str = "texts") -> Iterator[tuple[str, str]]:
    """Short passages of the texts, each with an empty translation."""
    for text in each_text(texts, argument):
        yield from ((match[0], "") for match in _PASSAGE.finditer(composed(text)))


def select(backend: Backend, pairs: Iterable[tuple[str, str]], ids: Collection[int]) -> Selection:
    """Read texts and their translations once, and hold a sample that grows with `ids` alone."""
    wanted, remaining = set(ids), iter(pairs)
    by_token: dict[int, Reservoir] = defaultdict(lambda: Reservoir(_PASSAGES_PER_TOKEN))
    others, counts = Reservoir(_WITHOUT_NEW_TOKENS), Counter[int]()
    while chunk := list(itertools.islice(remaining, _ENCODED_AT_A_TIME)):
        encodings = backend.encode_batch_fast([text for text, _ in chunk], add_special_tokens=False)
        for (text, translation), encoding in zip(chunk, encodings, strict=True):
            key = hashlib.sha256(text.encode()).digest()
            entry = (key, Passage(text, len(encoding), translation))
            reservoirs = [by_token[number] for number in wanted.intersection(encoding.ids)]
            for reservoir in reservoirs or [others]:
                reservoir.offer(entry)
            counts.update(encoding.ids if reservoirs else ())
    repeats = math.gcd(*counts.values())  # a text that is given twice teaches the same
    counts = Counter({number: count // repeats for number, count in counts.items()})
    chosen = {passage for reservoir in by_token.values() for passage in reservoir}
    return Selection(sorted(chosen), sorted(p for p in others if p.length), counts)


def richest(
    backend: Backend, passages: Sequence[Passage], ids: Collection[int], tokens: int
) -> list[Passage]:
    """About `tokens` tokens of the passages, chosen greedily to show each of `ids` often."""
    texts, wanted = [passage.text for passage in passages], set(ids)
    shown = [wanted.intersection(backend.encode(text).ids) for text in texts]
    available, taken, chosen = Counter(itertools.chain(*shown)), Counter[int](), []

    def entry(index: int) -> tuple[float, int]:
        gain = sum(available[n] ** _FREQUENCY_POWER / (taken[n] + 0.5) for n in shown[index])
        return -gain / passages[index].length, index

    # A gain only falls as others are taken, so only the top of the heap needs updating.
    heap = sorted(map(entry, range(len(passages))))
    while heap and tokens > 0:
        _, index = heapq.heappop(heap)
        if heap and entry(index) > heap[0]:
            heapq.heappush(heap, entry(index))
        else:
            chosen.append(passages[index])
            taken.update(shown[index])
            tokens -= passages[index].length
    return chosen


def joined(passages: Sequence[Passage], length: int, seed: int) -> list[Passage]:
    """Passages of at least `length` tokens, each made of some that are drawn at random.

    A decoder mostly writes far from the start of a text, and its states are different there.
    """
    rng, result = random.Random(seed), list[Passage]()
    for passage in rng.sample(passages, len(passages)):
        if result and result[-1].length < length:
            text = result[-1].text + rng.choice("  \n") + passage.text
            passage = Passage(text, result.pop().length + passage.length)
        result.append(passage)
    return result


def shuffled(passages: Sequence[Passage], tokens: int, seed: int) -> Iterator[list[Passage]]:
    """Endless batches of about `tokens` tokens, each with passages of like length."""
    rng = random.Random(seed)
    while True:
        groups = list(batches(rng.sample(passages, len(passages)), lambda p: p.length, tokens))
        yield from rng.sample(groups, len(groups))
