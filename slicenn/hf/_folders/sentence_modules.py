"""What a `SentenceTransformer` has around its transformer: pooling, dense layers and prompts."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from slicenn._core.errors import SliceError
from slicenn._core.folders.hub import PEFT_CONFIG, Saved, failing_as
from slicenn.hf._model import settings
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.pretrained import checkpoint_of

FOLDER = "sentence_transformers"  # where a saved folder has these files
# With these, a module's config could set any option of `from_pretrained`.
_LOADING_OPTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")


def class_name(encoder: nn.Sequential) -> str:
    """The class of sentence-transformers that the encoder is, or derives from."""
    return next(c for c in type(encoder).__mro__ if c.__module__.startswith(f"{FOLDER}.")).__name__


def processor_of(encoder: nn.Sequential) -> Any:
    """The tokenizer or processor that the encoder reads with."""
    return getattr(encoder, "processor", None) or encoder.tokenizer


def module_tensors(editor: Editor) -> dict[str, Tensor]:
    """The whole tensors outside the transformer. If they are sharded, every rank must call this."""
    inside = f"{settings.pretrained_path(editor.index.model)}."
    outside = (tensor for tensor in editor.index.tensors if not tensor.path.startswith(inside))
    return {path: editor.values(tensor).cpu() for tensor in outside for path in tensor.paths}


def write_modules(encoder: Any, folder: Path, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Write what `encoder.save` does, but for the transformer's weights, config and tokenizer.

    `tensors` are those of `module_tensors`. A sharded encoder needs them.
    """
    tensors = module_tensors(Editor(encoder)) if tensors is None else tensors
    holder = settings.pretrained_path(encoder).partition(".")[0]
    with contextlib.ExitStack() as stack:
        for name, module in encoder.named_children():
            if name == holder:
                save = lambda path, save=module.save_config, **_: save(path)  # noqa: E731
                stack.enter_context(mock.patch.dict(vars(module), save=save))
            else:
                pairs = ((path.partition("."), values) for path, values in tensors.items())
                state = {key: values for (first, _, key), values in pairs if first == name}
                stack.enter_context(mock.patch.dict(vars(module), state_dict=state.copy))
        encoder.save(str(folder), create_model_card=False)


def wrap(model: PreTrainedModel, saved: Saved, trust_remote_code: bool) -> nn.Sequential:
    """The folder's encoder, with `model` as its transformer.

    sentence-transformers builds one only from a whole model's folder, so it is given one of links.
    """
    name = saved.description.wrapper or ""
    with failing_as(
        f"it holds a {name}, whose library is missing", "Install sentence-transformers."
    ):
        import sentence_transformers
    cls: Any = getattr(sentence_transformers, name, None)
    if nn.Sequential not in getattr(cls, "__mro__", ()):
        raise SliceError(f"sentence-transformers has no class {name!r}.")
    source = checkpoint_of(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as whole:
        shutil.copytree(saved.path / FOLDER, whole, dirs_exist_ok=True)
        _drop_loading_options(Path(whole))
        links = [saved.path / file for file in saved.description.files if file != PEFT_CONFIG]
        for pattern in ("config.json", "model*.safetensors*", "pytorch_model*", "*.py"):
            links += source.folder.glob(pattern) if source.folder else ()
        for file in links:
            if file.parent in (saved.path, source.folder) and not Path(whole, file.name).exists():
                Path(whole, file.name).symlink_to(file.absolute())
        options = {"dtype": model.dtype, "variant": source.variant}
        local = {"device": "cpu", "local_files_only": True}
        with failing_as(f"its {name} is damaged, or cannot be loaded here"):
            encoder = cls(whole, trust_remote_code=trust_remote_code, model_kwargs=options, **local)
    replace_transformer(encoder, model, model.device)
    return encoder


def replace_transformer(encoder: nn.Sequential, model: nn.Module, device: torch.device) -> None:
    """Put `model` in the encoder where its transformer was, and move only the other modules."""
    path = settings.pretrained_path(encoder)
    encoder.set_submodule(path, nn.Identity())
    encoder.to(device).set_submodule(path, model)


def _drop_loading_options(folder: Path) -> None:
    for file in folder.glob("sentence_*_config.json"):
        with contextlib.suppress(ValueError, AttributeError):  # its reader will say what is wrong
            fields = json.loads(file.read_text(encoding="utf-8")).items()
            kept = {name: value for name, value in fields if name not in _LOADING_OPTIONS}
            file.write_text(json.dumps(kept), encoding="utf-8")
