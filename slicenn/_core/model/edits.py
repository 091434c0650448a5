"""Planned changes to weights, which the file loader and the token verbs both make.

A caller describes the weights, plans an edit for each, checks them all, and only then applies them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from slicenn._core.elements import ArrayKey, Block, Elements, Points, Shape, slab
from slicenn._core.errors import SliceError, about
from slicenn._core.model import base
from slicenn._core.model.editor import Editor, LeafWrite
from slicenn._core.model.surgery import check_resizable
from slicenn._core.model.weight import Leaf, Values, W, dtype_name, leaf_of
from slicenn._core.partition import REST, Growth, Partition
from slicenn._core.region import Resolved


@dataclass(frozen=True, eq=False)
class WeightInfo(Generic[W]):
    """One weight of a live model, split or not, as it is before an edit.

    A plan may describe a weight as it will be, so this is a snapshot and not a view.
    """

    weight: W
    paths: tuple[str, ...]
    shape: Shape
    dtype: str  # as safetensors spells it: "F32", "BF16", ...
    split: Partition | None
    axis_order: str | None  # see `slicenn._core.axes`
    roles: tuple[str, ...] = ()  # what a table of tokens is to its model; see `manifest.ROLES`
    token_axis: int | None = None  # the axis of such a table that token ids index
    overlay: bool = False  # whether its regions must be overlays

    @property
    def partition(self) -> Partition:
        return self.split or Partition.whole(self.shape).as_overlay(self.overlay)

    @property
    def row_count(self) -> int:
        """How many token ids a table has a row for."""
        return self.shape[self.token_axis or 0]


def describe(weight: W) -> WeightInfo[W]:
    with about(weight.path):
        shape = weight.shape
    return WeightInfo(
        weight,
        weight.paths,
        shape,
        dtype_code(dtype_name(weight.dtype)),
        weight.split_partition,
        weight.own_axis_order,
        overlay=weight.packed,
    )


REGION_BITS = {"F16": 16, "BF16": 16, "F32": 32, "F64": 64}  # of the dtypes that a region can have


class Step(NamedTuple):
    """One `split` or one `grow` of a weight, after which its partition is `after`.

    If `axis` is None, the step cuts the regions `names` out of `rest`.

    Otherwise the weight grows along `axis`, and `names` holds the one region that is appended.
    That region may exist already, if the step before cut it from the end of the weight. Its leaf
    is then replaced by a longer one, and an overlay's `rest` is shortened to end where it begins.
    """

    after: Partition
    names: tuple[str, ...]
    axis: int | None = None


class WeightEdit(NamedTuple):
    """What to do to one weight: resize it, make regions in `steps`, then set values in `writes`.

    A leaf that a step lengthens always has a write.
    """

    info: WeightInfo[Any]
    steps: list[Step]
    writes: list[LeafWrite]
    dtypes: Mapping[str, str]  # by region, where it is not the weight's dtype
    resize: Shape | None = None
    widen: bool = False  # whether regions that exist already must be as wide as `dtypes` too

    @property
    def shape(self) -> Shape:
        """The weight's shape after the edit."""
        return self.steps[-1].after.shape if self.steps else self.resize or self.info.shape


class TargetRegion(NamedTuple):
    """Where the model is to have a saved region, and how to reorder its tensor to fit."""

    source: str | None  # its name in the file; None for rows that start as the mean
    elements: Elements
    pick: ArrayKey = ()


def dtype_code(name: str) -> str:
    """A dtype such as "bfloat16", as safetensors spells it."""
    for long, short in {"float": "f", "uint": "u", "int": "i", "complex": "c"}.items():
        name = name.replace(long, short)
    return name.upper()


def is_float(dtype: str) -> bool:
    """Whether a safetensors dtype is real or complex floating point."""
    return dtype.startswith(("F", "BF", "C"))


