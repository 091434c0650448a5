"""`save_weights`, `load_weights` and `set_dtype` for a model that holds split weights.

MLX runs all three on the outermost module, which reads its children's dicts without asking them,
and it has no hooks. So `extend_module` wraps the three methods of `nn.Module`. A model without a
split weight gets the stock behaviour.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, listing
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.mlx._assemble import assemble, indices, owned, refine, repack, take
from slicenn.mlx._layout import Parts, checksum, dtype_name, layouts
from slicenn.mlx._owner import amend
from slicenn.mlx._packed import Packed
from slicenn.mlx._routes import flat, store
from slicenn.mlx._weights import Weight, modules, weights

Arrays = dict[str, mx.array]
_LEAF_KEY = re.compile(r"[:.]\w+@[0-9a-f]{8}$")


@functools.cache
def extend_module() -> None:
    for method in (save_weights, load_weights, set_dtype):
        stock = getattr(nn.Module, method.__name__)
        setattr(nn.Module, method.__name__, _around(method, stock))


def _around(method: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapped(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return method(stock, model, *args, **kwargs)

    return wrapped


def _split_weights(model: nn.Module) -> list[Weight]:
    if not any(layouts(module) for _, module in modules(model)):
        return []
    return [weight for weight in weights(model) if weight.layout is not None]


def _stock_arrays(parts: Parts, name: str) -> Arrays:
    """What the stock layer would hold in place of these leaves, by its own keys."""
    return {name: assemble(parts)} if parts.packed is None else repack(parts)


def _exact_leaves(parts: Parts) -> Arrays:
    """The regions that lose bits in the stock layer's arrays."""
    dtype, regions = parts.dtype, parts.regions()
    return {
        n: leaf for n, leaf in regions.items() if parts.packed is not None or leaf.dtype != dtype
    }


def save_weights(stock: Callable[..., Any], model: nn.Module, file: Any) -> None:
    """The stock layers' keys, and one more for each region that they cannot hold exactly."""
    split = _split_weights(model)
    if not split:
        return stock(model, file)
    arrays = flat(model.parameters())
    for weight in split:
        parts, keys = weight.parts, weight.parts.layout.keys
        exact = {keys[name]: leaf for name, leaf in _exact_leaves(parts).items()}
        saved = _stock_arrays(parts, weight.name) | exact
        for place in weight.places:
            for key in keys.values():
                del arrays[join(place.module_path, key)]
            arrays |= {join(place.module_path, key): array for key, array in saved.items()}
    holder = nn.Module()  # it has no children, so its flattened keys are these
    dict.update(holder, arrays)
    return stock(holder, os.fspath(file))


def load_weights(
    stock: Callable[..., Any], model: nn.Module, file_or_weights: Any, strict: bool = True
) -> nn.Module:
    """Accepts the stock layers' keys, the leaves' keys, or both."""
    split = _split_weights(model)
    if isinstance(file_or_weights, str | os.PathLike):
        file_or_weights = mx.load(os.fspath(file_or_weights))
        file_or_weights = list(file_or_weights.items())
    given = dict(file_or_weights)
    if not split and not any(_LEAF_KEY.search(key) for key in given):
        return stock(model, file_or_weights, strict)
    current = flat(model.parameters())
    _check_leaves(given, current)
    dtypes, missing = {}, []
    for weight in split:
        for place in weight.places:
            if place.path in given:
                dtypes[weight] = _divide(weight, place.module_path, given)
            elif not all(join(place.module_path, leaf.key) in given for leaf in weight.leaves):
                missing.append(place.path)
    if strict and missing:
        raise SliceError(
            f"{listing(missing)}: missing from the checkpoint. To load part of a model, pass "
            "strict=False."
        )
    stock(model, list(given.items()), strict)
    for weight, dtype in dtypes.items():
        amend(weight.module, weight.parts.layout, dtype=dtype_name(dtype))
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


def _check_shape(key: str, value: Any, shape: tuple[int, ...]) -> None:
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
    parts, layout = weight.parts, weight.parts.layout
    partition, keys = layout.partition, {n: join(prefix, key) for n, key in layout.keys.items()}
    if parts.packed is None:
        path = join(prefix, weight.name)
        _check_shape(path, given[path], partition.shape)
        whole = given.pop(path)
        for name, key in keys.items():
            part = take(partition, whole, name)
            part = refine(part, given[key]) if key in given else part
            given[key] = owned(part.astype(layout.leaf_dtype(name, whole.dtype)))
        return whole.dtype
    for key, array in parts.packed.arrays.items():
        path = join(prefix, key)
        _check_shape(path, given.get(path), (partition.shape[0], array.shape[1]))
    loaded = Packed(
        {k: given.pop(join(prefix, k)) for k in parts.packed.arrays}, parts.packed.options
    )
    for name in parts.regions():
        rows = loaded.rows(indices(layout)[name][0])
        exact = given.get(keys[name], rows)
        repacked = Packed(loaded.pack(exact), loaded.options).rows(slice(None))
        rows = mx.where((repacked == rows).all(axis=1, keepdims=True), exact, rows)
        given[keys[name]] = owned(rows.astype(layout.leaf_dtype(name, loaded.dtype)))
    for key, array in loaded.arrays.items():
        given[keys[REST] if key == "weight" else join(prefix, key)] = array[: partition.base[0]]
    return loaded.dtype


def _floating(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


def set_dtype(
    stock: Callable[..., Any],
    model: nn.Module,
    dtype: mx.Dtype,
    predicate: Callable[[mx.Dtype], bool] | None = _floating,
) -> None:
    """A region that asked for a dtype of its own is not narrowed."""
    before = [(weight, weight.parts) for weight in _split_weights(model)]
    stock(model, dtype, predicate)
    for weight, parts in before:
        layout = parts.layout
        computes = dtype if predicate is None or predicate(parts.dtype) else parts.dtype
        for name in layout.stored:
            exact = parts.named()[name].astype(layout.leaf_dtype(name, computes))
            store(weight.module, layout.routes[name], exact)
        if computes != parts.dtype:  # a cast is not training
            origin = None if parts.rest_changed() else checksum(weight.parts.leaves[0])
            amend(weight.module, layout, dtype=dtype_name(computes), origin=origin)
