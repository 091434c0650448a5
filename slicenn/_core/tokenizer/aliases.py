"""The types of transformers and tokenizers, named without importing either."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import tokenizers
    import transformers

Tokenizer: TypeAlias = "transformers.PreTrainedTokenizerBase"
Backend: TypeAlias = "tokenizers.Tokenizer"  # the Rust tokenizer inside a fast `Tokenizer`
Json: TypeAlias = dict[str, Any]  # a part of tokenizer.json
Processor: TypeAlias = "Tokenizer | transformers.ProcessorMixin"
