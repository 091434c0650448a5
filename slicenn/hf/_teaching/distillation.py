"""Teaching a model to read new tokens and to write them, from the text alone.

Reading is token distillation (arXiv 2505.20133): the hidden states on a text should be those that
the same model has on the text's old tokens. Writing is the loss that the model was pretrained with.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor

from slicenn._core.errors import warn
from slicenn.hf._evaluation.scores import batches, padded
from slicenn.hf._evaluation.tasks import max_length
from slicenn.hf._model.running import input_device
from slicenn.hf._teaching.hidden_states import hidden_states
from slicenn.hf._teaching.loop import Muon, Objective
from slicenn.hf._teaching.passages import Passage, cut, select
from slicenn.hf._teaching.token_region import TokenRegion

# The tokens of text that are read for each new token. A small model is quick, and reads more.
_LEAST_READ, _MOST_READ, _READ_TIMES_PARAMETERS = 90, 400, 10**10
_MOST_PASSES = 4
_FEWEST_STEPS = 100
_RATE = 1.5  # over the square root of the default number of steps
_READING = 40.0  # the weight of its loss, beside that of writing
_POOLED = 5.0  # the weight of a text's mean state, beside that of its tokens' states
_KEPT, _TEXTS_FOR_ONE_KEPT = 2.0, 5  # the weight of the kept passages together, and their number
_MOST_UNKNOWN = 1 / 3  # of a text's old tokens, if it is to teach
_MASKED = 0.2  # of the tokens
IGNORED = -100  # a target that `cross_entropy` skips


class Distillation(Objective):
    """The objective for texts without translations. A decoder with a head has a subclass."""

    optimizer = Muon

    def __init__(
        self,
        region: TokenRegion,
        texts: Iterable[str],
        keep: Iterable[str] | None,
        is_causal: bool,
        seed: int,
    ) -> None:
        self.region, self.model, self.is_causal = region, region.vocabulary.base, is_causal
        self.passages, self.others, self.counts = select(region.new, cut(texts), region.ids)
        self.given: list[Passage] = []
        if keep is not None:
            with_new, others, _ = select(region.new, cut(keep, "keep"), region.ids)
            self.given = with_new + others
        self.kept = self.others + self.given
        region.report_absent(self.counts)
        can_mask = region.tokenizer.mask_token_id is not None
        can_predict = is_causal or can_mask or self.model.config.is_encoder_decoder
        self._writes = region.table("head") is not None and can_predict
        for backend in (region.new, region.old):
            backend.enable_truncation(max_length(self.model, region.tokenizer))
        self._report_unreadable()

        affordable = _READ_TIMES_PARAMETERS // sum(p.numel() for p in self.model.parameters())
        wanted = len(region.ids) * min(max(affordable, _LEAST_READ), _MOST_READ)
        tokens = min(wanted, _MOST_PASSES * sum(passage.length for passage in self.passages))
        self.step_tokens = min(max(len(region.ids) // 4, 256), 2048)
        self.steps = max(tokens // self.step_tokens, _FEWEST_STEPS)
        self.rate, self.seed = _RATE / math.sqrt(self.steps), seed

    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        count = min(math.ceil(len(batch) / _TEXTS_FOR_ONE_KEPT), len(self.kept))
        kept = random.Random(f"{self.seed} {step}").sample(self.kept, count)
        reading_weight = _READING / sum(passage.length for passage in (*batch, *kept))
        for some, weight in ((batch, 1), (kept, _KEPT)):
            tokens = sum(passage.length for passage in some)
            for new, old in self.parts(some, batch_tokens):
                with torch.no_grad():
                    old_states = hidden_states(self.model, ids_in(old))
                states = hidden_states(self.model, ids_in(new))
                yield reading_weight * self.reading_loss(new, old, states, old_states)
                if self._writes:
                    yield weight * self._writing_loss(new, step) / tokens

    def parts(
        self, passages: Sequence[Passage], batch_tokens: int
    ) -> Iterator[tuple[Sequence[Encoding], Sequence[Encoding]]]:
        """Encodings with the new tokens and without, of which neither exceeds `batch_tokens`."""
        for part in batches(self._encoded(passages), lambda p: max(map(len, p)), batch_tokens):
            yield [new for new, _ in part], [old for _, old in part]

    def reading_loss(
        self,
        new: Sequence[Encoding],
        old: Sequence[Encoding],
        states: Sequence[Tensor],
        old_states: Sequence[Tensor],
    ) -> Tensor:
        """The relative squared error of the hidden states: summed over tokens, mean over layers."""
        weights = align_pieces(new, old, self.region.tokenizer.unk_token_id, self.is_causal)
        weights *= torch.tensor(list(map(self._was_read, new, old)))[:, None, None]
        device, is_paired, errors = states[-1].device, weights.sum(-1) > 0, []
        for student, teacher in zip(states, old_states, strict=True):
            target = weights.to(student.device) @ teacher.to(student.device).float()
            error = _relative_error(student.float(), target) * is_paired.to(student.device)
            errors.append(error.sum().to(device))
        loss = torch.stack(errors).mean()
        if not self.is_causal:
            # A text's embedding is the mean of its states, in which a token's pieces weighed more.
            means = _mean_state(states[-1], new), _mean_state(old_states[-1], old)
            loss = loss + _POOLED * (_relative_error(*means) * is_paired.sum(1).to(device)).sum()
        return loss

    def _writing_loss(self, encodings: Sequence[Encoding], step: int) -> Tensor:
        """An encoder-decoder copies the texts, and an encoder fills in masked tokens."""
        ids, mask = padded(ids_in(encodings), input_device(self.model))
        targets = ids.masked_fill(mask == 0, IGNORED)
        if self.model.config.is_encoder_decoder:
            inputs, share = {"input_ids": ids, "labels": targets, "use_cache": False}, 1.0
        else:
            draws: list[list[int]] = []
            for encoding in encodings:
                rng = random.Random(f"{self.seed} {step} {encoding.ids}")  # the same in any part
                draws.append(
                    [not s and rng.random() < _MASKED for s in encoding.special_tokens_mask]
                )
            is_masked = padded(draws, ids.device)[0] == 1
            inputs = {"input_ids": ids.masked_fill(is_masked, self.region.tokenizer.mask_token_id)}
            targets, share = targets.masked_fill(~is_masked, IGNORED), _MASKED
        logits = self.model(**inputs, attention_mask=mask).logits.flatten(0, 1).float()
        return F.cross_entropy(logits, targets.flatten().to(logits.device), reduction="sum") / share

    def _encoded(self, passages: Sequence[Passage]) -> list[tuple[Encoding, Encoding]]:
        # A causal model treats its first position as no other, so no new token should stand there.
        texts = ["\n" * self.is_causal + passage.text for passage in passages]
        new, old = self.region.new.encode_batch(texts), self.region.old.encode_batch(texts)
        return list(zip(new, old, strict=True))

    def _was_read(self, new: Encoding, old: Encoding) -> bool:
        """Whether the old tokens spell most of what the new ones do."""
        unknown, length = self.region.tokenizer.unk_token_id, old.special_tokens_mask.count(0)
        return old.ids.count(unknown) - new.ids.count(unknown) <= _MOST_UNKNOWN * length

    def _report_unreadable(self) -> None:
        were_read = [self._was_read(*self._encoded([passage])[0]) for passage in self.passages]
        if (share := were_read.count(False) / len(were_read)) > 0.5:
            warn(
                f"the model read {share:.0%} of these passages largely as unknown tokens, so it "
                "cannot teach what they mean. Give a sentence encoder translations, and fine-tune "
                "any other model afterwards."
            )
        if not self._writes:  # nothing else would teach
            self.passages = list(itertools.compress(self.passages, were_read))


def ids_in(encodings: Sequence[Encoding]) -> list[list[int]]:
    return [encoding.ids for encoding in encodings]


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


def _relative_error(values: Tensor, target: Tensor) -> Tensor:
    size = target.square().sum(-1)
    return (values - target).square().sum(-1) / torch.where(size > 0, size, 1)


def _mean_state(states: Tensor, encodings: Sequence[Encoding]) -> Tensor:
    """The direction of each text's mean state."""
    _, mask = padded(ids_in(encodings), states.device)
    return F.normalize((mask[:, :, None] * states.float()).sum(1), dim=-1)
