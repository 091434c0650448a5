"""A model's weights as the core's file logic sees them, and the running of the loads it plans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from slicenn._core.axes import kernel
from slicenn._core.errors import SliceError, about
from slicenn._core.fingerprint import Floats
from slicenn._core.loading import Fill, Held, Load, Reader
from slicenn._core.partition import REST
from slicenn._core.region import Resolved
from slicenn._core.steps import Step
from slicenn.mlx import _growth, _rebuild
from slicenn.mlx._assemble import as_index, owned
from slicenn.mlx._freezing import set_trainable
from slicenn.mlx._layout import dtype_name
from slicenn.mlx._optimizers import Holders
from slicenn.mlx._owner import amend
from slicenn.mlx._packed import check_whole_rows
from slicenn.mlx._roles import is_layer
from slicenn.mlx._routes import store
from slicenn.mlx._targets import Survey
from slicenn.mlx._weights import Leaf, Weight

DTYPES = {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32, "F64": mx.float64}
SPELLING = {dtype: name for name, dtype in DTYPES.items()} | {mx.complex64: "C64"}


def held(weight: Weight) -> Held[Weight]:
    """A quantized weight is described by the floats that it stands for."""
    if weight.layout is None and not weight.quantized:
        shape, dtype = weight.leaves[0].array.shape, weight.leaves[0].array.dtype
    else:
        shape, dtype = weight.partition.shape, weight.parts.dtype
    has_letters = is_layer(weight.module) and weight.name == "weight"
    return Held(
        weight,
        tuple(place.path for place in weight.places),
        shape,
        SPELLING.get(dtype, dtype_name(dtype).upper()),
        None if weight.layout is None else weight.partition,
        f"O{kernel(len(shape))}I" if has_letters else None,
        None if weight.quantized else functools.partial(_open_rest, weight),
    )


def named_leaves(weight: Weight) -> dict[str, Leaf]:
    """An unsplit weight is its own `rest`."""
    return {leaf.name: leaf for leaf in weight.leaves}


def _open_rest(weight: Weight) -> Reader:
    rest = weight.leaves[0].array

    def read(axis: int, start: int, stop: int) -> Floats:
        part = rest[(*[slice(None)] * axis, slice(start, stop))]
        part = part.real + part.imag if part.dtype == mx.complex64 else part
        return np.asarray(part.astype(mx.float32))

    return read


def check_loads(survey: Survey, loads: Sequence[Load]) -> None:
    """The checks that need the modules themselves."""
    survey.check_changeable([load.held.value for load in loads if load.steps])
    added = {}
    for load in loads:
        weight: Weight = load.held.value
        with about(weight.path):
            if weight.quantized and any(fill.name == REST for fill in load.fills):
                raise SliceError(
                    "the file has values for rows that are packed here. Load it before "
                    "quantizing, or save only the named regions."
                )
            for step in load.steps:
                if weight.quantized:
                    check_whole_rows(step.after)
                if step.axis is not None and not (
                    weight.name == "bias" and is_layer(weight.module)
                ):
                    _growth.check_resizable(weight, step.after, step.axis)
                added[weight] = step.after.shape[0] - load.held.shape[0]
    for weight in survey.weights:
        for bias in survey.biases(weight):
            if added.get(weight, 0) != added.get(bias, 0):
                raise SliceError(
                    f"{bias.path}: it grew with its weight, and the file holds only one of the "
                    "two. Save with a selector that covers both, such as the region's name."
                )


def run_loads(model: nn.Module, loads: Sequence[Load], tensors: Mapping[str, mx.array]) -> None:
    """Make the regions, then set values and flags. `check_loads` has passed."""
    flags: dict[bool, list[Leaf]] = {True: [], False: []}
    for load in loads:
        weight: Weight = load.held.value
        mean = _growth.mean(weight) if any(fill.key is None for fill in load.fills) else None
        for step in load.steps:
            _take_step(weight, step, load.dtypes)
        for fill in load.fills:
            leaf = named_leaves(weight)[fill.name]
            values = mean if fill.key is None else tensors[fill.key].transpose(fill.order)
            assert values is not None
            _fill(leaf, fill, values)
            flags[fill.trainable].append(leaf)
            if fill.name == REST and weight.layout is not None:
                # The base lacks these values, so a later save must hold them too.
                amend(weight.module, weight.layout, origin=None)
    set_trainable(model, flags[True], flags[False])


def _take_step(weight: Weight, step: Step, dtypes: Mapping[str, str]) -> None:
    after, names, axis = step
    if axis is not None:
        dtype = DTYPES.get(dtypes.get(names[0], ""))
        stored = weight.parts.dtype if dtype is None else dtype
        values = mx.zeros(after.cells[names[0]].shape, stored)
        _rebuild.append(weight, after, values, dtype, Holders(None))
        return
    for wide, run in itertools.groupby(names, dtypes.get):  # one carving stores its regions alike
        regions = {name: Resolved(after.cells[name]) for name in run}
        dtype = None if wide is None else DTYPES[wide]
        _rebuild.carve(weight, weight.partition.carved(regions), dtype, Holders(None))


def _fill(leaf: Leaf, fill: Fill, values: mx.array) -> None:
    array = mx.array(leaf.array)
    values = (values[as_index(fill.pick)] if fill.pick else values).astype(array.dtype)
    if fill.into:
        array[as_index(fill.into)] = values
    else:
        array = mx.broadcast_to(values, array.shape)
    store(leaf.weight.module, leaf.route, owned(array))
