"""`slicenn export`."""

from __future__ import annotations

import gc
from pathlib import Path

import click

from slicenn._cli import options
from slicenn._core.folders.card import printable
from slicenn._core.folders.write_folder import staged


@click.command()
@click.argument("source")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--peft", is_flag=True, help="Write a PEFT adapter, and not a whole model.")
@click.option("--base", metavar="NAME", help="Another name or path for the base model.")
@options.dtype
@options.trust_remote_code
@options.force
def export(
    source: str,
    folder: Path,
    peft: bool,
    base: str | None,
    dtype: str,
    trust_remote_code: bool,
    force: bool,
) -> None:
    """Export a saved folder as a stock model, or an adapter.

    SOURCE is a saved folder or its Hub id. FOLDER gets the base's files with what changed, and
    needs no slicenn. The export is first opened with transformers, sentence-transformers or PEFT.
    If its outputs are not the trained model's, nothing is written.
    """
    if peft and dtype != "auto":
        raise click.UsageError("An adapter takes its base's dtype. Leave out --dtype or --peft.")
    options.check_output_folder(folder, force, [source])
    options.quiet_libraries()
    from slicenn import hf
    from slicenn.hf._export import merged
    from slicenn.hf._export.verification import Reference

    model, processor = hf.load(source, base=base, trust_remote_code=trust_remote_code)
    merged.check_folder(folder, model, for_adapter=peft)
    reference = Reference.of(model, None if peft else getattr(processor, "tokenizer", processor))
    with staged(folder) as staging:
        staging.open()
        if peft:
            hf.export_peft(model, staging.path, processor)
        else:
            hf.export_merged(model, processor, staging.path, dtype=dtype)
        del model
        gc.collect()  # so that memory holds one model at a time
        difference = reference and reference.difference(staging.path, trust_remote_code)
        merged.commit(staging)
    click.echo(printable(f"Wrote {'a PEFT adapter' if peft else 'a stock model'} to {folder}"))
    if reference is None:
        click.echo("Outputs were not compared: slicenn has no sample input for this kind of model.")
    else:
        name = "embeddings" if isinstance(reference.inputs, str) else "outputs"
        largest = reference.output.nan_to_num(0, 0, 0).abs().max()
        click.echo(f"Largest difference in {name}: {difference:.3g} (the largest is {largest:.3g})")
