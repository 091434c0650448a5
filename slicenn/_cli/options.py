"""What the subcommands that load a model and write a folder have in common."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

import click

from slicenn._core.errors import SliceError, needs_extra

force = click.option("--force", is_flag=True, help="Write into a folder that has files.")


def check_output_folder(folder: Path, force: bool) -> None:
    """Refuse a folder that has files, before any slow work is done."""
    if folder.is_file():
        raise SliceError(f"{folder}: it is a file. Name a folder.")
    if not force and folder.is_dir() and any(folder.iterdir()):
        raise SliceError(f"{folder}: it has files. Name an empty folder, or pass --force.")


def quiet_libraries() -> None:
    """Leave out the libraries' log lines, so that the output is the command's own.

    Progress bars stay on a terminal. Python's warnings stay too.
    """
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        with needs_extra("hf"):
            from transformers.utils import logging as transformers_logging

        transformers_logging.disable_progress_bar()
