"""`import_peft`: token rows from PEFT's trainable tokens, which are whole rows by token id."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from slicenn._core.elements import as_axis, slab
from slicenn._core.errors import SliceError, about, listing, warn
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders.hub import PEFT_CONFIG, PEFT_PREFIX, PEFT_TENSORS
from slicenn._core.model import edits
from slicenn._core.model.editor import LeafWrite
from slicenn._core.model.edits import WeightEdit, WeightInfo
from slicenn._core.partition import REST
from slicenn._core.tables.rows import existing_ids, plan_rows, row_ids
from slicenn.hf._model.tables import Vocabulary
from slicenn.torch._module.weights import Weight

ROWS_SUFFIX = ".trainable_tokens_delta"  # after a layer's path, in the key of its token rows


def import_peft(model: nn.Module, folder: File, *, name: str = "tokens") -> list[int]:
    """Set the model's token rows from a PEFT adapter, as trainable regions. Nothing is frozen.

    ```py
    add_tokens(model, tokenizer, ["<plural>"])  # the tokens that the adapter was trained with
    import_peft(model, "adapter")
    ```

    Args:
        model: Changed in place. If the adapter has rows for added tokens, call `add_tokens` first.
        folder: A trainable-tokens adapter. Of a LoRA adapter with `trainable_token_indices`, only
            the token rows are taken, with a warning.
        name: The region for those rows that are in none yet.

    Returns:
        The adapter's token ids.

    Raises:
        SliceError: If the folder holds no adapter with token rows, or they do not fit the model.
    """
    source, vocabulary = as_path(folder), Vocabulary(model)
    with about(str(folder)):
        indices, tensors = _read(source)
    by_table: dict[WeightInfo[Weight], tuple[str, list[int]]] = {}
    layers = {
        key.removeprefix(PEFT_PREFIX).removesuffix(ROWS_SUFFIX).removesuffix(".token_adapter"): key
        for key in tensors
        if key.endswith(ROWS_SUFFIX)
    }
    tables = {path: vocabulary.table_at(path) for path in layers}
    for (path, table), key in zip(tables.items(), layers.values(), strict=True):
        with about(path):
            ids = _checked_ids(table, _indices_for(path, indices, table), tensors[key])
            first, others = by_table.setdefault(table, (key, ids))
            # PEFT passes the input embedding's rows on to tied layers, but no other layer's.
            alike = others == ids and torch.equal(tensors[first], tensors[key])
            if not alike or vocabulary.layer_path(table) not in layers:
                raise SliceError(
                    "the adapter gives it other rows than a layer that is tied to it. Load the "
                    "model with tie_word_embeddings=False."
                )
    if not by_table:
        raise SliceError(f"{folder}: {PEFT_TENSORS} has no token rows. Save the adapter again.")
    row_edits = [_plan(table, name, key, ids) for table, (key, ids) in by_table.items()]
    edits.check_edits(vocabulary.editor, row_edits)
    skipped = [key for key in tensors if not key.endswith(ROWS_SUFFIX)]
    if skipped:
        warn(
            f"{folder}: only token rows are imported, not {listing(skipped, 2)}. Load those with "
            "PEFT."
        )
    edits.apply_edits(vocabulary.editor, row_edits, tensors)
    return list(dict.fromkeys(i for _, ids in by_table.values() for i in ids))


def row_regions(table: WeightInfo[Weight]) -> dict[str, list[int]]:
    """The ids of each named region that is whole rows."""
    regions = {n: row_ids(e, 0, table.shape) for n, e in table.partition.elements.items()}
    return {name: ids.tolist() for name, ids in regions.items() if name != REST and ids is not None}


def _read(folder: Path) -> tuple[object, dict[str, Tensor]]:
    if not (folder / PEFT_CONFIG).is_file() or not (folder / PEFT_TENSORS).is_file():
        raise SliceError(f"it needs {PEFT_CONFIG} and {PEFT_TENSORS}. Name an adapter's folder.")
    try:
        config = json.loads((folder / PEFT_CONFIG).read_text(encoding="utf-8-sig"))
        tensors = safetensors.torch.load_file(folder / PEFT_TENSORS)
    except (ValueError, SafetensorError) as error:
        raise SliceError(f"the adapter is damaged ({error}). Copy or save it again.") from error
    fields = config if isinstance(config, dict) else {}
    indices = fields.get("token_indices") or fields.get("trainable_token_indices")
    if not indices:
        raise SliceError("the adapter has no trainable tokens. Load it with PEFT.")
    return indices, tensors


def _indices_for(path: str, indices: object, table: WeightInfo[Weight]) -> object:
    """LoRA's config may list the ids layer by layer, under the ends of their paths."""
    if not isinstance(indices, Mapping):
        return indices
    paths = [path, *(owner.module_path for owner in table.weight.owners)]
    matches = (ids for p in paths for end, ids in indices.items() if f".{p}".endswith(f".{end}"))
    return next(matches, None)


def _checked_ids(table: WeightInfo[Weight], ids: object, rows: Tensor) -> list[int]:
    if not isinstance(ids, list) or not ids or not all(type(i) is int for i in ids):
        raise SliceError("the adapter's config lists no ids for it. Save the adapter again.")
    if rows.shape != (len(ids), *table.shape[1:]) or not rows.is_floating_point():
        raise SliceError(
            f"the adapter has {len(ids)} ids and rows of shape {tuple(rows.shape)}, which do not "
            f"fit shape {table.shape}. Import into the model that it was trained on."
        )
    if max(ids) >= table.shape[0]:
        raise SliceError(
            f"it has {table.shape[0]} rows, and the adapter has one for id {max(ids)}. Add the "
            "tokens first, with add_tokens()."
        )
    return existing_ids(ids, table.shape[0])


def _plan(table: WeightInfo[Weight], name: str, key: str, ids: list[int]) -> WeightEdit:
    regions = row_regions(table)
    covered = {i for rows in regions.values() for i in rows}
    in_no_region = [i for i in ids if i not in covered]
    edit = WeightEdit(table, [], [], {})
    if in_no_region:
        edit = plan_rows(table, name, in_no_region, start_as_mean=False)
        regions[name] = in_no_region
    numbers, writes = {i: number for number, i in enumerate(ids)}, []
    for region, rows in regions.items():
        if pairs := [(numbers[i], place) for place, i in enumerate(rows) if i in numbers]:
            sides = map(as_axis, zip(*pairs, strict=True))
            pick, into = (slab(table.shape, 0, side).key() for side in sides)
            writes.append(LeafWrite(region, key, True, (0, 1), pick, into))
    return edit._replace(writes=writes)
