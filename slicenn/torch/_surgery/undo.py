"""Taking leaves from one weight. Every check has passed by the time anything here runs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import address
from slicenn.torch._compat.global_hooks import retire
from slicenn.torch._module.split_module import install_plain
from slicenn.torch._module.weights import Weight
from slicenn.torch._storage.assemble import as_own_tensor, dense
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
    partition, leaves = weight.partition, weight.leaves
    whole = successor(dense(partition, leaves, weight.dtype), leaves)
    _make_plain(weight, whole, leaves)
    optimizers.join(leaves, whole, lambda states, dtype: dense(partition, states, dtype))
    return whole


@makes_leaves
def unpack(weight: Weight, dtype: torch.dtype | None, optimizers: OptimizerSync) -> None:
    """Replace a quantized weight's leaves by floats of `dtype`, or with None by a packed whole."""
    quantization, leaves, partition = weight.quantization, weight.leaves, weight.partition
    assert quantization is not None
    values = dense(partition, weight.floats, dtype or weight.dtype)
    if dtype is None:
        _make_plain(weight, quantization.pack(values, leaves[0]), leaves)
        for leaf in leaves:
            optimizers.remove(leaf)
    else:
        whole = nn.Parameter(values, any(leaf.requires_grad for leaf in leaves))
        _make_plain(weight, whole, leaves)
        optimizers.join(leaves, whole, lambda states, kind: dense(partition, states, kind))


@makes_leaves
def dissolve(weight: Weight, after: Partition, restore: bool, optimizers: OptimizerSync) -> None:
    """Remove the regions that `after` lacks. `rest` takes their values, unless `restore`."""
    before = weight.partition
    old = dict(zip(before.names, weight.leaves, strict=True))
    gone = [name for name in before.names if name != REST and name not in after.elements]
    rest = _larger_rest(weight, after, gone, restore)
    # The leaves whose gradients and optimizer state become those of `rest`.
    merging = [REST] if REST in old else []
    if rest.requires_grad and not restore:
        merging += gone

    def joined(parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """One tensor for the new `rest`, from one for each merging leaf."""
        named = dict(zip(merging, parts, strict=True))
        whole = dense(before, [named.get(name) for name in before.names], dtype)
        return storage_for(after).zero_covered(whole[after.elements[REST].key()])

    grads = [old[name].grad for name in merging]
    if rest.requires_grad and (known := [grad for grad in grads if grad is not None]):
        parts = [None if grad is None else grad.to_dense() for grad in grads]
        set_grad(rest, joined(parts, rest.dtype), known[0].is_sparse)
    dropped = [old[name] for name in (REST, *gone) if name in old and old[name] is not rest]
    if after.is_split:
        replace(weight, after, {REST: rest}, {}, {})
        for leaf in dropped:
            retire(leaf, weight.path)
    else:
        _make_plain(weight, rest, dropped)
        set_sizes(weight, after.shape)
    for name in gone:
        if name not in merging:
            optimizers.remove(old[name], address(weight.path, name))
    if merging and not weight.packed:
        optimizers.join([old[name] for name in merging], rest, joined)


def _larger_rest(
    weight: Weight, after: Partition, gone: Sequence[str], restore: bool
) -> nn.Parameter:
    """The leaf `rest` once the regions `gone` are removed. It is the old one if that will do."""
    before = weight.partition
    if REST in before.elements and (after.base == before.base or weight.packed):
        same_shape = after.elements[REST].shape == before.elements[REST].shape
        if weight.packed or (same_shape and (restore or set(gone).isdisjoint(before.carved_names))):
            return weight.first_leaf
    values: list[Tensor] = []
    for name, leaf in zip(before.names, weight.leaves, strict=True):
        is_initial = restore if name in gone else name in after.covering
        known = is_initial and weight.has_initial_values(name)
        values.append(weight.read_initial_values(name) if known else leaf)
    whole = dense(before, values, weight.dtype)
    part = whole[after.elements[REST].key()]
    is_all = part.shape == whole.shape and after.elements[REST] == Block.whole(whole.shape)
    sources = [weight.array(name) for name in ([REST] if REST in before.elements else gone)]
    return successor(whole if is_all else as_own_tensor(part, whole, whole.dtype), sources)


def _make_plain(weight: Weight, whole: nn.Parameter, dropped: Sequence[nn.Parameter]) -> None:
    """Make `whole` the weight's one parameter. The leaves `dropped` are no longer the model's."""
    split, first_leaf, packed = weight.split, weight.first_leaf, weight.packed
    assert split is not None
    install_plain(weight.attributes, whole)
    split.replaced[id(first_leaf)] = first_leaf
    for leaf in dropped:
        if not (packed and leaf is first_leaf):
            retire(leaf, weight.path)
