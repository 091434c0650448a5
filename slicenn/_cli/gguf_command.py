"""`slicenn gguf`."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import click

from slicenn._cli import opening, options
from slicenn._core.errors import SliceError
from slicenn._core.files.scratch import Scratch
from slicenn._core.folders import hub
from slicenn._core.folders.card import printable
from slicenn._core.tokenizer import sentencepiece_model
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.llama_cpp import Stock, remember_stock, stock_of
from slicenn._core.tokenizer.texts import encode_each

_CONVERTER = "convert_hf_to_gguf.py"
_TEXT = (
    "The committee's 12 members weren't persuaded by $3,456.78 (see page 90).\n"
    "Die Bürgermeisterin eröffnete gestern die größte Brücke. ¿Qué pasó después?\n"
    "Вчера мэр открыла мост. 市长昨天开通了大桥。\n"
    "def total(rows):\n    return sum(row.price for row in rows)"
)
_MOST_TOKENS = 200  # of the newest tokens, which the compared text uses


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--llama-cpp",
    required=True,
    metavar="FOLDER",
    type=Path,
    help=f"A copy of llama.cpp's source, which has {_CONVERTER}.",
)
@click.option("--no-check", is_flag=True, help="Write FILE even if llama.cpp gives other ids.")
@click.option("--force", is_flag=True, help="Replace FILE.")
@options.trust_remote_code
def gguf(
    name: str, file: Path, llama_cpp: Path, no_check: bool, force: bool, trust_remote_code: bool
) -> None:
    """Convert a model for llama.cpp, even if its vocabulary has changed.

    MODEL is a stock, exported or saved folder, or its Hub id. If llama-tokenize is on the PATH, it
    must give some text the ids that transformers does.
    """
    converter = llama_cpp.expanduser().absolute() / _CONVERTER
    if not converter.is_file():
        raise SliceError(f"{llama_cpp}: it has no {_CONVERTER}. Name llama.cpp's source folder.")
    if file.exists() and not (force and file.suffix == ".gguf"):
        raise SliceError(f"{file}: it exists. Name a new file, or pass --force to replace a .gguf.")
    options.check_output_folder(file.parent, force=True)
    options.quiet_libraries()
    tokenizer = opening.open_tokenizer(name, trust_remote_code)
    stock = _stock(name, tokenizer, trust_remote_code)
    added = sorted((n, str(token)) for n, token in tokenizer.added_tokens_decoder.items())
    added = added[stock.added_tokens :]
    with contextlib.closing(Scratch(file.parent)) as scratch:
        scratch.open()
        folder = _whole_model(name, tokenizer, scratch.path / "model", trust_remote_code)
        result = scratch.path / "result.gguf"
        click.echo("Converting with llama.cpp", err=True)
        command = [sys.executable, "-m", "slicenn._cli.gguf_converter", converter, folder]
        _run(_CONVERTER, [*command, "--outfile", result], json.dumps([stock.sample_ids, added]))
        if no_check:
            outcome = "Ids were not compared."
        elif shutil.which("llama-tokenize"):
            count = _compare_ids(result, tokenizer, [text for _, text in added])
            outcome = f"llama.cpp and transformers give a sample the same {count:,} ids."
        else:
            outcome = "Ids were not compared: llama-tokenize is not on the PATH."
        result.replace(file)
    click.echo(f"{printable(f'Wrote {file}')}\n{outcome}")


def _stock(name: str, tokenizer: Tokenizer, trust_remote_code: bool) -> Stock:
    """If a saved folder's tokenizer does not remember the stock one, that is its base's."""
    if not stock_of(tokenizer).sample_ids and opening.is_saved(name):
        base, _ = hub.base_to_load(hub.open_saved(name, {}), None)
        with contextlib.suppress(SliceError):  # the base may have no tokenizer
            tokenizer = opening.open_tokenizer(base, trust_remote_code)
            remember_stock(tokenizer)
    return stock_of(tokenizer)


def _whole_model(name: str, tokenizer: Tokenizer, scratch: Path, trust_remote_code: bool) -> Path:
    """A folder that the converter can read: MODEL itself, or else its export under `scratch`."""
    folder = Path(name).absolute()
    is_whole = folder.is_dir() and not opening.is_saved(name)
    if is_whole and not sentencepiece_model.lacks_model(tokenizer, folder):
        return folder
    from slicenn import hf

    export = scratch / folder.resolve().name  # the converter names the model after its folder
    hf.export_merged(*opening.open_model(name, trust_remote_code=trust_remote_code), export)
    if sentencepiece_model.lacks_model(tokenizer, export):
        sentencepiece_model.write_missing_model(tokenizer, export)
    return export


def _compare_ids(file: Path, tokenizer: Tokenizer, added: list[str]) -> int:
    """Refuse a file in which llama.cpp splits a text otherwise. Returns the count of its ids."""
    newest = tokenizer.batch_decode([[n] for n in range(len(tokenizer))[-_MOST_TOKENS:]])
    words = [word for word in map(str.strip, newest) if word.isalpha() and len(word) > 2]
    uses = [
        f"a {text} b{text}c {text.swapcase() if text.isalpha() else text}"
        for text in added[-_MOST_TOKENS:]
        if text != tokenizer.eos_token  # no text follows that one
    ]
    text = " ".join([_TEXT, *words, *uses, *{tokenizer.eos_token}.intersection(added)])
    command = ["llama-tokenize", "--model", file, "--stdin", "--ids", "--no-bos", "--no-escape"]
    actual = json.loads(_run("llama-tokenize", command, text))
    (expected,) = encode_each(tokenizer, [text])
    if actual == expected:
        return len(actual)
    pairs = enumerate(itertools.zip_longest(actual, expected))
    start = max(next(n for n, (one, other) in pairs if one != other) - 1, 0)
    ours, theirs = (tokenizer.convert_ids_to_tokens(ids[start:][:4]) for ids in (expected, actual))
    is_added = any(token in added for token in ours[:3])
    cause = "treats the text around an added token" if is_added else "normalizes or splits text"
    raise SliceError(
        f"llama.cpp {cause} in its own way: it gives {theirs} where transformers gives {ours}. "
        "Nothing was written. To accept that, or to send llama.cpp ids, pass --no-check."
    )


def _run(program: str, command: list[object], stdin: str) -> str:
    """Run one of llama.cpp's programs, and return what it prints."""
    result = subprocess.run([*map(str, command)], input=stdin.encode(), capture_output=True)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()]
        cause = (errors or lines or [f"exit status {result.returncode}"])[-1]
        raise SliceError(f"llama.cpp's {program} failed, and nothing was written: {cause}")
    return result.stdout.decode(errors="replace")
