"""What the subcommands that load a model and write a folder have in common."""

from __future__ import annotations

import logging
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from slicenn._core.errors import SliceError, needs_extra
from slicenn._core.folders import write_folder

force = click.option("--force", is_flag=True, help="Write into a folder that has files.")
column = click.option(
    "--column", metavar="NAME", help="The field of JSON or CSV files that holds the text."
)
out = click.option(
    "--out",
    metavar="FOLDER",
    type=click.Path(path_type=Path),
    help="Where to save the result. Required, unless it is a dry run.",
)
dry_run = click.option(
    "--dry-run", is_flag=True, help="Load no weights, and print what several choices would give."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    help="The dtype of the weights. The default, auto, is the checkpoint's.",
)
device = click.option(
    "--device",
    metavar="NAME",
    help="Such as cpu or cuda:1, or auto to spread the model over all devices. The default is "
    "the first accelerator, or else the CPU.",
)
trust_remote_code = click.option(
    "--trust-remote-code", is_flag=True, help="Let the model run code of its own."
)


def count(name: str, help: str, least: int = 1, default: int | None = None) -> Any:
    return click.option(name, type=click.IntRange(least), default=default, metavar="N", help=help)


def keep(help: str) -> Any:
    return click.option(
        "--keep", multiple=True, type=Path, metavar="FILE", help=f"{help} May be repeated."
    )


def check_output_folder(
    folder: Path | None, force: bool, inputs: Iterable[Path | str] = ()
) -> None:
    """Refuse a folder that has files or cannot be written, before any slow work is done.

    `inputs` are the command's MODEL and files. Even `--force` does not write over one.
    """
    if folder is None:
        raise click.UsageError("Missing option '--out'.", click.get_current_context())
    if folder.is_file():
        raise SliceError(f"{folder}: it is a file. Name a folder.")
    write_folder.check_inputs_stay(folder, map(Path, inputs))
    if not write_folder.is_empty(folder) and not force:
        raise SliceError(f"{folder}: it has files. Name an empty folder, or pass --force.")
    nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SliceError(
            f"{folder}: cannot write there ({error.strerror}). Name another folder."
        ) from error


def quiet_libraries() -> None:
    """Leave out the libraries' log lines, so that the output is the command's own.

    Progress bars stay on a terminal. Python's warnings stay too.
    """
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        with needs_extra("hf"):
            from transformers.utils import logging as transformers_logging

        transformers_logging.disable_progress_bar()
