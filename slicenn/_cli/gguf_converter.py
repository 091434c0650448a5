"""Runs llama.cpp's converter in this process, for `slicenn gguf`, with two patches.

The arguments are the converter's path and its own. Standard input has what the patches need.
"""

from __future__ import annotations

import json
import runpy
import sys
from pathlib import Path
from typing import Any

from slicenn._core.tokenizer.llama_cpp import SAMPLE


def _answer_sample_with(ids: list[int]) -> None:
    """The converter then picks the pre-tokenizer that it picks for the stock tokenizer."""
    from transformers import PreTrainedTokenizerBase

    encode = PreTrainedTokenizerBase.encode

    def patched(self: Any, text: Any, *args: Any, **kwargs: Any) -> list[int]:
        return ids if text == SAMPLE else encode(self, text, *args, **kwargs)

    PreTrainedTokenizerBase.encode = patched


def _keep_spelling(added: list[tuple[int, str]]) -> None:
    """llama.cpp looks for an added token as it is spelled, and the converter respells a BERT's."""
    from gguf import GGUFWriter  # type: ignore[import-not-found]  # it is in llama.cpp

    add_token_list = GGUFWriter.add_token_list

    def patched(self: Any, tokens: list[str | bytes]) -> None:
        for number, text in added:
            tokens[number] = text if isinstance(tokens[number], str) else text.encode()
        add_token_list(self, tokens)

    GGUFWriter.add_token_list = patched


if __name__ == "__main__":
    del sys.argv[0]
    llama_cpp = Path(sys.argv[0]).parent
    sys.path[:1] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    sample_ids, added_tokens = json.load(sys.stdin)
    if sample_ids:
        _answer_sample_with(sample_ids)
    if added_tokens:
        _keep_spelling(added_tokens)
    runpy.run_path(sys.argv[0], run_name="__main__")
