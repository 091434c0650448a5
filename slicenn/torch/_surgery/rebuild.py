"""Replacing one weight's leaves. Every check has passed by the time anything here runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from slicenn._core.partition import REST, Partition
from slicenn.torch._compat.stale import expect, retire
from slicenn.torch._module.kinds import layer_kind
from slicenn.torch._module.owner import install, install_plain
from slicenn.torch._module.weights import Weight
from slicenn.torch._storage.assemble import dense, owned
from slicenn.torch._storage.layout import CHANGED, Layout
from slicenn.torch._storage.rest import storage_for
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
        with torch.inference_mode(weight.first.is_inference()), torch.no_grad():
            return function(weight, *args, **kwargs)

    return in_mode


@makes_leaves
def carve(
    weight: Weight, after: Partition, dtype: torch.dtype | None, optimizers: OptimizerSync
) -> None:
    """Cut the regions that are new in `after` out of `rest`."""
    before, source = weight.partition, weight.first
    rest, fresh = storage_for(after), [name for name in after.names if name not in before.cells]

    def cut(tensor: Tensor, name: str) -> Tensor:
        """A leaf's share of a tensor that is laid out as the old `rest`."""
        if name == REST:
            return rest.cut(before, tensor)
        return tensor[before.within_rest(after.cells[name]).key()]

    made = {}
    for name in (name for name in after.names if name == REST or name in fresh):
        stored = source.dtype if name == REST or dtype is None else dtype
        made[name] = _successor(owned(cut(source, name), source, stored), [source])
        if source.grad is not None:
            _set_grad(made[name], cut(source.grad.to_dense(), name), source.grad.is_sparse)
    changed = not source.is_meta and weight.rest_changed()
    origin = CHANGED if changed or REST not in made else rest.checksum(made[REST])
    optimizers.divide(source, dict(made), cut)
    _replace(weight, after, made, dict.fromkeys(fresh, dtype), origin)
    optimizers.arrange(weight.leaves)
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
    name, layout = after.names[-1], weight.layout
    unknown_holder = layout is not None and is_held_elsewhere(weight, optimizers, weight.keys)
    source = optimizers.source_for_growth(weight).array
    made = {name: _successor(values, [source])}
    made[name].requires_grad = True
    if layout is None:
        # The same memory under a new parameter, so that an optimizer left behind is noticed.
        made[REST] = _successor(source.detach(), [source])
        made[REST].grad = source.grad
        optimizers.divide(source, {REST: made[REST]}, lambda state, _: state)
        retire(source, weight.path)
        source = made[REST]
    optimizers.add(source, name, made[name])
    if unknown_holder:
        expect(made[name], weight.leaves, weight.path)
    origin = storage_for(after).checksum(source) if layout is None else layout.origin
    _replace(weight, after, made, {name: dtype}, origin)
    optimizers.arrange(weight.leaves)
    axis = after.growth[-1].axis
    for module, attribute, _ in weight.places:
        kind = layer_kind(module.__class__)
        if kind is not None and attribute == "weight":
            setattr(module, kind.sizes[axis], after.shape[axis])


@makes_leaves
def join(weight: Weight, optimizers: OptimizerSync) -> None:
    """Replace the leaves by one ordinary parameter."""
    layout, partition, leaves, dtype = weight.layout, weight.partition, weight.leaves, weight.dtype
    assert layout is not None
    whole = _successor(dense(partition, leaves, dtype), leaves)
    grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
    if grads:
        parts = [None if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]
        _set_grad(whole, dense(partition, parts, dtype), grads[0].is_sparse)
    optimizers.join(leaves, whole, lambda states, kind: dense(partition, states, kind))
    for module, name, _ in weight.places:
        install_plain(module, name, whole)
    layout.retired[id(leaves[0])] = leaves[0]
    for leaf in leaves:
        retire(leaf, weight.path)


def _successor(values: Tensor, sources: Sequence[nn.Parameter]) -> nn.Parameter:
    """A parameter with its sources' `requires_grad`, memory format, and marks from libraries."""
    for dims, last in ((4, torch.channels_last), (5, torch.channels_last_3d)):
        ordered = (s.is_contiguous(memory_format=last) and not s.is_contiguous() for s in sources)
        if values.dim() == dims and any(ordered):
            values = values.contiguous(memory_format=last)
    parameter = nn.Parameter(values, any(source.requires_grad for source in sources))
    vars(parameter).update(vars(sources[0]))
    return parameter


def _set_grad(parameter: nn.Parameter, values: Tensor, sparse: bool) -> None:
    grad = torch.empty_like(parameter).copy_(values)
    parameter.grad = grad.to_sparse(1) if sparse else grad


def _replace(
    weight: Weight,
    after: Partition,
    made: dict[str, nn.Parameter],
    dtypes: dict[str, torch.dtype | None],
    origin: int | None,
) -> None:
    old, first = weight.layout, weight.first
    stored = {} if old is None else dict(old.stored)
    stored |= {name: dtype for name, dtype in dtypes.items() if dtype is not None}
    leaves = dict(zip(weight.partition.names, weight.leaves, strict=True)) | made
    layout = Layout(weight.path, after, weight.dtype, stored, origin)
    for module, name, _ in weight.places:
        install(module, name, layout, [leaves[region] for region in after.names])
    if old is not None:
        old.retired[id(first)] = first
