"""`split` and `grow`, for any back end. Each runs all its checks before it changes the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from slicenn._core.errors import SliceError, about
from slicenn._core.model import base, classes, refusals
from slicenn._core.model.editor import Editor
from slicenn._core.model.weight import DType, Leaf, Owner, Values, W, Weight, dtype_name, leaf_of
from slicenn._core.partition import REST, Partition, normal_axis
from slicenn._core.region import RegionLike, Resolved

T = TypeVar("T")
Regions = Mapping[str, RegionLike]
# A region, or a function of the weight's values that returns one.
RegionsOrRules = Mapping[str, RegionLike | Callable[[Values], RegionLike]]


def split(
    editor: Editor[W], path: str, regions: RegionsOrRules, dtype: DType | None, overlay: bool
) -> None:
    targets = editor.index.targets(path)
    editor.check_changeable(list(targets))
    cuts = (
        Cut(w, as_layer, _evaluated_regions(editor, w, regions), dtype)
        for w, as_layer in targets.items()
    )
    carve(editor, cuts, overlay)


@dataclass(frozen=True)
class Cut(Generic[W]):
    """The regions to make in one weight."""

    weight: W
    with_bias: bool  # whether its layer's bias gets the regions that are whole outputs
    regions: Regions
    dtype: DType | None  # as the user asked
    default_dtype: DType | None = None  # otherwise. None leaves it to `carve`


def training_dtype(editor: Editor[W], weight: W, through_casts: bool = False) -> DType | None:
    """fp32 for a region of a narrower weight, in which most small updates would round away.

    With `through_casts`, also for a region of an fp32 weight, so that a later cast spares it.
    """
    name = dtype_name(weight.dtype)
    narrow = name in ("float16", "bfloat16") or name.startswith("float8")
    return editor.dtypes["F32"] if narrow or (through_casts and name == "float32") else None


def _evaluated_regions(editor: Editor[W], weight: W, regions: RegionsOrRules) -> Regions:
    """`regions`, with each function replaced by what it returns for the weight's values."""
    if not isinstance(regions, Mapping) or not any(map(callable, regions.values())):
        return regions  # type: ignore[return-value]
    with about(weight.path):
        values = editor.values(weight)
        return {name: rule(values) if callable(rule) else rule for name, rule in regions.items()}


def carve(editor: Editor[W], cuts: Iterable[Cut[W]], overlay: bool) -> list[W]:
    """Check the cuts, then make their regions. Returns the weights and biases that have them.

    The caller has run `check_changeable` on the weights.
    """
    planned: dict[W, Partition] = {}
    dtypes: dict[W, DType | None] = {}

    def plan(weight: W, regions: Regions, dtype: DType | None, default: DType | None) -> Partition:
        with about(weight.path):
            editor.check_dtype(weight, dtype)
            before = weight.partition.as_overlay(overlay)
            dtypes[weight] = default if dtype is None else dtype
            planned[weight] = planned.get(weight, before).carved(regions)
            for name in regions.keys() & before.elements.keys():
                if dtype is not None and weight.array(name).dtype != dtype:
                    raise refusals.already_stored(name, weight.array(name).dtype)
            editor.check_partition(weight, planned[weight])
        return planned[weight]

    biases = []
    for cut in cuts:
        default = cut.default_dtype
        with about(cut.weight.path):
            if default is None and cut.weight.partition.as_overlay(overlay).stays_overlay:
                default = training_dtype(editor, cut.weight)
        after = plan(cut.weight, cut.regions, cut.dtype, default)
        if cut.with_bias:
            for owner, bias in editor.index.biases(cut.weight):
                if units := _output_units(cut.weight, owner, after, list(cut.regions)):
                    plan(bias, units, cut.dtype, default)
                    biases.append(bias)
    if biases:
        editor.check_changeable(biases)
    changing = {w: after for w, after in planned.items() if after.names != w.partition.names}
    for weight, after in changing.items():
        with about(weight.path):
            editor.optimizers.check_divisible(leaf_of(weight, REST))
            fresh = [Leaf(weight, n) for n in after.names if n not in weight.partition.elements]
            if weight.packed and not all(map(editor.optimizers.has_vacancy, fresh)):
                editor.optimizers.source_for_growth(weight)  # its regions train at once
    base.record(editor.index)
    for weight, after in changing.items():
        editor.carve(weight, after, dtypes[weight])
    return list(planned)


