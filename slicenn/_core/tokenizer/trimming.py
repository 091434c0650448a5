"""Which of a tokenizer's tokens some texts need.

Removing a token that no split of a text goes through leaves that split as it is. BPE goes through
the parents of each merge. WordPiece and Unigram pick their tokens directly.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from tqdm.auto import tqdm

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer
from slicenn._core.tokenizer.renumbering import backend_with, listed_ids, model_tokens
from slicenn._core.tokenizer.round_trip import check_unicode
from slicenn._core.tokenizer.texts import chunks, composed, each_text

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_BATCH = 2**17  # characters that are tokenized at a time
_CONTEXT = 1024  # characters on each side of a chunk
_CHAT = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user")]


def given_tokens(keep: Iterable[str | int] | str | int, size: int) -> tuple[set[int], list[str]]:
    """The ids and the strings in a user's `keep`. Ids must lie below `size`."""
    ids, strings = set[int](), list[str]()
    for token in keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]:
        if isinstance(token, str) or hasattr(token, "content"):
            check_unicode(str(token))
            strings.append(str(token))
            continue
        try:
            number = operator.index(token)
        except TypeError:
            number = -1
        if not 0 <= number < size or "bool" in str(getattr(token, "dtype", type(token))):
            raise SliceError(f"keep holds {token!r}. List strings, or ids from 0 to {size - 1}.")
        ids.add(number)
    return ids, strings


def used_ids(
    tokenizer: Tokenizer, state: Json, texts: Iterable[str], min_count: int, strings: list[str]
) -> set[int]:
    """The ids that `texts` use `min_count` times, and those that `strings` or a chat use at all.

    `state` is the tokenizer's JSON. One of `strings` may also be a token, as the vocabulary spells
    it.
    """
    plain = {"truncation": None, "padding": None, "post_processor": None}
    backend = backend_with(state | plain | {"model": state["model"] | {"dropout": None}})
    backend.encode_special_tokens = tokenizer.backend_tokenizer.encode_special_tokens
    counts = Counter[int]()
    for batch in _batches(tqdm(each_text(texts), "Counting tokens", unit="text", disable=None)):
        found = _count(backend, batch)
        typed = list(map(composed, batch))  # users join the accents that a file may keep apart
        counts.update(found if typed == batch else found | _count(backend, typed))
    used = {number for number, count in counts.items() if count >= min_count}
    used.update(_count(backend, [*strings, *_chat_texts(tokenizer)]))
    return used | {number for number in map(backend.token_to_id, strings) if number is not None}


def complete(state: Json, ids: set[int]) -> set[int]:
    """`ids`, with all else that the tokenizer needs to make those tokens and to encode any text."""
    model = state["model"]
    tokens = model_tokens(model)
    known = set(tokens.values())
    needed = ids | listed_ids(state)
    for number, token in tokens.items():
        letters = _letters(model, token)
        # A character may be known only as a part of longer tokens, which must then stay.
        if len(letters) <= 1 or not known.issuperset(letters) or _BYTE.fullmatch(token):
            needed.add(number)
    if model["type"] == "Unigram":  # the lowest score sets the price of an unknown character
        needed.add(min(tokens, key=lambda number: model["vocab"][number][1]))
    return _with_parents(model, needed) if model["type"] == "BPE" else needed


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, length = list[str](), 0
    for text in texts:
        batch.append(text)
        length += len(text) + 1
        if length >= _BATCH:
            yield batch
            batch, length = [], 0
    yield batch


def _count(backend: Backend, texts: list[str]) -> Counter[int]:
    """How often the texts use each id."""
    counts = Counter[int]()
    for found in backend.encode_batch_fast([text for text in texts if len(text) <= _BATCH]):
        counts.update(found.ids)
    for text in texts:
        if len(text) > _BATCH:
            counts.update(_ids_in_long_text(backend, text))
    return counts


def _ids_in_long_text(backend: Backend, text: str) -> Iterator[int]:
    """Each chunk is read with some text around it, so that its ends split as in the whole."""
    start = 0
    for chunk in chunks(text):
        before, stop = min(start, _CONTEXT), start + len(chunk)
        found = backend.encode(text[start - before : stop + _CONTEXT])
        inside = (before <= first < before + len(chunk) for first, _ in found.offsets)
        yield from itertools.compress(found.ids, inside)
        start = stop


def _chat_texts(tokenizer: Tokenizer) -> Iterator[str]:
    """The words that a chat template puts around every message, such as "assistant"."""
    templates = tokenizer.chat_template or {}
    for template in templates.values() if isinstance(templates, dict) else [templates]:
        yield template  # for the words of branches that a plain chat does not take
        for messages in (_CHAT, _CHAT[1:]):
            with contextlib.suppress(Exception):  # a template may refuse a role, or need tools
                yield tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, add_generation_prompt=True
                )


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


def _with_parents(model: Json, ids: set[int]) -> set[int]:
    """`ids`, with the two tokens of every merge that makes one of them, and so on down."""
    vocabulary, prefix = model["vocab"], model["continuing_subword_prefix"] or ""
    parents = defaultdict[int, list[int]](list)
    for left, right in model["merges"]:
        joined = vocabulary[left + right.removeprefix(prefix)]
        parents[joined] += [vocabulary[left], vocabulary[right]]
    found, pending = set(ids), list(ids)
    while pending:
        new = set(parents[pending.pop()]) - found
        found |= new
        pending += new
    return found
