"""The losses that teach a model to read new tokens and to write them, from the text alone.

Reading is token distillation (arXiv 2505.20133): the hidden states on a text should be those that
the same model has on the text's old tokens. Writing is the loss that the model was pretrained with.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from slicenn._core.errors import SliceError, warn
from slicenn._core.folders.hub import first_line
from slicenn.hf._evaluation.scores import continues_text, input_device, padded, sample_texts
from slicenn.hf._evaluation.tasks import max_length
from slicenn.hf._model.running import inference
from slicenn.hf._teaching.alignment import align_pieces
from slicenn.hf._teaching.head_cache import IGNORED, HeadCache
from slicenn.hf._teaching.loop import Muon
from slicenn.hf._teaching.passages import Passage, by_length, cut, select
from slicenn.hf._teaching.region import TokenRegion

# The tokens of text that are read for each new token. A small model is quick, and reads more.
_LEAST_READ, _MOST_READ, _READ_TIMES_PARAMETERS = 80, 400, 10**10
_MOST_PASSES = 4
_FEWEST_STEPS = 100
_RATE = 1.5  # over the square root of the default number of steps
_OWN_TEXTS, _OWN_LENGTH = 256, 32
_READING = 40.0  # the weight of its loss, beside that of writing
_KEPT = 2.0  # the weight of the kept text, beside that of writing
_POOLED = 5.0  # the weight of a text's mean state, beside that of its tokens' states
_MOST_UNKNOWN = 1 / 3  # of a text's old tokens, if it is to teach
_MASKED = 0.2  # of the tokens
_DISTILLED_SHARE, _FEWEST_DISTILLED = 0.25, 2  # of a decoder's layers


class Distillation:
    """The objective for texts without translations."""

    def __init__(
        self, region: TokenRegion, texts: Iterable[str], keep: Iterable[str] | None, seed: int
    ) -> None:
        self._model = model = region.vocabulary.base
        self._tokenizer, self._new, self._old = region.tokenizer, region.new, region.old
        self._ids, self.seed = region.ids, seed
        with inference(model):
            self._is_causal = is_causal(model)
        fills_masks = not (self._is_causal or model.config.is_encoder_decoder)
        writes = any("head" in table.roles for table in region.leaves) and not (
            fills_masks and self._tokenizer.mask_token_id is None
        )
        self._writes_own = keep is None and continues_text(model)
        self._head = HeadCache(region) if writes else None
        self.passages, self.kept, seen = select(self._new, cut(texts), self._ids)
        if keep is not None:
            with_new, others, _ = select(self._new, cut(keep, "keep"), self._ids)
            self.kept += with_new + others
        region.report_absent(seen)
        self._report_unreadable()
        for backend in (self._new, self._old):
            backend.enable_truncation(max_length(model, self._tokenizer))

        affordable = _READ_TIMES_PARAMETERS // sum(p.numel() for p in model.parameters())
        wanted = len(self._ids) * min(max(affordable, _LEAST_READ), _MOST_READ)
        tokens = min(wanted, _MOST_PASSES * sum(passage.length for passage in self.passages))
        self.step_tokens = min(max(len(self._ids) // 4, 256), 2048)
        self.steps = max(tokens // self.step_tokens, _FEWEST_STEPS)
        self.rate = _RATE / math.sqrt(self.steps)

    def optimizer(self, leaf: nn.Parameter) -> torch.optim.Optimizer:
        return Muon(leaf)

    @torch.no_grad()
    def prepare(self, schedule: Sequence[Sequence[Passage]], batch_tokens: int) -> None:
        model, count = self._model, min(2 * len(schedule), _OWN_TEXTS)
        self._depth = _early_depth(model) if self._is_causal and self._head else None
        if self._head is None:
            return
        kept = random.Random(self.seed).sample(self.kept, min(count, len(self.kept)))
        if self._writes_own:
            length = min(_OWN_LENGTH, max_length(model, self._tokenizer) // 2)
            written = sample_texts(model, self._tokenizer, count, length, self.seed, self._ids)
            kept += [Passage(text, length) for text in written]
        for part in by_length(kept, batch_tokens):
            self._head.record(lambda: self._predict(self._texts(part), -1)[1:])  # noqa: B023

    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        tokens = sum(passage.length for passage in batch)
        for part in by_length(batch, batch_tokens):
            yield self._summed_loss(part, step) / tokens
        if self._head and self._head.has_states:
            yield _KEPT * self._head.loss(f"{self.seed} {step}")

    def _report_unreadable(self) -> None:
        texts = [passage.text for passage in self.passages]
        pairs = zip(*(b.encode_batch_fast(texts) for b in (self._new, self._old)), strict=True)
        readable = list(itertools.compress(self.passages, itertools.starmap(self._was_read, pairs)))
        if len(readable) < len(texts) / 2:
            warn(
                f"the model read {1 - len(readable) / len(texts):.0%} of these passages largely as "
                "unknown tokens, so it cannot teach what they mean. Give a sentence encoder "
                "translations, and fine-tune any other model afterwards."
            )
        if self._head is None:  # nothing else would teach
            self.passages = readable

    def _was_read(self, new: Encoding, old: Encoding) -> bool:
        """Whether the old tokens spell most of what the new ones do."""
        unknown, length = self._tokenizer.unk_token_id, old.special_tokens_mask.count(0)
        return old.ids.count(unknown) - new.ids.count(unknown) <= _MOST_UNKNOWN * length

    def _summed_loss(self, passages: Sequence[Passage], step: int) -> Tensor:
        texts = self._texts(passages)
        encodings = self._new.encode_batch(texts)
        if self._head is None:
            return self.reading_loss(texts, encodings, _states(self._model, _ids(encodings)))
        states, logits, targets = self._predict(texts, step)
        writing = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        if not (self._is_causal or self._model.config.is_encoder_decoder):
            writing, states = writing / _MASKED, _states(self._model, _ids(encodings))
        return writing + _READING * self.reading_loss(texts, encodings, states).to(writing.device)

    def reading_loss(
        self, texts: list[str], encodings: Sequence[Encoding], states: Sequence[Tensor]
    ) -> Tensor:
        """The relative squared error of the hidden states: summed over tokens, mean over layers."""
        old, unknown = self._old.encode_batch(texts), self._tokenizer.unk_token_id
        with torch.no_grad():
            old_states = _states(self._model, _ids(old), self._depth)
        weights = align_pieces(encodings, old, unknown, self._is_causal)
        for row, (now, before) in enumerate(zip(encodings, old, strict=True)):
            weights[row] *= self._was_read(now, before)
        device, is_paired, errors = states[-1].device, weights.sum(-1) > 0, []
        for student, teacher in zip(states, old_states, strict=False):
            target = weights.to(student.device) @ teacher.to(student.device).float()
            error = _relative_error(student.float(), target) * is_paired.to(student.device)
            errors.append(error.sum().to(device))
        loss = torch.stack(errors).mean()
        if not self._is_causal:
            # A text's embedding is the mean of its states, in which a token's pieces weighed more.
            means = _mean_state(states[-1], encodings), _mean_state(old_states[-1], old).to(device)
            loss = loss + _POOLED * (_relative_error(*means) * is_paired.sum(1).to(device)).sum()
        return loss

    def _texts(self, passages: Sequence[Passage]) -> list[str]:
        # A causal model treats its first position as no other, so no new token should stand there.
        return ["\n" * self._is_causal + passage.text for passage in passages]

    def _predict(self, texts: list[str], step: int) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """The hidden states, the logits, and the ids that these should predict."""
        model, encodings = self._model, self._new.encode_batch(texts)
        ids, mask = padded(_ids(encodings), torch.device("cpu"))
        targets, inputs = ids.masked_fill(mask == 0, IGNORED), {"attention_mask": mask}
        if model.config.is_encoder_decoder:  # its decoder copies the text
            inputs["labels"] = targets
        elif self._is_causal:
            targets = F.pad(targets[:, 1:], (0, 1), value=IGNORED)
        else:
            is_masked = torch.zeros_like(ids, dtype=torch.bool)
            for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
                rng = random.Random(f"{self.seed} {step} {text}")  # the same in any part
                draws = [not s and rng.random() < _MASKED for s in encoding.special_tokens_mask]
                is_masked[row, : len(draws)] = torch.tensor(draws)
            ids = ids.masked_fill(is_masked, self._tokenizer.mask_token_id)
            targets = targets.masked_fill(~is_masked, IGNORED)
        inputs = {k: v.to(input_device(model)) for k, v in (inputs | {"input_ids": ids}).items()}
        output = model(**inputs, output_hidden_states=True, **_no_cache(model))
        states = output.get("encoder_hidden_states") or output.hidden_states
        return states[1:], output.logits, targets.to(output.logits.device)


@torch.no_grad()
def is_causal(model: PreTrainedModel) -> bool:
    """Whether a token's state ignores what follows it. No setting tells this of every model."""
    try:
        states = _states(model, [[5, 6, 7], [5, 8, 9]])[-1].float()
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise SliceError(
            f"a {type(model).__name__} gives no hidden states for a text alone "
            f"({first_line(error)}). Pass its text model, or train the rows in your own loop."
        ) from error
    first, _, last = (states[0] - states[1]).norm(dim=-1).tolist()
    return first <= 1e-4 * last


