"""How well a language model predicts a text, whatever tokens spell it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from slicenn._core.tokenizer.round_trip import encode_each

_AT_A_TIME = 8


def continues_text(model: PreTrainedModel) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids before a line: those that start every text, if there are any, and a line break."""
    ids = tokenizer.encode("\n")
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def bits_per_byte(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]
) -> float | None:
    """The loss on lines that each follow a line break, over their length in UTF-8.

    It is None unless the model predicts the next token.
    """
    if not continues_text(model):
        return None
    start = opening(tokenizer)
    nats = total_loss(model, [(start, ids) for ids in encode_each(tokenizer, lines)])
    return nats / math.log(2) / sum(len(line.encode()) for line in lines)


@torch.no_grad()
def total_loss(model: PreTrainedModel, pairs: Sequence[tuple[list[int], list[int]]]) -> float:
    """The loss in nats, summed over the second ids of each pair, which follow its first ids."""
    ordered, total = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1])), 0.0
    for at in range(0, len(ordered), _AT_A_TIME):
        some = ordered[at : at + _AT_A_TIME]
        rows = [torch.tensor(given + wanted) for given, wanted in some]
        # What pads a row's end needs no mask, since no token sees those after it.
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        for scores, (given, wanted) in zip(logits, some, strict=True):
            predicted = scores[len(given) - 1 :][: len(wanted)].float()
            targets = torch.tensor(wanted, dtype=torch.int64, device=predicted.device)
            total += F.cross_entropy(predicted, targets, reduction="sum").item()
    return total
