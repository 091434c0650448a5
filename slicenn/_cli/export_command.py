"""`slicenn export`."""

from __future__ import annotations

from pathlib import Path

import click

from slicenn._cli import options
from slicenn._core.errors import SliceError
from slicenn._core.folders.card import printable

# The remedies in `load`'s errors, as the command spells them.
_REMEDIES = {
    "Pass base=": "Pass --base",
    "trust_remote_code=True": "--trust-remote-code",
    ", or pass check_base=False": "",
}


@click.command()
@click.argument("source")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--peft", is_flag=True, help="Write a PEFT adapter, and not a whole model.")
@click.option("--base", metavar="NAME", help="Another name or path for the base model.")
@click.option("--trust-remote-code", is_flag=True, help="Let the base run code of its own.")
@options.force
def export(
    source: str, folder: Path, peft: bool, base: str | None, trust_remote_code: bool, force: bool
) -> None:
    """Export a saved folder as a stock model, or an adapter.

    SOURCE is a saved folder or its Hub id. FOLDER gets a checkpoint that needs no slicenn. It is
    then opened with transformers or PEFT, and its logits are compared with the trained model's.
    """
    options.check_output_folder(folder, force)
    options.quiet_libraries()
    from slicenn import hf
    from slicenn.hf._export import comparing

    try:
        model, tokenizer = hf.load(source, base=base, trust_remote_code=trust_remote_code)
    except SliceError as error:
        message = str(error)
        for python, command in _REMEDIES.items():
            message = message.replace(python, command)
        raise SliceError(message) from error
    reference = comparing.reference_of(model)
    if peft:
        hf.export_peft(model, folder, tokenizer)
    else:
        hf.export_merged(model, tokenizer, folder)
    del model  # so that memory holds one model at a time
    click.echo(printable(f"Wrote {'a PEFT adapter' if peft else 'a stock model'} to {folder}"))
    if reference is None:
        click.echo("Logits were not compared: slicenn has no sample input for this kind of model.")
        return
    difference = comparing.largest_difference(reference, folder, trust_remote_code)
    scale = f"the largest is {reference.output.abs().max():.3g}, in {reference.base.dtype}"
    click.echo(f"Largest difference in {reference.output_name}: {difference:.3g} ({scale})")
