"""`save`: a folder that holds what differs from the base, and names that base."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import transformers
from torch import nn

from slicenn._core.errors import SliceError
from slicenn._core.files import save_file
from slicenn._core.files.encoding import IN_FOLDER, File, as_path
from slicenn._core.files.scratch import files_under
from slicenn._core.folders.write_folder import (
    check_no_other_model,
    check_overwritable,
    finish,
    staged,
)
from slicenn._core.model import base
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import Leaf, W
from slicenn._core.tables import token_files
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.hf._folders import base_files
from slicenn.hf._model import adapters, settings
from slicenn.hf._model.tables import Vocabulary, vocabulary_or_none
from slicenn.torch._compat.distributed import on_first_rank
from slicenn.torch._surgery.weight_editor import Editor

if TYPE_CHECKING:
    from transformers import (
        FeatureExtractionMixin,
        ImageProcessingMixin,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

Processor: TypeAlias = (
    "PreTrainedTokenizerBase | ProcessorMixin | ImageProcessingMixin | FeatureExtractionMixin"
)
# The kinds of processor that a description may name, with their base classes in transformers.
_KINDS = {
    "tokenizer": "PreTrainedTokenizerBase",
    "processor": "ProcessorMixin",
    "image_processor": "ImageProcessingMixin",
    "feature_extractor": "FeatureExtractionMixin",
}


def save(model: nn.Module, tokenizer: Processor | None, folder: File) -> None:
    """Save what was trained as a small folder, which `load` opens in one line.

    ```py
    save(model, tokenizer, "german")
    model, tokenizer = load("german")
    ```

    The folder holds the regions and whatever else differs from the base, any PEFT adapter, the
    tokenizer, the changes to the config and the generation config, the base's name, and a model
    card. If the tokenizer's end token is new, or its row was trained, the saved model stops at it.
    On a model that DDP wraps or FSDP2 shards, every rank must call this, and the first one writes.

    Args:
        model: A transformers model, which may be wrapped. It does not change.
        tokenizer: A tokenizer or a processor. With None the folder has none, unless tokens were
            added to the model: then it has the tokenizer that they were added to.
        folder: Made if it is missing. Its other files stay, and a failure leaves it as it was.

    Raises:
        SliceError: If the folder is the base's own or cannot be written, if the model is frozen
            and slicenn has never changed it, or where `save_regions` raises it.
    """
    pretrained, target = settings.pretrained_model(model), as_path(folder)
    if pretrained is not None:
        settings.checkpoint_of(pretrained).check_not_overwritten(target)
    _check_can_compare(model)
    write_folder(model, tokenizer, target)


def check_folder(model: nn.Module, tokenizer: Tokenizer, folder: Path) -> None:
    """Raise what `save` will of the folder once the tokenizer has changed, before any long work."""
    if (pretrained := settings.pretrained_model(model)) is not None:
        settings.checkpoint_of(pretrained).check_not_overwritten(folder)
    check_no_other_model(folder)
    with tempfile.TemporaryDirectory() as trial:
        write_tokenizer(tokenizer, Path(trial), None)
        check_overwritable(folder, files_under(Path(trial)))


def _check_can_compare(model: nn.Module) -> None:
    """Refuse to write an empty folder for a model that may have trained before slicenn saw it."""
    index = Editor(model).index
    is_recorded = any(map(base.is_recorded, index.modules().values()))
    if is_recorded or adapters.adapter_holder(model) is not None or save_file.leaves_to_save(index):
        return
    raise SliceError(
        "there is nothing to save: the model is frozen, and slicenn has no record of its base by "
        "which to tell what trained. Use export_merged(), or set requires_grad on what did."
    )


def write_folder(
    model: nn.Module, processor: Processor | None, folder: Path, with_trainable: bool = False
) -> None:
    """Write the folder of `save`. A trainer's checkpoint is such a folder, with more files."""
    vocabulary = vocabulary_or_none(model)
    processor = processor_to_save(vocabulary, processor)
    tokenizer = tokenizer_in(processor)
    holder = adapters.adapter_holder(model)
    state = {} if holder is None else adapters.adapter_state(holder)
    description = settings.describe(model, new_end_token(vocabulary, tokenizer))
    resized_to, unsupplied = (None, []) if vocabulary is None else _resized_by_hand(vocabulary)
    tables = [] if vocabulary is None else [table.weight.path for table in vocabulary.tables]
    unsupplied += base_files.of_another_size(model).difference(tables)
    description = dataclasses.replace(
        description,
        base=dataclasses.replace(description.base, resized_to=resized_to),
        processor=processor_kind(processor),
        adapters={} if holder is None else adapters.describe_adapters(holder),
    )
    with staged(folder) as staging:

        def write_the_rest() -> None:
            if holder is not None:
                adapters.save_adapters(holder, state, staging.path)
            if processor is not None:
                write_tokenizer(processor, staging.path, None)
            finish(staging, description, overwrite=with_trainable)

        on_first_rank(model, staging.open)
        write_regions(model, tokenizer, staging.path / IN_FOLDER, with_trainable, unsupplied)
        on_first_rank(model, write_the_rest)


