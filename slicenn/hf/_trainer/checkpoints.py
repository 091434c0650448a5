"""Folders that hold what trains, and not the base: regions, their tokens, and any adapter."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from slicenn._core.elements import Block, as_indices
from slicenn._core.errors import SliceError
from slicenn._core.files import manifest, transfer
from slicenn._core.files.loading import describe, plan_load
from slicenn._core.tokens.verbs import save_chosen
from slicenn.hf._tables import Vocabulary
from slicenn.torch._compat.distributed import gathered, is_sharded, sharded_like
from slicenn.torch._compat.libraries import ancestor
from slicenn.torch._io.store import Store
from slicenn.torch._module.split_module import in_regions_format, set_format, slots
from slicenn.torch._module.weights import Leaf, ModelIndex, modules

FILE = manifest.IN_FOLDER


def has_regions(model: object) -> bool:
    return isinstance(model, nn.Module) and any(map(slots, model.modules()))


def takes_part(model: nn.Module, should_save: bool) -> bool:
    """Whether this rank has a part in a save. Every rank holds some of a sharded model."""
    return should_save or any(map(is_sharded, model.parameters()))


def save_regions(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Write all that may differ from the base and is in no adapter, with any tokens' strings."""
    if tokenizer is None:
        store = Store(model)
        transfer.save(store, folder / FILE, _outside_adapters(store.index), everything=True)
    else:
        vocabulary = Vocabulary(model)
        chosen = _outside_adapters(vocabulary.store.index)
        save_chosen(vocabulary, tokenizer, folder / FILE, chosen, everything=True)


def spells_rows(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Whether the model's tables have regions, and the tokenizer has tokens for each of them."""
    if tokenizer is None:
        return False
    try:
        tables = Vocabulary(model).tables
    except SliceError:  # the token verbs do not take this model, so they added nothing to it
        return False
    last = max(tokenizer.get_vocab().values())
    starts = [
        as_indices(elements.axes[table.token_axis or 0]).min() if isinstance(elements, Block) else 0
        for table in tables
        if table.split is not None
        for elements in table.partition.elements.values()
    ]
    return bool(starts) and max(starts) <= last


def restore_regions(model: nn.Module, checkpoint: Path) -> None:
    file = checkpoint / FILE
    if not file.is_file():
        raise SliceError(
            f"{checkpoint}: it has no {FILE}, so the regions cannot be restored. Use a checkpoint "
            "that was written under with_regions() or with RegionsCallback."
        )
    found, store = manifest.read(file), Store(model)
    loads = plan_load(found, list(map(describe, store.index.weights)))
    for load in loads:
        if load.steps:
            raise SliceError(
                f"{load.info.paths[0]}: the checkpoint has region {load.steps[0].names[0]!r}, "
                "which the model and its optimizer lack. Add it before making the Trainer."
            )
    transfer.load(store, file, found, loads)


def adapted(model: nn.Module) -> Any:
    """The module that holds the model's adapters: a `PeftModel`, or one after `add_adapter`."""
    for module in model.modules():
        if ancestor(type(module), "peft", "PeftModel") or vars(module).get("peft_config"):
            return module
    return None


def save_adapters(model: nn.Module, folder: Path, should_save: bool) -> None:
    """As PEFT lays them out, but never with the whole tables."""
    holder = adapted(model)
    if holder is None:
        return
    state = _adapter_state(holder)
    if should_save:
        holder.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)


def check_adapters(model: nn.Module, checkpoint: Path) -> None:
    holder = adapted(model)
    if holder is None and _has_adapter(checkpoint):
        raise SliceError(
            f"{checkpoint}: it has a PEFT adapter, and the model has none. Make the trainer as it "
            "was made for that run."
        )
    if holder is not None and not _adapter_folders(holder, checkpoint):
        raise SliceError(
            f"{checkpoint}: it has no PEFT adapter, and the model has one. To start from its "
            "regions, load them with load_tokens() or load_regions(), and do not resume."
        )


def restore_adapters(model: nn.Module, checkpoint: Path) -> None:
    """Set their values in place. PEFT's `load_adapter` would also change dtypes and flags."""
    holder = adapted(model)
    if holder is None:
        return
    from peft import load_peft_weights, set_peft_model_state_dict

    # A file's keys are a `PeftModel`'s, whatever wrote it.
    prefix = "" if ancestor(type(holder), "peft", "PeftModel") else "base_model.model."
    with _sharding_on_load(holder):
        for name, folder in _adapter_folders(holder, checkpoint).items():
            saved = load_peft_weights(str(folder), "cpu").items()
            set_peft_model_state_dict(holder, {k.removeprefix(prefix): v for k, v in saved}, name)


def _has_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def _adapter_folders(holder: Any, checkpoint: Path) -> dict[str, Path]:
    """transformers saves its one active adapter at the top, and PEFT the one named "default"."""
    top = "default" if ancestor(type(holder), "peft", "PeftModel") else holder.active_adapters()[0]
    folders = {name: checkpoint / ("" if name == top else name) for name in holder.peft_config}
    return {name: folder for name, folder in folders.items() if _has_adapter(folder)}


def _adapter_state(holder: Any) -> dict[str, Tensor]:
    """The entries that PEFT may pick from, whole, without building the base's split weights."""
    names = set(holder.peft_config)
    owners = [
        module
        for path, module in modules(holder)
        if slots(module) and id(module) not in in_regions_format
        if names.isdisjoint(path.split("."))
    ]
    try:
        for owner in owners:
            set_format(owner, "regions")
        state = holder.state_dict()
    finally:
        for owner in owners:
            set_format(owner, "dense")
    return {
        key: gathered(value)
        for key, value in state.items()
        if key.endswith(".bias") or not names.isdisjoint(key.split("."))
    }


@contextlib.contextmanager
def _sharding_on_load(model: nn.Module) -> Iterator[None]:
    """Let `load_state_dict` take whole tensors for parameters that FSDP2 has sharded."""

    def shard(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if prefix + name in state and not is_sharded(state[prefix + name]):
                state[prefix + name] = sharded_like(state[prefix + name], parameter)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if any(map(is_sharded, module.parameters(recurse=False))):
                hooks.enter_context(module.register_load_state_dict_pre_hook(shard))
        yield


def _outside_adapters(index: ModelIndex) -> list[Leaf]:
    return [
        leaf
        for leaf in transfer.differing(index)
        if leaf.region is not None or not index.is_adapter(leaf.weight)
    ]
