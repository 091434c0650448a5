"""`x @ weight.T` for a split weight, without assembling it.

MLX's lazy graph does not skip a frozen leaf's gradient behind a concatenation. With a product
of its own, a frozen leaf costs no copy and no gradient.
"""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from slicenn._core.elements import Points
from slicenn._core.partition import Partition
from slicenn._core.plan import product_plan
from slicenn.mlx._kernels import overlay
from slicenn.mlx._kernels.products import columns, concatenated, times_rows
from slicenn.mlx._storage.arrays import Span, span
from slicenn.mlx._storage.assemble import Interleaving, assemble
from slicenn.mlx._storage.state import SplitValues


def linear(x: mx.array, values: SplitValues, bias: mx.array | None = None) -> mx.array:
    """`x @ weight.T + bias`. The weight is assembled only if its regions allow no fast path."""
    partition = values.split.partition
    if x.shape[-1:] != partition.shape[1:]:  # slices of `x` would hide the mismatch
        raise ValueError(
            f"{values.split.path}: an input of shape {x.shape} does not fit a weight of shape "
            f"{partition.shape}."
        )
    out = overlay.product(x, values) if partition.is_overlay else product(x, values)
    if out is None:
        out = x @ assemble(values).T
    return out if bias is None else out + bias


class _Term(NamedTuple):
    """One product: these inputs times these leaves, concatenated, add to these outputs."""

    leaves: tuple[int, ...]
    outputs: Span | None  # None means all of them
    inputs: Span


class _Plan(NamedTuple):
    terms: list[_Term]
    join_outputs: Interleaving | None  # if the leaves are whole rows
    # If the leaves are runs of whole columns: where to split the input, and each term's piece.
    input_cuts: list[int] | None
    input_pieces: list[int]


def product(x: mx.array, values: SplitValues) -> mx.array | None:
    """`x @ weight.T`, or None if the weight must be assembled."""
    partition, trainable, dtype = values.split.partition, values.trainable, values.dtype
    plan = values.split.cached(("blocks", trainable), lambda: _plan(partition, trainable))
    if plan is None:
        return None
    if plan.join_outputs is not None:
        products = [times_rows(x, concatenated(values, term.leaves, dtype)) for term in plan.terms]
        return plan.join_outputs(products, -1)
    out = None
    # `rest` comes last, and adds to the others as it multiplies.
    for term, inputs in reversed(list(zip(plan.terms, _inputs(x, plan), strict=True))):
        block = concatenated(values, term.leaves, dtype)
        if term.outputs is None:
            out = inputs @ block.T if out is None else mx.addmm(out, inputs, block.T)
        else:
            share = inputs @ block.T
            if out is None:
                out = mx.zeros((*x.shape[:-1], partition.shape[0]), share.dtype)
            out[..., term.outputs] = out[..., term.outputs] + share
    return out


def _inputs(x: mx.array, plan: _Plan) -> list[mx.array]:
    """Each term's columns of `x`. The gradient of `mx.split` is one join; slices would each pad."""
    if plan.input_cuts is None:
        return [columns(x, term.inputs) for term in plan.terms]
    pieces = mx.split(x, plan.input_cuts, -1)
    return [pieces[number] for number in plan.input_pieces]


def _plan(partition: Partition, trainable: tuple[bool, ...]) -> _Plan | None:
    if any(isinstance(elements, Points) for elements in partition.elements.values()):
        return None  # MLX has no sparse product
    plan = product_plan(partition, 0, trainable)
    if plan is None:
        return None
    terms = [
        _Term(term.leaves, None if term.outputs is None else span(term.outputs), span(term.inputs))
        for term in plan
    ]
    if partition.axis == 0:
        rows = [range(partition.shape[0]) if t.outputs is None else t.outputs for t in plan]
        return _Plan(terms, Interleaving.of(rows), None, [])
    starts = [term.inputs.start for term in plan if isinstance(term.inputs, range)]
    if partition.axis != 1 or len(starts) < len(terms):
        return _Plan(terms, None, None, [])
    ordered = sorted(starts)
    return _Plan(terms, None, ordered[1:], [ordered.index(start) for start in starts])
