"""How one weight's elements are divided among its leaves."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slicenn._core.elements import (
    Axis,
    Block,
    Elements,
    Grid,
    Points,
    Shape,
    as_axis,
    as_indices,
    cover,
    only_cut_axis,
    slab,
)
from slicenn._core.errors import SliceError, about
from slicenn._core.pickling import pickled_as
from slicenn._core.region import RegionLike, Resolved, resolve

REST = "rest"


@pickled_as("growth")
class Growth(NamedTuple):
    """A region that `grow` appended to the weight: `added` entries along `axis`."""

    name: str
    axis: int
    added: int


@pickled_as("partition")
@dataclass(frozen=True)
class Partition:
    """The leaves of one weight: `rest` first, if there is one, then the regions as they were made.

    Start from `Partition.whole(shape)`; `carved` and `grown` give new partitions.

    A weight is stored in one of two ways. Cut into blocks, its leaves share out its elements. As
    an overlay, the leaf of `rest` is the whole base weight, and the regions take precedence over
    the elements that they cover. A weight becomes an overlay if the user asks for one, or if what
    the regions leave is no block.
    """

    base: Shape  # before any growth; `rest` and every carved region lie within it
    shape: Shape
    elements: Mapping[str, Elements] = field(hash=False)
    growth: tuple[Growth, ...] = ()
    is_overlay: bool = False
    stays_overlay: bool = False  # an overlay was asked for, even where blocks would do
    # How many entries the first grown region took over from the end of the base, as tokens do
    # with the spare rows of a padded vocabulary.
    taken: int = 0

    @classmethod
    def whole(cls, shape: Shape) -> Partition:
        """An unsplit weight: all of it is `rest`."""
        shape = tuple(int(size) for size in shape)
        if not shape:
            raise SliceError("a scalar has no parts. Freeze or train it whole.")
        if 0 in shape:
            raise SliceError(
                f"its shape is {shape}, so it is a placeholder whose values are elsewhere. "
                "Split the model before it is sharded."
            )
        return cls(shape, shape, {REST: Block.whole(shape)})

    def __deepcopy__(self, memo: object) -> Partition:
        return self  # it is immutable, and its indices may be large

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.elements)

    @cached_property
    def carved_names(self) -> tuple[str, ...]:
        """The regions that were cut from the base."""
        skip = {REST, *(growth.name for growth in self.growth)}
        return tuple(name for name in self.elements if name not in skip)

    @cached_property
    def covering(self) -> tuple[str, ...]:
        """The regions that lie over `rest`. Empty unless the weight is an overlay."""
        return self.carved_names if self.is_overlay else ()

    @cached_property
    def axis(self) -> int | None:
        """The one axis along which the leaves can be concatenated, if there is one."""
        return None if self.is_overlay else self.cut_axis

    @cached_property
    def cut_axis(self) -> int | None:
        """The one axis that the regions cut, if there is one."""
        return only_cut_axis(self.elements.values(), self.shape)

    @cached_property
    def leaf_axes(self) -> tuple[Axis, ...]:
        """Each leaf's positions along `cut_axis`."""
        assert self.cut_axis is not None
        return tuple(c.axes[self.cut_axis] for c in self.elements.values() if isinstance(c, Block))

    @cached_property
    def tags(self) -> Mapping[str, str]:
        """Each leaf's name and digest, as in `new@5d41402a`."""
        return {name: self._tag(name) for name in self.names}

    def _tag(self, name: str) -> str:
        return f"{name}@{self.digest(name)}"

    def as_overlay(self, overlay: bool = True) -> Partition:
        """Mark an unsplit weight so that its regions will be overlays. A split one is unchanged."""
        if self.is_split or not overlay:
            return self
        return replace(self, is_overlay=True, stays_overlay=True)

    def as_quantized(self) -> Partition:
        """The partition of a split weight of floats once it is quantized: an overlay for good."""
        if REST not in self.elements:
            return replace(self, stays_overlay=True)
        elements = {**self.elements, REST: Block.whole(self.base)}
        return replace(self, elements=elements, is_overlay=True, stays_overlay=True)

    @property
    def ungrown_shape(self) -> Shape:
        """The weight's shape before it grew: `base`, and any entries that growth took from it."""
        shape = list(self.base)
        if self.growth:
            shape[self.growth[0].axis] += self.taken
        return tuple(shape)

    @property
    def is_split(self) -> bool:
        return self.names != (REST,)

    def count(self, name: str) -> int:
        """How many of the weight's elements a leaf supplies: for `rest`, those no region covers."""
        size = self.elements[name].size
        if name == REST:
            size -= sum(self.elements[region].size for region in self.covering)
        return size

    def describe(self, name: str) -> str:
        """A leaf's elements in a few characters, such as `[0:8, :]`."""
        if name == REST and self.is_overlay:
            return "all else"
        return self.elements[name].describe(self.shape)

    def digest(self, name: str) -> str:
        """Eight hex digits that differ when a leaf holds other elements. Checkpoint keys use it."""
        if name != REST:
            return self.elements[name].digest
        total = sum(int(self.elements[part].digest, 16) for part in (REST, *self.covering))
        return f"{total % 2**32:08x}"

    def carved(self, regions: Mapping[str, RegionLike]) -> Partition:
        """With `regions` cut from `rest`. Returns `self` if all of them are already there."""
        if not isinstance(regions, Mapping) or not regions:
            raise SliceError("regions must be a dict of name to region, as in {'new': at[-3:]}.")
        fresh: dict[str, Elements] = {}
        for name, region in regions.items():
            check_name(name)
            with about(f"region {name!r}"):
                elements = resolve(region, self.shape)
            if name not in self.elements:
                fresh[name] = elements
            elif elements != resolve(Resolved(self.elements[name]), self.shape):
                raise self._name_taken(name)
        if not fresh:
            return self
        named = {name: elements for name, elements in self.elements.items() if name != REST} | fresh
        wanted, clash = cover(self.shape, list(fresh.values()))
        earlier = self._covered()
        if clash is not None or wanted.combined(earlier, np.logical_and).table.any():
            raise _overlap(self.shape, named)
        covered = wanted.combined(earlier, np.logical_or)
        named |= {n: c.reframed(self.base) for n, c in fresh.items() if isinstance(c, Points)}
        if covered.table.all():
            return replace(self, elements=named, is_overlay=False)
        block = None if self.stays_overlay else covered.inverted().block()
        rest = Block.whole(self.base) if block is None else block
        return replace(self, elements={REST: rest} | named, is_overlay=block is None)

    def _covered(self) -> Grid:
        """The elements of all regions. If `rest` is a block, it is quicker to invert that."""
        if REST in self.elements and not self.is_overlay:
            return cover(self.shape, [self.elements[REST]])[0].inverted()
        return cover(self.shape, [c for name, c in self.elements.items() if name != REST])[0]

    def grown(self, name: str, axis: int, count: int) -> Partition:
        """With `count` entries appended along `axis` as the region `name`."""
        check_name(name)
        if name in self.elements:
            raise self._name_taken(name)
        axis = normal_axis(axis, self.shape)
        if not _is_integer(count) or count < 1:
            raise SliceError(f"cannot grow by {count!r}. Give a positive integer.")
        count, size = operator.index(count), self.shape[axis]
        shape = (*self.shape[:axis], size + count, *self.shape[axis + 1 :])
        block = slab(shape, axis, range(size, size + count))
        growth = (*self.growth, Growth(name, axis, count))
        after = replace(self, shape=shape, elements={**self.elements, name: block}, growth=growth)
        # What is cached carries over, so that many small growths do not each visit every region.
        if self.cut_axis == axis:
            vars(after).update(cut_axis=axis, leaf_axes=(*self.leaf_axes, block.axes[axis]))
        vars(after)["tags"] = {**self.tags, name: after._tag(name)}
        return after

    def merged(self, names: Collection[str]) -> Partition:
        """With these regions as part of `rest`. If one was grown, the base now includes it."""
        last = max((i for i, g in enumerate(self.growth) if g.name in names), default=-1)
        base = list(self.base)
        for _, axis, added in self.growth[: last + 1]:
            base[axis] += added
        return self._rebuilt(tuple(base), names, self.growth[last + 1 :])

    def unloaded(self, names: Collection[str]) -> Partition:
        """Without these regions. What was carved returns to `rest`, and what was grown goes."""
        growth = tuple(step for step in self.growth if step.name not in names)
        if growth != self.growth[: len(growth)]:
            later = growth[-1].name
            raise SliceError(f"it has since grown by region {later!r}. Unload that one too.")
        return self._rebuilt(self.base if growth else self.ungrown_shape, names, growth)

    def _rebuilt(self, base: Shape, gone: Collection[str], growth: Sequence[Growth]) -> Partition:
        """The partition of `base` without the regions `gone`, after the growth steps that stay."""
        skipped = {REST, *gone, *(step.name for step in growth)}
        carved = {name: Resolved(c) for name, c in self.elements.items() if name not in skipped}
        after = Partition.whole(base).as_overlay(self.stays_overlay)
        after = after.carved(carved) if carved else after
        for name, axis, added in growth:
            after = after.grown(name, axis, added)
        elements = {n: after.elements[n] for n in (REST, *self.names) if n in after.elements}
        return replace(after, elements=elements, taken=self.taken if base == self.base else 0)

    def added_entries(self, name: str) -> tuple[slice, ...]:
        """The index, in a grown region's leaf, of the entries that were no part of the base."""
        axis = next(growth.axis for growth in self.growth if growth.name == name)
        start = self.taken if name == self.growth[0].name else 0
        return (*[slice(None)] * axis, slice(start, None))

    def within_rest(self, elements: Elements) -> Elements:
        """Where `elements`, which `rest` must still cover, lie in the leaf of `rest`."""
        rest = self.elements[REST]
        assert isinstance(rest, Block)
        if self.is_overlay:
            return elements
        axes = elements.axes if isinstance(elements, Block) else elements.key()
        local = [
            np.searchsorted(as_indices(outer), as_indices(inner))
            for outer, inner in zip(rest.axes, axes, strict=True)
        ]
        if isinstance(elements, Block):
            return Block(tuple(map(as_axis, local)))
        return Points(np.ravel_multi_index(local, rest.shape), rest.shape)

    def whole_units(self, names: Iterable[str], axis: int) -> dict[str, Resolved]:
        """Of `names`, those that are whole slices along `axis`, as regions of the layer's bias."""
        units = {}
        for name in names:
            elements = self.elements[name]
            if isinstance(elements, Block) and all(
                len(elements.axes[d]) == size for d, size in enumerate(self.shape) if d != axis
            ):
                units[name] = Resolved(Block((elements.axes[axis],)))
        return units

    def _name_taken(self, name: str) -> SliceError:
        return SliceError(
            f"the name {name!r} already belongs to {self.describe(name)} of this weight. Choose "
            "another name, or merge() or unload() first."
        )


def check_name(name: object) -> None:
    if name == REST:
        raise SliceError("the name 'rest' is reserved for what no region covers. Choose another.")
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
        raise SliceError(
            f"{name!r} cannot name a region. Use an identifier that does not start with '_'."
        )


def normal_axis(axis: int, shape: Shape) -> int:
    """`axis` counted from the front."""
    if not _is_integer(axis) or not -len(shape) <= axis < len(shape):
        raise SliceError(f"shape {shape} has no axis {axis!r}. Use 0 to {len(shape) - 1}.")
    return operator.index(axis) % len(shape)


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _overlap(shape: Shape, named: Mapping[str, Elements]) -> SliceError:
    """The error that names the first two regions which overlap."""
    name = list(named)[cover(shape, list(named.values()))[1] or 0]
    other = next(n for n, elements in named.items() if cover(shape, [elements, named[name]])[1])
    return SliceError(
        f"regions {other!r} and {name!r} overlap. Give each element to one region; `b & ~a` "
        "is b without a."
    )
