"""Replacing one weight's leaves. The editor calls these after its checks, in `trainable_mode`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from slicenn._core.elements import Block, Shape
from slicenn._core.partition import REST, Partition
from slicenn._core.selector import address
from slicenn.torch._compat import zero
from slicenn.torch._compat.distributed import sharded_like
from slicenn.torch._compat.global_hooks import expect, retire
from slicenn.torch._compat.libraries import layer_kind
from slicenn.torch._module.split_module import install
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._storage.assemble import as_own_tensor, dense, zero_covered
from slicenn.torch._storage.state import InitialValues, SplitState
from slicenn.torch._surgery.optimizers import OptimizerSync


@contextmanager
def trainable_mode(weight: Weight) -> Iterator[None]:
    """A block whose new tensors can become the weight's leaves, whatever the caller's grad mode."""
    with (
        torch.inference_mode(weight.first_leaf.is_inference()),
        torch.no_grad(),
        zero.editing(lambda: weight.leaves),
    ):
        yield


def carve(
    weight: Weight, after: Partition, dtype: torch.dtype | None, optimizers: OptimizerSync
) -> None:
    """Make the regions that are new in `after`, from the values of `rest`."""
    before, source, was_split = weight.partition, weight.first_leaf, weight.split is not None
    values = weight.floats[0]
    fresh = [name for name in after.names if name not in before.elements]

    def cut(tensor: Tensor, name: str) -> Tensor:
        """A leaf's share of a gradient or optimizer state of the old `rest`."""
        if name == REST:
            return zero_covered(after, _as_rest_of(after, before, tensor))
        return tensor[before.within_rest(after.elements[name]).key()]

    made = {REST: _smaller_rest(weight, after)} if REST in after.elements else {}
    for name in fresh:
        part = as_own_tensor(cut(values, name), values, dtype or values.dtype)
        # Packed values are frozen because they cannot train. Floats that are cut from them can.
        made[name] = nn.Parameter(part) if weight.packed else parameter_like(part, [source])
    if source.grad is not None:
        for name, leaf in made.items():
            set_grad(leaf, cut(source.grad.to_dense(), name), source.grad.is_sparse)
    initial = {
        name: None if after.is_overlay else made[name].detach().to(values.dtype, copy=True)
        for name in fresh
    }
    replace(weight, after, made, dict.fromkeys(fresh, dtype), initial)
    if made.get(REST) is not source:
        retire(source, weight.path, None if was_split else weight.attributes[0])
    optimizers.divide(source, dict(made), cut)
    if optimizers.optimizers:
        for name in fresh:
            optimizers.add_to_param_group(Leaf(weight, name))
    optimizers.arrange(weight.leaves)


def _as_rest_of(after: Partition, before: Partition, values: Tensor) -> Tensor:
    """Convert a tensor from the shape that `rest` had `before` a split to the one `after` it."""
    if not after.is_overlay:
        return values[before.within_rest(after.elements[REST]).key()]
    if before.is_overlay or not before.carved_names:
        return values
    base = values.new_zeros(after.base)
    base[before.elements[REST].key()] = values
    return base


def _smaller_rest(weight: Weight, after: Partition) -> nn.Parameter:
    """The leaf `rest` once it has given up the new regions of `after`.

    An overlay's is the same memory. It is a new parameter all the same, so that an optimizer or a
    tied layer that is left with the old one is noticed.
    """
    before, source = weight.partition, weight.first_leaf
    if weight.packed:
        return source
    values = _as_rest_of(after, before, source.detach())
    if not after.is_overlay:
        return parameter_like(as_own_tensor(values, source, source.dtype), [source])
    for name in before.carved_names:
        if not before.is_overlay:  # the blocks that were cut out now cover it
            known = weight.has_initial_values(name)
            part = weight.read_initial_values(name) if known else weight.array(name)
            values[before.elements[name].key()] = part.to(values)
    return parameter_like(values, [source])


def append(
    weight: Weight,
    after: Partition,
    values: Tensor,
    dtype: torch.dtype | None,
    optimizers: OptimizerSync,
) -> None:
    """Add `values` as the region that `after` has grown by, and update the layers' sizes."""
    name, split = after.names[-1], weight.split
    old_rest, source = weight.first_leaf, optimizers.source_for_growth(weight).array
    made = {name: nn.Parameter(values) if weight.packed else parameter_like(values, [source])}
    made[name].requires_grad = True
    # A region takes over the last rows of an overlay only in a load, which has no optimizer.
    shortens = after.is_overlay and after.base != weight.partition.base
    if not weight.packed and (split is None or shortens):
        # The same memory under a new parameter, so that an optimizer left behind is noticed.
        made[REST] = parameter_like(old_rest.detach()[: after.base[0]], [old_rest])
        if old_rest.grad is not None and shortens:
            set_grad(made[REST], old_rest.grad.to_dense()[: after.base[0]], old_rest.grad.is_sparse)
        else:
            made[REST].grad = old_rest.grad
    initial = values.detach().to(weight.dtype, copy=True)
    if weight.has_initial_values(name):  # it takes over the end of the base
        taken = weight.read_initial_values(name)
        initial.narrow(after.growth[-1].axis, 0, after.taken).copy_(taken)
    replace(weight, after, made, {name: dtype}, {name: initial})
    if REST in made:
        retire(old_rest, weight.path, None if split else weight.attributes[0])
        optimizers.rename(old_rest, made[REST])
    optimizers.add(made.get(REST, source) if source is old_rest else source, name, made[name])
    optimizers.arrange(weight.leaves)
    if split is not None and not optimizers.optimizers:
        expect(made[name], weight.leaves[:-1], weight.path)


