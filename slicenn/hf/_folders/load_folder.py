"""`load`: a saved folder's base from its name, with all that the folder holds put on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, listing
from slicenn._core.files import load_file
from slicenn._core.files.encoding import File
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.folders import checkpoint, hub, saved_folder
from slicenn._core.folders.description import Base
from slicenn._core.folders.hub import Saved
from slicenn._core.folders.saved_folder import Opened
from slicenn._core.partition import REST
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn.hf._folders import sentence_modules
from slicenn.hf._folders.save_folder import PROCESSORS, Processor, new_end_token, tokenizer_in
from slicenn.hf._model import adapters, settings
from slicenn.hf._model.tables import Vocabulary, vocabulary_or_none
from slicenn.torch._module.weights import ModelIndex, Weight
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.pretrained import checkpoint_of, config_to_build, mismatched_paths

# The methods that quantize a float checkpoint while it loads, and whose weights can hold regions.
_QUANTIZERS = ("bitsandbytes", "torchao")
# PEFT makes these modules, so any regions in them are loaded after the adapter.
_IN_ADAPTER = frozenset({"modules_to_save", "prompt_encoder"})


def load(
    source: File, *, base: File | None = None, **options: Any
) -> tuple[nn.Module, Processor | None]:
    """Load a model and its tokenizer from a folder that `save` or `with_regions` wrote.

    ```py
    model, tokenizer = load("german")
    model, tokenizer = load("someone/german", dtype=torch.bfloat16, device_map="auto")
    ```

    The base is loaded by its name, in the class, dtype and quantization that it was saved in.
    A weight that was kept in a wider dtype than the model's stays so. The folder can name only
    a class of transformers, and cannot turn on `trust_remote_code`.

    Args:
        source: The folder or its Hub id. `slicenn.mlx.lm.save` may have written it.
        base: Another name or path for the base. A folder from slicenn 0.2 needs it.
        options: For the base's `from_pretrained`. `quantization_config=None` loads floats.
            `check_base=False` takes a base whose values are not those that were trained on.

    Returns:
        The model in eval mode, and the tokenizer or processor, or None if none was saved. What
        was saved as trainable is trainable, and all else is frozen. With an adapter, the model
        is a `PeftModel`. What was saved from a `SentenceTransformer` comes back as one.

    Raises:
        SliceError: If the folder is missing, damaged or not slicenn's, or if the base cannot be
            loaded or is not the model that was trained.
    """
    with saved_folder.opened(source, base, options) as folder, torch.inference_mode(False):
        saved, description = folder.saved, folder.saved.description
        trust = options.get("trust_remote_code") or False  # None would prompt
        processor = load_processor(saved, trust)
        model = pretrained = _load_base(folder, folder.options | {"trust_remote_code": trust})
        if description.wrapper is not None:
            model = sentence_modules.wrap(pretrained, saved, trust)
            processor = sentence_modules.processor_of(model)
        _untie(model, folder.manifest)
        model.requires_grad_(False)
        tokenizer = tokenizer_in(processor)
        folder._replace(manifest=without_adapters(folder.manifest)).load_regions(
            Editor(model), lambda: Vocabulary(model, tokenizer), tokenizer, _widen
        )
        settings.restore(pretrained, description, options)
        if description.base.class_name is None:  # such a folder lists no end tokens
            stop_at_new_end_token(pretrained, tokenizer)
        if description.adapters:
            model = with_adapters(model, saved, folder.manifest)
    return model.eval(), processor


def with_adapters(model: nn.Module, saved: Saved, manifest: Manifest) -> nn.Module:
    """The model in the folder's adapters. A `SentenceTransformer` gets them in place."""
    path = settings.pretrained_path(model)
    whole = (p for entry in manifest.weights if REST in entry.saved for p in entry.paths)
    restored = {p.removeprefix(path and f"{path}.") for p in whole}
    inner = model.get_submodule(path)
    adapted = adapters.load_adapters(inner, saved.path, saved.description.adapters, restored)
    if path:
        model.set_submodule(path, adapted)
    model = model if path else adapted
    if inside := tuple(filter(_is_in_adapter, manifest.weights)):
        regions = dataclasses.replace(manifest, weights=inside, buffers=())
        load_file.load(Editor(model), saved.regions, regions, check_base=False, undoable=False)
    return model


def load_processor(saved: Saved, trust_remote_code: bool) -> Processor | None:
    """The folder's tokenizer or processor, if it has one."""
    if (kind := saved.description.processor) is None:
        return None
    auto_class = getattr(transformers, PROCESSORS[kind][1])
    with hub.failing_as(f"its {kind} is damaged, or cannot be loaded here"):
        return auto_class.from_pretrained(saved.path, trust_remote_code=trust_remote_code)


def stop_at_new_end_token(model: PreTrainedModel, tokenizer: Tokenizer | None) -> None:
    """Have `generate` stop at the tokenizer's end token too, if it is new or was trained."""
    end = new_end_token(vocabulary_or_none(model), tokenizer)
    if end is not None and model.can_generate():
        model.generation_config = settings.generation_config_of(model, end)


def without_adapters(manifest: Manifest) -> Manifest:
    """The part of a folder's file that loads before its adapters do."""
    outside = (entry for entry in manifest.weights if not _is_in_adapter(entry))
    return dataclasses.replace(manifest, weights=tuple(outside))


