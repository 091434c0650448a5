"""A model's weights as the core's file logic sees them, and the running of the loads it plans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from slicenn._core.axes import kernel
from slicenn._core.errors import SliceError, about
from slicenn._core.fingerprint import Floats
from slicenn._core.loading import Fill, Held, Load, Reader
from slicenn._core.partition import REST
from slicenn._core.region import Resolved
from slicenn._core.steps import Step
from slicenn.torch import _growth, _rebuild
from slicenn.torch._distributed import gathered, is_sharded, sharded_like
from slicenn.torch._freezing import set_trainable
from slicenn.torch._layout import CHANGED
from slicenn.torch._optimizers import Holders
from slicenn.torch._roles import role
from slicenn.torch._surgery import keeping_format
from slicenn.torch._targets import Survey, check_sparse
from slicenn.torch._weights import Weight, entries

DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
SPELLING = {dtype: name for name, dtype in DTYPES.items()} | {torch.complex64: "C64"}


def held(weight: Weight) -> Held[Weight]:
    layout, first = weight.layout, weight.leaves[0]
    if nn.parameter.is_lazy(first):
        raise SliceError(f"{weight.path}: it has no shape yet. Run the model once, then try again.")
    dtype = weight.dtype
    other = str(dtype).removeprefix("torch.").upper().replace("UINT", "U").replace("INT", "I")
    return Held(
        weight,
        tuple(dict.fromkeys(place.path for place in weight.places)),
        tuple(first.shape) if layout is None else layout.shape,
        SPELLING.get(dtype, other),
        None if layout is None else layout.partition,
        _axis_letters(weight),
        functools.partial(_open_rest, weight),
    )


def check_has_values(weight: Weight) -> None:
    if weight.leaves[0].is_meta:
        raise SliceError(
            f"{weight.path}: it is on the meta device, or offloaded, so it has no values. Load "
            "the model's weights into memory first."
        )


def named_leaves(weight: Weight) -> dict[str, nn.Parameter]:
    """An unsplit weight is its own `rest`."""
    names = (REST,) if weight.layout is None else weight.layout.names
    return dict(zip(names, weight.leaves, strict=True))


def _axis_letters(weight: Weight) -> str | None:
    module, name, _ = weight.places[0]
    layer = role(module)
    if layer is None or name != "weight":
        return None
    ndim = weight.leaves[0].dim() if weight.layout is None else len(weight.layout.shape)
    return ("OI", "IO")[layer.out_axis] + kernel(ndim) if 2 <= ndim <= 5 else None


def _open_rest(weight: Weight) -> Reader:
    check_has_values(weight)
    rest = gathered(weight.leaves[0].detach())

    def read(axis: int, start: int, stop: int) -> Floats:
        part = rest.narrow(axis, start, stop - start).cpu()
        return (part.real + part.imag if part.is_complex() else part).float().numpy()

    return read


def check_loads(survey: Survey, loads: Sequence[Load]) -> None:
    """The checks that need the modules themselves."""
    survey.check_changeable([load.held.value for load in loads if load.steps])
    shapes = {load.held.value: load.steps[-1].after.shape for load in loads if load.steps}
    for load in loads:
        weight = load.held.value
        check_has_values(weight)
        with about(weight.path):
            _check_growth(load)
    for weight in survey.weights:
        for place, bias in survey.biases(weight):
            layer = role(place.module)
            assert layer is not None
            if _added(weight, shapes, layer.out_axis) != _added(bias, shapes, 0):
                raise SliceError(
                    f"{bias.path}: it grew with its weight, and the file holds only one of the "
                    "two. Save with a selector that covers both, such as the region's name."
                )


def _added(weight: Weight, shapes: Mapping[Weight, tuple[int, ...]], axis: int) -> int:
    return shapes[weight][axis] - weight.partition.shape[axis] if weight in shapes else 0


def _check_growth(load: Load) -> None:
    weight: Weight = load.held.value
    is_bias = any(place.name == "bias" and role(place.module) for place in weight.places)
    for step in load.steps:
        if step.axis is not None and not is_bias:
            _growth.check_resizable(weight, step.axis)
        check_sparse(weight, step.after)


@torch.no_grad()
def run_loads(model: nn.Module, loads: Sequence[Load], tensors: Mapping[str, Tensor]) -> None:
    """Make the regions, then set values and flags. `check_loads` has passed."""
    flags = {}
    with keeping_format(model):
        for load in loads:
            weight, axis = load.held.value, load.held.token_axis
            mean = None
            if axis is not None and any(fill.key is None for fill in load.fills):
                mean = _growth.mean(weight, axis)
            for step in load.steps:
                _take_step(weight, step, load.dtypes)
            leaves = named_leaves(weight)
            for fill in load.fills:
                values = mean if fill.key is None else tensors[fill.key].permute(fill.order)
                assert values is not None
                _fill(leaves[fill.name], fill, values)
                flags[id(leaves[fill.name])] = fill.trainable
                if fill.name == REST and weight.layout is not None:
                    weight.layout.origin = CHANGED  # the base lacks it, so a later save needs it
    chosen = [(e, flags.get(id(e.value.parameter))) for e in entries(model)]
    set_trainable(model, [e for e, on in chosen if on], [e for e, on in chosen if on is False])


def _take_step(weight: Weight, step: Step, dtypes: Mapping[str, str]) -> None:
    after, names, axis = step
    if axis is not None:
        dtype = DTYPES.get(dtypes.get(names[0], ""))
        values = weight.leaves[0].new_zeros(
            after.cells[names[0]].shape, dtype=dtype or weight.dtype
        )
        _rebuild.append(weight, after, values, dtype, Holders(None))
        return
    # One carving stores all its regions alike.
    for wide, run in itertools.groupby(names, dtypes.get):
        regions = {name: Resolved(after.cells[name]) for name in run}
        dtype = None if wide is None else DTYPES[wide]
        _rebuild.carve(weight, weight.partition.carved(regions), dtype, Holders(None))


def _fill(leaf: Tensor, fill: Fill, values: Tensor) -> None:
    values = values[fill.pick].to(leaf.device, leaf.dtype)
    if not is_sharded(leaf):
        leaf[fill.into] = values
        return
    whole = gathered(leaf).clone() if fill.into else torch.empty_like(values)
    whole[fill.into] = values
    leaf.copy_(sharded_like(whole.contiguous(), leaf))
