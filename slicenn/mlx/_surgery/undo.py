"""Taking leaves from one weight. Every check has passed by the time anything here runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mlx.core as mx

from slicenn._core.elements import Block
from slicenn._core.model.weight import leaf_of, leaves_of
from slicenn._core.partition import REST, Partition
from slicenn.mlx._module.split_module import become_floats, install_plain
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage import assemble
from slicenn.mlx._storage.arrays import index, owned
from slicenn.mlx._storage.rest import storage_for
from slicenn.mlx._storage.state import SplitState, SplitValues
from slicenn.mlx._surgery.optimizers import OptimizerSync, Removed
from slicenn.mlx._surgery.rebuild import repartitioned, replace_leaves, rest_leaf, update_sizes


def join(weight: Weight, requantize: bool | None, optimizers: OptimizerSync) -> None:
    """Replace the leaves by one ordinary parameter, which is a new array."""
    values = weight.values
    removed = _remove(values, leaves_of(weight), optimizers)
    if weight.packed and requantize:
        arrays = assemble.stock_arrays(values, weight.name)
        mx.eval(arrays)
        _make_plain(weight, arrays.pop("weight"), False)
        weight.module.update(arrays)
        return
    if weight.packed:
        become_floats(weight.module)
    _make_plain(weight, owned(assemble.assemble(values)), any(values.trainable))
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
        trains = values.rest.can_train and not frozen.issuperset(gone)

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

    def state_of_rest(states: Sequence[mx.array | None]) -> mx.array:
        base = _whole_state(values.split, with_state, states)[index(Block.whole(after.base))]
        return storage_for(after).cut(Partition.whole(after.base), after, base)

    for old in removed:
        old.hand_over(leaf_of(weight, REST), state_of_rest)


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
    known: Mapping[str, mx.array] = {
        name: state for name, state in zip(names, states, strict=True) if state is not None
    }
    leaves = [known.get(name, mx.zeros(e.shape)) for name, e in split.partition.elements.items()]
    return assemble.join(split, leaves, next(iter(known.values())).dtype)


def _make_plain(weight: Weight, whole: mx.array, trains: bool) -> None:
    install_plain(weight.module, weight.location, whole, frozen=not trains)
    update_sizes(weight)
