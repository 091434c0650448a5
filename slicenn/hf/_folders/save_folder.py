"""`save`: a folder that holds what differs from the base, and names that base."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import transformers
from torch import nn

from slicenn._core.errors import SliceError
from slicenn._core.files.encoding import File, as_path
from slicenn._core.files.scratch import files_under
from slicenn._core.folders import checkpoint, saved_folder
from slicenn._core.folders.config_diff import diff_config
from slicenn._core.folders.description import Base, Description, ProcessorKind
from slicenn._core.folders.saved_folder import Changes
from slicenn._core.folders.write_folder import check_no_other_model, check_overwritable
from slicenn._core.model import base, difference
from slicenn._core.tables.rows import token_regions
from slicenn._core.tokenizer.aliases import Tokenizer
from slicenn._core.tokenizer.sentencepiece_model import write_tokenizer
from slicenn.hf._folders import sentence_modules
from slicenn.hf._model import adapters, settings
from slicenn.hf._model.tables import Vocabulary, vocabulary_or_none
from slicenn.torch._module.weights import ModelIndex, Weight
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.pretrained import checkpoint_of, read_checkpoint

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
# The kinds of processor that a description may name: transformers' base class, and its auto class.
PROCESSORS: dict[ProcessorKind, tuple[str, str]] = {
    "tokenizer": ("PreTrainedTokenizerBase", "AutoTokenizer"),
    "processor": ("ProcessorMixin", "AutoProcessor"),
    "image_processor": ("ImageProcessingMixin", "AutoImageProcessor"),
    "feature_extractor": ("FeatureExtractionMixin", "AutoFeatureExtractor"),
}


def save(model: nn.Module, tokenizer: Processor | None, folder: File, **options: Any) -> None:
    """Save the model's difference from its checkpoint as a folder, which `load` opens in one line.

    ```py
    save(model, tokenizer, "german")
    model, tokenizer = load("german")
    ```

    The folder holds the regions and whatever else differs from the checkpoint that the model was
    loaded from, whenever that arose. It also has any PEFT adapter, the tokenizer, the changes to
    the config and the generation config, the checkpoint's name, and a model card. If the
    tokenizer's end token is new, or its row was trained, the saved model stops at it.

    The first save of a model reads the checkpoint again, and downloads nothing. If that fails, it
    warns, and saves every weight. On a model that DDP wraps or FSDP2 shards, every rank must call
    this, and the first one writes.

    Args:
        model: A transformers model, which may be wrapped, or a `SentenceTransformer`.
        tokenizer: A tokenizer or a processor. With None the folder has none, unless the model has
            one, or tokens were added to it: then it has the tokenizer that they were added to.
        folder: Made if it is missing. Its other files stay, and a failure leaves it as it was.
        options: The `revision`, `subfolder`, `variant` and `cache_dir` that the model was loaded
            with. Later saves keep to them. Without them the folder is right, but may be large.

    Raises:
        SliceError: If the folder holds a whole model, has a file in the way that slicenn did not
            write, or cannot be written; if the model is frozen and has no checkpoint, and slicenn
            has never changed it; or where `save_regions` raises it.
    """
    saved_folder.check_options(options)
    pretrained, target = settings.pretrained_model(model), as_path(folder)
    if pretrained is not None and any(options.values()):
        checkpoint.remember(pretrained, checkpoint_of(pretrained, **options))
    write_folder(model, tokenizer, target)


def check_folder(model: nn.Module, tokenizer: Tokenizer, folder: Path) -> None:
    """Raise what `save` will of the folder once the tokenizer has changed, before any long work."""
    if (pretrained := settings.pretrained_model(model)) is not None:
        checkpoint_of(pretrained).check_not_overwritten(folder)
    check_no_other_model(folder)
    with tempfile.TemporaryDirectory() as trial:
        write_tokenizer(tokenizer, Path(trial), None)
        check_overwritable(folder, files_under(Path(trial)))


def write_folder(
    model: nn.Module, processor: Processor | None, folder: Path, **for_trainer: bool
) -> None:
    """Write the folder of `save`. A trainer's checkpoint is such a folder, with more files."""
    pretrained, vocabulary = settings.pretrained_model(model), vocabulary_or_none(model)
    editor = Editor(model) if vocabulary is None else vocabulary.editor
    encoder = None if pretrained is None else settings.sentence_model(model)
    if pretrained is not None:
        checkpoint_of(pretrained).check_not_overwritten(folder)
    if processor is None and encoder is not None:
        processor = sentence_modules.processor_of(encoder)
    processor = processor_to_save(vocabulary, processor)
    tokenizer, holder = tokenizer_in(processor), adapters.adapter_holder(model)
    state = {} if holder is None else adapters.adapter_state(holder)
    changes = difference_of(editor.index, vocabulary, new_end_token(vocabulary, tokenizer))
    if changes.description.base.name is None and holder is None and not changes.tensors.leaves:
        _check_is_recorded(editor.index)
    tensors = {} if encoder is None else sentence_modules.module_tensors(editor)
    description = dataclasses.replace(
        changes.description,
        processor=processor_kind(processor),
        adapters={} if holder is None else adapters.describe_adapters(holder),
        wrapper=None if encoder is None else sentence_modules.class_name(encoder),
    )

    def write_others(staging: Path) -> None:
        if holder is not None:
            adapters.save_adapters(holder, state, staging)
        if processor is not None:
            write_tokenizer(processor, staging, None)
        if encoder is not None:
            sentence_modules.write_modules(encoder, staging / sentence_modules.FOLDER, tensors)

    changes = changes._replace(description=description)
    saved_folder.write(folder, editor, vocabulary, tokenizer, changes, write_others, **for_trainer)
    saved_folder.explain_size(pretrained, changes)