def _is_in_adapter(entry: FileEntry) -> bool:
    return not _IN_ADAPTER.isdisjoint(entry.paths[0].split("."))


def _load_base(folder: Opened, options: dict[str, Any]) -> PreTrainedModel:
    name, description = folder.base_name, folder.saved.description
    base = description.base
    cls = None if base.class_name is None else _model_class(base.class_name)
    shapes = [(e.resized_from or e.base, _grown_shape(e)) for e in folder.manifest.weights]
    with hub.loading_base(name):
        config = options.pop("config", None) or _stock_config(cls, name, options)
        cls = cls or _model_class((config.architectures or ["AutoModel"])[0])
        defaults = _precision(base, config, options)
        config = config_to_build(config, description.config, shapes)
        # With a config object, `from_pretrained` would hand its fields on to the constructor.
        config.update({key: options.pop(key) for key in list(options) if _is_field(config, key)})
        # Other labels or sizes give some weights another shape. The folder must hold those whole.
        defaults["ignore_mismatched_sizes"] = True
        given = {key: value for key, value in (defaults | options).items() if value is not None}
        model, report = cls.from_pretrained(name, config=config, output_loading_info=True, **given)
    _check_complete(report, folder)
    if base.resized_to not in (None, getattr(config.get_text_config(), "vocab_size", None)):
        model.resize_token_embeddings(base.resized_to, mean_resizing=False)
    where = {option: options.get(option) for option in checkpoint.OPTIONS}
    checkpoint.remember(model, checkpoint_of(model, **where))
    return model


def _model_class(name: str) -> type[PreTrainedModel]:
    """The model class, or auto class, that transformers has under that name."""
    cls = getattr(transformers, name, None) if name.isidentifier() else None
    if isinstance(cls, type) and (issubclass(cls, PreTrainedModel) or name.startswith("AutoModel")):
        return cls
    raise SliceError(
        f"its model's class is {name!r}, which is no model class of transformers. Build the model "
        "yourself, and give it the folder with load_tokens() or load_regions()."
    )


def _stock_config(
    cls: type[PreTrainedModel] | None, name: str, options: Mapping[str, Any]
) -> transformers.PretrainedConfig:
    where = {key: options[key] for key in ("revision", "subfolder") if key in options}
    where |= hub.hub_options(options)
    trust = options["trust_remote_code"]
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust, **where)
    wanted = getattr(cls, "config_class", None)
    if wanted is None or isinstance(config, wanted):
        return config
    # The class may be one part of the base, as CLIP's text model is.
    if any(isinstance(value, wanted) for value in vars(config).values()):
        return wanted.from_pretrained(name, **where)
    raise SliceError(
        f"the base {name!r} is a {config.model_type} model, and the folder was trained on a "
        f"{wanted.model_type} model. {hub.NAME_THE_BASE}"
    )


def _is_field(config: transformers.PretrainedConfig, option: str) -> bool:
    own = ("dtype", "torch_dtype", "quantization_config")  # `from_pretrained` reads these itself
    return option not in own and (option == "num_labels" or option in vars(config))


def _precision(
    base: Base, config: transformers.PretrainedConfig, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Options that load the base in its saved dtype and quantization, unless others are given."""
    from transformers.quantizers import AutoQuantizationConfig

    if getattr(config, "quantization", None):
        raise ValueError("it is quantized for MLX")
    defaults: dict[str, Any] = {}
    if base.dtype in settings.DTYPES and "torch_dtype" not in options:
        defaults["dtype"] = getattr(torch, base.dtype)
    is_float = getattr(config, "quantization_config", None) is None
    is_open = is_float and "quantization_config" not in options
    if is_open and base.quantization and base.quantization.get("quant_method") in _QUANTIZERS:
        defaults["quantization_config"] = AutoQuantizationConfig.from_dict(base.quantization)
    return defaults


def _grown_shape(entry: FileEntry) -> Shape:
    return tuple(
        length + sum(growth.added for growth in entry.growth if growth.axis == axis)
        for axis, length in enumerate(entry.base)
    )


def _check_complete(report: Mapping[str, Any], folder: Opened) -> None:
    """Refuse a base if `from_pretrained` left a parameter random that the folder does not hold."""
    manifest = folder.manifest
    held = [*manifest.buffers, *(path for entry in manifest.weights for path in entry.paths)]
    if folder.saved.description.wrapper is not None:  # its paths begin with two names of its own
        held = [path.split(".", 2)[-1] for path in held]
    if lost := sorted(mismatched_paths(report).difference(held)):
        cause = f"the base {folder.base_name!r} has other shapes for {listing(lost, 3)}"
        raise SliceError(f"{cause}. {hub.NAME_THE_BASE}")


def _untie(model: nn.Module, manifest: Manifest) -> None:
    """Give a tied layer a weight of its own, if it had one in the model that was saved."""
    tied = {path: entry.paths for entry in manifest.weights for path in entry.paths}
    for weight in ModelIndex(model).weights:
        for owner in weight.owners:
            if weight.path not in tied.get(owner.path, weight.paths):
                setattr(owner.module, owner.name, nn.Parameter(weight.first_leaf.detach().clone()))


def _widen(tensor: Weight, dtype: torch.dtype) -> None:
    tensor.first_leaf.data = tensor.first_leaf.data.to(dtype)
