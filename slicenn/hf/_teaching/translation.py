"""The loss that teaches a sentence encoder to embed a text where it embeds its translation.

This is multilingual knowledge distillation (arXiv 2004.09813), with the model as its own teacher.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import random
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import has_file

from slicenn._core.errors import SliceError
from slicenn._core.folders.hub import first_line
from slicenn._core.progress import progress
from slicenn._core.tokenizer._compat import load_in_place
from slicenn._core.tokenizer.aliases import Backend
from slicenn._core.tokenizer.texts import composed, each_text
from slicenn.hf._evaluation.scores import batches
from slicenn.hf._evaluation.tasks import transformer_in
from slicenn.hf._folders.sentence_modules import class_name, replace_transformer
from slicenn.hf._model.running import input_device
from slicenn.hf._model.settings import sentence_model, source_of
from slicenn.hf._teaching.loop import Objective
from slicenn.hf._teaching.passages import Passage, select
from slicenn.hf._teaching.token_region import TokenRegion
from slicenn.hf._teaching.word_alignment import translation_table

_STEP_TOKENS = 512
_PASSES, _FEWEST_STEPS = 2, 100
_RATE = 0.2
_CONTRAST = 0.1  # the weight of picking out the translation, beside that of the cosine
_SHARPNESS = 20.0  # turns cosines into logits
_USUAL_DISTANCE = 0.8  # one less the cosine of unrelated texts
_MEANINGS = 32  # translations of a token, from whose rows it starts
_TRIAL_STEPS = 4  # whose loss decides how the rows start
_NEGATIVES = 8192  # translations that it is picked from


def sentence_encoder(model: nn.Module) -> Any:
    """The `SentenceTransformer` that `model` is, or its checkpoint's with `model` inside."""
    encoder, transformer = sentence_model(model), transformer_in(model)
    if encoder is not None and class_name(encoder) == "SentenceTransformer":
        return encoder
    source = source_of(transformer)
    try:
        if encoder or not has_file(source.name or "", "modules.json", source.revision):
            raise LookupError("its checkpoint has no modules.json that says how it pools")
        from sentence_transformers import SentenceTransformer

        options = {"dtype": transformer.dtype}
        encoder = SentenceTransformer(
            source.name, revision=source.revision, device="cpu", model_kwargs=options
        )
    except Exception as error:  # the Hub's errors and the library's share no other class
        raise SliceError(
            f"translations are for sentence encoders, and this {type(encoder or model).__name__} "
            f"is not known to be one ({first_line(error)}). Pass a SentenceTransformer, or leave "
            "translations out."
        ) from error
    encoder.eval().requires_grad_(False)
    replace_transformer(encoder, transformer.base_model, input_device(transformer))
    return encoder


