"""`slicenn trim`."""

from __future__ import annotations

import functools
import gc
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from tabulate import tabulate
from tqdm import tqdm

from slicenn._cli import opening, options
from slicenn._cli.text_files import TextFiles
from slicenn._core.errors import SliceError
from slicenn._core.folders.card import printable

if TYPE_CHECKING:
    from torch import nn

    from slicenn._core.tokenizer.aliases import Tokenizer

_ADVICE = "Keep more tokens: raise --size, lower --min-count, or give more text of this kind."
_ADVICE_FOR_KNOWN = "Keep more tokens, or give text of that kind as --keep."
_NEARLY_ALL = 0.9  # of the tokens


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("files", metavar="TEXT...", nargs=-1, required=True, type=Path)
@options.out
@options.count("--size", "The most tokens to keep.")
@options.count(
    "--min-count",
    "Keep only tokens that the text uses N times. The default, 0, keeps unused ones too.",
    least=0,
    default=0,
)
@options.keep("Text whose tokens must all stay.")
@options.dry_run
@options.column
@options.dtype
@options.device
@options.trust_remote_code
@options.force
def trim(
    name: str,
    files: tuple[Path, ...],
    out: Path,
    size: int | None,
    min_count: int,
    keep: tuple[Path, ...],
    dry_run: bool,
    column: str | None,
    dtype: str,
    device: str | None,
    trust_remote_code: bool,
    force: bool,
) -> None:
    """Remove the tokens of scripts that some text is not written in.

    MODEL is a model's folder, its Hub id, or a folder that slicenn saved. TEXT are UTF-8 files:
    plain text, JSON Lines or CSV. FOLDER gets a stock model, which splits those languages as
    before. --size and --min-count cut further, at a cost that is measured on held-out lines.
    """
    if not dry_run:
        options.check_output_folder(out, force, [name, *files, *keep])
    reader = TextFiles([*files, *keep], column)
    options.quiet_libraries()
    from slicenn import hf
    from slicenn._cli.trim_forecast import Forecast
    from slicenn.hf._evaluation.evidence import Baseline
    from slicenn.hf._export.merged import check_folder
    from slicenn.hf._vocabulary.trim import TrimPlan

    if dry_run or size is not None:  # too small a size is refused before the weights are fetched
        model, tokenizer = opening.open_without_weights(name, trust_remote_code)
        plan = TrimPlan(model, tokenizer, reader.running_text(keep), size)
        if dry_run:
            click.echo(Forecast(plan, reader, keep).table(min_count, size, dtype))
            return
    open_model = functools.partial(_open, device=device, trust_remote_code=trust_remote_code)
    model, tokenizer = open_model(name)
    check_folder(out, model)
    if opening.is_saved(name):
        model, tokenizer = _merged(model, tokenizer, open_model)
    plan = TrimPlan(model, tokenizer, reader.running_text(keep), size)
    plan.cutter.check_tables()
    forecast = Forecast(plan, reader, keep)
    kept, kept_if_unseen = forecast.select(min_count, size)
    baseline = Baseline(model, tokenizer, forecast.held_out.lines, forecast.held_out_keep.lines)
    before, is_small_gain = _sizes(model, tokenizer), len(kept) > _NEARLY_ALL * len(tokenizer)
    plan.apply(sorted(kept))
    hf.export_merged(model, tokenizer, out, dtype=dtype)
    click.echo(printable(f"Wrote a stock model to {out}"))

    del model, plan, forecast  # the device may have no room for two models
    gc.collect()
    model, tokenizer = open_model(str(out))
    rows = zip(("Tokens", "Parameters", "Size"), before, _sizes(model, tokenizer), strict=True)
    aligned = ("left", "right", "right")
    click.echo(tabulate(rows, ("", "Before", "After"), colalign=aligned, disable_numparse=True))
    if is_small_gain and size is None:
        click.echo("Most tokens are in your text's scripts. For fewer, see --size and --dry-run.")
    if not kept <= kept_if_unseen:  # the held-out lines must not gain from their own tokens
        new_ids = [new for new, old in enumerate(sorted(kept)) if old in kept_if_unseen]
        TrimPlan(model, tokenizer).apply(new_ids)
    click.echo("\n" + baseline.compare(model, tokenizer).render(_ADVICE, _ADVICE_FOR_KNOWN))


def _open(name: str, device: str | None, trust_remote_code: bool) -> tuple[nn.Module, Tokenizer]:
    """A device only speeds up the measuring, so a model that is too large for it takes the CPU."""
    import torch

    try:
        return opening.open_model(name, device=device, trust_remote_code=trust_remote_code)
    except SliceError as error:
        if device is not None or not isinstance(error.__cause__, torch.OutOfMemoryError):
            raise
    return opening.open_model(name, trust_remote_code=trust_remote_code)


def _merged(model: nn.Module, tokenizer: Tokenizer, open_model: Any) -> tuple[nn.Module, Tokenizer]:
    """A saved folder's model, without regions or adapters."""
    import slicenn.torch as snn
    from slicenn import hf
    from slicenn.hf._model.adapters import adapter_holder

    if adapter_holder(model) is None:
        snn.merge(model, requantize=False)
        return model, tokenizer
    # PEFT merges in place, which would also change the weights that are tied to a layer.
    folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    hf.export_merged(model, tokenizer, folder)
    return open_model(folder)


def _sizes(model: nn.Module, tokenizer: Tokenizer) -> tuple[str, str, str]:
    count = sum(parameter.numel() for parameter in model.parameters())
    size = sum(parameter.nbytes for parameter in model.parameters())
    return f"{len(tokenizer):,}", f"{count:,}", tqdm.format_sizeof(size, "B")