def steps_to(partition: Partition, regions: Mapping[str, Elements]) -> list[Step]:
    """The steps that add `regions` to `partition`, in order. Those that it has are skipped.

    A region may lie within the weight, follow its end, or straddle the end, as do tokens that use
    up a padded vocabulary's spare rows.
    """
    steps: list[Step] = []
    inside: dict[str, Elements] = {}
    for name, elements in regions.items():
        if name in partition.elements or fits(elements, partition.shape):
            inside[name] = elements
            continue
        steps += _carving(partition, inside)
        steps += _growing(steps[-1].after if steps else partition, name, elements)
        partition, inside = steps[-1].after, {}
    return steps + _carving(partition, inside)


def fits(elements: Elements, shape: Shape) -> bool:
    """Whether a weight of `shape` has all these elements."""
    return all(end <= size for end, size in zip(_ends(elements), shape, strict=True))


def _ends(elements: Elements) -> Shape:
    axes = elements.key() if isinstance(elements, Points) else elements.axes
    return tuple(a.stop if isinstance(a, range) else int(a.max()) + 1 for a in axes)


def _carving(partition: Partition, regions: Mapping[str, Elements]) -> list[Step]:
    """The split that makes those of `regions` which the partition lacks, if it lacks any."""
    if not regions:
        return []
    after = partition.carved({name: Resolved(elements) for name, elements in regions.items()})
    fresh = tuple(name for name in regions if name not in partition.elements)
    return [Step(after, fresh)] if fresh else []


def _growing(partition: Partition, name: str, elements: Elements) -> list[Step]:
    """The steps that append a region. Any part of it inside the weight is split off first."""
    shape = partition.shape
    axis = next(d for d, end in enumerate(_ends(elements)) if end > shape[d])
    run = elements.axes[axis] if isinstance(elements, Block) else None
    if not isinstance(run, range) or run.start > shape[axis] or elements != slab(shape, axis, run):
        raise SliceError(
            f"region {name!r} does not continue from the end of shape {shape}. First load or add "
            "whatever came before it."
        )
    if run.start == shape[axis]:
        return [Step(partition.grown(name, axis, len(run)), (name,), axis)]
    (cut,) = _carving(partition, {name: slab(shape, axis, range(run.start, shape[axis]))})
    is_overlay = cut.after.is_overlay
    if is_overlay and not (cut.after.stays_overlay and cut.after.cut_axis == axis == 0):
        raise SliceError(
            f"region {name!r} takes the last entries and more, which needs a weight that is cut "
            "along that axis only: the first, in an overlay. Add it before the other regions, or "
            "as two."
        )
    # The entries that were taken over now count as grown, so the base ends where they begin.
    base = (*shape[:axis], run.start, *shape[axis + 1 :])
    kept = {
        n: c.reframed(base) if isinstance(c, Points) else c for n, c in cut.after.elements.items()
    }
    kept |= {REST: Block.whole(base)} if is_overlay else {}
    longer = (*shape[:axis], run.stop, *shape[axis + 1 :])
    growth, taken = (Growth(name, axis, len(run)),), shape[axis] - run.start
    after = Partition(base, longer, kept | {name: elements}, growth, is_overlay, is_overlay, taken)
    return [cut, Step(after, (name,), axis)]


def check_edits(editor: Editor[W], edits: Sequence[WeightEdit]) -> None:
    """Raise unless the model's modules can take these edits."""
    editor.check_changeable([edit.info.weight for edit in edits if edit.steps or edit.resize])
    for edit in edits:
        weight = edit.info.weight
        is_bias = any(owner.name == "bias" and weight.axis_order(owner) for owner in weight.owners)
        with about(weight.path):
            editor.check_writable(weight)
            if weight.packed and any(write.name == REST for write in edit.writes):
                raise SliceError(
                    "the file has values for rows that are packed here. Load it before "
                    "quantizing, or save only the named regions."
                )
            for step in edit.steps:
                editor.check_partition(weight, step.after)
            for axis, (old, new) in enumerate(zip(edit.info.shape, edit.shape, strict=True)):
                if old != new and not is_bias:
                    check_resizable(weight, axis)
            if weight.is_sharded and _too_narrow(edit):
                raise SliceError("the file has a region in a wider dtype. Load before sharding.")
    shapes = {edit.info.weight: edit.shape for edit in edits}
    fault = "the file holds only one of the two. Save with a selector that covers both"
    editor.index.check_biases_follow(shapes, fault)


