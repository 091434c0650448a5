"""Checks, on a copy of the tokenizer, that added tokens do what they should and nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from slicenn._core.errors import SliceError, listing
from slicenn._core.tokenizer.aliases import Tokenizer


def encode_each(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    """The ids of each text, with no special tokens around them."""
    texts = list(texts)
    if not texts:
        return []
    options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
    return tokenizer(texts, **options)["input_ids"]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SliceError(
            f"{text[max(error.start - 20, 0) : error.end]!r} is not valid Unicode. Read the text "
            "with its right encoding."
        ) from error


def round_trip_failures(trial: Tokenizer, ids: Mapping[str, int]) -> dict[str, str]:
    """For each text that does not encode to its id or decode back, what happens instead."""
    failed = {}
    for (text, token_id), encoded in zip(ids.items(), encode_each(trial, ids), strict=True):
        if token_id not in encoded:
            failed[text] = f"encode to {encoded}, not to its id {token_id}"
        elif not _decodes(trial, token_id, text):
            failed[text] = f"decode to {_decoded(trial, [token_id])!r}"
    return failed


def describe_failures(failed: Mapping[str, str]) -> str:
    """A message for the result of `round_trip_failures`."""
    first, *others = failed
    more = f" So would {listing(others)} fail." if others else ""
    return (
        f"token {first!r} would {failed[first]}.{more} Spell it as ordinary text, or, if the "
        "tokenizer's normalizer changes it, pass AddedToken(..., normalized=False)."
    )


def check_shadowing(before: Tokenizer, trial: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Check whether added tokens, which are matched first, put old ids out of reach.

    Raises if a new token is the very word of an old id. Returns a warning if one is only matched
    inside such words. `before` is the tokenizer without the new tokens, and `trial` has them.
    """
    if not texts:
        return []
    suspects = _entries_with(before, {_normalized(before, text).strip() or text for text in texts})
    old, new = encode_each(before, suspects.values()), encode_each(trial, suspects.values())
    lost = {
        token_id: word
        for (token_id, word), was, now in zip(suspects.items(), old, new, strict=True)
        if was == [token_id] and token_id not in now
    }
    taken = {
        text: ids[0]
        for text, ids in zip(texts, encode_each(before, texts), strict=True)
        if len(ids) == 1 and ids[0] in lost
    }
    if taken:
        first, token_id = next(iter(taken.items()))
        raise SliceError(
            f"the tokenizer already has one token for {listing(taken)}: adding {first!r} would "
            f"take {lost[token_id]!r} away from its trained id {token_id}. Leave such words out, "
            "and train their rows with split_tokens()."
        )
    if not lost:
        return []
    return [
        f"the new tokens are matched inside {listing(lost.values())}, which no longer encode to "
        "their trained ids. Leave out those that the vocabulary has after a space, pass the "
        "others as AddedToken(..., single_word=True), or use extend_vocabulary()."
    ]


def _entries_with(tokenizer: Tokenizer, parts: set[str]) -> dict[int, str]:
    """By id, the text of each entry of the vocabulary that holds one of `parts`."""
    lengths, words = sorted(set(map(len, parts))), {}
    for piece, token_id in tokenizer.get_vocab().items():
        if len(piece.encode()) >= lengths[0]:  # no spelling is shorter than its text
            word = tokenizer.convert_tokens_to_string([piece])
            normal = _normalized(tokenizer, word)
            inner = (normal[at : at + n] for n in lengths for at in range(len(normal) - n + 1))
            if not parts.isdisjoint(inner):
                words[token_id] = word
    return dict(sorted(words.items()))


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return text.lower() if getattr(tokenizer, "do_lower_case", False) else text
    normalizer = backend.normalizer
    return text if normalizer is None else normalizer.normalize_str(text).replace("▁", " ")


def _decoded(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _decodes(tokenizer: Tokenizer, token_id: int, text: str) -> bool:
    """Whether an id decodes to `text`, apart from what the normalizer does and a leading space."""
    if text.isspace():
        return _decoded(tokenizer, [token_id, token_id]).endswith(text)
    decoded, normal = _decoded(tokenizer, [token_id]).strip(), _normalized(tokenizer, text).strip()
    spaced_alike = re.findall(r"\s+", normal) == re.findall(r"\s+", text.strip())
    return decoded == text.strip() or (decoded == normal != "" and spaced_alike)
