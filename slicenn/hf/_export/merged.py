"""`export_merged`: a trained model as a stock checkpoint, for programs that lack slicenn."""

from __future__ import annotations

import copy
import json
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from slicenn._core.errors import SliceError, about, listing
from slicenn._core.files.encoding import IN_FOLDER, File, as_path
from slicenn._core.folders import config_diff, hub
from slicenn._core.folders.write_folder import staged
from slicenn._core.selector import join
from slicenn.hf._folders import save_folder
from slicenn.hf._folders.save_folder import Processor
from slicenn.hf._model import settings
from slicenn.hf._model.adapters import (
    adapter_holder,
    adapter_state,
    describe_adapters,
    is_disabled,
    load_adapters,
    save_adapters,
)
from slicenn.hf._model.tables import vocabulary_or_none
from slicenn.torch._compat.distributed import gathered, on_first_rank
from slicenn.torch._module.weights import Weight
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.configs import nested

# PEFT keeps the stock module under these names, inside a wrapper that has taken its place.
_WRAPPED = ("original_module", "token_adapter")


def export_merged(model: nn.Module, tokenizer: Processor | None, folder: File) -> None:
    """Write a stock checkpoint, which transformers, mlx-lm, vLLM and llama.cpp's converter take.

    ```py
    export_merged(model, tokenizer, "served")
    pipeline("text-generation", "served")  # needs no slicenn
    ```

    Regions and active PEFT adapters are merged into the weights, in the model's dtype, and
    quantized weights become floats. The merging is done on a copy on the CPU. On a model that DDP
    wraps or FSDP2 shards, every rank must call this, and the first one writes.

    Args:
        model: A transformers model, which may be wrapped. It does not change.
        tokenizer: A tokenizer, a processor or None, as for `save`.
        folder: Made if it is missing. A model in it is replaced, unless the export fails.

    Raises:
        SliceError: If the model's class and config do not describe its weights, or an adapter
            cannot be merged; or if the folder cannot be written, or holds the base, an adapter or
            what `save` wrote.
    """
    write_merged(model, tokenizer, as_path(folder), {})


def check_folder(folder: Path, model: PreTrainedModel) -> None:
    """Refuse the model's base, and a folder whose files would change a whole model in it."""
    settings.source_of(model).check_not_overwritten(folder)
    for name in (IN_FOLDER, hub.PEFT_CONFIG):
        if (folder / name).exists():
            raise SliceError(
                f"{folder}: it holds {name}, which would be loaded on top of the merged model. "
                "Name another folder."
            )


def write_merged(
    model: nn.Module, tokenizer: Processor | None, target: Path, copies: Mapping[str, Path]
) -> None:
    """Do what `export_merged` does, and put a copy of each of `copies` there under its name."""
    pretrained = settings.pretrained_model(model)
    if pretrained is None:
        raise SliceError(
            f"expected a transformers model, not a {type(model).__name__}. For other models, call "
            "merge() and save the state dict."
        )
    check_folder(target, pretrained)
    vocabulary = vocabulary_or_none(model)
    processor = save_folder.processor_to_export(vocabulary, tokenizer)
    holder = adapter_holder(model)
    if holder is not None and any(c.is_prompt_learning for c in holder.peft_config.values()):
        raise SliceError("a learned prompt cannot be merged into weights. Use save().")
    adapter_tensors = {} if holder is None else adapter_state(holder)
    if holder is not None and is_disabled(holder):
        holder = None
    stock = _stock_copy(model, pretrained)
    end = save_folder.new_end_token(vocabulary, save_folder.tokenizer_in(processor))
    if (generation_config := settings.generation_config_of(pretrained, end)) is not None:
        stock.generation_config = generation_config

    def write() -> None:
        tied = [c for _, c in nested(stock.config) if getattr(c, "tie_word_embeddings", False)]
        merged = stock if holder is None else _with_adapters_merged(stock, holder, adapter_tensors)
        if tied:
            _tie_if_equal(merged, tied)
        staging.open()
        merged.save_pretrained(staging.path)
        file = staging.path / "config.json"
        config = config_diff.with_flat_rope(json.loads(file.read_text(encoding="utf-8")))
        file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        if processor is not None:
            processor.save_pretrained(staging.path)
        for name, source in copies.items():
            (staging.path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, staging.path / name)
        staging.commit(replace_model=True)

    with staged(target) as staging:
        on_first_rank(model, write)


