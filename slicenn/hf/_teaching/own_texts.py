"""Texts that a language model writes by itself, which stand for what it knew before."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from slicenn.hf._evaluation.scores import opening

_AT_A_TIME = 64


def own_texts(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    without: Collection[int],
    count: int,
    length: int,
    seed: int,
) -> list[str]:
    """Sample `count` texts of `length` tokens, with no special token and none of `without`."""
    generator = torch.Generator().manual_seed(seed)
    barred = [*without, *tokenizer.all_special_ids]

    def sample(_: Tensor, scores: Tensor) -> Tensor:
        """The highest score after Gumbel noise is a sample, and no global generator is touched."""
        noise = torch.empty(scores.shape).exponential_(generator=generator).log()
        scores = scores - noise.to(scores.device)
        scores[:, barred] = scores[:, len(tokenizer) :] = -torch.inf
        return scores

    start, texts = torch.tensor([opening(tokenizer)], device=model.device), list[str]()
    while len(texts) < count:
        prompts = start.repeat(min(count - len(texts), _AT_A_TIME), 1)
        written = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=length,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=tokenizer.pad_token_id or 0,
            return_dict_in_generate=False,
            logits_processor=[sample],
        )
        texts += tokenizer.batch_decode(written[:, start.shape[1] :])
    return texts
