"""What trimming for a command's files would keep, and what it would do to text that they lack."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from slicenn._cli.held_out import HeldOut
from slicenn._cli.text_files import TextFiles
from slicenn._core.folders.card import printable
from slicenn._core.tokenizer.texts import encode_each
from slicenn.hf._vocabulary.trim import TrimPlan

_HEADERS = ("", "Tokens", "MB", "Held-out lines\nthat split otherwise", "Likeliest tokens to go")
_EXAMPLES = 4


class Forecast:
    """The tokens of all the files, ranked once with the held-out lines and once without them.

    A trimmed model keeps the tokens of every line, so only the second says how new text will fare.
    `keep` are those of the reader's files whose tokens must stay.
    """

    def __init__(self, plan: TrimPlan, reader: TextFiles, keep: Sequence[Path]) -> None:
        self._plan = plan
        self._selector = self._blind_selector = selector = plan.selector
        self.held_out = HeldOut(reader.texts_in(p for p in reader.paths if p not in keep))
        self.held_out_keep = HeldOut(reader.texts_in(keep))
        if self.held_out_keep.lines:
            others = (text for text in reader.running_text(keep) if text not in self.held_out_keep)
            self._blind_selector = TrimPlan(plan.model, plan.tokenizer, others).selector
        counts = selector.count(reader.running_text())
        held = selector.count(t for t in reader if t in self.held_out or t in self.held_out_keep)
        self._ranking = selector.rank(counts)
        self._blind_ranking = selector.rank(counts._replace(tokens=counts.tokens - held.tokens))

    def select(self, min_count: int, size: int | None) -> tuple[set[int], set[int]]:
        """The ids that stay, and those that would if the files lacked the held-out lines."""
        return (
            self._selector.select(self._ranking, min_count, size),
            self._blind_selector.select(self._blind_ranking, min_count, size),
        )

    def table(self, min_count: int, size: int | None, dtype: str) -> str:
        """A row for the default, for several sizes down to the least, and for the options given."""
        model, tokenizer, tables = (
            self._plan.model,
            self._plan.tokenizer,
            self._plan.vocabulary.tables,
        )
        model = model if dtype == "auto" else model.to(getattr(torch, dtype))
        all_bytes, count = sum(p.nbytes for p in model.parameters()), len(tokenizer)
        row_bytes = sum(t.weight.first_leaf.nbytes / t.row_count for t in tables)
        lines = encode_each(tokenizer, self.held_out.lines)
        order = self._ranking.native + self._ranking.foreign
        by_script = len(self._selector.select(self._ranking, 0, None))
        least = len(self._selector.required)
        sizes = {least, *(max(least, int(float(f"{by_script / n:.2g}"))) for n in (2, 4, 8))}
        rows = []
        for limits in {(0, None), (1, None), (min_count, size), *((0, n) for n in sizes)}:
            kept, kept_if_unseen = self.select(*limits)
            # A line splits as before exactly if all its tokens stay.
            changed = sum(not kept_if_unseen.issuperset(ids) for ids in lines)
            removed = itertools.islice((i for i in order if i not in kept), _EXAMPLES)
            given = zip(("--min-count", "--size"), limits, strict=True)
            rows.append(
                (
                    " ".join(f"{option} {n}" for option, n in given if n) or "by default",
                    len(kept),
                    (all_bytes - (count - len(kept)) * row_bytes) / 1e6,
                    changed / len(lines) if lines else None,
                    " ".join(printable(tokenizer.decode([i]).strip(" ")) for i in removed),
                )
            )
        rows.sort(key=lambda row: (-row[1], row[0]))
        rows.insert(0, ("untrimmed", count, all_bytes / 1e6, None, ""))
        formats = ("", "", ",.0f" if all_bytes > 5e7 else ".3g", ".1%")
        return tabulate(rows, _HEADERS, floatfmt=formats, intfmt=",", missingval="")