def _stock_copy(model: nn.Module, pretrained: PreTrainedModel) -> PreTrainedModel:
    """A model of the stock class on the CPU, with whole float weights and without any adapter.

    A weight that is neither split nor quantized shares its memory, if it is on the CPU already.
    """
    config, dtype = copy.deepcopy(pretrained.config), settings.model_dtype(pretrained)
    for _, each in nested(config):
        for field in ("quantization_config", "_pre_quantization_dtype"):
            vars(each).pop(field, None)
        each.dtype = dtype
    cls = settings.model_class(pretrained)
    with torch.device("meta"), torch.random.fork_rng([]):
        stock = cls(config)
    empty = dict(stock.named_parameters(remove_duplicate=False))
    empty |= stock.named_buffers(remove_duplicate=False)
    tensors = _stock_tensors(model, dtype)
    persistent = stock.state_dict().keys()
    shapes = {path: tuple(values.shape) for path, values in tensors.items()}
    odd = [path for path in shapes if path not in empty]
    odd += [path for path in persistent if shapes.get(path) != tuple(empty[path].shape)]
    if odd:
        raise SliceError(
            f"a {cls.__name__} that is built from the model's config has other tensors at "
            f"{listing(odd, 3)}, so from_pretrained() could not load the export. Use save(), or "
            "merge() and your own loading code."
        )
    stock.load_state_dict({path: tensors[path] for path in persistent}, assign=True)
    return stock.eval()


def _stock_tensors(model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Every parameter and buffer outside the adapters, whole, under its path in the stock model."""
    editor, found = Editor(model), dict[str, Tensor]()
    editor.index.check_enabled()
    for weight in editor.index.weights:
        if not editor.index.is_adapter(weight):
            found |= dict.fromkeys(weight.paths, _floats(editor, weight, dtype))
    holder = adapter_holder(model)
    adapters = set(() if holder is None else holder.peft_config)
    for path, module in editor.index.modules().items():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if adapters.isdisjoint(join(path, name).split(".")):
                found[join(path, name)] = gathered(buffer.detach()).cpu()
    return {
        ".".join(part for part in path.split(".") if part not in _WRAPPED): values
        for path, values in found.items()
    }


def _floats(editor: Editor, weight: Weight, dtype: torch.dtype) -> Tensor:
    with about(weight.path):
        weight.check_has_values()
    return editor.values(weight).to("cpu", dtype if weight.packed else None)


def _with_adapters_merged(
    stock: PreTrainedModel, holder: nn.Module, state: dict[str, Tensor]
) -> PreTrainedModel:
    """Have PEFT merge the active adapters of `holder`, whose tensors are `state`, into `stock`."""
    adapters = {name: a for name, a in describe_adapters(holder).items() if a.active}
    # PEFT merges in place. That must reach neither the live model nor a layer that is tied.
    for parameter in stock.parameters():
        parameter.data = parameter.data.clone()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would speak of this copy, and of its ties
        save_adapters(holder, state, Path(scratch))
        return load_adapters(
            stock, Path(scratch), adapters, stock.state_dict().keys()
        ).merge_and_unload()


def _tie_if_equal(model: PreTrainedModel, tied: list[PretrainedConfig]) -> None:
    """Tie the head to the embedding only if the two are still equal, and say so in `tied`.

    Those are the configs that asked for the tie. A server that reads one would skip the head.
    """
    head = model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    embedding = None if weight is None else model.get_input_embeddings().weight
    differs = False
    if weight is not None and embedding is not None and weight.shape == embedding.shape:
        differs = not torch.equal(weight, embedding)
        head.weight = weight if differs else embedding
    for config in tied:
        config.tie_word_embeddings = not differs
