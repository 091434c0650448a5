"""Replacing one weight's leaves. Every check has passed by the time anything here runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model.weights import dtype_name, leaves_of
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import COMPANIONS, become_floats
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._module.owner import install, install_plain, release
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage import assemble
from slicenn.mlx._storage.arrays import checksum, index, owned
from slicenn.mlx._storage.layout import Parts
from slicenn.mlx._storage.rest import storage_for
from slicenn.mlx._surgery.optimizers import OptimizerSync


def carve(
    weight: Weight, after: Partition, dtype: mx.Dtype | None, optimizers: OptimizerSync
) -> None:
    """Cut the regions that are new in `after` out of `rest`."""
    parts, before = weight.parts, weight.partition
    fresh = [name for name in after.names if name not in before.cells]

    def cut(name: str, states: list[mx.array]) -> mx.array:
        """A leaf's share of an array that is laid out as the old `rest`."""
        if name == REST:
            return storage_for(after).cut(before, after, states[0])
        return states[0][index(before.within_rest(after.cells[name]))]

    made = {name: parts.rest.read(after.cells[name]) for name in fresh}
    made = {name: owned(x if dtype is None else x.astype(dtype)) for name, x in made.items()}
    if REST in after.names:
        made[REST] = parts.rest.carved(after)
    origin = None if weight.rest_changed() or REST not in made else checksum(made[REST])
    # Packed rows are frozen because they cannot train. Floats cut from them can.
    frozen = set(fresh) if parts.rest.can_train and not parts.trainable[0] else set()
    removed = optimizers.remove(leaves_of(weight)[:1])
    _replace(weight, parts, after, made, frozen, dtype, origin)
    for held, name in itertools.product(removed, made):
        held.give(Leaf(weight, name), functools.partial(cut, name))


def append(
    weight: Weight,
    after: Partition,
    values: mx.array,
    dtype: mx.Dtype | None,
    optimizers: OptimizerSync,
) -> None:
    """Add `values` as the region that `after` has grown by."""
    parts, name, was_split = weight.parts, after.names[-1], weight.layout is not None
    origin = parts.layout.origin if was_split else checksum(parts.leaves[0])
    source, made = optimizers.source_for_growth(weight), {name: owned(values)}
    if kept := parts.rest.shortened(after.base[0]):  # as when tokens take a table's spare rows
        made[REST] = kept.pop("weight")
        origin = None if parts.rest_changed() else checksum(made[REST])
        weight.module.update(kept)
    removed = [] if was_split else optimizers.remove([source])
    _replace(weight, parts, after, made, set(), dtype, origin)
    for held in removed:
        held.give(Leaf(weight, REST), lambda states: states[0])
    optimizers.add(Leaf(weight, source.name), Leaf(weight, name))
    if isinstance(weight.module, nn.QuantizedEmbedding) and weight.quantized:
        weight.module.num_embeddings = after.shape[0]


def join(weight: Weight, requantize: bool | None, optimizers: OptimizerSync) -> None:
    """Replace the leaves by one ordinary parameter."""
    module, parts = weight.module, weight.parts
    removed = optimizers.remove(leaves_of(weight))
    if weight.quantized and requantize:
        arrays = assemble.stock_arrays(parts, weight.name)
        mx.eval(arrays)
        install_plain(module, weight.route, arrays.pop("weight"), frozen=True)
        module.update(arrays)
    else:
        whole = owned(assemble.assemble(parts))
        install_plain(module, weight.route, whole, frozen=not any(parts.trainable))
    for held in removed:
        held.give(Leaf(weight, None), lambda old: assemble.join(parts.layout, old, old[0].dtype))


def dequantized(module: nn.Module) -> None:
    """Make a quantized layer, whose weight is floats by now, the stock layer of floats."""
    set_flags(module, COMPANIONS)
    release(module)
    become_floats(module)


def _replace(
    weight: Weight,
    parts: Parts,
    after: Partition,
    made: dict[str, mx.array],
    frozen: set[str],
    dtype: mx.Dtype | None,
    origin: int | None,
) -> None:
    old, leaves = parts.layout, parts.named()
    frozen = frozen | {name for name, on in zip(leaves, parts.trainable, strict=True) if not on}
    if REST in old.routes:  # a packed matrix stays even if regions cover all of it
        leaves[REST] = parts.rest.leaf
    wide = {} if dtype is None else {name: dtype_name(dtype) for name in made if name != REST}
    layout = dataclasses.replace(
        old,
        path=weight.path,
        partition=after,
        dtype=dtype_name(parts.dtype),
        stored={**old.stored, **wide},
        origin=origin,
    )
    install(weight.module, layout, leaves | made, frozen & set(after.names))
