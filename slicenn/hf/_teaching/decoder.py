"""Teaching a decoder new tokens, so that they take probability only where they belong.

An early layer teaches reading, and the next token teaches both reading and writing. The head's rows
also train on cached states: those of earlier steps, and those of text that the model wrote itself.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from tokenizers import Encoding
from torch import Tensor

from slicenn._core.progress import progress
from slicenn.hf._evaluation.scores import opening, padded
from slicenn.hf._evaluation.tasks import max_length
from slicenn.hf._model.running import input_device
from slicenn.hf._teaching import passages
from slicenn.hf._teaching.distillation import IGNORED, Distillation, ids_in
from slicenn.hf._teaching.head import Head, Positions, joined, sample
from slicenn.hf._teaching.hidden_states import early_depth, hidden_states, no_cache
from slicenn.hf._teaching.passages import Passage

_RATE, _HIGHEST_RATE = 2.8, 0.15  # the first is over the square root of the steps
_READING, _REPLAY, _KEPT = 10.0, 1.0, 4.0  # weights, beside that of the next token
_REPLAYED, _KEPT_AT_A_STEP = 1536, 768  # positions
_CACHED_VALUES = 2**25
_FROM_PIECES = 0.6  # the share of a replayed target that the model's old prediction gives
_JITTER = 0.3
_PASSAGE_TOKENS = 40
_OWN_TEXTS, _OWN_LENGTH = 64, 56  # for each kind of opening


class DecoderDistillation(Distillation):
    """The objective for a decoder with a language head."""

    def schedule(self, steps: int) -> list[list[Passage]]:
        """Whole passes are costly, so they get the passages that are richest in new tokens."""
        region, seed = self.region, self.seed
        self.rate = min(_RATE / math.sqrt(max(steps, self.steps)), _HIGHEST_RATE)
        # Early on, three steps in four only read, and stop at an early layer.
        self._is_whole = [step % 4 == 0 or step >= steps / 2 for step in range(steps)]
        budget = sum(self._is_whole) * self.step_tokens
        chosen = passages.richest(region.new, self.passages, region.ids, budget)
        chosen_counts = Counter(itertools.chain(*ids_in(self._new(chosen))))
        self._oversampling = self._log_odds(chosen_counts) - self._log_odds(self.counts)
        chosen = passages.joined(chosen, _PASSAGE_TOKENS, seed)
        sources = [passages.shuffled(chosen, self.step_tokens, seed + i) for i in (0, 1)]
        return [next(sources[is_whole]) for is_whole in self._is_whole]

    @torch.no_grad()
    def prepare(self, schedule: Sequence[Sequence[Passage]], batch_tokens: int) -> None:
        self._depth, pieces = early_depth(self.model), self.region.old_pieces()
        self._head = Head(self.region, [ids[0] if ids else 0 for ids in pieces])
        self._oversampling = self._oversampling.to(self._head.ids.device)
        self._shares = self._shares_of_first_pieces(pieces).to(self._head.ids.device)
        count, rng = min(math.ceil(len(schedule) / 4), _OWN_TEXTS), random.Random(self.seed)
        # A few passages without new tokens are only the rare end of the text that has them.
        is_other_text = len(self.others) > len(self.passages)
        others, given = (
            [self._predict(new)[2] for new, _ in self.parts(chosen, batch_tokens)]
            for some in (self.others if is_other_text else [], self.given)
            for chosen in [rng.sample(some, min(4 * count, len(some)))]
        )
        others += self._own_positions(count, {tuple(ids[:2]) for ids in pieces}, batch_tokens)
        # What the user gave weighs as much as the rest, however short it is.
        self._kept_caches = list(filter(None, map(joined, (others, given))))

    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        tokens = sum(passage.length for passage in batch)
        self.state = {name: values.to(self._head.ids.device) for name, values in self.state.items()}
        cached = [self.state]
        for new, old in self.parts(batch, batch_tokens):
            with torch.no_grad():
                old_states = hidden_states(self.model, ids_in(old), self._depth)
            if self._is_whole[step]:
                writing, states, positions = self._predict(new)
                cached.append(positions)
            else:
                writing, states = None, hidden_states(self.model, ids_in(new), self._depth)
            # The layers below still hold a token's last piece, which its row need not resemble.
            layer = len(old_states) - 1
            loss = _READING * self.reading_loss(new, old, [states[layer]], [old_states[layer]])
            yield (loss if writing is None else loss.to(writing.device) + writing) / tokens
        if len(cached) > 1:
            self.state = joined(cached, _CACHED_VALUES)
        rng = random.Random(f"{self.seed} {step}")
        if self.state:
            yield _REPLAY * self._replay_loss(sample(self.state, _REPLAYED, rng))
        for cache in self._kept_caches:
            yield _KEPT * self._kept_loss(sample(cache, _KEPT_AT_A_STEP, rng), rng)

    def _predict(self, encodings: Sequence[Encoding]) -> tuple[Tensor, Sequence[Tensor], Positions]:
        """The summed loss on the next tokens, each layer's states, and the head's positions."""
        model, head = self.model, self._head
        ids, mask = padded(ids_in(encodings), input_device(model))
        with head.recording(model) as recorded:
            output = model(
                input_ids=ids, attention_mask=mask, output_hidden_states=True, **no_cache(model)
            )
        logits = output.logits.flatten(0, 1).to(head.ids.device)
        targets = F.pad(ids.masked_fill(mask == 0, IGNORED)[:, 1:], (0, 1), value=IGNORED)
        targets = targets.flatten().to(logits.device)
        positions = joined(recorded)
        if positions:
            positions["classes"] = head.classes(targets)
            positions = {name: values[targets != IGNORED] for name, values in positions.items()}
        shift = torch.zeros(logits.shape[1], device=logits.device)
        shift[head.ids] = self._oversampling
        loss = F.cross_entropy(logits + shift, targets, reduction="sum")
        return loss, output.hidden_states[1:], positions

    def _replay_loss(self, positions: Positions) -> Tensor:
        """The next token is mixed with a target that does not depend on the text's style.

        In that, a token has its share of the probability that the model gives its first piece.
        """
        actual = F.one_hot(positions["classes"], len(self._shares) + 1)[:, 1:].float()
        expected = self._head.first_piece_logits(positions).exp() * self._shares
        rest = (1 - expected.sum(1, keepdim=True)).clamp(min=0)
        expected = expected * self._oversampling.exp()
        expected = expected / (rest + expected.sum(1, keepdim=True))
        target = torch.lerp(actual, expected, _FROM_PIECES * (self._shares > 0).float())
        target = torch.cat([(1 - target.sum(1, keepdim=True)).clamp(min=0), target], 1)
        logits = self._head.new_logits(positions) + self._oversampling
        return F.cross_entropy(F.pad(logits, (1, 0)), target)

    def _kept_loss(self, positions: Positions, rng: random.Random) -> Tensor:
        """Each state moves to or from another, to stand for rare states that the cache lacks."""
        logits, classes = self._head.new_logits(positions), positions["classes"]
        moves = torch.tensor([[rng.gauss(0, _JITTER)] for _ in range(len(logits))])
        logits = logits + moves.to(logits.device) * (logits - logits.roll(1, 0))
        return F.cross_entropy(F.pad(logits, (1, 0)), classes)

    def _log_odds(self, counts: Counter[int]) -> Tensor:
        """Of each new token against all the old ones.

        What choosing the passages adds to these is added to the logits in training, so that the
        rows learn the text's true frequencies (logit adjustment, arXiv 2007.07314).
        """
        new = torch.tensor([counts[number] for number in self.region.ids])
        return ((new + 0.5) / (counts.total() - new.sum() + 0.5)).log()

    def _shares_of_first_pieces(self, pieces: Sequence[list[int]]) -> Tensor:
        """How often each new token stands where its first piece would have. Zero without pieces."""
        starts, tokens = self.counts.copy(), list(zip(self.region.ids, pieces, strict=True))
        for number, ids in tokens:
            starts.update(dict.fromkeys(ids[:1], self.counts[number]))
        return torch.tensor(
            [(self.counts[n] + 0.2) / (starts[ids[0]] + 1) if ids else 0.0 for n, ids in tokens]
        )

    def _new(self, some: Sequence[Passage]) -> list[Encoding]:
        texts = [passage.text for passage in some]
        return self.region.new.encode_batch_fast(texts, add_special_tokens=False)

    def _own_positions(
        self, count: int, spellings: set[tuple[int, ...]], batch_tokens: int
    ) -> Iterator[Positions]:
        """Have the model write in its old tokens, but skip where it starts to spell a new one."""
        if not self.model.can_generate():
            return
        room = max_length(self.model, self.region.tokenizer) // 2
        # A cached token takes far less memory than one that trains, but each text has many.
        size = max(batch_tokens // 4, 1)
        groups = [
            [(prompt[-room:], f"{self.seed} {kind} {start + i}") for i, prompt in enumerate(some)]
            for kind, prompts in enumerate(self._openings(count))
            for start in range(0, count, size)
            for some in [prompts[start : start + size]]
        ]
        for group in progress(groups, "Sampling the model's own text"):
            with self._head.recording(self.model, last_only=True) as recorded:
                texts = self._write(group, min(_OWN_LENGTH, room))
            places = [
                position * len(texts) + row
                for row, ids in enumerate(texts)
                for position, pair in enumerate(itertools.pairwise(ids))
                if pair not in spellings
            ]
            yield {name: values[places] for name, values in joined(recorded).items()}

    def _openings(self, count: int) -> Iterator[list[list[int]]]:
        """Prompts of three kinds: a new line, a random token, and the start of a user's turn."""
        tokenizer, rng = self.region.tokenizer, random.Random(self.seed)
        start, old_ids = opening(tokenizer), sorted({*range(len(tokenizer))} - {*self.region.ids})
        yield [start] * count
        yield [[*start, rng.choice(old_ids)] for _ in range(count)]
        chat = None
        with contextlib.suppress(Exception):  # there is no template, or it raises what it likes
            chat = tokenizer.apply_chat_template(
                [{"role": "user", "content": "\0"}], tokenize=False
            )
        if chat and (prefix := chat.partition("\0")[0]):
            yield [self.region.old.encode(prefix, add_special_tokens=False).ids] * count

    def _write(self, prompts: Sequence[tuple[list[int], str]], length: int) -> list[list[int]]:
        """Sample after each prompt, from a generator that the string beside it seeds."""
        seeds = (random.Random(seed).getrandbits(63) for _, seed in prompts)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def add_gumbel_noise(_: Tensor, scores: Tensor) -> Tensor:
            """The highest score is then a sample."""
            draws = torch.stack([torch.rand(scores.shape[1], generator=g) for g in generators])
            noise = draws.log_().neg_().log_()
            noise[:, self.region.ids] = noise[:, len(self.region.tokenizer) :] = torch.inf
            return scores - noise.to(scores.device)

        ids, mask = padded([prompt for prompt, _ in prompts], input_device(self.model))
        written = self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=length,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            eos_token_id=self.region.ids[0],  # it is never written, so a chat goes on to the answer
            pad_token_id=self.region.ids[0],
            return_dict_in_generate=False,
            logits_processor=[add_gumbel_noise],
        )
        return written[:, ids.shape[1] :].tolist()
