"""Added tokens in a byte-level tokenizer, whose decoder takes a letter such as "ü" for one byte.

That decoder leaves a token alone if any of its characters is outside its alphabet. So a step before
it puts a mark on the added tokens that it would garble, and a step after it takes the mark off.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from slicenn._core.errors import listing
from slicenn._core.tokenizer._compat import can_save_decoder, decoder_steps, make_decoder_savable
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import backend_from

_MARK = "\ufdd0"  # Unicode keeps it for a program's own use, so no text has it
_UNMARK = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}


@functools.cache
def _alphabet() -> frozenset[str]:
    from tokenizers.pre_tokenizers import ByteLevel

    return frozenset(ByteLevel.alphabet())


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
        and _alphabet().issuperset(content)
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
    """Have the decoder return these added tokens as they are spelled."""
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
