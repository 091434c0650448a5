"""A summary of a saved folder, made without loading a model, and the model card that shows it."""

from __future__ import annotations

import json
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slicenn._core.files import encoding
from slicenn._core.files.manifest import Token
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.hub import is_hub_id
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.decoding import is_byte_level, readable

FILE = "README.md"
_MARK = "<!-- slicenn rewrites this card on each save. Remove this line to keep your own text. -->"
_MOST_TOKENS = 30


def is_replaceable(file: Path) -> bool:
    """Whether a save may write its card there: no card exists, or slicenn's own does."""
    return not file.is_file() or _MARK.encode() in file.read_bytes()


def render(contents: Contents) -> str:
    """A card in Markdown, with the metadata by which the Hub links a model to its base."""
    base = contents.base
    lines = ["---", "library_name: slicenn", "tags:", "- slicenn"]
    if is_hub_id(base.name):
        lines += [f"base_model: {json.dumps(base.name)}", "base_model_relation: adapter"]
    # A path says nothing to a reader elsewhere, so only its last part is shown.
    shown = base.name if is_hub_id(base.name) else Path(base.name or "its base model").name
    lines += [
        "---",
        _MARK,
        "",
        f"# Regions trained on {_escaped(str(shown))}",
        "",
        "This folder holds what differs from the base model, which loading fetches by name:",
        "",
        "```python",
        "from slicenn import hf",
        "",
        "model, tokenizer = hf.load(folder_or_hub_id)",
        "```",
        "",
        "`slicenn export SOURCE FOLDER` turns it into a stock model that needs no slicenn.",
    ]
    if contents.regions:
        lines += ["", "| Region | Weights | Values |", "|---|--:|--:|"]
        for name, count in contents.regions.items():
            label = "(outside the regions)" if name == REST else _escaped(name)
            lines.append(f"| {label} | {count.weights:,} | {count.values:,} |")
    if contents.tokens:
        first = ", ".join(map(_escaped, contents.token_texts[:_MOST_TOKENS]))
        more = ", ..." if len(contents.tokens) > _MOST_TOKENS else ""
        lines += ["", f"Tokens ({len(contents.tokens):,}): {first}{more}"]
    if contents.adapters:
        lines += ["", f"Adapters: {', '.join(map(_escaped, contents.adapters))}"]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Text that neither Markdown nor HTML reads as markup: each sign becomes its character code."""
    signs = set(string.punctuation) - set("-/,")
    return "".join(f"&#{ord(c)};" if c in signs else c for c in printable(text))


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
    token_texts: list[str]  # what each of them stands for
    regions: dict[str, Count]  # by name; `rest` stands for what is in no named region
    adapters: list[str]
    config: Json
    generation_config: Json
    files: dict[str, int]  # each file's size in bytes


def read_contents(regions: Path, description: Description) -> Contents:
    """Sum up a file of regions, and the description of the folder that it lies in."""
    manifest, counts = encoding.read(regions), dict[str, Count]()
    tensors = [(n, e.key(n), trains) for e in manifest.weights for n, trains in e.saved.items()]
    tensors += [(REST, key, False) for key in manifest.buffers]
    for name, key, trainable in tensors:
        dtype, shape = manifest.tensors[key]
        count = counts.setdefault(name, Count())
        count.weights += 1
        count.values += math.prod(shape)
        count.trainable += math.prod(shape) if trainable else 0
        count.dtypes = sorted({*count.dtypes, dtype})
    names = dict.fromkeys([regions.name, *description.files])
    return Contents(
        description.base,
        {token.content: token.id for token in manifest.tokens or ()},
        _texts_of(manifest.tokens or ()),
        dict(sorted(counts.items(), key=lambda item: item[0] == REST)),
        list(description.adapters),
        description.config,
        description.generation_config,
        {name: (regions.parent / name).stat().st_size for name in names},
    )


def _texts_of(tokens: Sequence[Token]) -> list[str]:
    """An added token is its own text, and a learned one is spelled as in the vocabulary."""
    byte_level = is_byte_level({t.content: t.parts for t in tokens if t.parts is not None})
    return [t.content if t.parts is None else readable(t.content, byte_level) for t in tokens]


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that it stays one plain line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
