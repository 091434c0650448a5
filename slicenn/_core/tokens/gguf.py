"""Keeping a tokenizer recognizable to llama.cpp.

Its converter to GGUF knows a byte-level tokenizer by a hash of the ids of one fixed text, and
refuses a hash that it has not seen. So no new token may change how that text is split.
"""

from __future__ import annotations

import itertools

from slicenn._core.tokenizer.subwords import Subwords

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


def tokens_to_avoid(subwords: Subwords) -> set[str]:
    """The new tokens that would change the sample's ids."""
    if not subwords.byte_level:
        return set()
    # Some models, such as Llama 3, look for a whole word in the vocabulary before they merge.
    words = [subwords.pieces(word) for word in subwords.words(SAMPLE)]
    pairs = [pair for pieces in words for pair in itertools.pairwise(pieces)]
    return {subwords.joined(parts) for parts in [*words, *pairs] if parts}
