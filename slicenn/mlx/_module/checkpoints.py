"""`save_weights`, `load_weights` and `set_dtype` for a model that holds split weights."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, listing
from slicenn._core.files.encoding import File
from slicenn._core.model.weight import dtype_name
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn._migrations.core import rename_packed_rest
from slicenn.mlx._compat.internals import wrap
from slicenn.mlx._module.weights import ModelIndex, Weight, modules
from slicenn.mlx._storage.arrays import Arrays, can_train, flat, owned, set_at
from slicenn.mlx._storage.assemble import stock_arrays
from slicenn.mlx._storage.state import splits

StockMethod = Callable[..., Any]
_LEAF_KEY = re.compile(r"[:.]\w+@[0-9a-f]{8}$")


def wrap_saving_and_casting() -> None:
    """Called when a module gets a split weight."""
    wrap(save_weights)
    wrap(set_dtype)


def _split_weights(model: nn.Module) -> list[Weight]:
    if not any(splits(module) for _, module in modules(model)):
        return []
    return [weight for weight in ModelIndex(model).weights if weight.split is not None]


def save_weights(stock: StockMethod, model: nn.Module, file: File) -> None:
    """Save the stock layers' keys, and one more for each region that they cannot hold exactly."""
    weights = _split_weights(model)
    if not weights:
        return stock(model, file)
    arrays = flat(model.parameters())
    for weight in weights:
        values, keys = weight.values, weight.values.split.keys
        values.split.check_enabled()
        saved = stock_arrays(values, weight.name)
        dtype = saved[weight.name].dtype
        saved |= {keys[name]: x for name, x in values.regions().items() if x.dtype != dtype}
        for owner in weight.owners:
            for key in keys.values():
                del arrays[join(owner.module_path, key)]
            arrays |= {join(owner.module_path, key): array for key, array in saved.items()}
    holder = nn.Module()  # it has no children, so its flattened keys are these
    dict.update(holder, arrays)
    return stock(holder, os.fspath(file))


def load_weights(
    stock: StockMethod,
    model: nn.Module,
    file_or_weights: File | Iterable[tuple[str, mx.array]],
    strict: bool = True,
) -> nn.Module:
    """Load a checkpoint that has the stock layers' keys, the leaves' keys, or both."""
    weights = _split_weights(model)
    if isinstance(file_or_weights, str | os.PathLike):
        given = cast(Arrays, mx.load(os.fspath(file_or_weights)))
    else:
        given = dict(file_or_weights)
    if not weights and not any(_LEAF_KEY.search(key) for key in given):
        return stock(model, list(given.items()), strict)
    for weight in weights:
        rename_packed_rest(weight, given)
    _check_leaves(given, flat(model.parameters()))
    dtypes, missing = {}, []
    for weight in weights:
        values = weight.values
        values.split.check_enabled()
        for owner in weight.owners:
            keys = {name: join(owner.module_path, key) for name, key in values.split.keys.items()}
            if owner.path in given:
                dtypes[weight] = _split_stock_entries(weight, owner.module_path, given)
                continue
            if REST in keys and keys[REST] in given:
                given[keys[REST]] = values.rest.with_values(given[keys[REST]])
            if not all(key in given for key in keys.values()):
                missing.append(owner.path)
    if strict and missing:
        raise SliceError(
            f"{listing(missing)}: missing from the checkpoint. To load part of a model, pass "
            "strict=False."
        )
    stock(model, list(given.items()), strict)
    for weight, dtype in dtypes.items():
        weight.update_split(dtype=dtype_name(dtype))
    return model


def _check_leaves(given: Arrays, current: Arrays) -> None:
    """Raise for a leaf that the model lacks or that has another shape, even with `strict=False`."""
    leaves = [key for key in given if _LEAF_KEY.search(key)]
    unknown = [key for key in leaves if key not in current]
    # Beside its whole weight, a leaf only adds precision.
    unknown = [key for key in unknown if _LEAF_KEY.sub("", key) not in given]
    if unknown:
        raise SliceError(
            f"the checkpoint's leaves ({listing(unknown)}) hold other elements than this "
            "model's. Split the model as it was when saved, or save with save_weights() or "
            "save_regions(), whose files load into a stock model."
        )
    for key in leaves:
        if key in current:
            _check_shape(key, given[key], current[key].shape)


def _check_shape(key: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, mx.array) or value.shape != shape:
        raise SliceError(
            f"{key}: the checkpoint has {getattr(value, 'shape', type(value).__name__)}, and the "
            f"model an array of shape {shape}. Load it before growing the model, or grow the "
            "model as it was when saved."
        )


def _split_stock_entries(weight: Weight, prefix: str, given: Arrays) -> mx.Dtype:
    """Replace the stock layer's entries in `given` by the leaves'. Returns the weight's dtype.

    The stock entries prevail. A leaf's own entry only adds precision.
    """
    values, split = weight.values, weight.values.split
    keys = {name: join(prefix, key) for name, key in split.keys.items()}
    shapes = values.rest.stock_shapes(weight.name)
    for key, shape in shapes.items():
        _check_shape(join(prefix, key), given.get(join(prefix, key)), shape)
    stock = {key: given.pop(join(prefix, key)) for key in shapes}
    exact = {name: given[key] for name, key in keys.items() if key in given}
    leaves, companions, dtype = values.from_stock(stock, exact)
    given |= {keys[name]: owned(leaf) for name, leaf in leaves.items()}
    given |= {join(prefix, key): owned(array) for key, array in companions.items()}
    return dtype


def _floating(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


def set_dtype(
    stock: StockMethod,
    model: nn.Module,
    dtype: mx.Dtype,
    predicate: Callable[[mx.Dtype], bool] | None = _floating,
) -> None:
    """Cast the model, but do not narrow a region that was given a dtype of its own."""
    before = [(weight, weight.values) for weight in _split_weights(model)]
    stock(model, dtype, predicate)
    for weight, values in before:
        split = values.split
        new_dtype = dtype if predicate is None or predicate(values.dtype) else values.dtype
        for name in split.region_dtypes:
            exact = values.named()[name].astype(split.leaf_dtype(name, new_dtype))
            set_at(weight.module, split.locations[name], exact)
        if new_dtype != values.dtype:
            weight.update_split(
                dtype=dtype_name(new_dtype),
                initial_values=_cast_floats(split.initial_values, new_dtype),
                taken_rows=_cast_floats(split.taken_rows, new_dtype),
            )


def _cast_floats(arrays: Arrays, dtype: mx.Dtype) -> Arrays:
    return {key: owned(x.astype(dtype)) if can_train(x) else x for key, x in arrays.items()}
