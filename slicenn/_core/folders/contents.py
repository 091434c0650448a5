"""What a saved file or folder holds, found without loading a model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

from slicenn._core.files import encoding
from slicenn._core.folders.description import Base, Description
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Json


@dataclass
class Count:
    """How much a file holds of one region, over all the weights that have it."""

    weights: int = 0
    values: int = 0
    trainable: int = 0  # how many of the values were trainable when they were saved
    dtypes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Contents:
    base: Base
    tokens: dict[str, int]  # each added or learned token, with its id
    regions: dict[str, Count]  # by name; `rest` stands for what is in no named region
    adapters: list[str]
    config: Json
    generation_config: Json
    files: dict[str, int]  # each file's size in bytes


def read_contents(regions: Path, description: Description) -> Contents:
    """Sum up a file of regions, and the description of the folder that it lies in."""
    found, counts = encoding.read(regions), dict[str, Count]()
    tensors = [(n, e.key(n), trains) for e in found.weights for n, trains in e.saved.items()]
    tensors += [(REST, key, False) for key in found.buffers]
    for name, key, trainable in tensors:
        dtype, shape = found.tensors[key]
        count = counts.setdefault(name, Count())
        count.weights += 1
        count.values += math.prod(shape)
        count.trainable += math.prod(shape) if trainable else 0
        count.dtypes = sorted({*count.dtypes, dtype})
    names = dict.fromkeys([regions.name, *description.files])
    return Contents(
        description.base,
        {token.content: token.id for token in found.tokens or ()},
        dict(sorted(counts.items(), key=lambda item: item[0] == REST)),
        list(description.adapters),
        description.config,
        description.generation_config,
        {name: (regions.parent / name).stat().st_size for name in names},
    )


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that it stays one plain line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
