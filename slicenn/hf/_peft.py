"""To and from PEFT's adapters. Their trainable tokens are absolute rows, by token id."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from slicenn._core.elements import Block, as_axis, as_indices
from slicenn._core.errors import SliceError, about, listing
from slicenn._core.files import transfer
from slicenn._core.files.container import replace_file
from slicenn._core.files.loading import LeafWrite, WeightEdit, WeightInfo
from slicenn._core.files.manifest import File, as_path
from slicenn._core.partition import REST
from slicenn._core.steps import slab
from slicenn._core.tokens import rows as core
from slicenn.hf import _lora
from slicenn.hf._tables import Vocabulary
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._io.store import Store, on_first_rank
from slicenn.torch._module.weights import Leaf, Weight

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _SUFFIX = "base_model.model.", ".trainable_tokens_delta"


def export_peft(model: nn.Module, folder: File) -> None:
    """Write the model's regions as an adapter that `PeftModel.from_pretrained` loads.

    Whole inputs, whole outputs and blocks of linear layers become an exact LoRA, with one rank
    throughout and `lora_alpha == r`. Token rows become trainable tokens. An adapter records
    neither the tokens' strings nor the table's size: whoever loads one with added tokens needs
    the tokenizer too, and must call `resize_token_embeddings` first.

    Args:
        model: Nothing but such regions may train, or have been trained.
        folder: Made if it is missing.

    Raises:
        SliceError: If the model has no such regions, or anything else trains or has changed.
    """
    target, store = as_path(folder), Store(model)
    store.index.check_enabled()
    try:
        vocabulary = Vocabulary(model)
    except SliceError:  # a model that reads no tokens still has linear layers
        vocabulary = None
    tables = vocabulary.tables if vocabulary else []
    tables = [t for t in tables if len(t.shape) == 2 and t.token_axis == 0 and _row_regions(t)]
    linear = _for_lora(store, {table.paths[0]: _row_regions(table) for table in tables})
    ids = list(dict.fromkeys(i for t in tables for rows in _row_regions(t).values() for i in rows))
    if not ids and not linear:
        raise SliceError(
            "the model has no token rows, and no regions of linear layers. Call add_tokens(), "
            "split_tokens() or choose() first."
        )
    config, tensors = _lora.adapter(store, linear) if linear else ({}, {})
    if vocabulary and ids:
        # PEFT is told of one owner of a tied table, and expects the rows under each.
        targets = [vocabulary.layer_path(table) for table in tables]
        suffix = ".token_adapter" * bool(linear) + _SUFFIX
        tensors |= {p + suffix: _rows(t, ids) for t in tables for p in vocabulary.owner_paths(t)}
        if linear:
            config["trainable_token_indices"] = dict.fromkeys(targets, ids)
        else:
            config = {"peft_type": "TRAINABLE_TOKENS", "token_indices": ids}
            config["target_modules"] = targets if len(targets) > 1 else targets[0]
    name = getattr(vocabulary.base if vocabulary else model, "name_or_path", None)
    config |= {"base_model_name_or_path": name or None, "inference_mode": True}
    tensors = {_PREFIX + key: values.contiguous() for key, values in tensors.items()}

    def write() -> None:
        target.mkdir(parents=True, exist_ok=True)
        replace_file(target / _TENSORS, lambda path: safetensors.torch.save_file(tensors, path))
        text = json.dumps(config, indent=2)
        replace_file(target / _CONFIG, lambda path: Path(path).write_text(text, encoding="utf-8"))

    on_first_rank(model, write)


def _for_lora(store: Store, token_rows: Mapping[str, Collection[str]]) -> list[Leaf]:
    """All that differs from the base but `token_rows`, which has regions' names by path."""
    found = []
    for leaf in transfer.differing(store.index):
        weight = leaf.weight
        if leaf.name in token_rows.get(weight.path, ()):
            continue
        if leaf.name == REST:
            cause: str | None = "it is no region. Freeze it before training, or use save_regions()."
        elif any(own.path in token_rows for own in _of_its_layer(store, weight)):
            cause = "its layer also has token rows. Use save_tokens(), or merge()."
        else:
            cause = _lora.why_not(leaf)
        if cause is None:
            found.append(leaf)
        elif leaf.array.requires_grad or not _is_unchanged(leaf):
            raise SliceError(
                f"{leaf.address}: it trains, or has changed, and no adapter can hold it: {cause}"
            )
    return found


def _of_its_layer(store: Store, weight: Weight) -> list[Weight]:
    return [own for owner in weight.owners if (own := store.index.at(owner.module, "weight"))]


def _is_unchanged(leaf: Leaf) -> bool:
    """Whether a region still holds the values that it was made with."""
    if leaf.name == REST:
        return False
    try:
        initial = leaf.weight.initial_values(leaf.name)
    except SliceError:  # none were kept
        return False
    now = gathered(leaf.array.detach())
    return torch.equal(initial.to(now), now)


