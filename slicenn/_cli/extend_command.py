"""`slicenn extend`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slicenn._cli import opening, options
from slicenn._cli.extend_plan import plan
from slicenn._cli.held_out import HeldOut
from slicenn._cli.text_files import TextFiles
from slicenn._core.folders.card import printable

if TYPE_CHECKING:
    from torch import nn

_ADVICE_FOR_TEXT = "Try fewer --tokens, more --steps, or more varied text."
_ADVICE_FOR_KNOWN = "Give more of such text as --keep, or try fewer --tokens."


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", metavar="TEXT...", nargs=-1, required=True, type=Path)
@click.option("--tokens", type=click.IntRange(1), metavar="N", help="How many tokens to add.")
@options.out
@options.dry_run
@options.column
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
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="N",
    help="Decides all that is drawn in training.",
)
@click.option(
    "--no-gguf", is_flag=True, help="Also learn merges that llama.cpp's converter would refuse."
)
@options.device
@options.dtype
@options.load_in_4bit
@options.trust_remote_code
@options.force
def extend(
    name: str,
    files: tuple[Path, ...],
    tokens: int | None,
    out: Path,
    dry_run: bool,
    column: str | None,
    keep: tuple[Path, ...],
    steps: int | None,
    seed: int,
    no_gguf: bool,
    device: str | None,
    dtype: str,
    load_in_4bit: bool,
    trust_remote_code: bool,
    force: bool,
) -> None:
    """Teach a model new tokens for a language or field.

    MODEL is a model's folder, a saved folder or a Hub id. TEXT are UTF-8 files: plain text, JSON
    or CSV. Only the new tokens' rows are trained, and FOLDER gets what differs from the base. Some
    lines are held out, and the model does its job on them before and after.
    """
    options.quiet_libraries()
    if dry_run:
        corpus = _Corpus(files, keep, column, None)
        tokenizer = opening.open_tokenizer(name, trust_remote_code)
        lines = corpus.held_texts.lines or list(corpus.texts())  # then there are fewer than ten
        click.echo(plan(tokenizer, corpus.texts(), lines, tokens, not no_gguf))
        return
    if tokens is None:
        raise click.UsageError("Missing option '--tokens'. --dry-run helps to choose it.")
    options.check_output_folder(out, force, [name, *files, *keep])
    corpus = _Corpus(files, keep, column, None)
    model, tokenizer = opening.open_model(
        name, dtype, device=device, load_in_4bit=load_in_4bit, trust_remote_code=trust_remote_code
    )
    from slicenn import hf
    from slicenn.hf._evaluation.evidence import KNOWN, Baseline
    from slicenn.hf._folders.save_folder import check_folder

    check_folder(model, tokenizer, out)
    held_texts, held_translations = corpus.held_pairs()
    baseline = Baseline(model, tokenizer, held_texts, corpus.held_kept.lines, held_translations)
    region = _free_region_name(model)
    ids = hf.extend_vocabulary(
        model, tokenizer, corpus.texts(), tokens, name=region, for_gguf=not no_gguf
    )
    hf.train_tokens(
        model,
        tokenizer,
        corpus.texts(),
        name=region,
        keep=corpus.kept() if keep else None,
        steps=steps,
        seed=seed,
    )
    # The save comes last, so that until then the same command finds no files in its folder.
    report = baseline.compare(model, tokenizer)
    hf.save(model, tokenizer, out)
    click.echo(printable(f"Wrote {len(ids):,} new tokens to {out}"))
    click.echo(report.render(_ADVICE_FOR_TEXT, _ADVICE_FOR_KNOWN))
    if KNOWN not in report.line_counts:
        click.echo("What it knew was not measured. For that, give ten or more lines as --keep.")


def _free_region_name(model: nn.Module) -> str:
    """A saved folder's earlier tokens keep their region, and do not train again."""
    from slicenn.torch import leaves

    taken = {address.rpartition(":")[2] for address in leaves(model)}
    names = itertools.chain(["new"], (f"new{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


class _Corpus:
    """The command's files, divided into lines to train on and lines to measure on.

    Making one reads every file to its end, so a fault in any shows before the model is loaded.
    """

    def __init__(
        self,
        files: Sequence[Path],
        keep: Sequence[Path],
        column: str | None,
        translations: str | None,
    ) -> None:
        self._reader = TextFiles([*files, *keep], column)
        self._files, self._keep, self._translations = files, keep, translations
        self.held_texts = HeldOut(text for text, _ in self._pairs())
        self.held_kept = HeldOut(self._reader.texts_in(keep))

    def texts(self) -> Iterator[str]:
        return (text for text, _ in self._pairs() if self._trains(text))

    def translations(self) -> Iterator[str]:
        return (translation for text, translation in self._pairs() if self._trains(text))

    def kept(self) -> Iterator[str]:
        return filter(self._trains, self._reader.texts_in(self._keep))

    def held_pairs(self) -> tuple[list[str], list[str] | None]:
        """The held-out texts, and their translations if there are any."""
        held = self.held_texts
        return held.lines, held.partners(self._pairs()) if self._translations else None

    def _pairs(self) -> Iterator[tuple[str, str]]:
        if self._translations is None:
            return ((text, "") for text in self._reader.texts_in(self._files))
        return self._reader.pairs_in(self._files, self._translations)

    def _trains(self, text: str) -> bool:
        return text not in self.held_texts and text not in self.held_kept
