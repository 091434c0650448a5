"""Which tokens translate which, by IBM Model 1 (Brown et al., 1993)."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_EM_STEPS = 5
_MOST_LINKS = 10**7  # pairs of a token and a token of its text's translation


def translation_table(pairs: Iterable[tuple[list[int], list[int]]]) -> tuple[Tensor, ...]:
    """Source ids in ascending order, target ids, and how likely each such translation is.

    `pairs` are the ids of a text and of its translation. The source -1 stands for no word, and
    takes the targets that translate nothing.
    """
    links, link_count, target_count = [], 0, 0
    for text, translation in pairs:
        places = torch.arange(len(translation))
        sources, places = torch.cartesian_prod(torch.tensor([-1, *text]), places).T
        targets = torch.tensor(translation, dtype=torch.int64)[places]
        links.append(torch.stack([sources << 32 | targets, target_count + places]))
        link_count, target_count = link_count + len(places), target_count + len(translation)
        if link_count > _MOST_LINKS:
            break
    keys, occurrence = torch.cat(links, 1)
    keys, key_of_link = keys.unique(return_inverse=True)
    sources, probabilities = keys >> 32, torch.ones(len(keys))
    for _ in range(_EM_STEPS):
        shares = _normalized(probabilities[key_of_link], occurrence)
        probabilities = _normalized(torch.bincount(key_of_link, shares), sources + 1)
    return sources, keys & (2**32 - 1), probabilities


def _normalized(weights: Tensor, groups: Tensor) -> Tensor:
    """The weights, scaled so that those of each group sum to one."""
    return weights / torch.bincount(groups, weights)[groups]
