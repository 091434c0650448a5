"""Folders that hold what trains, and not the base: regions, their tokens, and any adapter."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from slicenn._core.errors import SliceError
from slicenn._core.files.encoding import IN_FOLDER
from slicenn._core.folders import description, hub
from slicenn._core.folders.write_folder import staged
from slicenn.hf._folders.save_folder import Processor, write_folder
from slicenn.hf._model.adapters import adapter_holder, describe_adapters, is_peft_model
from slicenn.torch._compat.distributed import is_sharded, sharded_like
from slicenn.torch._compat.zero import is_partitioned
from slicenn.torch._storage.state import splits

if TYPE_CHECKING:
    from peft import PeftModel


def has_regions(model: object) -> bool:
    return isinstance(model, nn.Module) and any(map(splits, model.modules()))


def tokenizer_of(trainer: Trainer) -> PreTrainedTokenizerBase | None:
    """The tokenizer that a trainer would save with its model, or None."""
    for holder in (trainer.processing_class, trainer.data_collator):
        for candidate in (holder, getattr(holder, "tokenizer", None)):
            if isinstance(candidate, PreTrainedTokenizerBase):
                return candidate
    return None


def takes_part(model: nn.Module, should_save: bool) -> bool:
    """Whether this rank has a part in a save. Every rank holds some of a sharded model."""
    return should_save or any(is_sharded(p) or is_partitioned(p) for p in model.parameters())


def save_folder(
    model: nn.Module, processor: Processor | None, folder: Path, is_checkpoint: bool = False
) -> None:
    """Write the folder of `hf.save`. As a stock trainer's does, it replaces an older run's."""
    replace_model = is_checkpoint or _is_saved(folder)
    write_folder(model, processor, folder, by_trainer=True, replace_model=replace_model)


def _is_saved(folder: Path) -> bool:
    """Then a whole model in it is the one that a trainer of sentence-transformers has added."""
    return (folder / description.FILE).is_file()


def extend_save_model(trainer: Trainer) -> None:
    """Have a stock trainer's `save_model` write the folder of `hf.save` around its adapter."""

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_checkpoint, model = _internal_call and output_dir is not None, trainer.model
        try:
            if not is_checkpoint and takes_part(model, trainer.args.should_save):
                folder = Path(output_dir or trainer.args.output_dir)
                save_folder(model, trainer.processing_class, folder)
        finally:
            type(trainer).save_model(trainer, output_dir, _internal_call)

    vars(trainer).setdefault("save_model", save_model)


def copy_model_files(checkpoint: Path, folder: Path) -> None:
    """Copy what `hf.load` needs of a checkpoint, as `Trainer` does with its files before a push."""
    listed = hub.open_saved(checkpoint, {}).description.files
    with staged(folder) as staging:
        staging.open()
        for name in dict.fromkeys([IN_FOLDER, description.FILE, *listed]):
            (staging.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkpoint / name, staging.path / name)
        staging.commit(overwrite=True, replace_model=_is_saved(folder))


def check_adapters(model: nn.Module, checkpoint: Path) -> None:
    """Raise if only one of the model and the checkpoint has a PEFT adapter."""
    holder = adapter_holder(model)
    if holder is None and (checkpoint / hub.PEFT_CONFIG).is_file():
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
    """Set the adapters' values in place. PEFT's `load_adapter` would change dtypes and flags."""
    holder = adapter_holder(model)
    if holder is None:
        return
    from peft import load_peft_weights, set_peft_model_state_dict

    # A file's keys are a `PeftModel`'s, whatever wrote it.
    prefix = "" if is_peft_model(holder) else hub.PEFT_PREFIX
    with _sharding_on_load(holder):
        for name, folder in _adapter_folders(holder, checkpoint).items():
            saved = load_peft_weights(str(folder), "cpu").items()
            set_peft_model_state_dict(holder, {k.removeprefix(prefix): v for k, v in saved}, name)


def _adapter_folders(holder: PeftModel | PreTrainedModel, checkpoint: Path) -> dict[str, Path]:
    """The folder of each of the model's adapters that the checkpoint has."""
    folders = {name: checkpoint / a.folder for name, a in describe_adapters(holder).items()}
    return {name: path for name, path in folders.items() if (path / hub.PEFT_CONFIG).is_file()}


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
