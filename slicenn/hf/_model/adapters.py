"""PEFT's adapters on a model that also has regions: finding, saving and loading them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.folders.description import Adapter
from slicenn._core.folders.hub import MLX_TENSORS, PEFT_PREFIX, PEFT_TENSORS, failing_as
from slicenn._core.partition import REST
from slicenn.torch import merge
from slicenn.torch._compat import zero
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.libraries import ancestor, holds_adapters
from slicenn.torch._module.split_module import using_regions_format
from slicenn.torch._module.weights import ModelIndex

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel


def adapter_holder(model: nn.Module) -> PeftModel | PreTrainedModel | None:
    """The module that holds the model's adapters: a `PeftModel`, or one after `add_adapter`."""
    return next((m for m in model.modules() if is_peft_model(m) or holds_adapters(m)), None)


def is_peft_model(module: nn.Module) -> bool:
    return ancestor(type(module), "peft", "PeftModel") is not None


def is_disabled(holder: nn.Module) -> bool:
    """Whether the model runs without its adapters, as it does under `disable_adapter()`."""
    return any(getattr(module, "disable_adapters", None) is True for module in holder.modules())


def describe_adapters(holder: PeftModel | PreTrainedModel) -> dict[str, Adapter]:
    """Each of the model's adapters, with its place in a saved folder.

    At the top, PEFT expects the one named "default", and transformers the active one.
    """
    active = holder.active_adapters if is_peft_model(holder) else holder.active_adapters()
    top = "default" if is_peft_model(holder) else active[0]
    folders = {name: "" if name == top else name for name in holder.peft_config}
    trainable = [path.split(".") for path, p in holder.named_parameters() if p.requires_grad]
    return {
        name: Adapter(folder, name in active, any(name in path for path in trainable))
        for name, folder in folders.items()
    }


def adapter_state(holder: PeftModel | PreTrainedModel) -> dict[str, Tensor]:
    """The state dict's entries that PEFT may pick from. If sharded, every rank must call this."""
    for path, module in holder.named_modules():
        if vars(module).get("merged_adapters"):
            raise SliceError(
                f"{path}: its adapter is merged into its weight, and would count twice. Call "
                "unmerge_adapter() or merge_and_unload() first."
            )
    names = set(holder.peft_config)
    # ZeRO-3 has no dense entries for the base's split weights, and PEFT needs none.
    in_base = [m for path, m in holder.named_modules() if names.isdisjoint(path.split("."))]
    parameters = dict(holder.named_parameters(remove_duplicate=False))
    partitioned = {key: p for key, p in parameters.items() if zero.is_partitioned(p)}
    with using_regions_format(in_base if partitioned else []):
        state = holder.state_dict() | partitioned
    return {
        key: gathered(zero.whole(value).clone())  # the entry of a split weight is lazy until then
        for key, value in state.items()
        if key.endswith(".bias") or not names.isdisjoint(key.split("."))
    }


def save_adapters(
    holder: PeftModel | PreTrainedModel, state: dict[str, Tensor], folder: Path
) -> None:
    """Write the adapters as PEFT lays them out, but never with the whole token tables."""
    if is_peft_model(holder):
        holder.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        return
    # transformers' own `save_pretrained` would write the tables of a vocabulary that has grown.
    from peft import get_peft_model_state_dict

    for name, adapter in describe_adapters(holder).items():
        entries = get_peft_model_state_dict(holder, state, name, save_embedding_layers=False)
        holder.peft_config[name].save_pretrained(folder / adapter.folder)
        tensors = {PEFT_PREFIX + key: values.contiguous() for key, values in entries.items()}
        safetensors.torch.save_file(tensors, folder / adapter.folder / PEFT_TENSORS)


def load_adapters(
    model: nn.Module, folder: Path, adapters: Mapping[str, Adapter], restored: Collection[str]
) -> PeftModel:
    """Wrap a model in the folder's adapters. Its own parameters keep their flags.

    `restored` are the paths of the weights that already have the values that they had in training.
    """
    from peft import PeftConfig, get_peft_model

    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    # An adapter may hold whole biases or tables, in which regions stored in fp32 are rounded.
    regions = (leaf for leaf in ModelIndex(model).leaves() if leaf.name != REST)
    exact = {leaf.array: leaf.array.detach().clone() for leaf in regions}
    wrapped = None
    for name, adapter in adapters.items():
        path = folder / adapter.folder
        if (path / MLX_TENSORS).is_file():
            raise SliceError(
                "its adapter is one of mlx-lm's that PEFT has no match for. Open the folder with "
                "slicenn.mlx.lm.load()."
            )
        if not (path / PEFT_TENSORS).is_file():  # PEFT would turn to a pickle, or to the Hub
            raise SliceError(f"the folder is damaged: adapter {name!r} lacks its {PEFT_TENSORS}.")
        with failing_as(f"adapter {name!r} is damaged, or does not fit the base"):
            config = PeftConfig.from_pretrained(str(path))
            if getattr(config, "megatron_config", None):  # PEFT would import the module it names
                raise ValueError("it is for Megatron")
            if _changed_base_is_restored(config, path, restored):
                config.init_lora_weights = True
            config.inference_mode = config.is_prompt_learning
            config.base_model_name_or_path = None  # PEFT would warn of a base that has moved
            if wrapped is None:
                wrapped = get_peft_model(model, config, name)
            else:
                wrapped.add_adapter(name, config)
            _merge_copies(wrapped)
            wrapped.load_adapter(str(path), name, is_trainable=not config.is_prompt_learning)
    assert wrapped is not None
    with torch.no_grad():
        for leaf, values in exact.items():
            leaf.copy_(values)
    if wrapped.active_peft_config.is_prompt_learning and wrapped.word_embeddings is None:
        # PEFT looks for a parameter with a row for each token, which a split table may not have.
        wrapped.word_embeddings = wrapped.get_input_embeddings()
    active = [name for name, adapter in adapters.items() if adapter.active]
    if len(active) == 1:
        wrapped.set_adapter(active[0])
    elif active:
        wrapped.base_model.set_adapter(active)
    trainable = {name for name, adapter in adapters.items() if adapter.trainable}
    for key, parameter in wrapped.named_parameters():
        can_train = parameter.requires_grad or key.startswith("prompt_encoder.")
        in_trainable = can_train and not trainable.isdisjoint(key.split("."))
        parameter.requires_grad_(flags.get(parameter, in_trainable))
    return wrapped


def _merge_copies(model: PeftModel) -> None:
    """PEFT's copy of a split layer has that layer's regions, and its own may have been others."""
    index = ModelIndex(model)
    for weight in index.weights:
        if weight.split is not None and index.is_adapter(weight):
            merge(model, weight.path)


def _changed_base_is_restored(config: PeftConfig, folder: Path, restored: Collection[str]) -> bool:
    """PiSSA and OLoRA subtract from the base as they start, which must not happen twice."""
    if not isinstance(getattr(config, "init_lora_weights", None), str):
        return False
    with safe_open(folder / PEFT_TENSORS, "pt") as tensors:
        keys = [key.removeprefix(PEFT_PREFIX) for key in tensors.keys()]  # noqa: SIM118
    return any(key.replace(".lora_A.", ".") in restored for key in keys if ".lora_A." in key)
