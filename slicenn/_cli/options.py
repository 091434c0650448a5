"""What the subcommands that load a model and write a folder have in common."""

from __future__ import annotations

import logging
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slicenn._core.errors import SliceError, needs_extra
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders import hub

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

force = click.option("--force", is_flag=True, help="Write into a folder that has files.")
column = click.option(
    "--column", metavar="NAME", help="The field of JSON Lines or CSV files that holds the text."
)
out = click.option(
    "--out",
    required=True,
    metavar="FOLDER",
    type=click.Path(path_type=Path),
    help="Where to save the result.",
)


def check_output_folder(folder: Path, force: bool) -> None:
    """Refuse a folder that has files or cannot be written, before any slow work is done."""
    if folder.is_file():
        raise SliceError(f"{folder}: it is a file. Name a folder.")
    if not force and folder.is_dir() and any(folder.iterdir()):
        raise SliceError(f"{folder}: it has files. Name an empty folder, or pass --force.")
    nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SliceError(
            f"{folder}: cannot write there ({error.strerror}). Name another folder."
        ) from error


def open_model(name: str, dtype: str = "auto") -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a stock model and its tokenizer on the CPU, from a folder or a Hub id.

    The class is the one that the checkpoint names, since an auto class would drop the head or draw
    another at random. `dtype` is a name such as "float32", or "auto" for the checkpoint's.
    """
    if not (Path(name).is_dir() or hub.is_hub_id(name)):
        raise SliceError(f"{name}: there is no such folder. Name a model's folder or its Hub id.")
    if Path(name, IN_FOLDER).is_file():
        raise SliceError(
            f"{name}: it holds only what differs from a base. First make it a whole model, with "
            "`slicenn export`."
        )
    with needs_extra("hf"):
        import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        cls = getattr(transformers, (config.architectures or [""])[0], None)
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            raise ValueError('the "architectures" in its config.json name no class of transformers')
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        stock: type[PreTrainedModel] = cls
        return stock.from_pretrained(name, dtype=dtype, trust_remote_code=False), tokenizer
    except Exception as error:  # the Hub's errors, safetensors' and json's share no other class
        raise SliceError(f"{name}: cannot load it ({hub.first_line(error)}).") from error


def quiet_libraries() -> None:
    """Leave out the libraries' log lines, so that the output is the command's own.

    Progress bars stay on a terminal. Python's warnings stay too.
    """
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        with needs_extra("hf"):
            from transformers.utils import logging as transformers_logging

        transformers_logging.disable_progress_bar()
