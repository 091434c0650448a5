"""Giving one weight more leaves. Every check has passed by the time anything here runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from slicenn._core.elements import Shape
from slicenn._core.partition import REST, Partition
from slicenn.torch._compat import internals
from slicenn.torch._compat.stale import expect, retire
from slicenn.torch._module import origins
from slicenn.torch._module.kinds import layer_kind
from slicenn.torch._module.split_module import install
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._storage.assemble import owned
from slicenn.torch._storage.checksums import CHANGED
from slicenn.torch._storage.rest import storage_for
from slicenn.torch._storage.state import SplitState
from slicenn.torch._surgery.checks import is_held_elsewhere
from slicenn.torch._surgery.optimizers import OptimizerSync

P = ParamSpec("P")
R = TypeVar("R")


def makes_leaves(
    function: Callable[Concatenate[Weight, P], R],
) -> Callable[Concatenate[Weight, P], R]:
    """Tensors that `function` makes can train if the weight could, whatever the caller's mode."""

    @functools.wraps(function)
    def in_mode(weight: Weight, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(weight.first_leaf.is_inference()), torch.no_grad():
            return function(weight, *args, **kwargs)

    return in_mode


@makes_leaves
def carve(
    weight: Weight, after: Partition, dtype: torch.dtype | None, optimizers: OptimizerSync
) -> None:
    """Cut the regions that are new in `after` out of `rest`."""
    before, source, quantization = weight.partition, weight.first_leaf, weight.quantization
    rest, values = storage_for(after, quantization), weight.floats[0]
    fresh = [name for name in after.names if name not in before.elements]

    def cut(tensor: Tensor, name: str) -> Tensor:
        """A leaf's share of a tensor that is laid out as the old `rest`."""
        if name == REST:
            return rest.cut(before, tensor)
        return tensor[before.within_rest(after.elements[name]).key()]

    made = {}
    if quantization is not None:
        made[REST] = source
    elif REST in after.elements and after.stays_overlay:
        # Regions are written into it, which another model on the same memory must not see.
        shared = weight.split is None and internals.has_alias(source)
        made[REST] = successor(source.clone() if shared else source.detach(), [source])
    elif REST in after.elements:
        made[REST] = successor(owned(cut(source, REST), source, source.dtype), [source])
    for name in fresh:
        part = owned(cut(values, name), values, dtype or values.dtype)
        # Packed values are frozen because they cannot train. Floats cut from them can.
        made[name] = successor(part, [source]) if quantization is None else nn.Parameter(part)
    if source.grad is not None:
        for name, leaf in made.items():
            set_grad(leaf, cut(source.grad.to_dense(), name), source.grad.is_sparse)
    changed = not source.is_meta and weight.rest_changed()
    origin = CHANGED if changed or REST not in made else rest.checksum(made[REST])
    optimizers.divide(source, dict(made), cut)
    first = {
        name: made[name].detach().to(values.dtype, copy=True) for name in fresh if REST in made
    }
    replace(weight, after, made, dict.fromkeys(fresh, dtype), origin, first)
    for name in fresh if optimizers.optimizers else ():
        optimizers.add_to_param_group(Leaf(weight, name))
    optimizers.arrange(weight.leaves)
    if quantization is None:
        retire(source, weight.path)


@makes_leaves
def append(
    weight: Weight,
    after: Partition,
    values: Tensor,
    dtype: torch.dtype | None,
    optimizers: OptimizerSync,
) -> None:
    """Add `values` as the region that `after` has grown by, and update the layers' sizes."""
    name, split, quantization = after.names[-1], weight.split, weight.quantization
    unknown_holder = split is not None and is_held_elsewhere(weight, optimizers, weight.keys)
    source = optimizers.source_for_growth(weight).array
    made = {name: successor(values, [source]) if quantization is None else nn.Parameter(values)}
    made[name].requires_grad = True
    if split is not None:
        origin = split.origin
    else:
        changed = weight.rest_changed()
        origin = CHANGED if changed else storage_for(after, quantization).checksum(source)
    if split is None and quantization is None:
        # The same memory under a new parameter, so that an optimizer left behind is noticed.
        made[REST] = successor(source.detach(), [source])
        made[REST].grad = source.grad
        optimizers.rename(source, made[REST])
        retire(source, weight.path)
        source = made[REST]
    elif quantization is None and after.stays_overlay and after.base != weight.partition.base:
        # The region takes over the last rows. Only loads do that, and they have no optimizer.
        old, rows = weight.first_leaf, after.base[0]
        made[REST] = successor(old.detach()[:rows], [old])
        if old.grad is not None:
            set_grad(made[REST], old.grad.to_dense()[:rows], old.grad.is_sparse)
        origin = CHANGED if weight.rest_changed() else storage_for(after).checksum(made[REST])
        retire(old, weight.path)
    optimizers.add(source, name, made[name])
    if unknown_holder:
        expect(made[name], weight.leaves, weight.path)
    first = values.detach().to(weight.dtype, copy=True)
    if split is not None and name in split.initial_values:  # it takes over the end of the base
        first.narrow(after.growth[-1].axis, 0, after.taken).copy_(split.initial_values[name])
    replace(weight, after, made, {name: dtype}, origin, {name: first})
    optimizers.arrange(weight.leaves)


@makes_leaves
def remember(weight: Weight, name: str) -> None:
    """Take a grown region's values as its first ones, but for those that were the base's."""
    split, growth = weight.split, weight.partition.growth
    if split is not None and name in split.initial_values:
        axis = next(each.axis for each in growth if each.name == name)
        taken = weight.partition.taken if name == growth[0].name else 0
        first, values = split.initial_values[name], weight.array(name)
        length = values.shape[axis] - taken
        first.narrow(axis, taken, length).copy_(values.narrow(axis, taken, length))


def successor(values: Tensor, sources: Sequence[nn.Parameter]) -> nn.Parameter:
    """A parameter with its sources' `requires_grad`, memory format, and marks from libraries."""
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
    origin: int | None,
    first: Mapping[str, Tensor],
) -> None:
    """Give the weight the partition `after`. What is not among the arguments stays as it is."""
    old, anchor = weight.split, weight.first_leaf
    stored = {} if old is None else {n: d for n, d in old.stored.items() if n in after.elements}
    stored |= {name: dtype for name, dtype in dtypes.items() if dtype is not None}
    known = (
        {**({} if old is None else old.initial_values), **first} if REST in after.elements else {}
    )
    known = {name: values for name, values in known.items() if name in after.elements}
    leaves = {**dict(zip(weight.partition.names, weight.leaves, strict=True)), **made}
    split = SplitState(weight.path, after, weight.dtype, stored, origin, known, weight.quantization)
    for module, name, _ in weight.owners:
        install(module, name, split, [leaves[region] for region in after.names])
        origins.forget(module, name)
    if old is not None:
        old.retired[id(anchor)] = anchor
    if after.growth or (old is not None and old.shape != after.shape):
        set_sizes(weight, after.shape)


def set_sizes(weight: Weight, shape: Shape) -> None:
    """A grouped convolution's weight has only a share of its inputs, and never grows."""
    for module, attribute, _ in weight.owners:
        kind = layer_kind(module.__class__)
        if kind is not None and attribute == "weight" and getattr(module, "groups", 1) == 1:
            for name, size in zip(kind.sizes, shape, strict=False):
                setattr(module, name, size)