@torch.no_grad()
def _early_depth(model: PreTrainedModel) -> int | None:
    """How many layers to distil, if the model can be stopped there. They teach as well as all."""
    states = _states(model, [[5, 6, 7]])
    depth = max(math.ceil(_DISTILLED_SHARE * len(states)), _FEWEST_DISTILLED)
    early = _states(model, [[5, 6, 7]], depth)
    is_same = len(early) == depth and torch.equal(early[-1].cpu(), states[depth - 1].cpu())
    return depth if is_same else None


def _states(
    model: PreTrainedModel, rows: list[list[int]], depth: int | None = None
) -> list[Tensor]:
    """Each layer's output, in the model's encoder if it has one. The pass stops at `depth`."""
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    ids, mask = padded(rows, input_device(model))
    inputs = {"input_ids": ids, "attention_mask": mask, **_no_cache(body)}
    if depth is None:
        return list(body(**inputs, output_hidden_states=True).hidden_states[1:])
    layer_inputs: list[Tensor] = []

    def collect(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        layer_inputs.extend(arguments[:1])
        if len(layer_inputs) > depth:
            raise _DeepEnough

    with contextlib.ExitStack() as hooks, contextlib.suppress(_DeepEnough):
        for layer in body.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(collect))
        body(**inputs, output_hidden_states=False)
    return layer_inputs[1:]


class _DeepEnough(Exception):
    """Ends a forward pass early."""


def _no_cache(model: PreTrainedModel) -> dict[str, bool]:
    """A checkpointed layer runs twice, and would write its keys and values twice."""
    return (
        {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    )


def _ids(encodings: Sequence[Encoding]) -> list[list[int]]:
    return [encoding.ids for encoding in encodings]


def _relative_error(values: Tensor, target: Tensor) -> Tensor:
    size = target.square().sum(-1)
    return (values - target).square().sum(-1) / torch.where(size > 0, size, 1)


def _mean_state(states: Tensor, encodings: Sequence[Encoding]) -> Tensor:
    """The direction of each text's mean state."""
    _, mask = padded(_ids(encodings), states.device)
    return F.normalize((mask[:, :, None] * states.float()).sum(1), dim=-1)
