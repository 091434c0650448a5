"""`export_peft`: regions as an adapter of PEFT's, which gives the same model or is refused."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from slicenn._core import architectures
from slicenn._core.architectures import PEFT_TASK_CLASSES, PEFT_TASK_HEADS
from slicenn._core.errors import SliceError, listing, warn
from slicenn._core.files.encoding import File, as_path
from slicenn._core.folders.checkpoint import Checkpoint
from slicenn._core.folders.hub import PEFT_CONFIG, PEFT_PREFIX, PEFT_TENSORS
from slicenn._core.folders.write_folder import staged
from slicenn._core.model import difference
from slicenn._core.model.edits import WeightInfo
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn._core.tokenizer.aliases import Json
from slicenn.hf._export import lora
from slicenn.hf._export.merged import check_folder, commit
from slicenn.hf._export.other_files import OtherFiles
from slicenn.hf._export.peft_import import ROWS_SUFFIX, row_regions
from slicenn.hf._folders.save_folder import Processor, difference_of
from slicenn.hf._model import adapters, settings
from slicenn.hf._model.running import Sample
from slicenn.hf._model.tables import Vocabulary, vocabulary_or_none
from slicenn.torch._compat.distributed import gathered, on_first_rank
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._surgery.weight_editor import Editor
from slicenn.torch._transformers.pretrained import changed_config


def export_peft(model: nn.Module, folder: File, tokenizer: Processor | None = None) -> None:
    """Write the model's regions as an adapter, which PEFT loads with no slicenn.

    ```py
    export_peft(model, "adapter", tokenizer)
    served = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    ```

    Whole inputs, whole outputs and blocks of linear layers become an exact LoRA, in which each
    layer has its own rank. Token rows become trainable tokens. A task head, and any other layer
    that has changed outside the regions, is stored whole, in `modules_to_save`.

    If the token tables grew, open the folder with `AutoPeftModel`, which resizes the base's.
    transformers' `pipeline` does not, so give it that model rather than the folder.

    Args:
        model: It may be a `SentenceTransformer`, and is left as it is. It must have no adapter of
            its own.
        folder: Made if it is missing. A failure leaves it as it was.
        tokenizer: Saved beside the adapter, so that `AutoPeftModel` gives the base a row for each
            token. The default is the tokenizer that the model's tokens were added to, if any.

    Raises:
        SliceError: If the model has no such regions, or differs from its checkpoint in a way that
            PEFT would not reproduce, as after an earlier fine-tune or a change to its config; or
            if the folder cannot be written, or holds a model or what `save` wrote.
    """
    target, pretrained = as_path(folder), settings.pretrained_model(model)
    check_folder(target, model, for_adapter=True)
    if adapters.adapter_holder(model) is not None:
        raise SliceError(
            "the model has a PEFT adapter of its own, which the export would lack. Use save() or "
            "export_merged(), which hold both."
        )
    # An encoder's adapter is its transformer's. Its other modules are stored beside it.
    adapted = pretrained if pretrained is not None and settings.pretrained_path(model) else model
    vocabulary = vocabulary_or_none(adapted)
    editor = Editor(adapted) if vocabulary is None else vocabulary.editor
    if adapted is not model and any(weight.partition.growth for weight in editor.index.weights):
        raise SliceError(
            "sentence-transformers does not resize a base for an adapter. Use export_merged()."
        )
    others = OtherFiles(model, vocabulary, tokenizer)
    config, tensors = _adapter(editor, vocabulary)
    text = json.dumps(config | _origin(model) | {"inference_mode": True}, indent=2)
    tensors = {PEFT_PREFIX + key: values.contiguous() for key, values in tensors.items()}

    def write() -> None:
        staging.open()
        safetensors.torch.save_file(tensors, staging.path / PEFT_TENSORS, {"format": "pt"})
        (staging.path / PEFT_CONFIG).write_text(text, encoding="utf-8")
        others.write(staging.path, Checkpoint())
        commit(staging)

    with staged(target) as staging:
        on_first_rank(model, write)


def _origin(model: nn.Module) -> Json:
    """The config's fields by which `AutoPeftModel` finds the base and its class.

    With a class and no `task_type`, both `AutoPeftModel` and the task's own class open it.
    """
    pretrained = settings.pretrained_model(model)
    if pretrained is None:
        return {"base_model_name_or_path": None}
    base = settings.base_of(pretrained)
    return {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "auto_mapping": {"base_model_class": base.class_name, "parent_library": "transformers"},
    }


def _adapter(editor: Editor, vocabulary: Vocabulary | None) -> tuple[Json, dict[str, Tensor]]:
    """The adapter's config, and its tensors by their keys within the base model."""
    tables = [] if vocabulary is None else vocabulary.tables
    with_rows = [t for t in tables if len(t.shape) == 2 and t.token_axis == 0 and row_regions(t)]
    token_rows = {table.paths[0]: row_regions(table) for table in with_rows}
    ids = list(dict.fromkeys(i for t in token_rows.values() for rows in t.values() for i in rows))
    differing = _differing_leaves(editor, vocabulary)
    copies = _modules_to_copy(editor, differing, {table.weight for table in tables})
    outside = [leaf for leaf in differing if not _is_inside(leaf.weight.path, copies)]
    linear = _for_lora(editor, outside, token_rows)
    if not (ids or linear or any(leaf.region for leaf in set(differing).difference(outside))):
        raise SliceError(
            "the model has no token rows, and no regions of linear layers. Call add_tokens(), "
            "split_tokens() or choose() first."
        )
    layers = lora.layers_of(linear)
    lora.check_applies(editor, layers)
    if copies and not layers:  # only a LoRA's config has `modules_to_save`, and it needs a target
        layers = _spare_layer(editor, [*copies, *(p for table in tables for p in table.paths)])
    config, tensors = lora.adapter(editor, layers, linear) if layers else ({}, {})
    if copies:
        config["modules_to_save"] = copies
        whole = {p: t for t in editor.index.tensors for p in t.paths if _is_inside(p, copies)}
        tensors |= {path: editor.values(t).to("cpu", copy=True) for path, t in whole.items()}
    if vocabulary is not None and ids:
        targets = [vocabulary.layer_path(table) for table in with_rows]
        # PEFT is told of one owner of a tied table. Without a LoRA, it expects the rows under each.
        for target, table in zip(targets, with_rows, strict=True):
            paths = [f"{target}.token_adapter"] if layers else vocabulary.owner_paths(table)
            tensors |= {path + ROWS_SUFFIX: _rows(table, ids) for path in paths}
        if layers:
            config["trainable_token_indices"] = dict.fromkeys(targets, ids)
        else:
            config = {"peft_type": "TRAINABLE_TOKENS", "token_indices": ids}
            config["target_modules"] = targets if len(targets) > 1 else targets[0]
    return config, tensors


