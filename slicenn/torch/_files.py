"""`save_regions` and `load_regions`: what was trained, in one small file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from slicenn._core import manifest
from slicenn._core.errors import SliceError
from slicenn._core.loading import STATISTICS, Held, Load, plan_load, plan_statistics, record_of
from slicenn._core.manifest import File, Manifest, Record, Token
from slicenn._core.partition import REST
from slicenn._core.selector import Entry, join, select
from slicenn.torch._adapters import note_in_file
from slicenn.torch._distributed import gathered, is_sharded
from slicenn.torch._held import check_has_values, check_loads, held, named_leaves, run_loads
from slicenn.torch._targets import Survey
from slicenn.torch._weights import Leaf, Weight, entries, modules


def save_regions(model: nn.Module, file: File, *selectors: str) -> None:
    """Write what a fresh copy of the base model needs to become this one.

    Examples:
        >>> import os, tempfile
        >>> from slicenn import grow, save_regions, train_only
        >>> table = nn.Embedding(50_000, 64)
        >>> grow(table, "", 3)
        >>> train_only(table, "new")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(table, f"{folder}/new.safetensors")
        ...     os.path.getsize(f"{folder}/new.safetensors") < 4_000
        True

    The file is safetensors, and replaces an older one only once it is whole. On a model that DDP
    wraps or FSDP2 shards, every rank must call this, and the first one writes.

    Args:
        model: Left as it is.
        file: Its folder must exist.
        selectors: The leaves to save. The default is every named region, every other trainable
            leaf, any `rest` that has changed since its split, and normalisation layers' running
            statistics.
    """
    save(model, file, leaves_to_save(model, selectors), everything=not selectors)


def load_regions(
    model: nn.Module,
    file: File,
    *,
    paths: Mapping[str, str] | None = None,
    check_base: bool = True,
) -> None:
    """Split and grow a model as a saved one was, and set the saved leaves' values and flags.

    Examples:
        >>> import copy, tempfile
        >>> from slicenn import grow, load_regions, save_regions
        >>> head = nn.Linear(8, 10)
        >>> base = copy.deepcopy(head)
        >>> grow(head, "", 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(head, f"{folder}/new.safetensors", "new")
        ...     load_regions(base, f"{folder}/new.safetensors")
        >>> base.out_features, torch.equal(base.weight, head.weight)
        (12, True)

    Everything is checked before anything changes. Leaves that the model already has are set in
    place, so an optimizer or FSDP2 keeps its hold on them. Other leaves keep their flags.

    Args:
        model: Changed in place.
        file: From `save_regions` or `save_tokens`, of either back end.
        paths: Saved path to this model's, for parameters or for the modules above them.
        check_base: Whether to refuse a model whose `rest` is not the one that was left out.
    """
    found = manifest.read(file)
    survey = Survey(model)
    loads = plan_load(found, [held(weight) for weight in survey.weights], paths, check_base)
    load(survey, file, found, loads, paths)


def chosen_leaves(model: nn.Module, selectors: Sequence[str]) -> list[Entry[Leaf]]:
    """The leaves that a save with these selectors holds."""
    if selectors:
        return select(entries(model), selectors)
    return [entry for entry in entries(model) if _is_saved_by_default(entry)]


def leaves_to_save(model: nn.Module, selectors: Sequence[str]) -> list[Entry[Leaf]]:
    """As `chosen_leaves`, where an empty file is more likely a slip than meant."""
    chosen = chosen_leaves(model, selectors)
    if not chosen and (selectors or not _statistics(model, None)):
        raise SliceError(
            "there is nothing to save: no region, and nothing that trains. Split the model first, "
            "or pass selectors."
        )
    return chosen


def _is_saved_by_default(entry: Entry[Leaf]) -> bool:
    weight, parameter = entry.value
    if parameter.requires_grad or entry.region not in (None, REST):
        return True
    return weight.layout is not None and weight.layout.rest_changed(gathered(parameter.detach()))


def save(
    model: nn.Module,
    file: File,
    chosen: Sequence[Entry[Leaf]],
    *,
    everything: bool,
    describe: Callable[[Weight], Held[Weight]] = held,
    tokens: Callable[[Iterable[Record]], tuple[Token, ...]] | None = None,
) -> None:
    """Write `chosen`, with the running statistics of their modules, or of `everything`."""
    manifest.as_path(file)
    flags: dict[Weight, dict[str, bool]] = {}
    for entry in chosen:
        weight, parameter = entry.value
        check_has_values(weight)
        flags.setdefault(weight, {})[entry.region or REST] = parameter.requires_grad
    owners = {place.module for weight in flags for place in weight.places}
    statistics = _statistics(model, None if everything else owners)
    records = {weight: record_of(describe(weight), saved) for weight, saved in flags.items()}
    tensors = dict(statistics)
    for weight, record in records.items():
        leaves = named_leaves(weight)
        tensors |= {record.key(name): gathered(leaves[name].detach()) for name in record.saved}
    found = None if tokens is None else tokens(records.values())
    contents = Manifest(tuple(records.values()), tuple(statistics), found)

    def write(path: str, indices: Mapping[str, Any], metadata: dict[str, str]) -> None:
        arrays = {key: torch.from_numpy(array) for key, array in indices.items()}
        safetensors.torch.save_file(_separate(tensors) | arrays, path, metadata)

    on_first_rank(model, lambda: manifest.write(file, contents, write))
    for weight, saved in flags.items():
        _note(weight, saved)


def load(
    survey: Survey,
    file: File,
    found: Manifest,
    loads: Sequence[Load],
    paths: Mapping[str, str] | None = None,
) -> None:
    """Make the last checks, read the tensors, and only then change the model."""
    buffers = _statistics(survey.model, None, aliases=True)
    keys = plan_statistics(found, {path: tuple(b.shape) for path, b in buffers.items()}, paths)
    check_loads(survey, loads)
    tensors = safetensors.torch.load_file(file)
    run_loads(survey.model, loads, tensors)
    for path, key in keys.items():
        buffers[path].copy_(tensors[key])
    for done in loads:
        _note(done.held.value, [fill.name for fill in done.fills])


def _note(weight: Weight, names: Iterable[str]) -> None:
    leaves = named_leaves(weight)
    note_in_file(weight.layout, {name: leaves[name] for name in names})


def _statistics(
    model: nn.Module, owners: set[nn.Module] | None, *, aliases: bool = False
) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    seen = set()
    for path, module in modules(model):
        if (owners is None or module in owners) and (aliases or module not in seen):
            seen.add(module)
            buffers = module.named_buffers(recurse=False)
            found |= {join(path, name): b.detach() for name, b in buffers if name in STATISTICS}
    return found


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses views of one buffer, which an RNN's weights are on a GPU."""
    return {
        key: t.to("cpu", copy=t.untyped_storage().nbytes() != t.nbytes).contiguous()
        for key, t in tensors.items()
    }


def on_first_rank(model: nn.Module, write: Callable[[], None]) -> None:
    """For a distributed model, the other ranks wait for the first one, and share its failure."""
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    if not wrappers and not any(map(is_sharded, model.parameters())):
        write()
        return
    group = wrappers[0].process_group if wrappers else dist.group.WORLD
    failure: list[Exception | None] = [None]
    if dist.get_rank(group) == 0:
        try:
            write()
        except Exception as error:
            # An error from safetensors cannot be sent as it is.
            sendable = isinstance(error, OSError | SliceError)
            failure[0] = error if sendable else OSError(f"the file was not written: {error!r}")
    dist.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise failure[0]
