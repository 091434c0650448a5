"""Which of a text's old tokens each of its tokens stands for, now that some are new."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tokenizers import Encoding
from torch import Tensor


def align_pieces(
    new: Sequence[Encoding], old: Sequence[Encoding], unknown: int | None, last_only: bool
) -> Tensor:
    """Weights of shape `(texts, new tokens, old tokens)`. A row sums to one, or has no partner.

    Two tokens are partners if they end at the same character. In a causal model the last piece has
    read the others, so it is enough (`last_only`). Otherwise a token stands for the mean of all the
    old tokens since the previous pair. An unknown token has nothing to teach.
    """
    weights = torch.zeros(len(new), max(map(len, new)), max(map(len, old)))
    for row, (now, before) in enumerate(zip(new, old, strict=True)):
        old_ends, old_ids, start = _ends(before), before.ids, 0
        for end, position in _ends(now).items():
            if end in old_ends:
                stop = old_ends[end] + 1
                start = stop - 1 if last_only or start >= stop else start
                if unknown not in old_ids[start:stop]:
                    weights[row, position, start:stop] = 1 / (stop - start)
                start = stop
    return weights


def _ends(encoding: Encoding) -> dict[int, int]:
    """By character offset, the last token to end there. Tokens around the text count from -1."""
    ends, around = {}, 0
    tokens = zip(encoding.offsets, encoding.special_tokens_mask, strict=True)
    for position, ((_, end), is_around) in enumerate(tokens):
        around -= is_around
        ends[around if is_around else end] = position
    return ends
