"""`slicenn trim`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click
from tabulate import tabulate
from tqdm import tqdm

from slicenn._cli import opening, options
from slicenn._cli.text_files import TextFiles
from slicenn._core.folders.card import printable

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# The files' lines come without their ends, and many vocabularies join those to the last sign.
_LINE_ENDS = [sign + end for sign in ("", *'.,:;!?)"') for end in ("\n", "\n\n")]


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", metavar="TEXT...", nargs=-1, required=True, type=Path)
@options.out
@click.option(
    "--min-count",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Keep only tokens that the text uses N times. The default is 1.",
)
@options.column
@options.force
def trim(
    name: str, files: tuple[Path, ...], out: Path, min_count: int, column: str | None, force: bool
) -> None:
    """Cut a model's vocabulary down to what some text needs.

    MODEL is a model's folder or its Hub id. TEXT are UTF-8 files: plain text, JSON Lines or CSV.
    FOLDER gets a stock model. Any text still encodes, but the model has forgotten how to use the
    tokens that were cut.
    """
    options.check_output_folder(out, force, [name, *files])
    texts = TextFiles(files, column)
    options.quiet_libraries()
    model, tokenizer = opening.open_model(name)
    from slicenn.hf import trim_vocabulary
    from slicenn.hf._export import merged

    merged.check_folder(out, model)
    before = _sizes(model, tokenizer)
    trim_vocabulary(model, tokenizer, texts, keep=_LINE_ENDS, min_count=min_count)
    merged.export_merged(model, tokenizer, out, dtype="auto")
    rows = zip(("Tokens", "Parameters", "Size"), before, _sizes(model, tokenizer), strict=True)
    aligned = ("left", "right", "right")
    click.echo(tabulate(rows, ("", "Before", "After"), colalign=aligned, disable_numparse=True))
    click.echo(printable(f"Wrote a stock model to {out}"))


def _sizes(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str, str]:
    size = tqdm.format_sizeof(model.get_memory_footprint(return_buffers=False), "B")
    return f"{len(tokenizer):,}", f"{model.num_parameters():,}", size
