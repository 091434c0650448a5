"""Replacing one weight's leaves. The editor calls these after its checks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.elements import Block
from slicenn._core.model.weight import dtype_name, leaf_of, leaves_of
from slicenn._core.partition import REST, Partition
from slicenn.mlx._module.split_module import become_floats, install, install_plain
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage.arrays import Arrays, index, owned
from slicenn.mlx._storage.assemble import assemble, stock_arrays
from slicenn.mlx._storage.assemble import join as join_arrays
from slicenn.mlx._storage.state import SplitState, SplitValues
from slicenn.mlx._surgery.optimizers import OptimizerSync, Removed


def carve(
    weight: Weight, after: Partition, dtype: mx.Dtype | None, optimizers: OptimizerSync
) -> None:
    """Make the regions that are new in `after` from the values that `rest` has there."""
    values, before = weight.values, weight.partition
    new_names = [name for name in after.names if name not in before.elements]

    def share_of_state(name: str, states: list[mx.array]) -> mx.array:
        if name == REST:
            return _state_of_rest(before, after, states[0])
        return states[0][index(before.within_rest(after.elements[name]))]

    initial = {name: owned(values.rest.read(after.elements[name])) for name in new_names}
    made = {name: owned(part.astype(dtype or part.dtype)) for name, part in initial.items()}
    split = repartitioned(weight, after, initial, dtype)
    if REST in after.names:
        made[REST] = rest_leaf(values, after)
    frozen = values.frozen()
    # A packed `rest` is frozen only because it cannot train. Floats made from it can.
    if REST in frozen and not weight.packed:
        frozen.update(new_names)
    removed = optimizers.remove(leaves_of(weight)[:1])
    replace_leaves(weight, split, made, frozen)
    for old, name in itertools.product(removed, made):
        old.hand_over(Leaf(weight, name), functools.partial(share_of_state, name))
    for name in new_names:
        optimizers.add_to_param_group(Leaf(weight, name))


def append(
    weight: Weight,
    after: Partition,
    entries: mx.array,
    dtype: mx.Dtype | None,
    optimizers: OptimizerSync,
) -> None:
    """Add `entries` as the region that `after` has grown by.

    The region may exist already, as the last entries of the base. That is how new tokens take a
    table's spare rows. It is then replaced by the longer one, and the base ends where it begins.
    """
    values, name, was_split = weight.values, after.names[-1], weight.split is not None
    initial, made = mx.array(entries.astype(values.dtype)), {name: owned(entries)}
    takes_over = name in weight.partition.elements
    if takes_over and weight.has_initial_values(name):
        taken = weight.read_initial_values(name)
        initial[index(Block.whole(taken.shape))] = taken
    split = repartitioned(weight, after, {name: owned(initial)}, dtype)
    source = optimizers.source_for_growth(weight)
    if takes_over and REST in split.keys:
        made[REST], companions, split.taken_rows = values.rest.take_rows(after.base[0])
        weight.module.update(companions)
    removed = [] if was_split else optimizers.remove([source])
    replace_leaves(weight, split, made, values.frozen())
    for old in removed:
        old.hand_over(Leaf(weight, REST), lambda states: states[0])
    optimizers.add(Leaf(weight, source.name), Leaf(weight, name))


def rest_leaf(values: SplitValues, after: Partition, merged: Collection[str] = ()) -> mx.array:
    """The leaf of `rest` under `after`. If it can be, it is the very array that it was.

    Where it comes to hold a region's elements, it gets that region's initial values, or the present
    ones of a region that is `merged`.
    """

    def base() -> mx.array:
        return assemble(values.reset(frozenset(values.regions()).difference(merged)))

    leaf = base()[index(after.elements[REST])] if merged else values.rest.rearranged(after, base)
    return leaf if leaf is values.rest.leaf else owned(leaf)


def repartitioned(
    weight: Weight, after: Partition, new_regions: Arrays, dtype: mx.Dtype | None = None
) -> SplitState:
    """The weight's record under `after`, given the new regions' initial values and dtype."""
    values = weight.values
    old, regions = values.split, [name for name in after.names if name != REST]
    dtypes = dict(old.region_dtypes)
    if dtype is not None:
        dtypes |= dict.fromkeys(new_regions, dtype_name(dtype))
    split = dataclasses.replace(
        old,
        path=weight.path,
        partition=after,
        dtype=dtype_name(values.dtype),
        region_dtypes={name: dtypes[name] for name in regions if name in dtypes},
        initial_values={},
        without_initial_values=old.without_initial_values.intersection(regions),
    )
    if REST not in split.keys:  # keeping initial values would double the weight's memory
        split.without_initial_values = frozenset(regions)
    needs_no_copy = split.without_initial_values.union(split.covered)
    for name in regions:
        if name in needs_no_copy:
            continue
        if name in new_regions:  # a new object, which a write to the leaf does not reach
            split.initial_values[name] = mx.array(new_regions[name])
        elif name in old.initial_values:
            split.initial_values[name] = old.initial_values[name]
        else:  # the weight is no longer an overlay
            split.initial_values[name] = owned(values.rest.read(after.elements[name]))
    return split


def replace_leaves(weight: Weight, split: SplitState, made: Arrays, frozen: set[str]) -> None:
    """Store the weight as `split` describes it. Leaves that are not in `made` stay."""
    values = weight.values
    leaves = {REST: values.rest.leaf} | values.named() | made
    install(weight.module, split, leaves, frozen.intersection(split.partition.names))
    update_sizes(weight)


def update_sizes(weight: Weight) -> None:
    """A quantized embedding is the one stock layer that records its size in an attribute."""
    if isinstance(weight.module, nn.QuantizedEmbedding) and weight.packed:
        weight.module.num_embeddings = weight.shape[0]


def join(weight: Weight, requantize: bool | None, optimizers: OptimizerSync) -> None:
    """Replace the leaves by one ordinary parameter, which is a new array."""
    values = weight.values
    removed = _remove(values, leaves_of(weight), optimizers)
    if weight.packed and requantize:
        arrays = stock_arrays(values, weight.name)
        mx.eval(arrays)
        _make_plain(weight, arrays.pop("weight"), False)
        weight.module.update(arrays)
        return
    if weight.packed:
        become_floats(weight.module)
    _make_plain(weight, owned(assemble(values)), any(values.trainable))
    names = values.split.partition.names
    for old in removed:
        old.hand_over(Leaf(weight, None), lambda states: _whole_state(values.split, names, states))


def dissolve(weight: Weight, after: Partition, restore: bool, optimizers: OptimizerSync) -> None:
    """Return the regions that `after` lacks to `rest`, with their initial values if `restore`."""
    values, before = weight.values, weight.partition
    gone = [name for name in values.regions() if name not in after.elements]
    merged = [] if restore else gone
    frozen = values.frozen()
    if REST in before.elements:
        trains = REST not in frozen
    else:
        trains = not weight.packed and not frozen.issuperset(gone)

    # The optimizer state of a merged region goes to `rest`, if that trains.
    with_state = [name for name in before.names if name == REST or (trains and name in merged)]
    for name in set(gone).difference(with_state):
        optimizers.vacate(Leaf(weight, name))
    removed = _remove(values, [Leaf(weight, name) for name in with_state], optimizers)

    split, rest = repartitioned(weight, after, {}), rest_leaf(values, after, merged)
    if split.taken_rows and not after.taken:
        rest, companions = values.rest.put_rows(split.taken_rows)
        split.taken_rows = {}
        weight.module.update(companions)
    if after.is_split:
        replace_leaves(weight, split, {REST: rest}, frozen if trains else frozen | {REST})
    else:
        _make_plain(weight, rest, trains)

    def joined_state(states: Sequence[mx.array | None]) -> mx.array:
        base = _whole_state(values.split, with_state, states)[index(Block.whole(after.base))]
        return _state_of_rest(Partition.whole(after.base), after, base)

    for old in removed:
        old.hand_over(leaf_of(weight, REST), joined_state)


def _remove(values: SplitValues, leaves: list[Leaf], optimizers: OptimizerSync) -> list[Removed]:
    """Take leaves out of the optimizers. What replaces them joins the group of one that trains."""
    if not leaves:
        return []
    frozen = values.frozen()
    active = optimizers.active(leaves, lambda leaf: leaf.name not in frozen)
    return optimizers.remove(leaves, leaves.index(active[0]))


def _whole_state(
    split: SplitState, names: Sequence[str], states: Sequence[mx.array | None]
) -> mx.array:
    """Join the optimizer state of the named leaves, with zeros for every leaf that has none."""
    known = {name: state for name, state in zip(names, states, strict=True) if state is not None}
    leaves = [known.get(name, mx.zeros(e.shape)) for name, e in split.partition.elements.items()]
    return join_arrays(split, leaves, next(iter(known.values())).dtype)


def _state_of_rest(before: Partition, after: Partition, old: mx.array) -> mx.array:
    """Lay the optimizer state of `rest` out for a new partition, with zeros under its regions."""
    if not after.is_overlay:
        return old[index(before.within_rest(after.elements[REST]))]
    base = mx.zeros(after.base, old.dtype)
    base[index(before.elements[REST])] = old
    for name in after.covering:
        base[index(after.elements[name])] = 0
    return base


def _make_plain(weight: Weight, whole: mx.array, trains: bool) -> None:
    install_plain(weight.module, weight.location, whole, frozen=not trains)
    update_sizes(weight)