def _differing_leaves(editor: Editor, vocabulary: Vocabulary | None) -> list[Leaf]:
    """What differs from the checkpoint. Refuses a model that was another before it had regions."""
    changes = difference_of(editor.index, vocabulary)
    pretrained, base = settings.pretrained_model(editor.index.model), changes.description.base
    if changes.failure is not None:
        warn(
            f"cannot open the base {base.name!r} ({changes.failure}), so the adapter has only what "
            "changed after slicenn's first call."
        )
    if pretrained is None or base.name is None or changes.failure is not None:
        return difference.from_record(editor.index).leaves
    earlier = difference.never_trained(changes.tensors)
    if paths := [w.path for w in earlier if PEFT_TASK_HEADS.isdisjoint(w.path.split("."))]:
        raise SliceError(
            f"the model's weights are not those of {base.name!r}, on which PEFT would put the "
            f"adapter: {listing(paths, 2)} differed before slicenn's first call. Use save(), or "
            "export_merged()."
        )
    config, names = _architecture_changes(changes.description.config)
    if names and not _is_harmless(pretrained, config, names):
        raise SliceError(
            f"the config differs from the base's in {listing(names, 3)}, and an adapter holds no "
            "config. Use save(), or export_merged()."
        )
    return changes.tensors.leaves


def _architecture_changes(changes: Json) -> tuple[Json, list[str]]:
    """The changes that the user of an adapter does not expect to pass, and their fields' names."""
    kept, names = {}, []
    for name, value in changes.items():
        if name.endswith("_config") and isinstance(value, dict):
            kept[name], inner = _architecture_changes(value)
            names += inner
        elif not architectures.is_set_by_caller(name):
            kept[name] = value
            names.append(name)
    return kept, names