def _output_units(weight: Weight, owner: Owner, after: Partition, names: list[str]) -> Regions:
    """The named regions that are whole output units of this owner, as regions of its bias."""
    axis, groups = weight.out_axis(owner), getattr(owner.module, "groups", 1)
    if not axis or groups == 1:
        return after.whole_units(names, axis or 0)
    # A grouped transposed convolution's weight is (group, input, output, ...).
    shape, units = after.shape, {}
    for name in names:
        mask = Resolved(after.elements[name]).mask(shape)
        mask = mask.reshape(groups, shape[0] // groups, shape[1], -1)
        if np.array_equal(mask.all(axis=(1, 3)), mask.any(axis=(1, 3))):
            units[name] = mask.all(axis=(1, 3)).ravel()
    return units


def split_layer(
    edit: Callable[[T], Editor[W]], layer: T, regions: RegionsOrRules | None, fresh: bool = True
) -> T:
    """Split a drop-in layer. Its bias follows only if every region is whole rows.

    A `fresh` layer has only random values, so its regions keep no initial values.
    """
    if regions is None:
        return layer
    editor = edit(layer)
    (weight,) = editor.index.targets("weight")
    editor.check_changeable([weight])
    resolved = _evaluated_regions(editor, weight, regions)
    with about("weight"):
        all_rows = len(weight.partition.carved(resolved).whole_units(resolved, 0)) == len(resolved)
    made = carve(editor, [Cut(weight, all_rows, resolved, None)], overlay=False)
    if fresh:
        for tensor in made:
            editor.drop_initial_values(tensor)
        base.record_again(editor.index.measurer, made)
    return layer


def grow(
    editor: Editor[W],
    path: str,
    count: int,
    name: str,
    axis: int,
    init: object,
    dtype: DType | None,
) -> None:
    targets = editor.index.targets(path)
    editor.check_changeable(list(targets))
    axes: dict[W, int] = {}
    biases: dict[W, int] = {}
    for weight in targets:
        with about(weight.path):
            axes[weight] = normal_axis(axis, weight.partition.shape)
        pairs = editor.index.biases(weight)
        biases |= {bias: 0 for owner, bias in pairs if weight.out_axis(owner) == axes[weight]}
    editor.check_changeable(list(biases))

    planned = {}
    growing = {id(owner.module) for weight in targets for owner in weight.owners}
    for weight, along in (axes | biases).items():
        with about(weight.path):
            editor.check_dtype(weight, dtype)
            after = weight.partition.grown(name, along, count)
            editor.optimizers.source_for_growth(weight)
            editor.check_partition(weight, after)
            start = None
            if weight not in biases:
                check_resizable(weight, along)
                is_output = any(along == (weight.out_axis(o) or 0) for o in weight.owners)
                start = editor.mean(weight, along) if init is None and is_output else init
            elif any(weight.axis_order(o) and id(o.module) not in growing for o in weight.owners):
                raise SliceError("another layer shares this bias. Grow both layers in one call.")
            region_dtype = training_dtype(editor, weight) if dtype is None else dtype
            stored = weight.dtype if region_dtype is None else region_dtype
            values = editor.new_values(weight, after.elements[name].shape, stored, start)
            planned[weight] = (after, values, region_dtype)
    shapes = {weight: weight.shape for weight in planned}
    base.record(editor.index)
    for weight, (after, values, region_dtype) in planned.items():
        editor.append(weight, after, values, region_dtype)
    editor.set_trainable([Leaf(weight, name) for weight in planned], [])
    editor.follow_sizes(shapes)


def check_resizable(weight: Weight, axis: int) -> None:
    """Raise unless every owner of the weight still works once it is longer along `axis`."""
    for owner in weight.owners:
        axis_order, kind = weight.axis_order(owner), type(owner.module).__name__
        remedy = f"Build a larger {kind}, and copy the values in."
        if axis_order is None:
            if not classes.is_container(type(owner.module)):
                raise SliceError(f"a {kind}'s other tensors and sizes cannot follow. {remedy}")
        elif owner.name == "bias":
            raise SliceError("a bias cannot grow without its weight. Give the layer's path.")
        elif owner.name == "weight" and (
            axis_order[axis : axis + 1] not in ("O", "I") or getattr(owner.module, "groups", 1) != 1
        ):
            raise SliceError(
                "growing a kernel, or a grouped convolution, would change what the old entries "
                f"compute. {remedy}"
            )