def write_regions(
    model: nn.Module,
    tokenizer: Tokenizer | None,
    file: Path,
    with_trainable: bool = False,
    also: Collection[str] = (),
) -> None:
    """Write all that differs from the base and is in no adapter, with any tokens' strings.

    A checkpoint also needs what is trainable but has not moved yet: it may have by the time that
    the trainer goes back to its best checkpoint. `also` are the paths of more weights to hold.
    """
    vocabulary = vocabulary_or_none(model)
    tokenizer = None if vocabulary is None else vocabulary.tokenizer_for_rows(tokenizer)
    editor = Editor(model) if vocabulary is None else vocabulary.editor
    adjust = functools.partial(_for_folder, editor.index, with_trainable, also)
    if vocabulary is None or tokenizer is None:
        save_file.save(editor, file, adjust=adjust)
    else:
        token_files.save_with_tokens(vocabulary, tokenizer, file, adjust=adjust)


def processor_to_save(vocabulary: Vocabulary | None, given: Processor | None) -> Processor | None:
    """`given`, or in place of None the tokenizer that the model's tokens were added to."""
    if given is not None and processor_kind(given) is None:
        raise SliceError(
            f"expected a tokenizer or processor of transformers, or None, not a "
            f"{type(given).__name__}."
        )
    if given is None and vocabulary is not None:
        return vocabulary.tokenizer_for_rows(None)
    return given


def processor_to_export(vocabulary: Vocabulary | None, given: Processor | None) -> Processor | None:
    """The processor of a folder that has no file of regions, and so no other record of tokens."""
    processor = processor_to_save(vocabulary, given)
    tokenizer = tokenizer_in(processor)
    complete = None if vocabulary is None else vocabulary.tokenizer_for_rows(tokenizer)
    if tokenizer is not None and complete is not None and complete is not tokenizer:
        raise SliceError(
            "the tokenizer lacks the model's new tokens. Pass the one that they were added to."
        )
    return processor


def processor_kind(processor: object) -> str | None:
    kinds = (
        kind for kind, cls in _KINDS.items() if isinstance(processor, getattr(transformers, cls))
    )
    return None if processor is None else next(kinds, None)


def tokenizer_in(processor: Processor | None) -> Tokenizer | None:
    """A tokenizer itself, or the one inside a processor."""
    if processor_kind(processor) == "tokenizer":
        return processor
    return getattr(processor, "tokenizer", None)


def new_end_token(vocabulary: Vocabulary | None, tokenizer: Tokenizer | None) -> int | None:
    """The id of the tokenizer's end token, if its row is in a region or the base has another."""
    if vocabulary is None or tokenizer is None or tokenizer.eos_token is None:
        return None
    end = tokenizer.eos_token_id
    is_another = settings.stock_end_token(vocabulary.base) not in (None, tokenizer.eos_token)
    return end if is_another or end in vocabulary.ids_in_regions() else None


def _resized_by_hand(vocabulary: Vocabulary) -> tuple[int | None, list[str]]:
    """The size that `resize_token_embeddings` gave the base before slicenn first changed it.

    The record of the base takes the rows that this drew for the checkpoint's, so the paths of the
    tables that have such rows are returned too. If regions hold all those rows, the size is None.
    """
    embedding, config = vocabulary.tables[0], vocabulary.base.config.get_text_config()
    stock = settings.stock_vocab_size(vocabulary.base)
    if stock is None or getattr(config, "vocab_size", None) != vocabulary.size:
        return None, []
    size = vocabulary.size - (embedding.shape[0] - base.shape_of(embedding.weight)[0])
    if size < stock:
        return size, []
    if vocabulary.ids_in_regions().issuperset(range(stock, size)):
        return None, []
    return size, [t.weight.path for t in vocabulary.tables if t not in vocabulary.fixed_tables]


def _for_folder(
    index: ModelIndex[W], with_trainable: bool, also: Collection[str], leaves: list[Leaf[W]]
) -> list[Leaf[W]]:
    """`leaves`, without the adapters' own parameters, which have their own files."""
    more = (
        leaf
        for leaf in index.leaves()
        if leaf.weight.path in also or (with_trainable and index.trains(leaf))
    )
    leaves = list(dict.fromkeys([*leaves, *more]))
    return [leaf for leaf in leaves if leaf.region is not None or not index.is_adapter(leaf.weight)]
