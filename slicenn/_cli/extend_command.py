"""`slicenn extend`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from tabulate import tabulate

from slicenn._cli import options
from slicenn._cli.held_out import HeldOut
from slicenn._cli.text_files import TextFiles
from slicenn._core.folders.card import printable
from slicenn._core.tokenizer.round_trip import encode_each

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Scores = dict[tuple[str, str], float]  # by the held-out lines' name, and the measure's


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", metavar="TEXT...", nargs=-1, required=True, type=Path)
@click.option(
    "--tokens", required=True, type=click.IntRange(1), metavar="N", help="How many tokens to add."
)
@options.out
@click.option(
    "--keep",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Text that the model should stay good at. May be repeated.",
)
@click.option(
    "--steps",
    type=click.IntRange(1),
    metavar="N",
    help="How long to train. The default suits the number of tokens.",
)
@click.option(
    "--no-gguf", is_flag=True, help="Also learn merges that llama.cpp's converter would refuse."
)
@options.column
@options.force
def extend(
    name: str,
    files: tuple[Path, ...],
    tokens: int,
    out: Path,
    keep: tuple[Path, ...],
    steps: int | None,
    no_gguf: bool,
    column: str | None,
    force: bool,
) -> None:
    """Teach a model new tokens for a language or field.

    MODEL is a model's folder or its Hub id. TEXT are UTF-8 files: plain text, JSON Lines or CSV.
    Only the new tokens' rows are trained, and FOLDER gets what differs from MODEL. Some lines are
    held out, and measured before and after.
    """
    options.check_output_folder(out, force)
    reader = TextFiles([*files, *keep], column)
    held_out = {"TEXT": HeldOut(reader.texts_in(files)), "--keep": HeldOut(reader.texts_in(keep))}

    def for_training(paths: Sequence[Path]) -> Iterator[str]:
        for text in reader.texts_in(paths):
            if not any(text in held for held in held_out.values()):
                yield text

    options.quiet_libraries()
    model, tokenizer = _open_for_training(name)
    from slicenn.hf._folders.save_folder import check_folder

    check_folder(model, tokenizer, out)
    from slicenn import hf

    before = _scores(model, tokenizer, held_out)
    ids = hf.extend_vocabulary(model, tokenizer, for_training(files), tokens, for_gguf=not no_gguf)
    kept = for_training(keep) if keep else None
    hf.train_tokens(model, tokenizer, for_training(files), keep=kept, steps=steps)
    hf.save(model, tokenizer, out)
    click.echo(_table(before, _scores(model, tokenizer, held_out)))
    click.echo(printable(f"Wrote {len(ids):,} new tokens to {out}"))


def _open_for_training(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model on an accelerator, or else in float32, as a CPU is slow in half precision."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    model, tokenizer = options.open_model(name, "float32" if device is None else "auto")
    return model.to(device), tokenizer


def _scores(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, held_out: Mapping[str, HeldOut]
) -> Scores:
    from slicenn.hf._evaluation.scores import bits_per_byte

    scores = {}
    for source, held in held_out.items():
        if lines := held.lines:
            label = f"{len(lines)} of {source}"
            ids = [number for line in encode_each(tokenizer, lines) for number in line]
            words = sum(len(line.split()) for line in lines)
            scores[label, "Tokens per word"] = len(ids) / words
            scores[label, "Unknown tokens per word"] = ids.count(tokenizer.unk_token_id) / words
            if model.can_generate():
                scores[label, "Bits per byte"] = bits_per_byte(model, tokenizer, lines)
    return scores


def _table(before: Scores, after: Scores) -> str:
    if not before:
        return "Nothing was measured: there are too few different lines to hold some out."
    rows = [(*key, old, after[key], after[key] / old - 1) for key, old in before.items() if old]
    headers = ("Held-out lines", "", "Before", "After", "Change")
    return tabulate(rows, headers, floatfmt=("", "", ".3f", ".3f", "+.1%"))
