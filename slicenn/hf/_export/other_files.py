"""The checkpoint's files that an export takes over as they are: all but its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from slicenn._core.errors import warn
from slicenn._core.files import scratch
from slicenn._core.folders import description, hub, write_folder
from slicenn._core.folders.checkpoint import Checkpoint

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


def _wanted(names: Collection[str], folder: Path) -> list[str]:
    """A subfolder with weights, such as `onnx/`, is another copy of the model, and stays whole."""
    modules = json.loads((folder / _MODULES).read_bytes()) if (folder / _MODULES).is_file() else []
    kept = {module["path"] for module in modules}
    tops = {name: PurePosixPath(name).parts[0] for name in names}
    copies = {tops[name] for name in names if _WEIGHTS.fullmatch(name)} - kept
    hidden = {top for name, top in tops.items() if top != name and top.startswith((".", "_"))}
    left = {*copies, *hidden, *_OF_ANOTHER_WRITE}
    return [name for name, top in tops.items() if top not in left]


def _download(checkpoint: Checkpoint, folder: Path) -> None:
    """Complete a snapshot in the Hub's cache. `from_pretrained` fetched only what it needed."""
    from huggingface_hub import hf_hub_download, list_repo_files

    name, prefix = str(checkpoint.name), f"{checkpoint.subfolder}/" if checkpoint.subfolder else ""
    where = {"revision": checkpoint.revision, "cache_dir": Path(str(checkpoint.root)).parents[2]}
    try:
        listed = list_repo_files(name, revision=checkpoint.revision)
        names = [file.removeprefix(prefix) for file in listed if file.startswith(prefix)]
        if _MODULES in names:
            hf_hub_download(name, prefix + _MODULES, **where)
        for file in _wanted(names, folder):
            hf_hub_download(name, prefix + file, **where)
    except Exception as error:  # the Hub's errors and those of its HTTP client share no class
        warn(
            f"cannot list or fetch the files of {name!r} ({hub.first_line(error)}), so the export "
            "has only those that were downloaded before."
        )
