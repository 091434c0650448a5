"""`save`: a folder that holds what differs from an mlx-lm model's base, and names that base."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.files import save_file
from slicenn._core.files.encoding import IN_FOLDER, File, as_path
from slicenn._core.folders import checkpoint, config_diff, write_folder
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.folders.write_folder import staged
from slicenn._core.model.weight import dtype_name
from slicenn._core.tables import token_files
from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.mlx._compat.internals import inner_tokenizer
from slicenn.mlx._module.weights import ModelIndex, modules
from slicenn.mlx.lm import _adapters
from slicenn.mlx.lm._tables import Vocabulary

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import PreTrainedTokenizerBase

# Where `load` leaves a folder's changes to the two configs, most of which mlx-lm has no place for.
LOADED_SETTINGS = "_slicenn_settings"


def save(
    model: nn.Module, tokenizer: TokenizerWrapper | PreTrainedTokenizerBase | None, folder: File
) -> None:
    """Save what was trained as a small folder, which `load` opens in one line.

    ```py
    save(model, tokenizer, "german")
    model, tokenizer = load("german")  # or slicenn.hf.load, for transformers
    ```

    The folder holds the regions and whatever else differs from the base, any LoRA or DoRA, the
    tokenizer with its end tokens, the base's name, and a model card.

    Args:
        model: From `mlx_lm.load` or `load`, quantized or not. It does not change.
        tokenizer: The one that came with the model. An mlx-lm model does not know its own name,
            so the base's name is taken from here. With None, the folder has the tokenizer that
            the model's tokens were added to, or none.
        folder: Made if it is missing. Its other files stay, and a failure leaves it as it was.

    Raises:
        SliceError: If the folder is the base's own or cannot be written, or where `save_regions`
            raises it.
    """
    target, layers = as_path(folder), _adapters.adapter_layers(model)
    stock = _adapters.without_adapters(model)
    vocabulary, given = Vocabulary(stock), inner_tokenizer(tokenizer)
    with_tokens = vocabulary.tokenizer_for_rows(given)
    inner = with_tokens if given is None else given
    description = _describe(stock, inner if tokenizer is None else tokenizer)
    checkpoint.identify(model, description.base.name).check_not_overwritten(target)
    with staged(target) as staging:
        staging.open()
        file = staging.path / IN_FOLDER
        if with_tokens is None:  # `list` keeps every leaf, and allows that there are none
            save_file.save(vocabulary.editor, file, adjust=list)
        else:
            token_files.save_with_tokens(vocabulary, with_tokens, file, adjust=list)
        if inner is not None:
            write_tokenizer(inner, staging.path, None)
        adapters = {"default": _adapters.save_adapter(layers, staging.path)} if layers else {}
        write_folder.finish(staging, dataclasses.replace(description, adapters=adapters))


def float_dtype(model: nn.Module) -> str | None:
    """The name of the dtype that the model computes in, which is that of its first float weight."""
    dtypes = (weight.dtype for weight in ModelIndex(model).weights)
    return next((dtype_name(d) for d in dtypes if mx.issubdtype(d, mx.floating)), None)


def _describe(
    model: nn.Module, tokenizer: TokenizerWrapper | PreTrainedTokenizerBase | None
) -> Description:
    source = checkpoint.identify(model, getattr(tokenizer, "name_or_path", None))
    stock = _stock_config(source.folder)
    config, generation_config = map(dict, vars(model).get(LOADED_SETTINGS, ({}, {})))
    args = getattr(model, "args", None)
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        stock_args = type(args).from_dict(copy.deepcopy(stock)) if stock else None  # type: ignore[attr-defined]
        before = {} if stock_args is None else dataclasses.asdict(stock_args)
        config |= config_diff.diff_config(before, dataclasses.asdict(args))
    if tokenizer is not None:
        ends = {*as_ids(tokenizer.eos_token_id), *as_ids(getattr(tokenizer, "eos_token_ids", None))}
        if ends and ends != set(as_ids(stock.get("eos_token_id"))):
            generation_config["eos_token_id"] = sorted(ends)
    base = Base(
        source.name,
        source.revision,
        class_name=(stock.get("architectures") or ["AutoModelForCausalLM"])[0],
        dtype=float_dtype(model),
        quantization=_quantization(model, stock),
    )
    return Description(base, config, generation_config, None if tokenizer is None else "tokenizer")


def _stock_config(folder: Path | None) -> Json:
    """The base's config, as `load` reads it. Without its files, every setting counts as changed."""
    from mlx_lm.utils import load_config

    if folder is None or not (folder / "config.json").is_file():
        return {}
    return config_diff.with_flat_rope(load_config(folder))


def _quantization(model: nn.Module, stock: Json) -> Json | None:
    """How the model is quantized. If its base holds floats, that is told for each layer."""
    layers = {
        path: {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        for path, layer in modules(model)
        if all(hasattr(layer, name) for name in ("group_size", "bits", "mode"))
    }
    if not layers:
        return None
    found = {"quant_method": "mlx", "bits": min(each["bits"] for each in layers.values())}
    return found if stock.get("quantization") else found | {"layers": layers}
