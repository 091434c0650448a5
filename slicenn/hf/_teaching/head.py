"""Computing the new tokens' logits from cached hidden states, with no pass through the model.

The old rows' logits do not change, so a position needs only the head's input and their
log-sum-exp. A thousand positions then cost less than one passage does.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from slicenn.hf._teaching.token_region import TokenRegion

# "states", "slope", "offset" and "classes", each with a row for a position. It may be empty.
Positions = dict[str, Tensor]

_LIKELY_TOKENS = 16


class Head:
    """A region's rows in a language head. Logits are relative to all the old tokens together."""

    def __init__(self, region: TokenRegion, first_pieces: Sequence[int]) -> None:
        tables = [table for role in ("head", "bias") if (table := region.table(role))]
        self._leaves = [(region.leaves[table], table.token_axis or 0) for table in tables]
        device = self._leaves[0][0].device
        self.ids = torch.tensor(region.ids, device=device)
        rows = (region.vocabulary.row_reader(table)(np.array(first_pieces)) for table in tables)
        self._first_pieces = [torch.tensor(values).float().to(device) for values in rows]

    def new_logits(self, positions: Positions) -> Tensor:
        return _logits(positions, *(leaf.movedim(axis, 0).float() for leaf, axis in self._leaves))

    def first_piece_logits(self, positions: Positions) -> Tensor:
        return _logits(positions, *self._first_pieces)

    def classes(self, targets: Tensor) -> Tensor:
        """Zero for an old token, and for a new one its place in the region, counted from one."""
        is_new = targets[:, None] == self.ids
        return (is_new.long().argmax(1) + 1) * is_new.any(1)

    @contextlib.contextmanager
    def recording(self, model: nn.Module, last_only: bool = False) -> Iterator[list[Positions]]:
        """Collect the positions of each pass. A model that never calls its head gives none."""
        passes: list[Positions] = []
        calls: list[tuple[Tensor, Tensor]] = []

        def after_head(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            calls[:] = [(inputs[0].detach(), output.detach().clone())]

        def after_model(_: nn.Module, __: object, output: ModelOutput) -> None:
            if calls:
                tensors = (t.to(self.ids.device) for t in (*calls.pop(), output["logits"].detach()))
                passes.append(self._positions(*(t[:, -last_only:].flatten(0, 1) for t in tensors)))

        with (
            model.get_output_embeddings().register_forward_hook(after_head),  # type: ignore[operator]
            model.register_forward_hook(after_model),
        ):
            yield passes

    def _positions(self, states: Tensor, head_output: Tensor, logits: Tensor) -> Positions:
        # Some models scale or cap the head's output. A line through two likely tokens models that.
        logits = logits.index_fill(1, self.ids, -torch.inf)
        count = min(_LIKELY_TOKENS, logits.shape[1] - len(self.ids))
        top, places = (values[:, [0, -1]] for values in logits.topk(count))
        top, raw = top.float(), head_output.gather(1, places).float()
        slope = (top.diff() / raw.diff()).nan_to_num(1, 1, 1)
        log_sum = logits.float().sub_(top[:, :1]).exp_().sum(1, keepdim=True).log()
        offset = -slope * raw[:, :1] - log_sum
        classes = torch.zeros(len(states), dtype=torch.int64, device=states.device)
        return {"states": states.clone(), "slope": slope, "offset": offset, "classes": classes}


def joined(parts: Sequence[Positions], most_values: int | None = None) -> Positions:
    """The positions of all parts, or the last of them whose states have `most_values` values."""
    parts = [part for part in parts if part and len(part["states"])]
    if not parts:
        return {}
    start = -(most_values // parts[0]["states"].shape[1]) if most_values else 0
    return {name: torch.cat([part[name] for part in parts])[start:] for name in parts[0]}


def sample(positions: Positions, count: int, rng: random.Random) -> Positions:
    states = positions["states"]
    chosen = torch.tensor(rng.sample(range(len(states)), min(count, len(states))))
    return {name: values[chosen.to(states.device)] for name, values in positions.items()}


def _logits(positions: Positions, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    output = F.linear(positions["states"].float(), rows, bias)
    return positions["slope"] * output + positions["offset"]