def difference_of(
    index: ModelIndex, vocabulary: Vocabulary | None, new_end_token: int | None = None
) -> Changes:
    """Compare a model with its checkpoint, or if it has none, with the first verb's record.

    `vocabulary` has the same index. If the model is sharded, every rank must call this.
    """
    index.check_enabled()
    pretrained = settings.pretrained_model(index.model)
    if pretrained is None:
        described = Description(Base(class_name=type(index.model).__name__))
        return Changes(difference.from_record(index), described)
    origin = settings.base_of(pretrained, index.weights)
    folder = checkpoint_of(pretrained).folder
    stock, stock_generation = settings.stock_settings(type(pretrained.config), folder)
    generation = settings.generation_config_of(pretrained, new_end_token)
    configs = (
        diff_config(stock, pretrained.config.to_dict()),
        diff_config(stock_generation, generation.to_dict() if generation else {}),
    )
    if origin.name is None:
        return Changes(difference.from_record(index), Description(origin, *configs))
    pairs, stock_size, failure = read_checkpoint(index, settings.pretrained_path(index.model))
    resized = {}
    if vocabulary is not None and (size := _size_at_record(vocabulary)) not in (None, stock_size):
        origin = dataclasses.replace(origin, resized_to=size)
        resized = _hold_added_rows(vocabulary, stock_size or 0)
    tensors = difference.from_checkpoint(index, pairs, resized)
    return Changes(tensors, Description(origin, *configs), failure)


def _size_at_record(vocabulary: Vocabulary) -> int | None:
    """The config's `vocab_size` before slicenn grew the tables, if it is their size at all."""
    embedding, config = vocabulary.tables[0], vocabulary.base.config.get_text_config()
    if getattr(config, "vocab_size", None) != vocabulary.size:
        return None
    return vocabulary.size - (embedding.shape[0] - base.shape_of(embedding.weight)[0])


def _hold_added_rows(vocabulary: Vocabulary, stock_size: int) -> dict[Weight, bool]:
    """For each table, whether regions hold all the rows that `resize_token_embeddings` added."""
    held = {}
    for table in vocabulary.tables:
        rows = {row for ids in token_regions(table).values() for row in ids.tolist()}
        added = range(stock_size, table.weight.base_shape[table.token_axis or 0])
        if table not in vocabulary.fixed_tables:
            held[table.weight] = rows.issuperset(added)
    return held


def _check_is_recorded(index: ModelIndex) -> None:
    """Refuse to write an empty folder for a model that may have trained before slicenn saw it."""
    if not any(map(base.is_recorded, index.modules().values())):
        raise SliceError(
            "there is nothing to save: the model is frozen, and has no checkpoint by which to tell "
            "what trained. Use export_merged(), or set requires_grad on what did."
        )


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


def processor_kind(processor: object) -> ProcessorKind | None:
    classes = ((kind, getattr(transformers, name)) for kind, (name, _) in PROCESSORS.items())
    kinds = (kind for kind, cls in classes if isinstance(processor, cls))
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
