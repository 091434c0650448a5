"""`slicenn extend`."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slicenn._cli import opening, options
from slicenn._cli.extend_plan import plan
from slicenn._cli.held_out import HeldOut
from slicenn._cli.text_files import TextFiles
from slicenn._core.errors import SliceError
from slicenn._core.files import scratch
from slicenn._core.folders.card import printable

if TYPE_CHECKING:
    from torch import nn

# Until a run ends, its folder has a checkpoint, named by a hash of the options that shape its rows.
_CHECKPOINTS = f"{scratch.PREFIX}training-*.safetensors"
_FREE_TO_CHANGE = ("out", "force", "device", "batch_tokens", "gradient_checkpointing")
_ADVICE_FOR_TEXT = "Try fewer --tokens, more --steps, or more varied text."
_ADVICE_FOR_KNOWN = "Give more of such text as --keep, or try fewer --tokens."


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", metavar="TEXT...", nargs=-1, required=True, type=Path)
@options.count("--tokens", "How many tokens to add.")
@options.out
@options.dry_run
@options.column
@click.option(
    "--translations",
    metavar="COLUMN",
    help="For a sentence encoder: the column that has each text in a language that it knows.",
)
@options.keep("Text that the model should stay good at.")
@options.count("--steps", "How long to train. The default suits the number of tokens.")
@options.count("--seed", "The seed of training. The default is 0.", least=0, default=0)
@click.option("--no-gguf", is_flag=True, help="Also learn merges that llama.cpp would refuse.")
@options.device
@options.dtype
@click.option("--load-in-4bit", is_flag=True, help="Quantize the base with bitsandbytes.")
@options.count("--batch-tokens", "The most tokens in one pass. Fewer need less memory.")
@click.option("--gradient-checkpointing", is_flag=True, help="Train more slowly, in less memory.")
@options.trust_remote_code
@options.force
def extend(
    name: str,
    files: tuple[Path, ...],
    tokens: int | None,
    out: Path | None,
    dry_run: bool,
    column: str | None,
    translations: str | None,
    keep: tuple[Path, ...],
    steps: int | None,
    seed: int,
    no_gguf: bool,
    batch_tokens: int | None,
    gradient_checkpointing: bool,
    force: bool,
    **loading: Any,
) -> None:
    """Teach a model new tokens for a language or field.

    MODEL is a model's folder, a saved folder or a Hub id. TEXT are UTF-8 files: plain text, JSON
    or CSV. Only the new tokens' rows are trained, and FOLDER gets what differs from the base. Some
    lines are held out, and the model does its job on them before and after. If a run is
    interrupted, the same command resumes it.
    """
    options.quiet_libraries()
    if dry_run:
        corpus = _Corpus(files, keep, column, translations)
        tokenizer = opening.open_tokenizer(name, loading["trust_remote_code"])
        lines = corpus.held_texts.lines or list(corpus.texts())  # then there are fewer than ten
        click.echo(plan(tokenizer, corpus.texts(), lines, tokens, not no_gguf))
        return
    if tokens is None or out is None:
        raise click.UsageError("Give --tokens and --out. --dry-run helps to choose the count.")
    checkpoint = _checkpoint_in(out, force)
    options.check_output_folder(out, force or checkpoint.exists(), [name, *files, *keep])
    corpus = _Corpus(files, keep, column, translations)
    model, tokenizer = opening.open_model(name, **loading)
    from slicenn import hf
    from slicenn.hf._evaluation.evidence import KNOWN, Baseline
    from slicenn.hf._evaluation.tasks import transformer_in
    from slicenn.hf._folders.save_folder import check_folder
    from slicenn.hf._teaching.model_state import fast_on_cpu
    from slicenn.hf._teaching.training import check_trainable

    check_folder(model, tokenizer, out)
    check_trainable(model, tokenizer, translations is not None)
    if gradient_checkpointing:
        transformer = transformer_in(model)
        enable = getattr(transformer, "activation_checkpointing_enable", None)  # its newer name
        (enable or transformer.gradient_checkpointing_enable)()
    held_out = corpus.held_texts.lines, corpus.held_keep.lines, corpus.held_translations
    with fast_on_cpu(model):
        baseline = Baseline(model, tokenizer, *held_out)
    region = _free_region_name(model)
    ids = hf.extend_vocabulary(
        model, tokenizer, corpus.texts(), tokens, name=region, for_gguf=not no_gguf
    )
    with _resumable(checkpoint):
        hf.train_tokens(
            model,
            tokenizer,
            corpus.texts(),
            name=region,
            translations=None if translations is None else corpus.translations(),
            keep=corpus.keep() if keep else None,
            steps=steps,
            batch_tokens=batch_tokens,
            seed=seed,
            checkpoint=checkpoint,
        )
        hf.save(model, tokenizer, out)
        click.echo(printable(f"Wrote {len(ids):,} new tokens to {out}"))
        with fast_on_cpu(model):
            report = baseline.compare(model, tokenizer)
    click.echo(report.render(_ADVICE_FOR_TEXT, _ADVICE_FOR_KNOWN))
    if KNOWN not in report.line_counts:
        click.echo("What it knew was not measured. For that, give ten or more lines as --keep.")


def _checkpoint_in(out: Path, force: bool) -> Path:
    """This command's checkpoint. It takes `--force` to give up another command's."""
    given = click.get_current_context().params
    settings = repr([given[name] for name in sorted(given.keys() - _FREE_TO_CHANGE)])
    checkpoint = out / _CHECKPOINTS.replace("*", f"{zlib.crc32(settings.encode()):08x}")
    if any(out.glob(_CHECKPOINTS)) and not (force or checkpoint.exists()):
        raise SliceError(
            f"{out}: it has an interrupted run with other options. Give the same ones to resume "
            "it, or pass --force to start anew."
        )
    return checkpoint


@contextlib.contextmanager
def _resumable(checkpoint: Path) -> Iterator[None]:
    """Delete the checkpoints if the block succeeds, and otherwise say how to go on."""
    import torch

    if checkpoint.exists():
        click.echo("Resuming an interrupted run, unless its files have changed.", err=True)
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except KeyboardInterrupt:
        raise SliceError("the run was interrupted. The same command resumes it.") from None
    except torch.OutOfMemoryError as error:
        raise SliceError(
            "the device ran out of memory. To resume, lower --batch-tokens or add "
            "--gradient-checkpointing. --load-in-4bit and --device auto save more."
        ) from error
    for file in checkpoint.parent.glob(_CHECKPOINTS):
        file.unlink()


def _free_region_name(model: nn.Module) -> str:
    """A saved folder's earlier tokens keep their region, and do not train again."""
    from slicenn.torch import leaves

    taken = {address.rpartition(":")[2] for address in leaves(model)}
    names = itertools.chain(["new"], (f"new{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


class _Corpus:
    """The command's files, divided into lines to train on and held-out lines.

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
        self.held_keep = HeldOut(self._reader.texts_in(keep))
        self.held_translations = self.held_texts.partners(self._pairs()) if translations else []

    def texts(self) -> Iterator[str]:
        return (text for text, _ in self._pairs() if self._trains(text))

    def translations(self) -> Iterator[str]:
        return (translation for text, translation in self._pairs() if self._trains(text))

    def keep(self) -> Iterator[str]:
        return filter(self._trains, self._reader.texts_in(self._keep))

    def _pairs(self) -> Iterator[tuple[str, str]]:
        if self._translations is None:
            return ((text, "") for text in self._reader.texts_in(self._files))
        return self._reader.pairs_in(self._files, self._translations)

    def _trains(self, text: str) -> bool:
        return text not in self.held_texts and text not in self.held_keep
