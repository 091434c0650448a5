"""What BPE, WordPiece and Unigram tokenizers have in common, for giving them more tokens."""

from __future__ import annotations

import functools
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer


class Learned(NamedTuple):
    """A token of the tokenizer's own model, and not an added token, which is matched as text."""

    content: str
    parts: tuple[str, ...]  # the two tokens that it joins, if it joins any and they are known
    score: float | None = None  # in a Unigram model

    def __str__(self) -> str:
        return self.content


class Subwords(ABC):
    """A copy of the model that splits a tokenizer's words, with the steps that come before it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._live = tokenizer.backend_tokenizer
        self._state = json.loads(self._live.to_str())
        self._model = self._state["model"]
        self._prefix = self._model.get("continuing_subword_prefix") or ""
        self.vocabulary: dict[str, int] = self._live.get_vocab()
        steps = json.dumps([self._state["normalizer"], self._state["pre_tokenizer"]])
        self.byte_level = '"ByteLevel"' in steps
        # Whether a character that the vocabulary lacks becomes the unknown token.
        self.loses_characters = not (self.byte_level or self._model.get("byte_fallback"))

    def words(self, text: str) -> Iterator[str]:
        """What the model is given for a text, one word at a time. Added tokens are left out."""
        normalizer, splitter = self._live.normalizer, self._live.pre_tokenizer
        found = self._added_token_splitter.encode(text)
        for number, (start, stop) in zip(found.ids, found.offsets, strict=True):
            if number == 0:
                part = text[start:stop]
                part = part if normalizer is None else normalizer.normalize_str(part)
                if splitter is None:
                    yield part
                else:
                    yield from (word for word, _ in splitter.pre_tokenize_str(part))

    @abstractmethod
    def pieces(self, word: str) -> list[str]:
        """Split a word into the tokens that the vocabulary has now.

        An unknown character is returned as the token that it could become, and else as "".
        """

    def joined(self, parts: Sequence[str]) -> str:
        """The token that spells `parts` in a row."""
        return parts[0] + "".join(part.removeprefix(self._prefix) for part in parts[1:])

    def new_token(self, parts: tuple[str, ...]) -> Learned:
        """The token for one unknown character, or for two tokens in a row."""
        return Learned(self.joined(parts), parts if len(parts) == 2 else ())

    @abstractmethod
    def existing_token(self, content: str) -> Learned | None:
        """What a file must hold to make this token again; None if it cannot have been learned."""

    def extend(self, tokens: Sequence[Learned]) -> None:
        """Add tokens to the live tokenizer, at the next free ids."""
        self._live.model = backend_from({"model": self._model | self._fields_with(tokens)}).model

    @abstractmethod
    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        """The fields of the model's JSON that change when it gets these tokens.

        Its vocabulary must take in the added tokens too. One of those keeps its id through saving
        only if the model's vocabulary has it, or ends before it.
        """

    def _numbered(self, tokens: Sequence[Learned]) -> dict[str, int]:
        """The id of each token, old or added, with these at the next free ids."""
        old = self.vocabulary | self._live.get_vocab(with_added_tokens=False)
        return old | {t.content: n for n, t in enumerate(tokens, max(old.values()) + 1)}

    def _split_at_unknown(self, word: str, split: Callable[[str], list[str]]) -> list[str]:
        """Each unknown character by itself, and `split` of each stretch between them."""
        pieces, start = [], 0
        for at, character in enumerate(word):
            if character not in self.vocabulary:
                pieces += [*split(word[start:at]), character]
                start = at + 1
        return list(map(sys.intern, pieces + split(word[start:])))

    @functools.cached_property
    def _added_token_splitter(self) -> Backend:
        """A tokenizer that gives id 0 to each stretch of text between added tokens."""
        model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
        finder = backend_from({"model": model, "normalizer": self._state["normalizer"]})
        finder.add_tokens(list(self._live.get_added_tokens_decoder().values()))
        return finder


def cannot_make(token: Learned) -> SliceError:
    """The error for a saved token that was learned with another tokenizer."""
    parts = f" from {token.parts}" if token.parts else ""
    return SliceError(
        f"the tokenizer cannot make {token.content!r}{parts}. Use the base's own tokenizer, and "
        "first load any file that this one was built on."
    )


def backend_from(state: Json) -> Backend:
    """Build a Rust tokenizer from the contents of a tokenizer.json."""
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(state))
