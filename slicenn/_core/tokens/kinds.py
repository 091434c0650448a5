"""Which kinds of tokenizer can be given more tokens of their own."""

from __future__ import annotations

from slicenn._core.errors import SliceError
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import Subwords
from slicenn._core.tokens.bpe import Bpe
from slicenn._core.tokens.unigram import Unigram
from slicenn._core.tokens.wordpiece import WordPiece

_KINDS: dict[str, type[Subwords]] = {"BPE": Bpe, "WordPiece": WordPiece, "Unigram": Unigram}


def has_subwords(tokenizer: Tokenizer) -> bool:
    """Whether `subwords_of` takes this tokenizer."""
    return kind_of(tokenizer) in _KINDS


def subwords_of(tokenizer: Tokenizer) -> Subwords:
    """A copy of the tokenizer's BPE, WordPiece or Unigram model. Any other kind is refused."""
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
