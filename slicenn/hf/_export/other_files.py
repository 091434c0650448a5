"""An export's files besides its weights and configs: the tokenizer, processors, modules, licence.

A library respells its files as it saves them, which older readers may not follow. So the live
object's files are compared with a save of the checkpoint's own, and only those that differ replace
the checkpoint's.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import AutoTokenizer

from slicenn._core.errors import warn
from slicenn._core.files import scratch
from slicenn._core.folders import description, hub, write_folder
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.hf._folders import save_folder, sentence_modules
from slicenn.hf._folders.save_folder import Processor
from slicenn.hf._model import settings
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._surgery.weight_editor import Editor

Files = dict[str, bytes]  # by their paths in a folder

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
_TOKENIZER_FILE = re.compile(
    r"""
      (tokenizer(_config)?|added_tokens|special_tokens_map|vocab|tekken)\.json | (vocab|merges)\.txt
    | (tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\w+)?
    | chat_template\.jinja | additional_chat_templates
    """,
    re.VERBOSE,
)
_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_MODULES = "modules.json"  # sentence-transformers' list of the subfolders that it loads


class OtherFiles:
    """If the model is sharded, every rank must make this, and one calls `write`."""

    def __init__(self, model: nn.Module, vocabulary: Vocabulary | None, given: Processor | None):
        self._encoder = settings.sentence_model(model) if settings.pretrained_path(model) else None
        if self._encoder is not None:
            self._module_tensors = sentence_modules.module_tensors(Editor(model))
            given = sentence_modules.processor_of(self._encoder) if given is None else given
        self._processor = save_folder.processor_to_export(vocabulary, given)
        self.tokenizer = save_folder.tokenizer_in(self._processor)

    def write(self, folder: Path, checkpoint: Checkpoint, is_trimmed: bool = False) -> None:
        """Write what has changed, and copy the rest. Files already in `folder` stay."""
        copies, source = _checkpoint_files(checkpoint), checkpoint.folder
        outdated = {_TOKENIZER} if is_trimmed else set()
        if self._processor is not None:
            outdated |= _write_processor(self._processor, source, folder)
        if self._encoder is not None:
            outdated |= _write_modules(self._encoder, self._module_tensors, source, folder)
        for name in copies.keys() - scratch.files_under(folder):
            if _group(name) not in outdated:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(copies[name], folder / name)


def _write_processor(processor: Any, source: Path | None, folder: Path) -> set[str]:
    """Write what has changed of a tokenizer or processor. Returns the groups that it outdates."""
    new, old = _saved(lambda path: write_tokenizer(processor, path, source)), Files()
    # The auto class may choose another class than the live one, and the export's user will ask it.
    cls = AutoTokenizer if processor is save_folder.tokenizer_in(processor) else type(processor)
    with contextlib.suppress(Exception):  # it may have none, or need its own code
        if source is not None:
            stock = cls.from_pretrained(source, trust_remote_code=False)
            old = _saved(lambda path: write_tokenizer(stock, path, source))
    outdated = _write_changed(new, old, folder)
    # A processor would prefer this older file to the template that it has saved.
    return (
        outdated if new.get(_TEMPLATE) == old.get(_TEMPLATE) else {*outdated, "chat_template.json"}
    )


def _write_modules(
    encoder: Any, tensors: Mapping[str, Tensor], source: Path | None, folder: Path
) -> set[str]:
    """The same for a sentence encoder's pooling, dense layers and prompts."""
    new, old = _saved_modules(encoder, tensors), Files()
    subfolders = set() if source is None else _module_folders(source)
    with contextlib.suppress(Exception):  # it may need its own code
        if subfolders:
            stock = type(encoder)(str(source), device="cpu", model_kwargs={"dtype": "auto"})
            old = _saved_modules(stock, None)
    in_subfolders = {_group(name) for name in new if "/" in name}
    if old.get(_MODULES) == new[_MODULES] and in_subfolders <= subfolders:
        return _write_changed(new, old, folder)
    return _write_changed(new, {}, folder) | subfolders


def _saved_modules(encoder: Any, tensors: Mapping[str, Tensor] | None) -> Files:
    files = _saved(lambda path: sentence_modules.write_modules(encoder, path, tensors))
    for name in fnmatch.filter(files, "sentence_*_config.json"):  # it now leaves the limit out
        fields = json.loads(files[name]) | {"max_seq_length": encoder.max_seq_length}
        files[name] = json.dumps(fields, indent=2).encode()
    return files


def _saved(save: Callable[[Path], object]) -> Files:
    with tempfile.TemporaryDirectory() as name:
        save(folder := Path(name))
        return {name: (folder / name).read_bytes() for name in scratch.files_under(folder)}


def _write_changed(new: Files, old: Files, folder: Path) -> set[str]:
    """Write each group of `new` that differs from `old`, and return those groups."""
    changed = {_group(name) for name in new | old if new.get(name) != old.get(name)}
    for name in new:
        if _group(name) in changed:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(new[name])
    return changed


def _group(name: str) -> str:
    """Names the files that are kept or replaced together: a subfolder's, or a tokenizer's."""
    top = name.partition("/")[0]
    return _TOKENIZER if _TOKENIZER_FILE.fullmatch(top) else top


def _module_folders(folder: Path) -> set[str]:
    modules = json.loads((folder / _MODULES).read_bytes()) if (folder / _MODULES).is_file() else []
    return {module["path"] for module in modules}


def _checkpoint_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """The files that may come along, by their paths in its folder. The Hub's are downloaded."""
    folder = checkpoint.folder
    if folder is None:
        if checkpoint.name is not None:
            warn(f"the base {checkpoint.name!r} is gone, so the export lacks its other files.")
        return {}
    if not Path(str(checkpoint.name)).is_absolute():
        _download(checkpoint, folder)
    return {name: folder / name for name in _without_weights(scratch.files_under(folder), folder)}


def _without_weights(names: Collection[str], folder: Path) -> list[str]:
    """A subfolder with weights, such as `onnx/`, is another copy of the model, and stays whole."""
    skipped = {_group(name) for name in names if _WEIGHTS.fullmatch(name)} - _module_folders(folder)
    skipped |= {_group(name) for name in names if "/" in name and name.startswith((".", "_"))}
    skipped |= {description.FILE, write_folder.WRITTEN, hub.PEFT_CONFIG}
    return [name for name in names if _group(name) not in skipped]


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
        for file in _without_weights(names, folder):
            fetch(prefix + file)
    except Exception as error:  # the Hub's errors and those of its HTTP client share no class
        warn(
            f"cannot list or fetch the files of {name!r} ({hub.first_line(error)}), so the export "
            "has only those that were downloaded before."
        )
