"""Training the head's new rows on cached hidden states, with no pass through the model.

The old rows' logits do not change, so a position needs only the head's input and their
log-sum-exp. Thousands of positions then cost less than one passage does.
"""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn.hf._teaching.region import TokenRegion

IGNORED = -100  # a target that `cross_entropy` skips
_POSITIONS_PER_STEP = 1024
_LIKELY_TOKENS = 16


class HeadCache:
    def __init__(self, region: TokenRegion) -> None:
        self._head, self._ids = (
            region.vocabulary.base.get_output_embeddings(),
            torch.tensor(region.ids),
        )
        self._region = region
        self._parts: list[tuple[Tensor, ...]] = []

    @property
    def has_states(self) -> bool:
        return bool(self._parts)

    def record(self, predict: Callable[[], tuple[Tensor, Tensor]]) -> None:
        """Cache the positions of a forward pass. `predict` returns its logits and their targets."""
        calls: list[tuple[Tensor, Tensor]] = []
        with self._head.register_forward_hook(lambda _, x, y: calls.append((x[0], y.clone()))):
            logits, targets = predict()
        if not calls:  # the model reads its head's weight, and does not call it
            return
        device = self._region.leaf("head").device
        has_target, ids = (targets != IGNORED).to(device), self._ids.to(device)
        states, raw, logits, targets = (
            values.to(device)[has_target] for values in (*calls[-1], logits, targets)
        )
        # Some models scale or cap the head's output. A line through two likely tokens models it.
        logits = logits.float().index_fill_(1, ids, -torch.inf)
        top, places = (x[:, [0, -1]] for x in logits.topk(min(_LIKELY_TOKENS, logits.shape[1])))
        raw = raw.gather(1, places).float()
        slope = (top.diff() / raw.diff()).nan_to_num(1, 1, 1)
        offset = top[:, :1] - slope * raw[:, :1] - logits.logsumexp(1, keepdim=True)
        is_target = targets[:, None] == ids
        classes = (is_target.long().argmax(1) + 1) * is_target.any(1)  # 0 is any old token
        self._parts.append((states, slope, offset, classes))

    def loss(self, seed: str) -> Tensor:
        """The mean cross-entropy on some cached positions, less what the new rows cannot change."""
        if len(self._parts) > 1:
            self._parts = [tuple(map(torch.cat, zip(*self._parts, strict=True)))]
        count = len(self._parts[0][0])
        chosen = random.Random(seed).sample(range(count), min(count, _POSITIONS_PER_STEP))
        states, slope, offset, classes = (values[chosen] for values in self._parts[0])
        rows, bias = self._region.leaf("head"), self._region.leaf("bias")
        bias = None if bias is None else bias.float()
        logits = slope * F.linear(states.float(), rows.float(), bias) + offset
        return F.cross_entropy(F.pad(logits, (1, 0)), classes)
