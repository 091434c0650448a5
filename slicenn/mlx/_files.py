"""`save_regions` and `load_regions`: what was trained, in one small file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core import manifest
from slicenn._core.errors import SliceError
from slicenn._core.loading import Held, Load, plan_load, plan_statistics, record_of
from slicenn._core.manifest import File, Manifest, Record, Token
from slicenn._core.partition import REST
from slicenn._core.selector import select
from slicenn.mlx._held import SPELLING, check_loads, held, named_leaves, run_loads
from slicenn.mlx._roles import is_statistic
from slicenn.mlx._routes import store
from slicenn.mlx._targets import Survey
from slicenn.mlx._weights import Leaf, Weight, entries, trainable_paths, trains, weights


def save_regions(model: nn.Module, file: File, *selectors: str) -> None:
    """Save the regions and whatever else has trained, without the frozen base.

    Examples:
        >>> import os, tempfile
        >>> from slicenn.mlx import grow, save_regions, train_only
        >>> table = nn.Embedding(10_000, 64)
        >>> grow(table, "", 2)
        >>> train_only(table, "new")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(table, f"{folder}/rows.safetensors")
        ...     os.path.getsize(f"{folder}/rows.safetensors") < 4_000
        True

    Both back ends read the file. An older file of that name stays until the new one is complete.

    Args:
        model: Not changed.
        file: A safetensors file to write, in a folder that exists.
        selectors: Which leaves to save. Without any: the named regions, all other trainable
            leaves, each `rest` that differs from what it was at its split, and the running
            statistics of `BatchNorm` layers.
    """
    save(model, file, selectors)


def load_regions(
    model: nn.Module,
    file: File,
    *,
    paths: Mapping[str, str] | None = None,
    check_base: bool = True,
) -> None:
    """Give a base model the regions in a file, with their values and what is frozen of them.

    Examples:
        >>> import copy, tempfile
        >>> from slicenn.mlx import grow, load_regions, save_regions
        >>> base = nn.Linear(8, 10)
        >>> trained = copy.deepcopy(base)
        >>> grow(trained, "", 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(trained, f"{folder}/rows.safetensors", "new")
        ...     load_regions(base, f"{folder}/rows.safetensors")
        >>> base.weight.shape
        (12, 8)

    Regions that the model lacks are made, and those it has are overwritten. A file that does not
    fit changes nothing. Convolutions saved from torch are transposed to MLX's layout.

    Args:
        model: Changed in place. Its layers may be quantized where the file has only whole rows.
        file: Written by `save_regions` or `save_tokens`, in MLX or torch.
        paths: The file's paths to this model's, as in `{"0": "layers.0"}`. A module's path
            stands for all that is under it.
        check_base: Whether the frozen values must be those that the regions were trained with.
            Quantized layers are not compared.
    """
    found, survey = manifest.read(file), Survey(model)
    loads = plan_load(found, [held(weight) for weight in survey.weights], paths, check_base)
    load(survey, file, found, loads, paths)


def save(
    model: nn.Module,
    file: File,
    selectors: Sequence[str],
    describe: Callable[[Weight], Held[Weight]] = held,
    tokens: Callable[[Iterable[Record]], tuple[Token, ...]] | None = None,
) -> None:
    manifest.as_path(file)
    listed, training = entries(model), trainable_paths(model)
    flags: dict[Weight, dict[str, bool]] = {}
    for entry in select(listed, selectors) if selectors else listed:
        leaf = entry.value
        if selectors or trains(leaf, training) or _differs_from_base(leaf):
            if leaf.weight.quantized and leaf.name == REST:
                raise SliceError(
                    f"{entry.address}: it is selected, or has changed since its split, but these "
                    "files hold no packed rows. Select the named regions, or use save_weights()."
                )
            flags.setdefault(leaf.weight, {})[leaf.name] = trains(leaf, training)
    owners = {id(weight.module) for weight in flags}
    tensors = {
        weight.path: weight.leaves[0].array
        for weight in _statistics(model)
        if not selectors or id(weight.module) in owners
    }
    if not flags and not tensors:
        raise SliceError(
            "there is nothing to save: no region, and nothing that trains. Split the model first, "
            "or pass selectors."
        )
    statistics = tuple(tensors)
    records = {weight: record_of(describe(weight), saved) for weight, saved in flags.items()}
    for weight, record in records.items():
        tensors |= {record.key(name): named_leaves(weight)[name].array for name in record.saved}
    _check_dtypes({key: SPELLING.get(array.dtype) for key, array in tensors.items()})
    found = None if tokens is None else tokens(records.values())

    def write(path: str, indices: Mapping[str, Any], metadata: dict[str, str]) -> None:
        arrays = tensors | {key: mx.array(array) for key, array in indices.items()}
        mx.save_safetensors(path, arrays, metadata)

    manifest.write(file, Manifest(tuple(records.values()), statistics, found), write)


def _differs_from_base(leaf: Leaf) -> bool:
    return leaf.name != REST or (leaf.region is not None and leaf.weight.parts.rest_changed())


def load(
    survey: Survey,
    file: File,
    found: Manifest,
    loads: Sequence[Load],
    paths: Mapping[str, str] | None = None,
) -> None:
    """Make the last checks, read the tensors, and only then change the model."""
    kept = {place.path: w.leaves[0] for w in _statistics(survey.model) for place in w.places}
    keys = plan_statistics(found, {path: leaf.array.shape for path, leaf in kept.items()}, paths)
    check_loads(survey, loads)
    _check_dtypes({key: stored.dtype for key, stored in found.tensors.items()})
    tensors: Any = mx.load(os.fspath(file), format="safetensors")
    mx.eval(tensors)
    run_loads(survey.model, loads, tensors)
    for path, key in keys.items():
        leaf = kept[path]
        store(leaf.weight.module, leaf.route, tensors[key].astype(leaf.array.dtype))


def _check_dtypes(dtypes: Mapping[str, str | None]) -> None:
    for key in (key for key, dtype in dtypes.items() if dtype == "F64"):
        raise SliceError(f"{key}: MLX has no files of float64. Cast the model to float32 to save.")


def _statistics(model: nn.Module) -> list[Weight]:
    return [w for w in weights(model, statistics=True) if is_statistic(w.module, w.name)]
