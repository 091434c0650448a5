"""`load`: a saved folder's base in mlx-lm, with all that the folder holds put on it."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, needs_extra
from slicenn._core.files.encoding import File
from slicenn._core.folders import checkpoint, hub, saved_folder
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.hub import Saved, first_line
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Json
from slicenn.mlx._compat.internals import inner_tokenizer, refresh_detokenizer
from slicenn.mlx._module.weights import ModelIndex, Weight
from slicenn.mlx._surgery.weight_editor import Editor
from slicenn.mlx.lm import _adapters
from slicenn.mlx.lm._save_folder import LOADED_SETTINGS, config_to_build, float_dtype
from slicenn.mlx.lm._tables import Vocabulary

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

_DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}


def load(
    source: File, *, base: File | None = None, **options: Any
) -> tuple[nn.Module, TokenizerWrapper | None]:
    """Load a model and its tokenizer from a folder that `save` wrote, here or in `slicenn.hf`.

    ```py
    model, tokenizer = load("german")
    model, tokenizer = load("german", base="mlx-community/SmolLM2-135M-Instruct-8bit")
    ```

    The base is loaded by its name, in the dtype that it was saved in. Layers that MLX had
    quantized are quantized again. The folder cannot turn on `trust_remote_code`.

    Args:
        source: The folder or its Hub id.
        base: Another name or path for the base. A folder from slicenn 0.2 needs it.
        options: For `mlx_lm.load` of the base, such as `revision` or `model_config`.
            `check_base=False` takes a base whose values are not those that were trained on.

    Returns:
        The model in eval mode, and the tokenizer, or None if none was saved. What was saved as
        trainable is trainable, and all else is frozen.

    Raises:
        SliceError: If the folder is missing, damaged or not slicenn's, or has an adapter that
            mlx-lm cannot run; or if the base cannot be loaded or is not the model that was trained.
    """
    with saved_folder.opened(source, base, options) as folder:
        saved, description = folder.saved, folder.saved.description
        model, config = _load_base(description, folder.base_name, folder.options)
        ends = description.generation_config.get("eos_token_id", config.get("eos_token_id"))
        tokenizer = load_tokenizer(saved, as_ids(ends), options.get("tokenizer_config") or {})
        model.freeze()
        folder.load_regions(
            Editor(model), lambda: Vocabulary(model), inner_tokenizer(tokenizer), _widen
        )
        if tokenizer is not None:
            refresh_detokenizer(tokenizer)
        if description.adapters:
            _adapters.load_adapter(model, saved.path, description.adapters)
    vars(model)[LOADED_SETTINGS] = (description.config, description.generation_config)
    model.eval()
    return model, tokenizer


def load_tokenizer(saved: Saved, end_ids: list[int], options: Json) -> TokenizerWrapper | None:
    """The folder's tokenizer in mlx-lm's wrapper, if it has one."""
    with needs_extra("mlx"):
        from mlx_lm import utils

    if not (saved.description.processor and (saved.path / "tokenizer_config.json").is_file()):
        return None
    try:
        return utils.load_tokenizer(saved.path, {"trust_remote_code": False} | options, end_ids)
    except Exception as error:  # tokenizers raises nothing more specific
        raise SliceError(
            f"its tokenizer is damaged, or cannot be loaded here ({first_line(error)})."
        ) from error


def _load_base(description: Description, name: str, options: Json) -> tuple[nn.Module, Json]:
    """The base with the saved settings, dtype and quantization, and its config."""
    with needs_extra("mlx"):
        import mlx_lm

    with hub.loading_base(name):
        options.pop("variant", None)  # mlx-lm reads whatever weights the folder has
        folder = _download(name, options.pop("revision", None), options.pop("subfolder", ""))
        stock = mlx_lm.utils.load_config(folder)
        if "model_file" in stock and not options.get("trust_remote_code"):
            raise ValueError("it runs code of its own, which needs trust_remote_code=True")
        wanted = config_to_build(stock, description.config)
        options["model_config"] = wanted | (options.get("model_config") or {})
        trust = {"trust_remote_code": bool(options.get("trust_remote_code"))}
        options["tokenizer_config"] = trust | (options.get("tokenizer_config") or {})
        model, _, config = mlx_lm.load(str(folder), return_config=True, **options)
    checkpoint.remember(model, checkpoint.identify(model, str(folder)))
    _set_precision(model, description.base)
    return model, config


def _download(name: str, revision: str | None, subfolder: str) -> Path:
    """The base's folder on this disk, with the files that mlx-lm reads."""
    if Path(name).is_dir():
        return Path(name, subfolder)
    from huggingface_hub import snapshot_download

    kinds = ("*.json", "model*.safetensors", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jinja")
    patterns = [PurePosixPath(subfolder, kind).as_posix() for kind in kinds]
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns), subfolder)


def _widen(tensor: Weight, dtype: mx.Dtype) -> None:
    tensor.substitute(REST, tensor.array(REST).astype(dtype))


def _set_precision(model: nn.Module, base: Base) -> None:
    if base.dtype in _DTYPES and base.dtype != float_dtype(ModelIndex(model)):
        model.set_dtype(_DTYPES[base.dtype])
    quantization = base.quantization or {}
    if quantization.get("quant_method") == "mlx" and (layers := quantization.get("layers")):
        nn.quantize(
            model, class_predicate=lambda p, m: hasattr(m, "to_quantized") and layers.get(p, False)
        )
