"""Turning new tokens back into text: for a person to read, and in the tokenizer's own decoder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from slicenn._core.errors import listing
from slicenn._core.tokenizer._compat import can_save_decoder, decoder_steps, make_decoder_savable
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import backend_from

# A byte-level tokenizer spells a visible byte as that Latin-1 character, and the others in order
# from U+0100. `slicenn inspect` runs without the tokenizers library, which has this table too.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | dict(
    zip(map(chr, itertools.count(256)), sorted(set(range(256)) - set(_VISIBLE)), strict=False)
)
_MARK = "\ufdd0"  # Unicode keeps it for a program's own use, so no text has it
_UNMARK = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}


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


def _garbled(tokenizer: Tokenizer, contents: Iterable[str]) -> list[str]:
    """The added tokens among `contents` that the byte-level decoder would garble."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not any(step["type"] == "ByteLevel" for step in decoder_steps(backend)):
        return []
    added = tokenizer.get_added_vocab()
    return [
        content
        for content in contents
        if not content.isascii()
        and _BYTES.keys() >= set(content)
        and (content in added or backend.token_to_id(content) is None)
        and backend.decoder.decode([content]) != content
    ]


def saving_warnings(tokenizer: Tokenizer, contents: Iterable[str]) -> list[str]:
    """A warning if these tokens need `fix_decoder`, and saving the tokenizer would undo it."""
    garbled = _garbled(tokenizer, contents)
    if not garbled or can_save_decoder(tokenizer):
        return []
    return [
        f"{listing(garbled)} decode only with a step that a {type(tokenizer).__name__} drops when "
        "it is saved and opened again. Call load_tokens() after opening it."
    ]


def fix_decoder(tokenizer: Tokenizer, contents: Iterable[str]) -> None:
    """Have the decoder return these added tokens as they are spelled.

    A byte-level decoder takes a letter such as "ü" for one byte, unless its token has a character
    outside that alphabet. So a step before it marks such tokens, and one after it unmarks them.
    """
    garbled = _garbled(tokenizer, contents)
    if not garbled:
        return
    # Every character goes in as its number, so none has a meaning in the pattern.
    choices = "|".join("".join(f"\\x{{{ord(c):x}}}" for c in content) for content in garbled)
    mark = {"type": "Replace", "pattern": {"Regex": f"\\A(?=(?:{choices})\\z)"}, "content": _MARK}
    backend = tokenizer.backend_tokenizer
    steps = [step for step in decoder_steps(backend) if step != _UNMARK]
    at = [step["type"] for step in steps].index("ByteLevel")
    steps[at : at + 1] = [mark, steps[at], _UNMARK]
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    decoder = {"type": "Sequence", "decoders": steps}
    backend.decoder = backend_from({"model": empty, "decoder": decoder}).decoder
    make_decoder_savable(tokenizer)
