"""Giving one weight more leaves. Every check has passed by the time anything here runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model.weights import dtype_name, leaves_of
from slicenn._core.partition import REST, Partition
from slicenn.mlx._module.split_module import install
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage.arrays import Arrays, checksum, index, owned
from slicenn.mlx._storage.rest import storage_for
from slicenn.mlx._storage.state import Parts, Passing, amend
from slicenn.mlx._surgery.optimizers import OptimizerSync


def carve(
    weight: Weight, after: Partition, dtype: mx.Dtype | None, optimizers: OptimizerSync
) -> None:
    """Cut the regions that are new in `after` out of `rest`."""
    parts, before = weight.parts, weight.partition
    fresh = [name for name in after.names if name not in before.elements]

    def cut(name: str, states: list[mx.array]) -> mx.array:
        """A leaf's share of an array that is laid out as the old `rest`."""
        if name == REST:
            return storage_for(after).cut(before, after, states[0])
        return states[0][index(before.within_rest(after.elements[name]))]

    made = {name: parts.rest.read(after.elements[name]) for name in fresh}
    first = {name: owned(part) for name, part in made.items()}
    made = {name: owned(x.astype(dtype or x.dtype)) for name, x in first.items()}
    if REST in after.names:
        made[REST] = parts.rest.carved(after)
    origin = None if weight.rest_changed() or REST not in made else checksum(made[REST])
    # Packed rows are frozen because they cannot train. Floats cut from them can.
    frozen = set(fresh) if parts.rest.can_train and not parts.trainable[0] else set()
    removed = optimizers.remove(leaves_of(weight)[:1])
    replace(weight, parts, after, made, frozen, dtype, origin, first, parts.split.tail)
    for held, name in itertools.product(removed, made):
        held.give(Leaf(weight, name), functools.partial(cut, name))
    for name in fresh:
        optimizers.add_to_param_group(Leaf(weight, name))


def append(
    weight: Weight,
    after: Partition,
    values: mx.array,
    dtype: mx.Dtype | None,
    optimizers: OptimizerSync,
) -> None:
    """Add `values` as the region that `after` has grown by."""
    parts, name, was_split = weight.parts, after.names[-1], weight.split is not None
    origin, tail = parts.split.origin, parts.split.tail
    if not (was_split or weight.rest_changed()):
        origin = checksum(parts.leaves[0])
    first = mx.array(values.astype(parts.dtype))
    if name in parts.split.initial_values:  # it takes over the end of the base
        first[_entries(after, name, 0, after.taken)] = parts.split.initial_values[name]
    source, made = optimizers.source_for_growth(weight), {name: owned(values)}
    if kept := parts.rest.shortened(after.base[0]):  # as when tokens take a table's spare rows
        made[REST], tail = (
            kept.pop("weight"),
            parts.rest.between(after.base[0], len(parts.rest.leaf)),
        )
        origin = None if parts.rest_changed() else checksum(made[REST])
        weight.module.update(kept)
    removed = [] if was_split else optimizers.remove([source])
    replace(weight, parts, after, made, set(), dtype, origin, {name: owned(first)}, tail)
    for held in removed:
        held.give(Leaf(weight, REST), lambda states: states[0])
    optimizers.add(Leaf(weight, source.name), Leaf(weight, name))
    set_sizes(weight)


def remember(weight: Weight, name: str) -> None:
    """Take a grown region's values as its first ones, but for those that were the base's."""
    split, partition = weight.parts.split, weight.partition
    if name in split.initial_values:
        first = mx.array(split.initial_values[name])
        new = _entries(partition, name, partition.taken * (name == partition.growth[0].name), None)
        first[new] = weight.array(name)[new]
        amend(weight.module, split, initial_values=split.initial_values | {name: owned(first)})


def _entries(partition: Partition, name: str, start: int, stop: int | None) -> tuple[slice, ...]:
    """Some of a grown region's entries, as an index of its leaf."""
    axis = next(growth.axis for growth in partition.growth if growth.name == name)
    return (*[slice(None)] * axis, slice(start, stop))


def set_sizes(weight: Weight) -> None:
    if isinstance(weight.module, nn.QuantizedEmbedding) and weight.packed:
        weight.module.num_embeddings = weight.shape[0]


def replace(
    weight: Weight,
    parts: Parts,
    after: Partition,
    made: Arrays,
    frozen: set[str],
    dtype: mx.Dtype | None,
    origin: int | None,
    first: Arrays,
    tail: Arrays,
) -> None:
    """Give the weight the partition `after`. What is not among the arguments stays as it is."""
    old, leaves = parts.split, parts.named()
    frozen = frozen | {name for name, on in zip(leaves, parts.trainable, strict=True) if not on}
    if REST in old.routes:  # a packed matrix stays even if regions cover all of it
        leaves[REST] = parts.rest.leaf
    wide = {} if dtype is None else {name: dtype_name(dtype) for name in made if name != REST}
    first = {name: mx.array(values) for name, values in first.items()}  # leaves can be written to
    known = old.initial_values | first if REST in after.elements or old.quantized else {}
    split = dataclasses.replace(
        old,
        path=weight.path,
        partition=after,
        dtype=dtype_name(parts.dtype),
        stored={
            name: kind for name, kind in {**old.stored, **wide}.items() if name in after.elements
        },
        origin=origin,
        initial_values={name: values for name, values in known.items() if name in after.elements},
        tail=tail,
        passing=Passing(),
    )
    install(weight.module, split, leaves | made, frozen & set(after.names))
