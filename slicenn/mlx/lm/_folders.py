"""`save` and `load`: folders that hold what differs from an mlx-lm model's checkpoint."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import needs_extra
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders import checkpoint, config_diff, hub, saved_folder
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.description import Adapter, Base, Description, ProcessorKind
from slicenn._core.folders.hub import Saved, first_line
from slicenn._core.folders.saved_folder import Changes
from slicenn._core.folders.special_tokens import as_ids
from slicenn._core.model import base, difference
from slicenn._core.model.difference import Stock, StockTensor
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Json
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.mlx._compat.internals import inner_tokenizer, refresh_detokenizer
from slicenn.mlx._module.weights import ModelIndex, Weight, modules
from slicenn.mlx._surgery.weight_editor import Editor
from slicenn.mlx.lm import _adapters
from slicenn.mlx.lm._tables import Vocabulary

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper
    from transformers import PreTrainedTokenizerBase

# Where `load` leaves a folder's changes to the two configs, most of which mlx-lm has no place for.
_LOADED_SETTINGS = "_slicenn_settings"
_DTYPES = ("float16", "bfloat16", "float32")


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
    editor = vocabulary.editor
    inner = vocabulary.tokenizer_for_rows(None) if given is None else given
    editor.index.check_enabled()
    source = checkpoint.identify(model, getattr(inner, "name_or_path", None), **options)
    source.check_not_overwritten(target)
    described = _describe(editor.index, source, inner if tokenizer is None else tokenizer, layers)
    changes = _compare(editor.index, source, described)

    def write_others(staging: Path) -> None:
        if inner is not None:
            write_tokenizer(inner, staging, None)
        if layers:
            _adapters.save_adapter(layers, staging)

    saved_folder.write(target, editor, vocabulary, given, changes, write_others)
    saved_folder.explain_size(model, changes)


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
    vars(model)[_LOADED_SETTINGS] = (description.config, description.generation_config)
    model.eval()
    return model, tokenizer


def load_tokenizer(saved: Saved, end_ids: list[int], options: Json) -> TokenizerWrapper | None:
    """The folder's tokenizer in mlx-lm's wrapper, if it has one."""
    with needs_extra("mlx"):
        from mlx_lm import utils

    if not (saved.description.processor and (saved.path / "tokenizer_config.json").is_file()):
        return None
    with hub.failing_as("its tokenizer is damaged, or cannot be loaded here"):
        return utils.load_tokenizer(saved.path, {"trust_remote_code": False} | options, end_ids)


def _config_to_build(stock: Json, changes: Json) -> Json:
    """The base's config with a folder's changes, but for those that wait for its new tokens."""
    early = config_diff.before_growth(changes, stock.get("vocab_size"))
    return config_diff.with_flat_rope(config_diff.apply_diff(stock, early))


def _float_dtype(index: ModelIndex) -> str | None:
    """The name of the dtype that the model computes in, which is that of its first float weight."""
    dtypes = (weight.dtype for weight in index.weights)
    return next((dtype_name(d) for d in dtypes if mx.issubdtype(d, mx.floating)), None)


def _compare(index: ModelIndex, source: Checkpoint, described: Description) -> Changes:
    if source.name is None:
        return Changes(difference.from_record(index), described)
    try:
        stock, failure = _read_checkpoint(index, source.folder, described.config), None
    except Exception as error:  # MLX's errors, json's and the model's own share no class
        stock, failure = {}, first_line(error)
    # Weights that the checkpoint has packed can be compared too.
    packed = {w: stock[w.path] for w in index.weights if w.packed and w.path in stock}
    pairs = difference.paired(index, stock) | packed
    return Changes(difference.from_checkpoint(index, pairs, {}), described, failure)


def _read_checkpoint(index: ModelIndex, folder: Path | None, changes: Json) -> Stock:
    """Load the checkpoint as `load` would, but lazily, and let go of each array once it is read."""
    from mlx_lm.utils import load_model

    if folder is None:
        raise FileNotFoundError("its files are not on this disk")
    config = _config_to_build(_stock_config(folder), changes) | {"model_file": None}
    classes = type(index.model), type(index.model.args)
    high, low = cast(Any, mx.random.state)[0].tolist()
    try:
        model, _ = load_model(folder, True, False, config, lambda config: classes)
    finally:
        mx.random.seed(high << 32 | low)  # building a model draws from the user's random numbers
    if dtype := _float_dtype(index):
        model.set_dtype(getattr(mx, dtype))
    stock, tensors = dict[str, StockTensor](), ModelIndex(model).tensors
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
    layers: dict[str, nn.Module],
) -> Description:
    model, stock = index.model, _stock_config(source.folder)
    config, generation_config = map(dict, vars(model).get(_LOADED_SETTINGS, ({}, {})))
    args = getattr(model, "args", None)
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        stock_args = type(args).from_dict(copy.deepcopy(stock)) if stock else None  # type: ignore[attr-defined]
        before = {} if stock_args is None else dataclasses.asdict(stock_args)
        config |= config_diff.diff_config(before, dataclasses.asdict(args))
    if tokenizer is not None:
        ends = {*as_ids(tokenizer.eos_token_id), *as_ids(getattr(tokenizer, "eos_token_ids", None))}
        if ends and ends != set(as_ids(stock.get("eos_token_id"))):
            generation_config["eos_token_id"] = sorted(ends)
    class_name = (stock.get("architectures") or ["AutoModelForCausalLM"])[0]
    origin = Base(*source[:4], class_name, _float_dtype(index), _quantization(model, stock))
    processor: ProcessorKind | None = None if tokenizer is None else "tokenizer"
    trains = any("lora_a" in layer.trainable_parameters() for layer in layers.values())
    adapters = {"default": Adapter(trainable=trains)} if layers else {}
    return Description(origin, config, generation_config, processor, adapters)


def _stock_config(folder: Path | None) -> Json:
    """The base's config, as `load` reads it. Without its files, every setting counts as changed."""
    from mlx_lm.utils import load_config

    try:
        return {} if folder is None else config_diff.with_flat_rope(load_config(folder))
    except (OSError, ValueError):
        return {}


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
        wanted = _config_to_build(stock, description.config)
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
    if base.dtype in _DTYPES and base.dtype != _float_dtype(ModelIndex(model)):
        model.set_dtype(getattr(mx, base.dtype))
    quantization = base.quantization or {}
    if quantization.get("quant_method") == "mlx" and (layers := quantization.get("layers")):
        nn.quantize(
            model, class_predicate=lambda p, m: hasattr(m, "to_quantized") and layers.get(p, False)
        )
