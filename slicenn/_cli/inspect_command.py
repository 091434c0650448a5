"""`slicenn inspect`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from tabulate import tabulate
from tqdm import tqdm

from slicenn._core.folders import hub
from slicenn._core.folders.card import Contents, printable, read_contents
from slicenn._core.folders.description import Description
from slicenn._core.partition import REST

_MOST_NAMES = 10


@click.command()
@click.argument("source")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON, for programs.")
def inspect(source: str, as_json: bool) -> None:
    """Show what a saved file or folder holds.

    SOURCE is a file of regions or tokens, a saved folder, or a folder's Hub id. It prints the
    base, the tokens, the regions and their sizes, and loads no model.
    """
    if Path(source).is_file():
        contents = read_contents(Path(source), Description())
    elif source.endswith(".safetensors"):
        raise click.ClickException(printable(f"{source}: there is no such file."))
    else:
        saved = hub.open_saved(source, {})
        contents = read_contents(saved.regions, saved.description)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(contents), indent=2))
    else:
        click.echo("\n\n".join(filter(None, _tables(contents))))


def _tables(contents: Contents) -> Iterator[str]:
    base = contents.base
    facts = {
        "Base": base.name or "not recorded",
        "Revision": base.revision,
        "Class": base.class_name,
        "Dtype": base.dtype,
        "Quantization": (base.quantization or {}).get("quant_method"),
        "Tokens": _first_few(f"'{text}'" for text in contents.token_texts),
        "Adapters": _first_few(contents.adapters),
        "Config": _first_few(f"{k}={v}" for k, v in contents.config.items()),
        "Generation": _first_few(f"{k}={v}" for k, v in contents.generation_config.items()),
    }
    shown = [(name, printable(str(value))) for name, value in facts.items() if value]
    yield tabulate(shown, tablefmt="plain", disable_numparse=True)
    regions = [
        (
            "(outside the regions)" if name == REST else printable(name),
            *(f"{number:,}" for number in (count.weights, count.values, count.trainable)),
            ", ".join(count.dtypes),
        )
        for name, count in contents.regions.items()
    ]
    if regions:
        headers = ("Region", "Weights", "Values", "Trainable", "Stored as")
        yield tabulate(regions, headers, colalign=("left", *["right"] * 3), disable_numparse=True)
    files = [(printable(name), tqdm.format_sizeof(n, "B")) for name, n in contents.files.items()]
    yield tabulate(files, ("File", "Size"), colalign=("left", "right"), disable_numparse=True)


def _first_few(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
