"""The files that an export takes over from its checkpoint: all but weights and what changed."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from slicenn._core.errors import warn
from slicenn._core.files import scratch
from slicenn._core.folders import description, hub, write_folder
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn.hf._folders.sentence_modules import write_modules

# PyTorch's formats also hold things such as a speaker's voice, so for those the name decides.
_WEIGHTS = re.compile(
    r"""
      .*\.(h5|msgpack|ot|onnx|onnx[._]data|gguf|ggml|tflite|mlmodel|keras|ckpt|nemo)(\.index\.json)?
    | .*(model|weights|consolidated|checkpoint|optimizer|regions)[^/]*
      \.(safetensors|bin|pth?|npz|xml)(\.index(\.\w+)?\.json)?
    | params\.json  # the config of Meta's and Mistral's own format
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OF_ANOTHER_WRITE = (description.FILE, write_folder.WRITTEN, hub.PEFT_CONFIG)
_MODULES = "modules.json"  # sentence-transformers' list of the subfolders that it loads


def other_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """Those files, by their paths in the checkpoint's folder. The Hub's are downloaded."""
    folder = checkpoint.folder
    if folder is None:
        if checkpoint.name is not None:
            warn(f"the base {checkpoint.name!r} is gone, so the export lacks its other files.")
        return {}
    if not Path(str(checkpoint.name)).is_absolute():
        _download(checkpoint, folder)
    return {name: folder / name for name in _wanted(scratch.files_under(folder), folder)}


def write_changed_modules(
    encoder: nn.Sequential, tensors: Mapping[str, Tensor], source: Path | None, folder: Path
) -> set[str]:
    """Write those files of a sentence encoder's modules that would differ from the checkpoint's.

    The library respells them as it saves, so they are compared with a save of the checkpoint.

    Returns:
        The checkpoint's subfolders that are out of date.
    """
    new, old = _saved_modules(encoder, tensors), {}
    subfolders = set() if source is None else _module_folders(source)
    with contextlib.suppress(Exception):  # it may need code of its own; then all is written anew
        if subfolders:
            cls: Any = type(encoder)
            old = _saved_modules(
                cls(str(source), device="cpu", model_kwargs={"dtype": "auto"}), None
            )
    if old.get(_MODULES) != new[_MODULES] or not subfolders >= set(map(_subfolder, new)):
        old = {}
    changed = {_subfolder(name) or name for name in new if new[name] != old.get(name)}
    for name in (name for name in new if changed & {name, _subfolder(name)}):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(new[name])
    return (changed if old else subfolders) - {""}


def _saved_modules(
    encoder: nn.Sequential, tensors: Mapping[str, Tensor] | None
) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        write_modules(encoder, folder := Path(name), tensors)
        for file in folder.glob("sentence_*_config.json"):  # the library now leaves the limit out
            fields = json.loads(file.read_bytes()) | {"max_seq_length": encoder.max_seq_length}
            file.write_text(json.dumps(fields, indent=2))
        return {name: (folder / name).read_bytes() for name in scratch.files_under(folder)}


def _module_folders(folder: Path) -> set[str]:
    modules = json.loads((folder / _MODULES).read_bytes()) if (folder / _MODULES).is_file() else []
    return {module["path"] for module in modules}


def _subfolder(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _wanted(names: Collection[str], folder: Path) -> list[str]:
    """A subfolder with weights, such as `onnx/`, is another copy of the model, and stays whole."""
    weights = {_subfolder(name) or name for name in names if _WEIGHTS.fullmatch(name)}
    hidden = {part for part in map(_subfolder, names) if part.startswith((".", "_"))}
    left = {*(weights - _module_folders(folder)), *hidden, *_OF_ANOTHER_WRITE}
    return [name for name in names if (_subfolder(name) or name) not in left]


def _download(checkpoint: Checkpoint, folder: Path) -> None:
    """Complete a snapshot in the Hub's cache. `from_pretrained` fetched only what it needed."""
    from huggingface_hub import hf_hub_download, list_repo_files

    name, prefix = str(checkpoint.name), f"{checkpoint.subfolder}/" if checkpoint.subfolder else ""
    cache = Path(str(checkpoint.root)).parents[2]
    fetch = functools.partial(hf_hub_download, name, revision=checkpoint.revision, cache_dir=cache)
    try:
        listed = list_repo_files(name, revision=checkpoint.revision)
        names = [file.removeprefix(prefix) for file in listed if file.startswith(prefix)]
        if _MODULES in names:
            fetch(prefix + _MODULES)
        for file in _wanted(names, folder):
            fetch(prefix + file)
    except Exception as error:  # the Hub's errors and those of its HTTP client share no class
        warn(
            f"cannot list or fetch the files of {name!r} ({hub.first_line(error)}), so the export "
            "has only those that were downloaded before."
        )
