"""`export_merged`: the checkpoint's folder with a model's changes, for programs without slicenn."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel

from slicenn._core.errors import SliceError, listing
from slicenn._core.files.encoding import IN_FOLDER, File, as_path
from slicenn._core.folders import checkpoint, hub, write_folder
from slicenn.hf._export.config_files import says_untied, write_configs
from slicenn.hf._export.other_files import OtherFiles
from slicenn.hf._export.stock_weights import StockWeights
from slicenn.hf._export.weight_files import StoredWeights, WeightFiles
from slicenn.hf._folders.save_folder import Processor, new_end_token
from slicenn.hf._model import settings
from slicenn.hf._model.running import Sample, within_rounding
from slicenn.hf._model.tables import vocabulary_or_none
from slicenn.torch._compat import zero
from slicenn.torch._compat.distributed import is_sharded, on_first_rank, reshard


def export_merged(
    model: nn.Module,
    tokenizer: Processor | None,
    folder: File,
    *,
    dtype: torch.dtype | str | None = None,
) -> None:
    """Write the checkpoint's folder with the model's changes. Whatever opens the base opens it.

    ```py
    export_merged(model, tokenizer, "served")
    pipeline("text-generation", "served")  # needs no slicenn
    ```

    Regions and active PEFT adapters are merged into the weights, a block of layers at a time, and
    quantized weights become floats. The config keeps the checkpoint's spelling. Its other files
    come along, except weights in other formats, and so do tensors that the model's class did not
    load, if they still fit. On a model that DDP wraps or FSDP2 shards, every rank must call this,
    and the first one writes.

    Args:
        model: A transformers model, which may be wrapped, or a `SentenceTransformer`. It does not
            change.
        tokenizer: A tokenizer, a processor or None, as for `save`.
        folder: Made if it is missing. A model in it is replaced, unless the export fails.
        dtype: Such as `torch.bfloat16` or its name, or "auto" for the checkpoint's. The default is
            the model's. A tensor that is kept wider than the others stays so.

    Raises:
        SliceError: If the model's class and config do not describe its weights, or an adapter
            cannot be merged; or if the folder cannot be written, or holds the base, an adapter or
            what `save` wrote.
    """
    target, pretrained = as_path(folder), settings.pretrained_model(model)
    if pretrained is None:
        raise SliceError(
            f"expected a transformers model, not a {type(model).__name__}. For other models, call "
            "merge() and save the state dict."
        )
    check_folder(target, model)
    vocabulary, source = vocabulary_or_none(model), settings.source_of(pretrained)
    others, stored = OtherFiles(model, vocabulary, tokenizer), StoredWeights(source)
    dtype = _parse_dtype(stored.dtype if dtype == "auto" else dtype)
    weights = StockWeights(model, pretrained, dtype or settings.model_dtype(pretrained))
    files = WeightFiles(weights, stored, says_untied(source.folder))
    if files.storage.is_untied:
        _check_can_untie(pretrained)
    end_token = new_end_token(vocabulary, others.tokenizer)
    generation, values = settings.generation_config_of(pretrained, end_token), files.values()

    def write() -> None:
        staging.open()
        files.write(staging.path, values)
        write_configs(weights.model, generation, source.folder, staging.path, files.storage)
        others.write(staging.path, source, checkpoint.trimmed_from(pretrained) is not None)
        commit(staging)

    with write_folder.staged(target) as staging:
        _write_on_first_rank(model, write, values)


def check_folder(folder: Path, model: nn.Module, for_adapter: bool = False) -> None:
    """Refuse the base, and a folder from which a loader would take the training a second time."""
    if (pretrained := settings.pretrained_model(model)) is not None:
        settings.source_of(pretrained).check_not_overwritten(folder)
    for name in [IN_FOLDER] if for_adapter else [IN_FOLDER, hub.PEFT_CONFIG]:
        if (folder / name).exists():
            raise SliceError(
                f"{folder}: it holds {name}, which would be loaded on top of the export. Name "
                "another folder."
            )
    if for_adapter:
        write_folder.check_no_other_model(folder)


def commit(staging: write_folder.Staging) -> None:
    """Move an export into its folder. The user's README, licence and word lists there stay."""
    names = staging.files()
    is_spare = "tokenizer.json" in names and not write_folder.holds_other_model(staging.folder)
    spare = ("", ".md", ".txt") if is_spare else ("", ".md")
    for name in set(names).difference(write_folder.written_files(staging.folder)):
        if Path(name).suffix in spare and (staging.folder / name).is_file():
            (staging.path / name).unlink()
    staging.commit(replace_model=True, overwrite=(staging.folder / hub.PEFT_CONFIG).is_file())


def _check_can_untie(model: PreTrainedModel) -> None:
    """In transformers 4, T5 scales its output only if its config ties the head."""
    tied = Sample.of(model)
    with mock.patch.dict(vars(model.config), tie_word_embeddings=False):
        untied = Sample.of(model)
    reshard(model.modules())
    if tied and untied and not within_rounding(untied.output, tied.output, model.dtype):
        raise SliceError(
            f"the head now differs from the embedding, and a {type(model).__name__} computes "
            "otherwise once they are untied. Use save(), or transformers 5."
        )


def _parse_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in settings.DTYPES:
        raise SliceError(f"dtype={dtype!r}: expected 'auto' or one of {listing(settings.DTYPES)}.")
    return None if dtype is None else getattr(torch, name)


def _write_on_first_rank(model: nn.Module, write: Callable[[], None], values: Iterator) -> None:
    """If the model is sharded, all ranks gather each of `values`, even after a write has failed."""
    needs_all = any(is_sharded(p) or zero.is_partitioned(p) for p in model.parameters())

    def write_all() -> None:
        try:
            write()
        finally:
            deque(values if needs_all else (), maxlen=0)

    if needs_all and torch.distributed.get_rank() > 0:
        with contextlib.suppress(SliceError):  # the first rank has it too, and passes it on
            deque(values, maxlen=0)
    on_first_rank(model, write_all)
