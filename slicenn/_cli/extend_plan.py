"""`slicenn extend --dry-run`: what several counts of new tokens would save."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from slicenn._core.errors import warn
from slicenn._core.folders.card import printable
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.decoding import readable
from slicenn._core.tokenizer.learning import learn
from slicenn._core.tokenizer.subwords import Learned, Subwords, subwords_of

_COUNTS = (100, 300, 1_000, 3_000, 10_000, 30_000)
_SHOWN_TOKENS = 4


def plan(
    tokenizer: Tokenizer,
    texts: Iterable[str],
    lines: Sequence[str],
    asked: int | None,
    for_gguf: bool,
) -> str:
    """A table of how `lines` would split, after learning each count of tokens from `texts`."""
    subwords, counts = subwords_of(tokenizer), {0, *_COUNTS, asked or 0}
    tokens, obstacles = learn(subwords, texts, max(counts), for_gguf)
    if not tokens:
        return "The text gives no token that the tokenizer lacks."
    for message in obstacles:
        warn(message)
    words = sum(len(line.split()) for line in lines)
    stock, rows = len(_encoded(subwords, [], lines)), []
    for count in sorted({min(count, len(tokens)) for count in counts}):
        ids = _encoded(subwords, tokens[:count], lines)
        last = tokens[max(count - _SHOWN_TOKENS, 0) : count]
        shown = ", ".join(f"'{readable(token.content, subwords.byte_level)}'" for token in last)
        row: dict[str, object] = {"New tokens": count, "Tokens per word": len(ids) / words}
        # An unknown token may stand for a whole word, and spelling that out takes more.
        row["Saved"] = 1 - len(ids) / stock if len(ids) <= stock else None
        if subwords.loses_characters:
            row["Unknown per word"] = ids.count(tokenizer.unk_token_id) / words
        rows.append(row | {"The last ones learned": printable(shown)})
    table = tabulate(rows, "keys", floatfmt=("", ".3f", ".1%", ".3f"), intfmt=",")
    # No text could teach more about these lines than they do themselves.
    least = len(_encoded(subwords, learn(subwords, lines, sys.maxsize, for_gguf)[0], lines))
    return (
        f"{table}\nOn these {len(lines)} lines, no count and no text could save more than "
        f"{max(1 - least / stock, 0):.1%}, at {least / words:.3f} tokens a word."
    )


def _encoded(subwords: Subwords, tokens: Sequence[Learned], lines: Sequence[str]) -> list[int]:
    encodings = subwords.backend_with(tokens).encode_batch(lines, add_special_tokens=False)
    return [number for encoding in encodings for number in encoding.ids]