def _is_harmless(model: PreTrainedModel, changes: Json, names: Collection[str]) -> bool:
    """Whether the base computes the same with these changes to its config, as with dropout's."""
    base, cls = settings.checkpoint_of(model), settings.model_class(model)

    def output(changes: Json) -> Tensor:
        config = changed_config(type(model.config).from_pretrained(base.folder), changes)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # for what the base lacks, such as a new head
            opened = cls.from_pretrained(
                base.folder, config=config, variant=base.variant, dtype="auto"
            )
        return Sample.of(opened).output  # type: ignore[union-attr]

    with contextlib.suppress(Exception):  # the changed config may not fit the base at all
        is_visible = not any(map(architectures.shows_only_in_long_texts, names))
        return base.folder is None or (is_visible and torch.equal(output({}), output(changes)))
    return False


def _modules_to_copy(
    editor: Editor, differing: Sequence[Leaf], tables: Collection[Weight]
) -> list[str]:
    """The paths of task heads, and of the layers that differ from the base outside any region."""
    modules, pretrained = editor.index.modules(), settings.pretrained_model(editor.index.model)
    paths = set()
    if type(pretrained).__name__.endswith(PEFT_TASK_CLASSES):
        paths = {path for path in modules if path.rpartition(".")[2] in PEFT_TASK_HEADS}
    for weight in (leaf.weight for leaf in differing if leaf.name == REST):
        if weight not in tables and len(weight.owners) == 1:
            paths.add(weight.owners[0].module_path)
    paths = {p for p in paths if p.rpartition(".")[2] in PEFT_TASK_HEADS or _can_copy(editor, p)}
    # PEFT copies every module whose path ends in one that is listed.
    paths = {path for path in modules if not paths.isdisjoint(lora.path_endings(path))}
    return sorted(p for p in paths if not _is_inside(p.rpartition(".")[0], paths))


def _can_copy(editor: Editor, path: str) -> bool:
    """Whether a module is a single layer of its base's shape, which PEFT can replace by a copy."""
    module = editor.index.modules()[path]
    weight = editor.index.at(module, "weight")
    is_plain = weight is None or not (weight.packed or weight.partition.growth or weight.paths[1:])
    is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
    return bool(path) and is_plain and not is_container and not [*module.children()]


def _is_inside(path: str, modules: Collection[str]) -> bool:
    """Whether `path` is one of `modules`, or lies under one."""
    return f"{path}.".startswith(tuple(f"{module}." for module in modules))


def _spare_layer(editor: Editor, taken: Collection[str]) -> dict[str, nn.Module]:
    """A linear layer that is no token table and is not copied, to carry a LoRA of zeros."""
    for path, module in editor.index.modules().items():
        if lora.is_linear(module) and not _is_inside(join(path, "weight"), taken):
            return {path: module}
    raise SliceError("the model has no linear layer left for a LoRA. Use save_regions().")


def _for_lora(
    editor: Editor, differing: Sequence[Leaf], token_rows: Mapping[str, Collection[str]]
) -> list[Leaf]:
    """The regions that a LoRA must hold. `token_rows` has those of the tables, by their path."""
    for_lora = []
    for leaf in differing:
        weight = leaf.weight
        if leaf.name in token_rows.get(weight.path, ()):
            continue
        matrices = (editor.index.at(owner.module, "weight") for owner in weight.owners)
        if leaf.name == REST:
            cause: str | None = (
                "it is no region, and its layer cannot be copied. Use save(), or export_merged()."
            )
        elif any(matrix and matrix.path in token_rows for matrix in matrices):
            cause = "its layer also has token rows. Use save(), or export_merged()."
        else:
            cause = lora.obstacle(leaf)
        if cause is None:
            for_lora.append(leaf)
        elif leaf.array.requires_grad or not _is_unchanged(leaf):
            raise SliceError(
                f"{leaf.address}: it trains, or has changed, and no adapter can hold it: {cause}"
            )
    return for_lora


def _is_unchanged(leaf: Leaf) -> bool:
    """Whether a region still holds the values that it was made with."""
    if leaf.name == REST or not leaf.weight.has_initial_values(leaf.name):
        return False
    now = gathered(leaf.array.detach())
    return torch.equal(leaf.weight.initial_values(leaf.name).to(now), now)


def _rows(table: WeightInfo[Weight], ids: list[int]) -> Tensor:
    """Those rows, with all the bits of a region that is stored wider than its table."""
    rows: dict[int, Tensor] = {}
    for name, held in row_regions(table).items():
        rows |= dict(zip(held, gathered(table.weight.array(name).detach()).cpu(), strict=True))
    others = [i for i in ids if i not in rows]  # the tables have regions of different rows
    if others:
        module, attribute, _ = table.weight.owners[0]
        rows |= dict(zip(others, getattr(module, attribute).detach()[others].cpu(), strict=True))
    return torch.stack([rows[i] for i in ids])
