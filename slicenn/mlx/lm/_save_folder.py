"""`save`: a folder that holds what differs from an mlx-lm model's base, and names that base."""

from __future__ import annotations

import copy
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders import checkpoint, config_diff, saved_folder
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.description import Base, Description
from slicenn._core.folders.hub import first_line
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.model import base, difference
from slicenn._core.model.difference import Difference, Stock, StockTensor
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.mlx._compat.internals import inner_tokenizer
from slicenn.mlx._module.weights import ModelIndex, Weight, modules
from slicenn.mlx.lm import _adapters
from slicenn.mlx.lm._tables import Vocabulary

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import PreTrainedTokenizerBase

# Where `load` leaves a folder's changes to the two configs, most of which mlx-lm has no place for.
LOADED_SETTINGS = "_slicenn_settings"


def save(
    model: nn.Module,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase | None,
    folder: File,
    **options: Any,
) -> None:
    """Save the model's difference from its checkpoint as a folder, which `load` opens in one line.

    ```py
    save(model, tokenizer, "german")
    model, tokenizer = load("german")  # or slicenn.hf.load, for transformers
    ```

    The folder holds the regions and whatever else differs from the checkpoint, whenever that arose.
    It also has any LoRA or DoRA, the tokenizer with its end tokens, the checkpoint's name, and a
    model card. Each save reads the checkpoint again. If that fails, it warns, and saves every
    weight.

    Args:
        model: From `mlx_lm.load` or `load`, quantized or not.
        tokenizer: The one that came with the model. An mlx-lm model does not know its checkpoint,
            so that is taken from here. With None, the folder has the tokenizer that the model's
            tokens were added to, or none.
        folder: Made if it is missing. Its other files stay, and a failure leaves it as it was.
        options: As for `slicenn.hf.save`. The tokenizer from `mlx_lm.load` makes them needless.

    Raises:
        SliceError: If the folder holds a whole model, has a file in the way that slicenn did not
            write, or cannot be written; or where `save_regions` raises it.
    """
    saved_folder.check_options(options)
    target, layers = as_path(folder), _adapters.adapter_layers(model)
    vocabulary, given = Vocabulary(_adapters.without_adapters(model)), inner_tokenizer(tokenizer)
    editor, inner = (
        vocabulary.editor,
        vocabulary.tokenizer_for_rows(None) if given is None else given,
    )
    editor.index.check_enabled()
    source = checkpoint.identify(model, getattr(inner, "name_or_path", None), **options)
    source.check_not_overwritten(target)
    description = _describe(editor.index, source, inner if tokenizer is None else tokenizer)
    if layers:
        description = dataclasses.replace(description, adapters=_adapters.describe_adapter(layers))
    differing, failure = _difference(editor.index, source, description.config)

    def write_others(staging: Path) -> None:
        if inner is not None:
            write_tokenizer(inner, staging, None)
        if layers:
            _adapters.save_adapter(layers, staging)

    regions = functools.partial(saved_folder.write_regions, editor, vocabulary, given, differing)
    saved_folder.write(target, editor, description, regions, write_others)
    if source.name is not None:
        saved_folder.explain_size(model, source.name, differing, failure)


def config_to_build(stock: Json, changes: Json) -> Json:
    """The base's config with a folder's changes, but for those that wait for its new tokens."""
    early = config_diff.without_vocabulary_changes(changes, stock.get("vocab_size"))
    return config_diff.with_flat_rope(config_diff.apply_diff(stock, early))


def float_dtype(index: ModelIndex) -> str | None:
    """The name of the dtype that the model computes in, which is that of its first float weight."""
    dtypes = (weight.dtype for weight in index.weights)
    return next((dtype_name(d) for d in dtypes if mx.issubdtype(d, mx.floating)), None)


def _difference(
    index: ModelIndex, source: Checkpoint, changes: Json
) -> tuple[Difference[Weight], str | None]:
    """The model's difference from its checkpoint, and the cause if that cannot be opened."""
    if source.name is None:
        return difference.from_record(index), None
    try:
        stock, failure = _read_checkpoint(index, source.folder, changes), None
    except Exception as error:  # MLX's errors, json's and the model's own share no class
        stock, failure = {}, first_line(error)
    pairs = difference.stock_tensors(index, stock)
    # Weights that the checkpoint has packed can be compared too.
    pairs |= {w: stock[w.path] for w in index.weights if w.packed and w.path in stock}
    return difference.from_checkpoint(index, pairs, {}), failure


def _read_checkpoint(index: ModelIndex, folder: Path | None, changes: Json) -> Stock:
    """Load the checkpoint as `load` would, but lazily, and let go of each array once it is read."""
    from mlx_lm.utils import load_model

    if folder is None:
        raise FileNotFoundError("its files are not on this disk")
    config = config_to_build(_stock_config(folder), changes) | {"model_file": None}
    classes = type(index.model), type(index.model.args)
    high, low = mx.random.state[0].tolist()
    try:
        model, _ = load_model(folder, True, False, config, lambda config: classes)
    finally:
        mx.random.seed(high << 32 | low)  # building a model draws from the user's random numbers
    if dtype := float_dtype(index):
        model.set_dtype(getattr(mx, dtype))
    stock, tensors = {}, ModelIndex(model).tensors
    shapes = {tensor: tensor.shape for tensor in tensors}
    for tensor in sorted(tensors, key=lambda tensor: not tensor.packed):
        checksums = base.measure(index.measurer, [tensor])[tensor].checksums
        given = StockTensor(shapes[tensor], True, shapes[tensor], checksums)
        stock |= dict.fromkeys(tensor.paths, given)
        tensor.substitute(REST, mx.zeros(0))
    return stock


def _describe(
    index: ModelIndex,
    source: Checkpoint,
    tokenizer: TokenizerWrapper | PreTrainedTokenizerBase | None,
) -> Description:
    model, stock = index.model, _stock_config(source.folder)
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
    origin = Base(
        source.name,
        source.revision,
        class_name=(stock.get("architectures") or ["AutoModelForCausalLM"])[0],
        subfolder=source.subfolder,
        variant=source.variant,
        dtype=float_dtype(index),
        quantization=_quantization(model, stock),
    )
    return Description(
        origin, config, generation_config, None if tokenizer is None else "tokenizer"
    )


def _stock_config(folder: Path | None) -> Json:
    """The base's config, as `load` reads it. Without its files, every setting counts as changed."""
    from mlx_lm.utils import load_config

    if folder is None:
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
    summary = {"quant_method": "mlx", "bits": min(layer["bits"] for layer in layers.values())}
    return summary if stock.get("quantization") else summary | {"layers": layers}
