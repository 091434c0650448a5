"""The vocabulary and merges of a BPE tokenizer, read from and written to its JSON."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from slicenn._core.errors import SliceError
from slicenn._core.tokens.aliases import Backend, Json, Tokenizer

if TYPE_CHECKING:
    from tokenizers.models import Model

_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Learned(NamedTuple):
    """A token that a BPE merge makes, as opposed to an added token, which is matched as text."""

    content: str
    parts: tuple[str, ...]  # the two that its merge joins; none for a single character

    def __str__(self) -> str:
        return self.content


def is_bpe(tokenizer: Tokenizer) -> bool:
    return _model_name(tokenizer) == "BPE"


def _model_name(tokenizer: Tokenizer) -> str | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return None if backend is None else type(backend.model).__name__


class Bpe:
    """A copy of a tokenizer's BPE model, with the steps that come before it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not is_bpe(tokenizer):
            kind = _model_name(tokenizer) or "written in Python"
            raise SliceError(
                f"merges need a BPE tokenizer of the tokenizers library, and this "
                f"{type(tokenizer).__name__} is {kind}. Use add_tokens() with whole words."
            )
        self._live = tokenizer.backend_tokenizer
        self._state = json.loads(self._live.to_str())
        self._model = self._state["model"]
        self._prefix = self._model["continuing_subword_prefix"] or ""
        self.vocabulary: dict[str, int] = self._live.get_vocab()
        steps = json.dumps([self._state["normalizer"], self._state["pre_tokenizer"]])
        self.byte_level = '"ByteLevel"' in steps

    def words(self, text: str) -> Iterator[str]:
        """What the BPE model is given for a text, one word at a time. Added tokens are left out."""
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

    def pieces(self, word: str) -> list[str]:
        """Split a word into the tokens that the vocabulary has now.

        An unknown character is returned as itself if it could become a token, and else as "".
        """
        pieces = [token.value for token in self._without_dropout.tokenize(word)]
        if self.byte_level or ("".join(pieces) == word and self._model["unk_token"] not in pieces):
            return list(map(sys.intern, pieces))
        if self._prefix or self._model["end_of_word_suffix"]:
            return [
                "" if p == self._model["unk_token"] or _BYTE.fullmatch(p) else p for p in pieces
            ]
        pieces, start = [], 0
        for at, character in enumerate(word):
            if character not in self._model["vocab"]:
                pieces += [
                    *(t.value for t in self._without_dropout.tokenize(word[start:at])),
                    character,
                ]
                start = at + 1
        return pieces + [token.value for token in self._without_dropout.tokenize(word[start:])]

    def joined(self, parts: Sequence[str]) -> str:
        """The token that merging `parts` makes."""
        return parts[0] + "".join(part.removeprefix(self._prefix) for part in parts[1:])

    @functools.cached_property
    def merges(self) -> dict[str, tuple[str, ...]]:
        """For each token that a merge makes, the parts of the first such merge."""
        return {self.joined(pair): tuple(pair) for pair in reversed(self._model["merges"])}

    def extend(self, tokens: Sequence[Learned]) -> None:
        """Add tokens to the live tokenizer, at the next free ids. Their merges apply last."""
        # An added token keeps its id through saving only if the model's vocabulary has it too, or
        # ends before it.
        vocabulary = self.vocabulary | self._model["vocab"]
        first = max(vocabulary.values()) + 1
        for number, token in enumerate(tokens, first):
            if any(part not in vocabulary for part in token.parts) or (
                token.parts and self.joined(token.parts) != token.content
            ):
                raise SliceError(
                    f"the tokenizer cannot make {token.content!r} from {token.parts}. Use the "
                    "base's own tokenizer, and first load any file that this one was built on."
                )
            vocabulary[token.content] = number
        merges = [*self._model["merges"], *(token.parts for token in tokens if token.parts)]
        self._live.model = backend_from(
            {"model": self._model | {"vocab": vocabulary, "merges": merges}}
        ).model

    @functools.cached_property
    def _without_dropout(self) -> Model:
        """The model without dropout, which would split a word differently each time."""
        if self._model["dropout"] is None:
            return self._live.model
        return backend_from({"model": self._model | {"dropout": None}}).model

    @functools.cached_property
    def _added_token_splitter(self) -> Backend:
        """A tokenizer that gives id 0 to each stretch of text between added tokens."""
        model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
        finder = backend_from({"model": model, "normalizer": self._state["normalizer"]})
        finder.add_tokens(list(self._live.get_added_tokens_decoder().values()))
        return finder


def backend_from(state: Json) -> Backend:
    """Build a Rust tokenizer from the contents of a tokenizer.json."""
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(state))
