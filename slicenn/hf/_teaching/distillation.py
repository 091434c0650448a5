"""The losses that teach a model to read new tokens and to write them.

Reading is token distillation (arXiv 2505.20133): the hidden states on a text should be those that
the same model has on the text's old tokens. Writing is the loss that the model was pretrained with.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from slicenn._core.errors import SliceError
from slicenn._core.folders.hub import first_line
from slicenn._core.tokenizer.pieces import backend_without
from slicenn.hf._teaching.alignment import pairing
from slicenn.hf._teaching.passages import Batch

_READING = 40.0  # the weight of its loss, beside that of writing
_KEPT = 2.0  # the weight of the kept passages together, beside that of the others
_POOLED = 5.0  # the weight of a text's mean state, beside that of its tokens' states
_MASKED = 0.2  # of the tokens
_LONGEST = 512  # tokens in a passage
_IGNORED = -100


class Lesson:
    """What one model should learn about some tokens."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        ids: Collection[int],
        has_head: bool,
        seed: int,
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        self._generator = torch.Generator().manual_seed(seed)
        self._new, self._old = backend_without(tokenizer, ()), backend_without(tokenizer, ids)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        self.longest = min(positions - 2, _LONGEST) if positions > 2 else _LONGEST
        for backend in (self._new, self._old):
            backend.enable_truncation(self.longest)
        self.is_causal = self._reads_left_to_right()
        fills_masks = not (self.is_causal or model.config.is_encoder_decoder)
        self._writes = has_head and not (fills_masks and tokenizer.mask_token_id is None)

    def loss(self, batch: Batch) -> Tensor:
        # A causal model treats its first position as no other, so no new token should stand there.
        texts = ["\n" * self.is_causal + text for text in (*batch.texts, *batch.kept)]
        encodings = self._new.encode_batch(texts)
        inputs = self._inputs([encoding.ids for encoding in encodings])
        if not self._writes:
            return self.reading_loss(texts, encodings, self._states(inputs))
        states, logits, targets = self._predict(inputs, encodings)
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        parts = [len(batch.texts), len(batch.kept)]
        sums = [part.sum() for part in losses.view_as(targets).split(parts)]
        counts = [part.sum().clamp(min=1) for part in (targets != _IGNORED).split(parts)]
        writing = sums[0] / counts[0] + _KEPT * sums[1] / counts[1]
        return writing + _READING * self.reading_loss(texts, encodings, states)

    def reading_loss(
        self, texts: list[str], encodings: Sequence[Encoding], states: Sequence[Tensor]
    ) -> Tensor:
        """The relative squared error of the hidden states, over all positions and layers."""
        old = self._old.encode_batch(texts)
        inputs = self._inputs([encoding.ids for encoding in old])
        with torch.no_grad():
            old_states = self._states(inputs)
        weights = pairing(encodings, old, self._tokenizer.unk_token_id, self.is_causal)
        paired = weights.sum(-1) > 0
        errors = []
        for now, before in zip(states, old_states, strict=True):
            wanted = weights.to(before.device) @ before.float()
            error = _relative_error(now.float(), wanted) * paired.to(now.device)
            errors.append((error.sum() / paired.sum().clamp(min=1)).to(self._model.device))
        loss = torch.stack(errors).mean()
        if not self.is_causal:
            # A text's embedding is the mean of its states, in which a token's pieces weighed more.
            means = _means(states[-1], encodings), _means(old_states[-1], old)
            loss = loss + _POOLED * _relative_error(*means).mean().to(loss.device)
        return loss

    def _predict(
        self, inputs: dict[str, Tensor], encodings: Sequence[Encoding]
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """The hidden states on the texts, some logits, and the ids that these should predict."""
        model, ids = self._model, inputs["input_ids"]
        targets = ids.masked_fill(inputs["attention_mask"] == 0, _IGNORED)
        if model.config.is_encoder_decoder:  # its decoder copies the text
            output = model(**inputs, labels=targets, output_hidden_states=True)
            states = output.encoder_hidden_states[1:]
        elif self.is_causal:
            output = model(**inputs, output_hidden_states=True)
            states = output.hidden_states[1:]
            targets = F.pad(targets[:, 1:], (0, 1), value=_IGNORED)
        else:
            in_text = _padded([[1 - s for s in e.special_tokens_mask] for e in encodings], 0)
            draws = torch.rand(ids.shape, generator=self._generator)
            masked = (in_text.bool() & (draws < _MASKED)).to(ids.device)
            hidden = ids.masked_fill(masked, self._tokenizer.mask_token_id)
            output = model(**inputs | {"input_ids": hidden})
            states, targets = self._states(inputs), targets.masked_fill(~masked, _IGNORED)
        return states, output.logits, targets.to(output.logits.device)

    def _states(self, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        """Each layer's output."""
        return self._body(**inputs, output_hidden_states=True).hidden_states[1:]

    def _inputs(self, rows: Sequence[list[int]]) -> dict[str, Tensor]:
        ids = _padded(rows, self._tokenizer.pad_token_id or 0)
        mask = _padded([[1] * len(row) for row in rows], 0)
        device = self._model.device
        return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}

    def _reads_left_to_right(self) -> bool:
        """Whether a token's state ignores what follows it. No setting tells this of every model."""
        try:
            with torch.no_grad():
                states = self._states(self._inputs([[5, 6, 7], [5, 8, 9]]))[-1].float()
        except (ValueError, TypeError, AttributeError) as error:
            raise SliceError(
                f"a {type(self._model).__name__} gives no hidden states for a text alone "
                f"({first_line(error)}). Pass its text model, or train the rows in your own loop."
            ) from error
        first, _, last = (states[0] - states[1]).norm(dim=-1).tolist()
        return first <= 1e-4 * last


def _relative_error(values: Tensor, wanted: Tensor) -> Tensor:
    size = wanted.square().sum(-1)
    return (values - wanted).square().sum(-1) / torch.where(size > 0, size, 1)


def _means(states: Tensor, encodings: Sequence[Encoding]) -> Tensor:
    """The direction of each text's mean state."""
    mask = _padded([[1] * len(encoding) for encoding in encodings], 0).to(states.device)
    return F.normalize((mask[:, :, None] * states.float()).sum(1), dim=-1)


def _padded(rows: Sequence[list[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])