def apply_edits(
    editor: Editor[W],
    edits: Sequence[WeightEdit],
    tensors: Mapping[str, Values],
    buffers: Mapping[W, str] | None = None,
    undoable: bool = True,
) -> None:
    """Make the regions, then set values and flags. `check_edits` has passed.

    `buffers` has the key in `tensors` of each buffer to set.
    """
    buffers = buffers or {}
    base.record(editor.index)
    if undoable:
        whole = [e.info.weight for e in edits if any(write.name == REST for write in e.writes)]
        regions = {write.name for edit in edits for write in edit.writes} - {REST}
        base.keep_copies(editor.index, [*whole, *buffers], sorted(regions))
    flags: dict[Leaf[W], bool] = {}
    for edit in edits:
        flags |= _apply(editor, edit, tensors)
    for buffer, key in buffers.items():
        if buffer.shape == tuple(tensors[key].shape):
            write = LeafWrite(REST, key, False, tuple(range(len(buffer.shape))))
            editor.write_leaf(Leaf(buffer, None), write, tensors[key])
        else:
            editor.replace(buffer, tensors[key])
    editor.set_trainable([x for x in flags if flags[x]], [x for x in flags if not flags[x]])


def _apply(
    editor: Editor[W], edit: WeightEdit, tensors: Mapping[str, Values]
) -> dict[Leaf[W], bool]:
    """Carry out one edit. Returns whether each leaf that it wrote is to train."""
    weight, mean = edit.info.weight, None
    if any(write.key is None for write in edit.writes):
        mean = editor.mean(weight, edit.info.token_axis or 0)
    for name in _too_narrow(edit):
        editor.widen(Leaf(weight, name), editor.dtypes[edit.dtypes[name]])
    if edit.resize is not None:
        _resize(editor, weight, edit.resize)
    for step in edit.steps:
        _take_step(editor, weight, step, edit.dtypes)
    for write in edit.writes:
        values = mean if write.key is None else tensors[write.key]
        editor.write_leaf(leaf_of(weight, write.name), write, values)
    for step in edit.steps:
        if step.axis is not None:
            editor.keep_as_initial_values(Leaf(weight, step.names[0]))
    return {leaf_of(weight, write.name): write.trainable for write in edit.writes}


def _too_narrow(edit: WeightEdit) -> list[str]:
    """The regions that the weight has already, in a dtype that would round the file's values."""
    narrow = []
    for name, wanted in edit.dtypes.items():
        if edit.widen and edit.info.split and name in edit.info.split.elements:
            stored = dtype_code(dtype_name(edit.info.weight.array(name).dtype))
            if REGION_BITS.get(stored, 0) < REGION_BITS[wanted]:
                narrow.append(name)
    return narrow


def _resize(editor: Editor[W], weight: W, shape: Shape) -> None:
    """Crop an unsplit weight to `shape`, or pad it with zeros."""
    shared = Block.whole(tuple(map(min, weight.shape, shape))).key()
    values = editor.index.measurer.assemble(shape, [(shared, weight.rest_floats()[shared])])
    editor.replace(weight, values)


def _take_step(editor: Editor[W], weight: W, step: Step, codes: Mapping[str, str]) -> None:
    after, names, axis = step
    for code, run in itertools.groupby(names, codes.get):  # one split stores its regions alike
        dtype = None if code is None else editor.dtypes[code]
        if axis is None:
            regions = {name: Resolved(after.elements[name]) for name in run}
            before = weight.partition.as_overlay(after.stays_overlay)
            editor.carve(weight, before.carved(regions), dtype)
        else:
            stored = weight.dtype if dtype is None else dtype
            zeros = editor.new_values(weight, after.elements[names[0]].shape, stored)
            editor.append(weight, after, zeros, dtype)
