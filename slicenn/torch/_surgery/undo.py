"""Taking leaves from one weight. Every check has passed by the time anything here runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import address
from slicenn.torch._compat.stale import retire
from slicenn.torch._module.split_module import install_plain
from slicenn.torch._module.weights import Weight
from slicenn.torch._storage.assemble import can_be_whole, dense, filled, owned
from slicenn.torch._storage.checksums import CHANGED
from slicenn.torch._storage.rest import storage_for
from slicenn.torch._surgery.optimizers import OptimizerSync
from slicenn.torch._surgery.rebuild import makes_leaves, replace, set_grad, set_sizes, successor


@makes_leaves
def join(weight: Weight, optimizers: OptimizerSync) -> None:
    """Replace the leaves of a weight of floats by one ordinary parameter."""
    partition, dtype = weight.partition, weight.dtype
    grads = [leaf.grad for leaf in weight.leaves]
    whole = _join_values(weight, optimizers)  # the old leaves are gone before the gradient is made
    known = [grad for grad in grads if grad is not None]
    if known and known[0].is_sparse:
        parts = [None if grad is None else grad.to_dense() for grad in grads]
        set_grad(whole, dense(partition, parts, dtype), sparse=True)
    elif known:
        whole.grad = torch.zeros_like(whole)
        for elements, grad in zip(partition.elements.values(), grads, strict=True):
            if grad is not None:
                whole.grad[elements.key()] = grad.to(dtype)


def _join_values(weight: Weight, optimizers: OptimizerSync) -> nn.Parameter:
    split, partition, leaves = weight.split, weight.partition, weight.leaves
    assert split is not None
    changed = _differs_from_base(weight, partition.names)
    if can_be_whole(split, leaves):
        whole = successor(filled(split, leaves).detach(), leaves)
    else:
        whole = successor(dense(partition, leaves, weight.dtype), leaves)
    optimizers.join(leaves, whole, lambda states, kind: dense(partition, states, kind))
    _make_plain(weight, whole, changed, leaves)
    return whole


@makes_leaves
def unpack(weight: Weight, dtype: torch.dtype | None, optimizers: OptimizerSync) -> None:
    """Replace a quantized weight's leaves by floats of `dtype`, or with None by a packed whole."""
    quantization, leaves, partition = weight.quantization, weight.leaves, weight.partition
    assert quantization is not None
    values = dense(weight.partition, weight.floats, dtype or weight.dtype)
    if dtype is None:
        whole = quantization.pack(values, leaves[0])
        for leaf in leaves:
            optimizers.remove(leaf)
    else:
        whole = nn.Parameter(values, any(leaf.requires_grad for leaf in leaves))
        optimizers.join(leaves, whole, lambda states, kind: dense(partition, states, kind))
    _make_plain(weight, whole, _differs_from_base(weight, weight.partition.names), leaves)


@makes_leaves
def dissolve(weight: Weight, after: Partition, restore: bool, optimizers: OptimizerSync) -> None:
    """Return the regions that `after` lacks to `rest`, with their first values if `restore`."""
    split, before = weight.split, weight.partition
    assert split is not None
    old = dict(zip(before.names, weight.leaves, strict=True))
    gone = {name: leaf for name, leaf in old.items() if name != REST and name not in after.elements}
    changed = _differs_from_base(weight, [] if restore else gone)
    values = [split.initial_values[n].to(x) if restore and n in gone else x for n, x in old.items()]
    storage = storage_for(after, split.quantization)

    def share(parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """The new `rest`'s share of tensors that are laid out as the old leaves."""
        return storage.own_share(dense(before, parts, dtype)[Block.whole(after.shape).key()])

    rest = old.get(REST)
    same_base = rest is not None and after.base == before.base
    if same_base and split.holes is not None and split.quantization is None:
        filled(split, values)
    elif not (weight.packed or (same_base and gone.keys().isdisjoint(before.carved_names))):
        whole = dense(before, values, weight.dtype)
        part = storage.share(whole[Block.whole(after.shape).key()])
        part = (
            whole
            if part.shape == whole.shape and not after.is_overlay
            else owned(part, whole, whole.dtype)
        )
        rest = successor(part, list(gone.values()) if rest is None else [rest])
    assert rest is not None
    merging = [x for n, x in old.items() if n == REST or (n in gone and not restore)]
    if rest.requires_grad:
        ids = set(map(id, merging))
        grads = [x.grad if id(x) in ids else None for x in old.values()]
        if known := [grad for grad in grads if grad is not None]:
            parts = [None if grad is None else grad.to_dense() for grad in grads]
            set_grad(rest, share(parts, rest.dtype), known[0].is_sparse)
    else:
        merging = merging[: REST in old]
    for name, leaf in gone.items():
        if not any(leaf is other for other in merging):
            optimizers.remove(leaf, address(weight.path, name))
    if merging and not weight.packed:

        def joined(states: list[Tensor | None], dtype: torch.dtype) -> Tensor:
            found = {id(leaf): state for leaf, state in zip(merging, states, strict=True)}
            return share([found.get(id(leaf)) for leaf in old.values()], dtype)

        optimizers.join(merging, rest, joined)
    dropped = [leaf for name, leaf in old.items() if leaf is not rest and name in (REST, *gone)]
    if after.is_split:
        origin = CHANGED if changed else storage.checksum(rest)
        replace(weight, after, {REST: rest}, {}, origin, {})
        for leaf in dropped:
            retire(leaf, weight.path)
    else:
        _make_plain(weight, rest, changed, dropped)
        set_sizes(weight, after.shape)


def _differs_from_base(weight: Weight, names: Iterable[str]) -> bool:
    """Whether `rest` with these regions in it would be other than the base model's."""
    split = weight.split
    assert split is not None
    if weight.first_leaf.is_meta:
        return False
    grown = {growth.name for growth in weight.partition.growth}
    for name in (name for name in names if name != REST):
        first, leaf = split.initial_values.get(name), weight.array(name)
        if name in grown or first is None or first.is_meta or not torch.equal(first.to(leaf), leaf):
            return True
    return weight.rest_changed()


def _make_plain(
    weight: Weight, whole: nn.Parameter, changed: bool, dropped: Sequence[nn.Parameter]
) -> None:
    split, anchor, packed = weight.split, weight.first_leaf, weight.packed
    assert split is not None
    for module, name, _ in weight.owners:
        install_plain(module, name, whole)
    split.retired[id(anchor)] = anchor
    if split.holes is not None:
        split.holes.forget()
    for leaf in (leaf for leaf in dropped if not (packed and leaf is anchor)):
        retire(leaf, weight.path)
    if changed:
        weight.note_changed()
    elif whole.requires_grad:
        weight.note_origin()