class Translation(Objective):
    """The objective for texts with translations."""

    optimizer = torch.optim.Adam

    def __init__(
        self,
        encoder: Any,
        region: TokenRegion,
        texts: Iterable[str],
        translations: Iterable[str],
        keep: Iterable[str] | None,
        seed: int,
    ) -> None:
        self._encoder, self.region, self.seed = encoder, region, seed
        self._device = input_device(transformer_in(encoder))
        default = encoder.prompts.get(encoder.default_prompt_name, "")
        self._prompts = sorted({default, *encoder.prompts.values()})
        self.passages, _, self._counts = select(region.new, _pairs(texts, translations), region.ids)
        region.report_absent(self._counts)
        # Known text changes only where it has a new token. There it is its own translation.
        known = itertools.chain(
            (passage.translation for passage in self.passages),
            () if keep is None else each_text(keep, "keep"),
        )
        self.kept = select(region.new, ((text, text) for text in known), region.ids).with_new
        self.passages += self.kept
        self.step_tokens, self.rate = _STEP_TOKENS, _RATE
        tokens = _PASSES * sum(passage.length for passage in self.passages)
        self.steps = max(tokens // _STEP_TOKENS, _FEWEST_STEPS)

    @torch.no_grad()
    def prepare(self, schedule: Sequence[Sequence[Passage]], batch_tokens: int) -> None:
        encoder, old = self._encoder, self.region.old
        texts = list(dict.fromkeys(p.translation for batch in schedule for p in batch))
        self._index = {text: index for index, text in enumerate(texts)}
        lengths = map(len, old.encode_batch_fast(texts, add_special_tokens=False))
        parts = self._parts(map(Passage, texts, lengths, texts), batch_tokens)
        embeddings: dict[str, Tensor] = {}
        with tokenizing_with(encoder, old):
            for part in progress(parts, "Embedding translations"):
                embeddings.update(zip((p.text for p in part), self._embed(part), strict=True))
        self._targets = torch.stack([embeddings[text] for text in texts])
        # Some encoders put all texts close together. Their distances are stretched.
        distance = 1 - float(self._targets.mean(0).square().sum())
        self._stretch = max(_USUAL_DISTANCE / distance, 1) if distance > 1e-6 else 1

        # Rows that have trained before are better than a new start, and stay.
        leaf, trial = self.region.leaves[self.region.vocabulary.tables[0]], schedule[:_TRIAL_STEPS]
        starts, losses = [leaf.clone(), self._translated_rows(leaf)], []
        for start in starts:
            leaf.copy_(start)
            losses.append(sum(float(x) for b in trial for x in self.losses(b, 0, batch_tokens)))
        leaf.copy_(starts[losses[1] < losses[0]])

    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        for part in self._parts(batch, batch_tokens):
            embeddings = self._embed(part)
            indices = torch.tensor([self._index[p.translation] for p in part], device=self._device)
            own = (embeddings * self._targets[indices]).sum(1, keepdim=True)
            others = embeddings @ self._targets[:_NEGATIVES].T
            is_same = indices[:, None] == torch.arange(others.shape[1], device=self._device)
            cosines = self._stretch * torch.cat([own, others.masked_fill(is_same, -torch.inf)], 1)
            contrast = (_SHARPNESS * cosines).log_softmax(1)
            yield -(cosines[:, 0] + _CONTRAST * contrast[:, 0]).sum() / len(batch)

    def _translated_rows(self, rows: Tensor) -> Tensor:
        """Each row, moved towards its token's translations: the further, the more it occurs."""
        region, vocabulary = self.region, self.region.vocabulary
        sources, targets, probabilities = translation_table(
            (
                region.new.encode(passage.text, add_special_tokens=False).ids,
                region.old.encode(passage.translation, add_special_tokens=False).ids,
            )
            for passage in random.Random(self.seed).sample(self.passages, len(self.passages))
        )
        read, result = vocabulary.row_reader(vocabulary.tables[0]), rows.to("cpu", copy=True)
        ids = torch.tensor(region.ids)
        starts, stops = (torch.searchsorted(sources, ids, right=right) for right in (False, True))
        for row, number, start, stop in zip(result, region.ids, starts, stops, strict=True):
            weights, places = probabilities[start:stop].topk(min(_MEANINGS, int(stop - start)))
            if len(places):
                weights = F.normalize(weights.square(), 1, 0)  # squaring drops chance links
                mean = weights @ torch.tensor(read(targets[start + places].numpy())).float()
                row.lerp_(mean.to(row.dtype), 1 - 1 / (self._counts[number] + 1))
        return result

    def _parts(self, passages: Iterable[Passage], batch_tokens: int) -> list[list[Passage]]:
        """Groups that have one prompt each."""
        by_prompt = defaultdict(list)
        for passage in passages:
            by_prompt[self._prompt(passage)].append(passage)
        parts: list[list[Passage]] = []
        for prompt, same in by_prompt.items():
            around = len(self.region.new.encode(prompt))  # with the special tokens
            parts += batches(same, lambda p: around + p.length, batch_tokens)  # noqa: B023
        return parts

    def _prompt(self, passage: Passage) -> str:
        """One of the model's prompts, the same for a text and its translation."""
        return self._prompts[zlib.crc32(passage.translation.encode()) % len(self._prompts)]

    def _embed(self, part: Sequence[Passage]) -> Tensor:
        """Unit vectors as from `encode`, which records no gradient and moves the whole model."""
        texts, prompt = [passage.text for passage in part], self._prompt(part[0])
        features = {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in self._encoder.preprocess(texts, prompt=prompt or None).items()
        }
        embeddings = self._encoder(features)["sentence_embedding"][:, : self._encoder.truncate_dim]
        return F.normalize(embeddings.float()).to(self._device)


def _pairs(texts: Iterable[str], translations: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each text with its translation, unless one of them is blank."""
    both = itertools.zip_longest(each_text(texts), each_text(translations, "translations"))
    for count, (text, translation) in enumerate(both):
        if text is None or translation is None:
            raise SliceError(
                f"{'texts' if text is None else 'translations'} ended after {count:,}, and the "
                "other went on. Give one translation for each text."
            )
        if text.strip() and translation.strip():
            yield composed(text.strip()), composed(translation.strip())


@contextlib.contextmanager
def tokenizing_with(encoder: Any, backend: Backend) -> Iterator[None]:
    """A block in which the encoder splits text as `backend` does."""
    live = encoder.tokenizer.backend_tokenizer
    state = json.loads(live.to_str())
    try:
        load_in_place(live, json.loads(backend.to_str()))
        yield
    finally:
        load_in_place(live, state)
