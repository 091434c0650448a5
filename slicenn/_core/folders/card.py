"""The model card of a saved folder."""

from __future__ import annotations

import json
import string
from pathlib import Path

from slicenn._core.folders.contents import Contents, printable
from slicenn._core.folders.hub import is_hub_id
from slicenn._core.partition import REST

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
        first = ", ".join(map(_escaped, list(contents.tokens)[:_MOST_TOKENS]))
        more = ", ..." if len(contents.tokens) > _MOST_TOKENS else ""
        lines += ["", f"Tokens ({len(contents.tokens):,}): {first}{more}"]
    if contents.adapters:
        lines += ["", f"Adapters: {', '.join(map(_escaped, contents.adapters))}"]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Text that neither Markdown nor HTML reads as markup: each sign becomes its character code."""
    signs = set(string.punctuation) - set("-/,")
    return "".join(f"&#{ord(c)};" if c in signs else c for c in printable(text))