def import_peft(model: nn.Module, folder: File, *, name: str = "tokens") -> list[int]:
    """Set the model's token rows from a PEFT adapter, as trainable regions. Nothing is frozen.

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
    found: dict[WeightInfo[Weight], tuple[str, list[int]]] = {}
    layers = {
        key.removeprefix(_PREFIX).removesuffix(_SUFFIX).removesuffix(".token_adapter"): key
        for key in tensors
        if key.endswith(_SUFFIX)
    }
    tables = {path: vocabulary.table_at(path) for path in layers}
    for (path, table), key in zip(tables.items(), layers.values(), strict=True):
        with about(path):
            ids = _checked_ids(table, _indices_for(path, indices, table), tensors[key])
            first, others = found.setdefault(table, (key, ids))
            # PEFT passes the input embedding's rows on to tied layers, but no other layer's.
            alike = others == ids and torch.equal(tensors[first], tensors[key])
            if not alike or vocabulary.layer_path(table) not in layers:
                raise SliceError(
                    "the adapter gives it other rows than a layer that is tied to it. Load the "
                    "model with tie_word_embeddings=False."
                )
    if not found:
        raise SliceError(f"{folder}: {_TENSORS} has no token rows. Save the adapter again.")
    loads = [_plan(table, name, key, ids) for table, (key, ids) in found.items()]
    transfer.check_edits(vocabulary.store, loads)
    skipped = [key for key in tensors if not key.endswith(_SUFFIX)]
    if skipped:
        warnings.warn(
            f"{folder}: only token rows are imported, not {listing(skipped, 2)}. Load those with "
            "PEFT.",
            stacklevel=2,
        )
    transfer.apply_edits(vocabulary.store, loads, tensors)
    return list(dict.fromkeys(i for _, ids in found.values() for i in ids))


def _row_regions(table: WeightInfo[Weight]) -> dict[str, list[int]]:
    """The ids of each named region that is whole rows."""
    return {
        name: as_indices(elements.axes[0]).tolist()
        for name, elements in table.partition.elements.items()
        if name != REST
        and isinstance(elements, Block)
        and elements.cut_axes(table.shape) in ([], [0])
    }


def _rows(table: WeightInfo[Weight], ids: list[int]) -> Tensor:
    """Those rows, with all the bits of a region that is stored wider than its table."""
    rows: dict[int, Tensor] = {}
    for name, held in _row_regions(table).items():
        rows |= dict(zip(held, gathered(table.weight.array(name).detach()).cpu(), strict=True))
    others = [i for i in ids if i not in rows]  # the tables have regions of different rows
    if others:
        module, attribute, _ = table.weight.owners[0]
        rows |= dict(zip(others, getattr(module, attribute).detach()[others].cpu(), strict=True))
    return torch.stack([rows[i] for i in ids])


def _read(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    if not (folder / _CONFIG).is_file() or not (folder / _TENSORS).is_file():
        raise SliceError(f"it needs {_CONFIG} and {_TENSORS}. Name an adapter's folder.")
    try:
        config = json.loads((folder / _CONFIG).read_text(encoding="utf-8-sig"))
        tensors = safetensors.torch.load_file(folder / _TENSORS)
    except (ValueError, SafetensorError) as error:
        raise SliceError(f"the adapter is damaged ({error}). Copy or save it again.") from error
    fields = ("token_indices", "trainable_token_indices") if isinstance(config, dict) else ()
    indices = next((config[field] for field in fields if config.get(field)), None)
    if indices is None:
        raise SliceError("the adapter has no trainable tokens. Load it with PEFT.")
    return indices, tensors


def _indices_for(path: str, indices: Any, table: WeightInfo[Weight]) -> Any:
    """LoRA's config may list the ids layer by layer, under the ends of their paths."""
    if not isinstance(indices, Mapping):
        return indices
    paths = [path, *(owner.module_path for owner in table.weight.owners)]
    found = (ids for p in paths for end, ids in indices.items() if f".{p}".endswith(f".{end}"))
    return next(found, None)


def _checked_ids(table: WeightInfo[Weight], ids: Any, rows: Tensor) -> list[int]:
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
    return core.existing_ids(ids, table.shape[0])


def _plan(table: WeightInfo[Weight], name: str, key: str, ids: list[int]) -> WeightEdit:
    regions = _row_regions(table)
    covered = {i for rows in regions.values() for i in rows}
    loose = [i for i in ids if i not in covered]
    load = (
        core.plan_rows(table, name, loose, start_as_mean=False)
        if loose
        else WeightEdit(table, [], [], {})
    )
    numbers, writes = {i: number for number, i in enumerate(ids)}, []
    for region, rows in (regions | ({name: loose} if loose else {})).items():
        pairs = [(numbers[i], place) for place, i in enumerate(rows) if i in numbers]
        if pairs:
            pick, into = (
                slab(table.shape, 0, as_axis(side)).key() for side in zip(*pairs, strict=True)
            )
            writes.append(LeafWrite(region, key, True, (0, 1), pick, into))
    return load._replace(writes=writes)
