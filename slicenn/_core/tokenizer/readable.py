"""The text that learned tokens stand for, which a vocabulary spells in its own way."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

# A byte-level tokenizer spells a visible byte as that Latin-1 character, and the others in order
# from U+0100. `slicenn inspect` runs without the tokenizers library, which has this table too.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | dict(
    zip(map(chr, itertools.count(256)), sorted(set(range(256)) - set(_VISIBLE)), strict=False)
)


def readable(token: str, byte_level: bool) -> str:
    r"""A token's text. A byte that is only part of a character is shown as in `\xd0`.

    WordPiece's `##` stays, since nothing else tells the inside of a word from its start.
    """
    if byte_level and _BYTES.keys() >= set(token):
        token = bytes(map(_BYTES.__getitem__, token)).decode(errors="backslashreplace")
    return token.replace("▁", " ").replace("</w>", " ")


def is_byte_level(merges: Mapping[str, Sequence[str]]) -> bool:
    """Whether learned tokens, each with its parts, are a byte-level tokenizer's. No file says so.

    Any other tokenizer learns a single character, or marks the start of a word with `▁`.
    """
    return all(parts and _BYTES.keys() >= set(token) for token, parts in merges.items())
