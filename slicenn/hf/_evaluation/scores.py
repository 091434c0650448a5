"""What a language model writes, and how well it predicts a text, whatever tokens spell it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from slicenn._core.tokenizer.texts import encode_each
from slicenn.hf._model.running import input_device

T = TypeVar("T")

_SCORED_TOKENS = 512  # in a batch, whose logits have a row for each
_GENERATED_TEXTS = 64  # in a batch


def continues_text(model: PreTrainedModel) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids before a line: those that start every text, if there are any, and a line break."""
    ids = tokenizer.encode("\n") or tokenizer.encode(".")  # some tokenizers drop white space
    return ids[:-1] if len(ids) > 1 and ids[-1] == tokenizer.eos_token_id else ids


def bits_per_byte(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]
) -> float:
    """The loss on some lines, over their length in UTF-8.

    A decoder predicts each line after a line break. An encoder-decoder reads it, and copies it.
    """
    pairs = list(
        zip(_contexts(model, tokenizer, lines), encode_each(tokenizer, lines), strict=True)
    )
    return total_loss(model, pairs) / math.log(2) / sum(len(line.encode()) for line in lines)


@torch.no_grad()
def total_loss(model: PreTrainedModel, pairs: Sequence[tuple[list[int], list[int]]]) -> float:
    """The loss in nats, summed over the targets of some pairs of context ids and target ids."""
    total, device = 0.0, input_device(model)
    for batch in batches([pair for pair in pairs if pair[1]], lambda pair: sum(map(len, pair))):
        if model.config.is_encoder_decoder:
            ids, mask = padded([context for context, _ in batch], device)
            labels, _ = padded([target for _, target in batch], device)
            logits = model(input_ids=ids, attention_mask=mask, labels=labels).logits
        else:
            ids, mask = padded([context + target for context, target in batch], device)
            logits = model(input_ids=ids, attention_mask=mask).logits
        for row, (context, target) in zip(logits, batch, strict=True):
            start = 0 if model.config.is_encoder_decoder else len(context) - 1
            predicted = row[start : start + len(target)].float()
            target_ids = torch.tensor(target, device=predicted.device)
            total += F.cross_entropy(predicted, target_ids, reduction="sum").item()
    return total


def greedy_continuations(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str], length: int
) -> list[list[int]]:
    """The ids of up to `length` tokens that the model writes after each prompt."""
    rows = _contexts(model, tokenizer, prompts)
    if continues_text(model):
        rows = [a + b for a, b in zip(rows, encode_each(tokenizer, prompts), strict=True)]
    return list(_generate(model, tokenizer, rows, length, []))


def sample_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int, length: int, seed: int
) -> list[str]:
    """Have a decoder write `count` texts of `length` tokens, none of them special."""
    generator = torch.Generator().manual_seed(seed)
    special = tokenizer.all_special_ids

    def add_gumbel_noise(_: Tensor, scores: Tensor) -> Tensor:
        """The highest score is then a sample, and no global generator is touched."""
        noise = torch.empty(scores.shape).exponential_(generator=generator).log()
        noise[:, special] = noise[:, len(tokenizer) :] = torch.inf
        return scores - noise.to(scores.device)

    written = _generate(model, tokenizer, [opening(tokenizer)] * count, length, [add_gumbel_noise])
    return [tokenizer.decode(ids) for ids in written]


def batches(
    items: Sequence[T], length: Callable[[T], int], tokens: int = _SCORED_TOKENS
) -> Iterator[list[T]]:
    """Group items of like length, so that a padded batch has a bounded number of tokens."""
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > tokens:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def padded(
    rows: Sequence[list[int]], device: torch.device, side: str = "right"
) -> tuple[Tensor, Tensor]:
    """Ids in one tensor, and their attention mask. The tokenizer may have no padding token."""
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, True, -1, side)
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def _contexts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lines: Sequence[str]
) -> list[list[int]]:
    """What the model reads before it writes each line."""
    if continues_text(model):
        return [opening(tokenizer)] * len(lines)
    return [tokenizer.encode(line) for line in lines]


def _generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    length: int,
    logits_processors: list[Callable[[Tensor, Tensor], Tensor]],
) -> Iterator[list[int]]:
    is_decoder, remaining = continues_text(model), iter(prompts)
    while batch := list(itertools.islice(remaining, _GENERATED_TEXTS)):
        ids, mask = padded(batch, input_device(model), "left" if is_decoder else "right")
        written = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=length,
            min_length=0,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
            return_dict_in_generate=False,
            logits_processor=logits_processors,
        )
        yield from written[:, ids.shape[1] if is_decoder else 1 :].tolist()
