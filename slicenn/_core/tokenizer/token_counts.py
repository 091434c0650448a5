"""Counting how often a corpus uses each token and each letter, in bounded memory."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slicenn._core.tokenizer import scripts
from slicenn._core.tokenizer.aliases import Backend, Tokenizer
from slicenn._core.tokenizer.texts import chunks, composed

_BATCH = 2**15  # characters that are tokenized at a time
_LONG_TEXT = 2**17  # characters; a longer text is tokenized in chunks
_CONTEXT = 1024  # characters on each side of a chunk
_CHAT = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]


class CorpusCounts(NamedTuple):
    """The uses of each token id in a corpus, and of each letter."""

    tokens: Counter[int]
    letters: Counter[str]


def count_corpus(backend: Backend, texts: Iterable[str]) -> CorpusCounts:
    """Count the tokens of `texts` in each form in which a model may meet them.

    A text splits otherwise on its own, as a line of a file, and after a space. A token's count is
    that of the form which uses it most.
    """
    counts = CorpusCounts(Counter(), Counter())
    for batch in _batches(texts):
        as_file = "".join(text if text.endswith("\n") else f"{text}\n" for text in batch)
        first_words = [f" {word}" for text in batch for word in text.split(maxsplit=1)[:1]]
        forms = [batch, [as_file], first_words]
        # Users type the accents joined to their letters, which a file may keep apart.
        forms += [typed for form in forms if (typed := list(map(composed, form))) != form]
        most = Counter[int]()
        for form in forms:
            most |= _count_ids(backend, form)
        counts.tokens.update(most)
        counts.letters.update(scripts.count_letters(as_file))
    return counts


def chat_texts(tokenizer: Tokenizer) -> Iterator[str]:
    """The words that a chat template puts around every message, such as "assistant"."""
    templates = tokenizer.chat_template or {}
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        yield template  # for the words of branches that a plain chat does not take
        for messages in (_CHAT, _CHAT[1:]):
            with contextlib.suppress(Exception):  # a template may refuse a role, or need tools
                yield tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, add_generation_prompt=True
                )


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """A batch ends before an unindented text if it can, as a token may span a line's end."""
    batch, length = list[str](), 0
    for text in texts:
        if length >= (2 * _BATCH if text[:1].isspace() else _BATCH):
            yield batch
            batch, length = [], 0
        batch.append(text)
        length += len(text) + 1
    yield batch


def _count_ids(backend: Backend, texts: list[str]) -> Counter[int]:
    counts = Counter[int]()
    for encoding in backend.encode_batch_fast([text for text in texts if len(text) <= _LONG_TEXT]):
        counts.update(encoding.ids)
    for text in texts:
        if len(text) > _LONG_TEXT:
            counts.update(_ids_in_long_text(backend, text))
    return counts


def _ids_in_long_text(backend: Backend, text: str) -> Iterator[int]:
    """Each chunk is read with some text around it, so that its ends split as in the whole."""
    start = 0
    for chunk in chunks(text):
        before, stop = min(start, _CONTEXT), start + len(chunk)
        encoding = backend.encode(text[start - before : stop + _CONTEXT])
        inside = (before <= first < before + len(chunk) for first, _ in encoding.offsets)
        yield from itertools.compress(encoding.ids, inside)
        start = stop
