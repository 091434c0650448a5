"""`save_weights`, `load_weights` and `set_dtype` for a model that holds split weights."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, listing
from slicenn._core.files.manifest import File
from slicenn._core.model.weights import dtype_name
from slicenn._core.selector import join
from slicenn.mlx._compat.patches import wrap
from slicenn.mlx._module.weights import ModelIndex, Weight, modules
from slicenn.mlx._storage.arrays import Arrays, can_train, checksum, owned
from slicenn.mlx._storage.assemble import stock_arrays
from slicenn.mlx._storage.routes import flat, store
from slicenn.mlx._storage.state import amend, splits

Method = Callable[..., Any]
_LEAF_KEY = re.compile(r"[:.]\w+@[0-9a-f]{8}$")


def guard_loading() -> None:
    """A stock model would skip a checkpoint's leaves in silence, so this waits for no split."""
    wrap(load_weights)


def follow_split_weights() -> None:
    wrap(save_weights)
    wrap(set_dtype)


def _split_weights(model: nn.Module) -> list[Weight]:
    if not any(splits(module) for _, module in modules(model)):
        return []
    return [weight for weight in ModelIndex(model).weights if weight.split is not None]


def save_weights(stock: Method, model: nn.Module, file: File) -> None:
    """The stock layers' keys, and one more for each region that they cannot hold exactly."""
    own_splits = _split_weights(model)
    if not own_splits:
        return stock(model, file)
    arrays = flat(model.parameters())
    for weight in own_splits:
        parts, keys = weight.parts, weight.parts.split.keys
        parts.split.check_enabled()
        saved = stock_arrays(parts, weight.name)
        dtype = saved[weight.name].dtype
        saved |= {keys[name]: leaf for name, leaf in parts.regions().items() if leaf.dtype != dtype}
        for owner in weight.owners:
            for key in keys.values():
                del arrays[join(owner.module_path, key)]
            arrays |= {join(owner.module_path, key): array for key, array in saved.items()}
    holder = nn.Module()  # it has no children, so its flattened keys are these
    dict.update(holder, arrays)
    return stock(holder, os.fspath(file))


def load_weights(
    stock: Method, model: nn.Module, file_or_weights: Any, strict: bool = True
) -> nn.Module:
    """Accepts the stock layers' keys, the leaves' keys, or both."""
    own_splits = _split_weights(model)
    is_file = isinstance(file_or_weights, str | os.PathLike)
    given: Any = mx.load(os.fspath(file_or_weights)) if is_file else dict(file_or_weights)
    if not own_splits and not any(_LEAF_KEY.search(key) for key in given):
        return stock(model, list(given.items()), strict)
    current = flat(model.parameters())
    _check_leaves(given, current)
    dtypes, missing = {}, []
    for weight in own_splits:
        weight.parts.split.check_enabled()
        keys = weight.parts.split.keys.values()
        for owner in weight.owners:
            if owner.path in given:
                dtypes[weight] = _divide(weight, owner.module_path, given)
            elif not all(join(owner.module_path, key) in given for key in keys):
                missing.append(owner.path)
    if strict and missing:
        raise SliceError(
            f"{listing(missing)}: missing from the checkpoint. To load part of a model, pass "
            "strict=False."
        )
    stock(model, list(given.items()), strict)
    for weight, dtype in dtypes.items():
        amend(weight.module, weight.parts.split, dtype=dtype_name(dtype))
    return model


def _check_leaves(given: Arrays, current: Arrays) -> None:
    """A non-strict load would drop a leaf that it does not know, and checks no shape."""
    leaves = [key for key in given if _LEAF_KEY.search(key)]
    strangers = [key for key in leaves if key not in current]
    # Beside its whole weight, a leaf only adds precision.
    strangers = [key for key in strangers if _LEAF_KEY.sub("", key) not in given]
    if strangers:
        raise SliceError(
            f"the checkpoint's leaves ({listing(strangers)}) hold other elements than this "
            "model's. Split the model as it was when saved, or save with save_weights() or "
            "save_regions(), whose files load into a stock model."
        )
    for key in (key for key in leaves if key in current):
        _check_shape(key, given[key], current[key].shape)


def _check_shape(key: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, mx.array) or value.shape != shape:
        raise SliceError(
            f"{key}: the checkpoint has {getattr(value, 'shape', type(value).__name__)}, and the "
            f"model an array of shape {shape}. Load it before growing the model, or grow the "
            "model as it was when saved."
        )


def _divide(weight: Weight, prefix: str, given: Arrays) -> mx.Dtype:
    """Replace the stock layer's entries in `given` by the leaves'. Returns the weight's dtype.

    The stock entries prevail. A leaf's own entry only adds the bits that they lack.
    """
    parts, split = weight.parts, weight.parts.split
    keys = {name: join(prefix, key) for name, key in split.keys.items()}
    shapes = parts.rest.stock_shapes(weight.name)
    for key, shape in shapes.items():
        _check_shape(join(prefix, key), given.get(join(prefix, key)), shape)
    stock = {key: given.pop(join(prefix, key)) for key in shapes}
    exact = {name: given[key] for name, key in keys.items() if key in given}
    arrays, dtype = parts.divided(stock, exact)
    given |= {keys.get(name) or join(prefix, name[1:]): owned(a) for name, a in arrays.items()}
    return dtype


def _floating(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


def set_dtype(
    stock: Method,
    model: nn.Module,
    dtype: mx.Dtype,
    predicate: Callable[[mx.Dtype], bool] | None = _floating,
) -> None:
    """A region that asked for a dtype of its own is not narrowed."""
    before = [(weight, weight.parts) for weight in _split_weights(model)]
    stock(model, dtype, predicate)
    for weight, parts in before:
        split = parts.split
        computes = dtype if predicate is None or predicate(parts.dtype) else parts.dtype
        for name in split.stored:
            exact = parts.named()[name].astype(split.leaf_dtype(name, computes))
            store(weight.module, split.routes[name], exact)
        if computes != parts.dtype:  # a cast is not training
            origin = None if parts.rest_changed() else checksum(weight.parts.leaves[0])
            first = {name: owned(x.astype(computes)) for name, x in split.initial_values.items()}
            tail = {k: x.astype(computes) if can_train(x) else x for k, x in split.tail.items()}
            changes = {"origin": origin, "initial_values": first, "tail": tail}
            amend(weight.module, split, dtype=dtype_name(computes), **changes)