def set_values(tensor: Weight, values: Tensor) -> None:
    """Give an unsplit tensor a copy of `values` in new memory, since others may share the old."""
    old = tensor.first_leaf
    new = values.to(old.device, old.dtype, copy=True)
    if tensor.is_sharded:
        old.copy_(sharded_like(new, old))
    elif old.shape == new.shape:
        old.data = torch.empty_like(old).copy_(new)
    elif isinstance(old, nn.Parameter):
        tensor.set_tensor(parameter_like(new, [old]))
        retire(old, tensor.path)
        set_sizes(tensor, tuple(new.shape))
    else:
        tensor.set_tensor(new)


def parameter_like(values: Tensor, sources: Sequence[nn.Parameter]) -> nn.Parameter:
    """A new parameter with the `requires_grad`, memory format and attributes of `sources`."""
    for dims, last in ((4, torch.channels_last), (5, torch.channels_last_3d)):
        ordered = (s.is_contiguous(memory_format=last) and not s.is_contiguous() for s in sources)
        if values.dim() == dims and any(ordered):
            values = values.contiguous(memory_format=last)
    parameter = nn.Parameter(values, any(source.requires_grad for source in sources))
    vars(parameter).update(vars(sources[0]))
    return parameter


def set_grad(parameter: nn.Parameter, values: Tensor, sparse: bool) -> None:
    grad = torch.empty_like(parameter).copy_(values)
    parameter.grad = grad.to_sparse(1) if sparse else grad


def replace(
    weight: Weight,
    after: Partition,
    made: Mapping[str, nn.Parameter],
    dtypes: Mapping[str, torch.dtype | None],
    initial_values: InitialValues,
) -> None:
    """Give the weight the partition `after`, with the leaves `made` in place of any old ones.

    `dtypes` and `initial_values` are those of the new regions.
    """
    old, old_first_leaf = weight.split, weight.first_leaf
    dtypes = {**({} if old is None else old.region_dtypes), **dtypes}
    wide = {name: dtype for name, dtype in dtypes.items() if dtype and name in after.elements}
    known = _kept_initial_values(weight, after) | initial_values
    if REST not in after.elements or old_first_leaf.is_meta:
        known = {}
    awaits_values = old_first_leaf.is_meta or (old is not None and old.awaits_values)
    split = SplitState(
        weight.path, after, weight.dtype, wide, known, weight.quantization, awaits_values
    )
    leaves = {**dict(zip(weight.partition.names, weight.leaves, strict=True)), **made}
    install(weight.attributes, split, [leaves[name] for name in after.names])
    if old is not None:
        old.replaced[id(old_first_leaf)] = old_first_leaf
    if after.growth or (old is not None and old.shape != after.shape):
        set_sizes(weight, after.shape)


def _kept_initial_values(weight: Weight, after: Partition) -> InitialValues:
    """The initial values of the regions that stay. An overlay keeps them in `rest`."""
    kept: InitialValues = {}
    covering = set(after.covering)
    for name, values in ({} if weight.split is None else weight.split.initial_values).items():
        if name in covering:
            kept[name] = None
        elif name in after.elements:
            kept[name] = weight.read_initial_values(name).clone() if values is None else values
    return kept


def set_sizes(weight: Weight, shape: Shape) -> None:
    """Update the layers' attributes that hold the weight's sizes, such as `out_features`.

    A grouped convolution's weight has only a share of its inputs, and never grows.
    """
    for module, attribute, _ in weight.owners:
        kind = layer_kind(module.__class__)
        if kind is not None and attribute == "weight" and getattr(module, "groups", 1) == 1:
            for name, size in zip(kind.sizes, shape, strict=False):
                setattr(module, name, size)


def join(weight: Weight, optimizers: OptimizerSync) -> None:
    """Replace the leaves of a weight of floats by one ordinary parameter."""
    partition, dtype = weight.partition, weight.dtype
    grads = [leaf.grad for leaf in weight.leaves]
    whole = _join_values(weight, optimizers)  # the old leaves are gone before the gradient is made
    known = [grad for grad in grads if grad is not None]
    if known and known[0].is_sparse:
        set_grad(whole, dense(partition, grads, dtype), sparse=True)
    elif known:
        whole.grad = torch.zeros_like(whole)
        for elements, grad in zip(partition.elements.values(), grads, strict=True):
            if grad is not None:
                whole.grad[elements.key()] = grad.to(dtype)


def _join_values(weight: Weight, optimizers: OptimizerSync) -> nn.Parameter:
    partition, leaves = weight.partition, weight.leaves
    whole = parameter_like(dense(partition, leaves, weight.dtype), leaves)
    _make_plain(weight, whole, leaves)
    optimizers.join(leaves, whole, lambda states, dtype: dense(partition, states, dtype))
    return whole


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
        return zero_covered(after, whole[after.elements[REST].key()])

    grads = [old[name].grad for name in merging]
    if rest.requires_grad and (known := [grad for grad in grads if grad is not None]):
        set_grad(rest, joined(grads, rest.dtype), known[0].is_sparse)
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
    return parameter_like(whole if is_all else as_own_tensor(part, whole, whole.dtype), sources)


def _make_plain(weight: Weight, whole: nn.Parameter, dropped: Sequence[nn.Parameter]) -> None:
    """Make `whole` the weight's one parameter. The leaves `dropped` are no longer the model's."""
    split, first_leaf, packed = weight.split, weight.first_leaf, weight.packed
    assert split is not None
    install(weight.attributes, None, [whole])
    split.replaced[id(first_leaf)] = first_leaf
    for leaf in dropped:
        if not (packed and leaf is first_leaf):
            retire(leaf, weight.path)
