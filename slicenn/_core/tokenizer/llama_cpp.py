"""How llama.cpp's converter recognizes a tokenizer, and how a changed one stays recognizable.

The converter picks one of llama.cpp's built-in pre-tokenizers by a hash of the ids of `SAMPLE`, and
refuses a hash that it does not know.
"""

from __future__ import annotations

import contextlib
import copy
import itertools

import msgspec

from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.subwords import Subwords, has_subwords

_KEY = "slicenn_stock"
# `chktxt` in llama.cpp's conversion/base.py.
SAMPLE = (
    "\n \n\n \n\n\n \t \t\t \t\n  \n   \n    \n     \n"
    "🚀 (normal) 😶\u200d🌫️ (multiple emojis concatenated) ✅ 🦙🦙"
    " 3 33 333 3333 33333 333333 3333333 33333333 3.3 3..3 3...3"
    " កាន់តែពិសេសអាច😁 ?我想在apple工作1314151天\uff5e"
    " ------======= нещо на Български ''''''```````\"\"\"\"......!!!!!!??????"
    " I've been 'told he's there, 'RE you sure? 'M not sure I'll make it,"
    " 'D you like some tea? We'Ve a'lL"
)


class Stock(msgspec.Struct):
    """What a tokenizer was like before slicenn first changed it."""

    sample_ids: list[int]
    added_tokens: int  # how many it had; they keep their place before later ones


def tokens_to_avoid(subwords: Subwords) -> set[str]:
    """The new tokens after which llama.cpp's converter would not recognize the tokenizer."""
    if not subwords.byte_level:
        return set()
    # Some models, such as Llama 3, look for a whole word in the vocabulary before they merge.
    words = [subwords.pieces(word) for word in subwords.words(SAMPLE)]
    pairs = [pair for pieces in words for pair in itertools.pairwise(pieces)]
    return {subwords.joined(parts) for parts in [*words, *pairs] if parts}


def remember_stock(tokenizer: Tokenizer) -> None:
    """Call this before changing a tokenizer, so that it has a `Stock` wherever it is saved."""
    if _KEY in tokenizer.init_kwargs or not has_subwords(tokenizer):
        return
    backend, ids = tokenizer.backend_tokenizer, []
    with contextlib.suppress(Exception):  # a tokenizer with no unknown token cannot encode it
        if backend.truncation or backend.padding:
            backend = copy.deepcopy(backend)
            backend.no_truncation()
            backend.no_padding()
        ids = backend.encode(SAMPLE).ids
    # transformers saves `init_kwargs` in tokenizer_config.json. A string takes one line there.
    stock = Stock(ids, len(tokenizer.added_tokens_decoder))
    tokenizer.init_kwargs[_KEY] = msgspec.json.encode(stock).decode()


def stock_of(tokenizer: Tokenizer) -> Stock:
    """What `remember_stock` noted. An unchanged tokenizer has no `sample_ids`."""
    if _KEY not in tokenizer.init_kwargs:
        return Stock([], len(tokenizer.added_tokens_decoder))
    return msgspec.json.decode(tokenizer.init_kwargs[_KEY], type=Stock)
