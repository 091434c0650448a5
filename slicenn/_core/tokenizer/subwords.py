"""The BPE, WordPiece and Unigram models of a tokenizer, and how each takes more tokens."""

from __future__ import annotations

import functools
import json
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Backend, Json, Tokenizer

if TYPE_CHECKING:
    from tokenizers.models import Model

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BONUS = 2**-13  # small beside the gaps between scores, and not lost in a sum of 32-bit floats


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
        splitter = self._live.pre_tokenizer
        stretches = self._added_token_splitter.encode(text)
        for number, (start, stop) in zip(stretches.ids, stretches.offsets, strict=True):
            if number == 0:
                part = self.normalized(text[start:stop])
                if splitter is None:
                    yield part
                else:
                    yield from (word for word, _ in splitter.pre_tokenize_str(part))

    def normalized(self, text: str) -> str:
        normalizer = self._live.normalizer
        return text if normalizer is None else normalizer.normalize_str(text)

    def pieces(self, word: str) -> list[str]:
        """Split a word into the tokens that the vocabulary has now.

        An unknown character is returned as the token that it could become, and else as "".
        """
        pieces, start = [], 0
        for at, character in enumerate(word):
            if character not in self.vocabulary:
                pieces += [*self._split(word[start:at]), sys.intern(character)]
                start = at + 1
        return pieces + self._split(word[start:])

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

    def backend_with(self, tokens: Sequence[Learned]) -> Backend:
        """A copy of the tokenizer that has these tokens too, and neither pads nor truncates."""
        model = self._model | self._fields_with(tokens)
        return backend_from(self._state | {"model": model, "padding": None, "truncation": None})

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

    def _split(self, word: str) -> list[str]:
        return [sys.intern(token.value) for token in self._without_dropout.tokenize(word)]

    @functools.cached_property
    def _without_dropout(self) -> Model:
        """The model without BPE's dropout, which would split a word differently each time."""
        if self._model.get("dropout") is None:
            return self._live.model
        return backend_from({"model": self._model | {"dropout": None}}).model

    @functools.cached_property
    def _added_token_splitter(self) -> Backend:
        """A tokenizer that gives id 0 to each stretch of text between added tokens."""
        model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
        finder = backend_from({"model": model, "normalizer": self._state["normalizer"]})
        finder.add_tokens(list(self._live.get_added_tokens_decoder().values()))
        return finder


def _cannot_make(token: Learned) -> SliceError:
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


class Bpe(Subwords):
    """Every new merge ranks after the old ones, and makes a token that did not exist.

    So the new tokenizer splits a text as the old one did, and then only joins some of the pieces.
    """

    def pieces(self, word: str) -> list[str]:
        pieces, unknown = self._split(word), self._model["unk_token"]
        if self.byte_level or ("".join(pieces) == word and unknown not in pieces):
            return pieces
        if self._prefix or self._model["end_of_word_suffix"]:
            return [
                "" if piece == unknown or BYTE_TOKEN.fullmatch(piece) else piece for piece in pieces
            ]
        return super().pieces(word)

    def existing_token(self, content: str) -> Learned | None:
        parts = self.merges.get(content, ())
        is_byte = not parts and self.byte_level and len(content) == 1
        return None if is_byte else Learned(content, parts)

    @functools.cached_property
    def merges(self) -> dict[str, tuple[str, ...]]:
        """For each token that a merge makes, the parts of the first such merge."""
        return {self.joined(pair): tuple(pair) for pair in reversed(self._model["merges"])}

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        vocabulary = self._numbered(tokens)
        for token in tokens:
            known = all(part in vocabulary for part in token.parts)
            if not known or (token.parts and self.joined(token.parts) != token.content):
                raise _cannot_make(token)
        merges = [*self._model["merges"], *(token.parts for token in tokens if token.parts)]
        return {"vocab": vocabulary, "merges": merges}


