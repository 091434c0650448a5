"""A model's difference from its checkpoint: in its tensors, and in its two configs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from slicenn._core.folders.description import Base, Description
from slicenn._core.model import base, difference
from slicenn._core.model.difference import Difference
from slicenn._core.tables.rows import token_regions
from slicenn.hf._model import settings
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._module.weights import Leaf, ModelIndex, Weight


class Changes(NamedTuple):
    """All that turns a model's checkpoint into the model."""

    tensors: Difference[Weight]
    description: Description  # the base, and the changes to the two configs
    failure: str | None = None  # why the checkpoint could not be opened. Then every tensor differs

    @property
    def leaves(self) -> list[Leaf]:
        return self.tensors.leaves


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
    described = settings.describe(pretrained, index.weights, new_end_token)
    if described.base.name is None:
        return Changes(difference.from_record(index), described)
    reading, stock = index.read_checkpoint(settings.pretrained_path(index.model), pretrained)
    resized_to, tables = None, {}
    if vocabulary is not None and (size := _size_at_record(vocabulary)) != reading.vocab_size:
        resized_to, tables = size, _hold_added_rows(vocabulary, reading.vocab_size or 0)
    resized = dataclasses.replace(described.base, resized_to=resized_to)
    return Changes(
        difference.from_checkpoint(index, stock, tables if resized_to else {}),
        dataclasses.replace(described, base=resized),
        reading.failure,
    )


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
