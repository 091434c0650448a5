"""Taking leaves from one weight. Every check has passed by the time anything here runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.elements import Block
from slicenn._core.model.weights import leaf_of, leaves_of
from slicenn._core.partition import REST, Partition
from slicenn.mlx._compat.quantized import COMPANIONS, Packed, become_floats
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._module.split_module import install_plain, release
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage import assemble
from slicenn.mlx._storage.arrays import Arrays, checksum, index, owned
from slicenn.mlx._storage.rest import storage_for
from slicenn.mlx._storage.state import Parts, SplitState
from slicenn.mlx._surgery.optimizers import OptimizerSync
from slicenn.mlx._surgery.rebuild import replace, set_sizes


def join(weight: Weight, requantize: bool | None, optimizers: OptimizerSync) -> None:
    """Replace the leaves by one ordinary parameter."""
    parts, leaves = weight.parts, leaves_of(weight)
    changed = _differs_from_base(parts, parts.regions())
    removed = optimizers.remove(leaves, _lead(parts, leaves, optimizers))
    if weight.packed and requantize:
        arrays = assemble.stock_arrays(parts, weight.name)
        mx.eval(arrays)
        _make_plain(weight, arrays.pop("weight"), False, changed)
        weight.module.update(arrays)
        return
    _make_plain(weight, owned(assemble.assemble(parts)), any(parts.trainable), changed)
    for held in removed:
        held.give(Leaf(weight, None), lambda states: _joined(parts.split, states))


def dissolve(weight: Weight, after: Partition, restore: bool, optimizers: OptimizerSync) -> None:
    """Return the regions that `after` lacks to `rest`, with their first values if `restore`."""
    parts, before = weight.parts, weight.partition
    split, old = parts.split, parts.named()
    gone = [name for name in parts.regions() if name not in after.elements]
    changed = _differs_from_base(parts, [] if restore else gone)
    values = {name: split.initial_values[name] if restore else old[name] for name in gone}
    flags = dict(zip(old, parts.trainable, strict=True))
    trains = flags.get(REST, any(flags[name] for name in gone) and not weight.packed)

    def share(whole: mx.array) -> mx.array:
        """The new `rest`'s share of an array of the old shape."""
        whole = whole[index(Block.whole(after.base))]
        if not after.is_split:
            return whole
        return storage_for(after).cut(Partition.whole(after.base), after, whole)

    tail = split.tail
    if weight.packed:
        rest = parts.rest.leaf
        if after.base != before.base:
            arrays = Packed.of(weight.module, rest).arrays
            longer = {key: mx.concatenate([arrays[key], rows]) for key, rows in tail.items()}
            mx.eval(longer)
            rest, tail = longer.pop("weight"), {}
            weight.module.update(longer)
    elif _holds_already(parts, after, values):
        rest = parts.rest.leaf
    else:
        whole = assemble.join(split, list(_under(parts, after, values).values()), parts.dtype)
        rest = owned(whole[index(Block.whole(after.base))] if after.stays_overlay else share(whole))
    merging = [name for name in old if name == REST or (name in gone and trains and not restore)]
    for name in (name for name in gone if name not in merging):
        optimizers.vacate(Leaf(weight, name))
    leaves = [Leaf(weight, name) for name in merging]
    removed = optimizers.remove(leaves, _lead(parts, leaves, optimizers)) if leaves else []
    if after.is_split:
        frozen, origin = set() if trains else {REST}, None if changed else checksum(rest)
        replace(weight, parts, after, {REST: rest}, frozen, None, origin, {}, tail)
    else:
        _make_plain(weight, rest, trains, changed)
    set_sizes(weight)
    for held in removed:
        held.give(
            leaf_of(weight, REST),
            lambda states: share(
                _joined(split, list(map(dict(zip(merging, states, strict=True)).get, old)))
            ),
        )


def _holds_already(parts: Parts, after: Partition, values: Arrays) -> bool:
    """Whether the leaf of `rest` has these regions' values as it is, or need not have them."""
    before = parts.split.partition
    if REST not in before.elements or after.base != before.base:
        return False
    carved = [name for name in before.carved_names if name in values]
    places = assemble.indices(parts.split)
    return all(
        before.stays_overlay and mx.array_equal(parts.rest.leaf[places[n]], values[n])
        for n in carved
    )


def _under(parts: Parts, after: Partition, values: Arrays) -> Arrays:
    """The leaves with `values`. The holes of an overlay that stay keep their first values."""
    first = parts.split.initial_values
    return parts.named() | {name: first[name] for name in after.covering if name in first} | values


def dequantized(module: nn.Module) -> None:
    """Make a quantized layer, whose weight is floats by now, the stock layer of floats."""
    set_flags(module, COMPANIONS)
    release(module)
    become_floats(module)


def _lead(parts: Parts, leaves: Sequence[Leaf], optimizers: OptimizerSync) -> int:
    """Which of `leaves` the others follow into an optimizer's group."""
    flags = dict(zip(parts.named(), parts.trainable, strict=True))
    return leaves.index(optimizers.active(leaves, lambda leaf: flags[leaf.name])[0])


def _joined(split: SplitState, states: Sequence[mx.array | None]) -> mx.array:
    """The leaves' optimizer state as the whole weight's, with zeros for those that have none."""
    dtype = next(state.dtype for state in states if state is not None)
    pairs = zip(states, split.partition.elements.values(), strict=True)
    return assemble.join(split, [mx.zeros(c.shape) if s is None else s for s, c in pairs], dtype)


def _differs_from_base(parts: Parts, names: Collection[str]) -> bool:
    """Whether `rest` with these regions in it would be other than the base model's."""
    first, leaves = parts.split.initial_values, parts.named()
    known = first.keys() & parts.split.partition.carved_names
    same = all(name in known and mx.array_equal(first[name], leaves[name]) for name in names)
    return not same or parts.rest_changed()


def _make_plain(weight: Weight, whole: mx.array, trains: bool, changed: bool) -> None:
    install_plain(weight.module, weight.route, whole, frozen=not trains)
    if changed:
        weight.note_changed()
    elif trains:
        weight.note_origin()