class WordPiece(Subwords):
    """It takes the longest token that fits, from the left."""

    def pieces(self, word: str) -> list[str]:
        # The library gives up on the whole word at one unknown character, so it cannot be asked.
        if len(word) > self._model["max_input_chars_per_word"]:
            return []
        pieces, start = [], 0
        while start < len(word):
            prefix, stop = self._prefix if start else "", len(word)
            while stop > start + 1 and prefix + word[start:stop] not in self._model["vocab"]:
                stop -= 1
            pieces.append(sys.intern(prefix + word[start:stop]))
            start = stop
        return pieces

    def existing_token(self, content: str) -> Learned:
        return Learned(content, ())

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        return {"vocab": self._numbered(tokens)}


class Unigram(Subwords):
    """It takes the split whose scores have the largest sum.

    A new token scores barely more than its parts together. So it wins just where the old split had
    those parts in a row, and as with BPE the new tokenizer only joins some of the old pieces.
    """

    def new_token(self, parts: tuple[str, ...]) -> Learned:
        token = super().new_token(parts)
        scores = [self._scores.get(part, self._lowest_score) for part in parts]
        # With one bonus for all, "ab c" would tie with "a bc", and each program's rounding would
        # pick its own. A SentencePiece model and a GGUF file hold scores in 32 bits.
        bonus = _BONUS * (1 + zlib.crc32(token.content.encode()) % 32 / 32)
        self._scores[token.content] = score = float(np.float32(sum(scores) + bonus))
        return token._replace(score=score)

    def existing_token(self, content: str) -> Learned:
        return Learned(content, (), self._scores[content])

    def _fields_with(self, tokens: Sequence[Learned]) -> Json:
        for token in tokens:
            if token.score is None:
                raise _cannot_make(token)
        # A token's id is its place in this list.
        entries, scores = list(self._model["vocab"]), {t.content: t.score for t in tokens}
        later = {n: content for content, n in self._numbered(tokens).items() if n >= len(entries)}
        for number, content in sorted(later.items()):
            if number != len(entries):
                raise SliceError(
                    f"the tokenizer's ids skip {len(entries)}. Fill each such hole with an unused "
                    "entry in the tokenizer's vocabulary file."
                )
            entries.append((content, scores.get(content, self._lowest_score)))
        return {"vocab": entries}

    @functools.cached_property
    def _scores(self) -> dict[str, float]:
        """The score of each token, with those that `new_token` has made."""
        return dict(self._model["vocab"])

    @functools.cached_property
    def _lowest_score(self) -> float:
        return min(score for _, score in self._model["vocab"])


_KINDS: dict[str, type[Subwords]] = {"BPE": Bpe, "WordPiece": WordPiece, "Unigram": Unigram}


def has_subwords(tokenizer: Tokenizer) -> bool:
    """Whether `subwords_of` takes this tokenizer."""
    return kind_of(tokenizer) in _KINDS


def subwords_of(tokenizer: Tokenizer) -> Subwords:
    """A copy of the tokenizer's BPE, WordPiece or Unigram model. Any other kind is refused."""
    check_changeable(tokenizer)
    if not has_subwords(tokenizer):
        raise SliceError(
            "learned tokens need a BPE, WordPiece or Unigram tokenizer of the tokenizers library, "
            f"and this {type(tokenizer).__name__} is {kind_of(tokenizer)}. Use add_tokens() with "
            "whole words."
        )
    return _KINDS[kind_of(tokenizer)](tokenizer)


def kind_of(tokenizer: Tokenizer) -> str:
    """The name of the tokenizer's model, such as "BPE"."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return "written in Python" if backend is None else type(backend.model).__name__


def is_mistral_common(tokenizer: Tokenizer) -> bool:
    """Where mistral-common is installed, `AutoTokenizer` wraps its tokenizer for a Mistral."""
    return type(tokenizer).__name__.startswith("MistralCommon")


def check_changeable(tokenizer: Tokenizer) -> None:
    if is_mistral_common(tokenizer):
        raise SliceError(
            "mistral-common's tokenizer can neither gain nor lose tokens. Open transformers' own, "
            "with AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )
