"""A model's results on held-out lines before and after a change, and what they mean in words."""

from __future__ import annotations

import itertools
import math
import operator
import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate
from torch import nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.progress import progress
from slicenn._core.tokenizer.texts import encode_each
from slicenn.hf._evaluation import scores, tasks
from slicenn.hf._model.running import inference

TEXT, KNOWN = "your text", "what it knew"

# A language model is slow, so it gets this many bytes of each set of lines, and fewer prompts.
_SCORED_BYTES, _PROMPTS, _CONTINUATION = 6_000, 20, 12
_SAMPLES, _SAMPLE_LENGTH = 24, 32
_SAMPLE_SEED = 2**40  # not one that trains, so that these texts are held out too
# If this many unknown tokens for each word are gone, the old model did not read the text.
_UNREADABLE = 0.1


class Measure(NamedTuple):
    name: str
    is_share: bool = False  # a share or a cosine, for which higher is better
    tolerance: float = math.inf  # how far a share may fall, or any other figure rise in proportion


TOKENS = Measure("Tokens per word", tolerance=0.02)
UNKNOWN = Measure("Unknown tokens per word", tolerance=0.02)
BITS = Measure("Bits per byte", tolerance=0.01)
WRITTEN = Measure("Bytes per generated token")
UNCHANGED = Measure("Greedy continuations unchanged", True, 0.2)
COSINE = Measure("Cosine with the old embedding", True, 0.02)
WORST_COSINE = Measure("Cosine, worst hundredth", True, 0.1)
RETRIEVAL = Measure("Finds its translation", True, 0.02)
AGREEMENT = Measure("Answers unchanged", True, 0.05)
Results = dict[Measure, Any]  # a number, or the outputs for `_agreement` to compare


class Figure(NamedTuple):
    lines: str  # TEXT or KNOWN
    measure: Measure
    before: float
    after: float
    is_judged: bool  # False if a change was the goal, so that it cannot be for the worse

    @property
    def is_worse(self) -> bool:
        if self.measure.is_share:
            is_within = self.after >= self.before - self.measure.tolerance - 1e-9
        else:
            is_within = self.after <= max(self.before, 0.01) * (1 + self.measure.tolerance)
        return self.is_judged and not is_within  # NaN is not within


class Report(NamedTuple):
    figures: list[Figure]
    line_counts: dict[str, int]
    caveats: list[str]  # why the figures do not show that all is well

    def render(self, advice_for_text: str, advice_for_known: str) -> str:
        """The table, and its verdict. Each piece of advice is given if those lines fared worse."""
        sentences = list(self.caveats)
        for lines, advice in ((TEXT, advice_for_text), (KNOWN, advice_for_known)):
            worse = [
                f"{f.measure.name.lower()} {f.before:.3f} to {f.after:.3f}"
                for f in self.figures
                if f.lines == lines and f.is_worse
            ]
            if worse:
                sentences.append(f"It got worse on {lines} ({'; '.join(worse)}). {advice}")
        rows = []
        for lines, measure, before, after, _ in self.figures:
            change = "" if measure.is_share or not before else f"{after / before - 1:+.1%}"
            label = f"{self.line_counts[lines]} of {lines}"
            rows.append((label, measure.name, before, after, change))
        headers = ("Held-out lines", "", "Before", "After", "Change")
        alignment = ("left", "left", "right", "right", "right")
        table = [tabulate(rows, headers, floatfmt=".3f", colalign=alignment)] if rows else []
        sentences = sentences or ["Nothing got clearly worse on these lines."]
        verdict = [textwrap.fill(sentence, 100, break_on_hyphens=False) for sentence in sentences]
        return "\n".join(table + verdict)


class Baseline:
    """A model's results on some lines, taken before it changes. It keeps no reference to the model.

    Args:
        texts: Held-out lines of the text that the change is for.
        known: Lines that the model should stay good at. By default they are the translations, or
            a decoder writes its own.
        translations: One for each of `texts`, in a language that a sentence encoder knows.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        texts: Sequence[str],
        known: Sequence[str] = (),
        translations: Sequence[str] = (),
    ) -> None:
        with inference(model):
            transformer, self._task = tasks.transformer_in(model), tasks.task_of(model, tokenizer)
            lines = {TEXT: list(texts), KNOWN: list(known or translations)}
            if self._task == "write":
                limit = tasks.max_length(transformer, tokenizer)
                if not lines[KNOWN] and scores.continues_text(transformer):
                    length = min(_SAMPLE_LENGTH, limit // 2)
                    lines[KNOWN] = scores.sample_texts(
                        transformer, tokenizer, _SAMPLES, length, _SAMPLE_SEED
                    )
                lines = {name: _within_budget(some, limit) for name, some in lines.items()}
            self._lines = {name: some for name, some in lines.items() if "".join(some).strip()}
            self._translations = list(translations) if self._task == "embed" else []
            if self._translations:  # the index is the old model's, as stored embeddings are
                self._index = tasks.embed(model, tokenizer, self._translations)
        self._before = self._run_all(model, tokenizer)

    def compare(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> Report:
        """Do the same job with the changed model."""
        figures, caveats = [], []
        if TEXT not in self._lines:
            caveats.append("Your text was not measured: it has too few lines to hold some out.")
        if self._task is None:
            caveats.append(
                "Only the tokenizer was measured: the model needs more than text, such as images "
                "or sound. Try it on your own data."
            )
        for name, after in self._run_all(model, tokenizer).items():
            before = self._before[name]
            was_unreadable = before[UNKNOWN] - after[UNKNOWN] > _UNREADABLE
            has_goal = RETRIEVAL in before
            if was_unreadable and name == TEXT and not has_goal and self._task is not None:
                caveats.append(
                    "The old model read much of your text as unknown tokens, so comparing with it "
                    "does not show that the new one understands it. Train it on that language: a "
                    "sentence encoder with translations, and any other model by fine-tuning."
                )
            for measure, old in before.items():
                new = after[measure]
                if not isinstance(old, float):
                    old, new = 1, _agreement(measure, old, new)
                if old or new or measure.is_share:
                    is_judged = measure is RETRIEVAL or not (has_goal or was_unreadable)
                    figures.append(Figure(name, measure, old, new, is_judged))
        return Report(figures, {name: len(some) for name, some in self._lines.items()}, caveats)

    def _run_all(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> dict[str, Results]:
        with inference(model):
            names = progress(self._lines, "Measuring", unit="set")
            return {name: self._run(model, tokenizer, name) for name in names}

    def _run(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, name: str) -> Results:
        lines = self._lines[name]
        ids = list(itertools.chain(*encode_each(tokenizer, lines)))
        words = sum(len(line.split()) for line in lines)
        # GPT-2's unknown token is its end token, which a text may hold.
        is_distinct = tokenizer.unk_token_id != tokenizer.eos_token_id
        unknown = ids.count(tokenizer.unk_token_id) if is_distinct else 0
        results: Results = {TOKENS: len(ids) / words, UNKNOWN: unknown / words}
        if self._task == "write":
            transformer, prompts = tasks.transformer_in(model), lines[:_PROMPTS]
            if scores.continues_text(transformer):
                prompts = list(map(tasks.first_half, prompts))
            written = scores.greedy_continuations(transformer, tokenizer, prompts, _CONTINUATION)
            results[BITS] = scores.bits_per_byte(transformer, tokenizer, lines)
            if name == TEXT:
                results[WRITTEN] = _bytes_per_token(tokenizer, written)
            else:  # the last token may end within a character
                results[UNCHANGED] = [tokenizer.decode(ids).rstrip("\ufffd") for ids in written]
        elif self._task == "embed":
            results[COSINE] = results[WORST_COSINE] = tasks.embed(model, tokenizer, lines)
            if name == TEXT and self._translations:
                nearest = (results[COSINE] @ self._index.T).argmax(1).tolist()
                retrieved = (self._translations[index] for index in nearest)
                results[RETRIEVAL] = fmean(map(operator.eq, retrieved, self._translations))
        elif self._task is not None:
            results[AGREEMENT] = tasks.labels(model, tokenizer, self._task, lines)
        return results


def _agreement(measure: Measure, old: Any, new: Any) -> float:
    """How far the new embeddings, continuations or answers agree with the old ones, up to 1."""
    if measure in (COSINE, WORST_COSINE):
        cosines = sorted((old * new).sum(1).tolist())
        return fmean(cosines if measure is COSINE else cosines[: math.ceil(len(cosines) / 100)])
    if measure is UNCHANGED:  # as many tokens may spell more text than they did, or less
        return fmean(a.startswith(b) or b.startswith(a) for a, b in zip(old, new, strict=True))
    return fmean(map(operator.eq, old, new))


def _within_budget(lines: Sequence[str], max_tokens: int) -> list[str]:
    """The first lines, cut so that they fit the model even if each byte becomes a token."""
    room = max(max_tokens - _CONTINUATION, max_tokens // 2)
    cut = [line.encode()[:room].decode(errors="ignore") for line in lines]
    starts = itertools.accumulate((len(line.encode()) for line in cut), initial=0)
    return [line for line, start in zip(cut, starts, strict=False) if start < _SCORED_BYTES]


def _bytes_per_token(tokenizer: PreTrainedTokenizerBase, written: Sequence[list[int]]) -> float:
    special = set(tokenizer.all_special_ids)
    rows = [[token for token in row if token not in special] for row in written]
    return sum(len(tokenizer.decode(row).encode()) for row in rows) / max(sum(map(len, rows)), 1)
