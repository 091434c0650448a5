"""Copies of leaves, compared element by element with what the model holds later."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from slicenn._core.elements import ArrayKey, Block, Mask, Shape, cover
from slicenn._core.errors import SliceError, about
from slicenn._core.model.weight import HostArray, Module, Packed, Values
from slicenn._core.partition import REST, Partition
from slicenn._core.pickling import Reduced, builds, reduced
from slicenn._core.selector import address, flatten, select


@dataclass(frozen=True, eq=False)
class Part:
    """A leaf's values, in a back end's own type, and where they lie in their weight."""

    paths: tuple[str, ...]
    region: str | None  # this and the next are None for an unsplit parameter
    partition: Partition | None
    array: Values | Packed

    @property
    def address(self) -> str:
        return address(self.paths[0], self.region)

    @property
    def weight_shape(self) -> Shape:
        return tuple((self.partition or self.array).shape)

    def floats(self) -> Values:
        array = self.array
        return array.unpack()[: array.shape[0]] if isinstance(array, Packed) else array

    def key(self) -> ArrayKey:
        """Where the leaf lies in its weight, even if that has grown since."""
        if self.partition is None or self.region is None:
            return Block.whole(self.weight_shape).key()
        return self.partition.elements[self.region].key()

    def uncovered(self) -> Mask | bool:
        """A mask of the elements that the model uses: for `rest`, those that no region covers."""
        if self.partition is None or self.region != REST or not self.partition.covering:
            return True
        regions = [self.partition.elements[name] for name in self.partition.covering]
        return cover(self.partition.base, regions)[0].inverted().mask()


Parts = Sequence[Part]


@dataclass(frozen=True)
class LeafReader:
    """Reads one model's leaves afresh. A back end's subclass sets the two class attributes."""

    model: Module
    index_type: ClassVar[type[Any]]  # the back end's `ModelIndex`
    to_numpy: ClassVar[Callable[[Values], HostArray]]

    def read(self, selectors: Sequence[str] = (), copy: bool = False) -> Parts:
        """The selected leaves as they are now, or all, each weight's in partition order."""
        parts = []
        for leaf in self.index_type(self.model).leaves(selectors):
            with about(leaf.address):
                array = leaf.weight.for_snapshot(leaf.name, copy)
            parts.append(Part(leaf.paths, leaf.region, leaf.weight.split_partition, array))
        return parts

    def snapshot(self, selectors: Sequence[str]) -> Snapshot:
        return Snapshot(self, self.read(selectors, copy=True))


class Snapshot:
    """The values that some of a model's leaves had when `snapshot` was called.

    Examples:
        >>> import torch
        >>> from slicenn import grow, snapshot
        >>> head = torch.nn.Linear(8, 10)
        >>> before = snapshot(head)
        >>> grow(head, "", 2)
        >>> before.moved()
        {}

    It follows each element, so it stays right across a later `split`, `grow` or `merge`.
    Elements that were added since are no part of it.
    """

    def __init__(self, reader: LeafReader, saved: Parts) -> None:
        self._reader, self._saved = reader, saved

    def moved(self) -> dict[str, float]:
        """The largest absolute change of each leaf that has changed, by its present address.

        Examples:
            >>> import torch
            >>> from slicenn import SlicedTensor, at, leaf, snapshot
            >>> vector = SlicedTensor(torch.zeros(4), {"last": at[-1]})
            >>> before = snapshot(vector)
            >>> leaf(vector, "last").data += 2
            >>> before.moved()
            {'weight:last': 2.0}

        A NaN that is still NaN has not changed. The change is `inf` for a value that became or
        ceased to be NaN, and for a weight that has shrunk or gone.
        """
        live = self._reader.read()
        changes = self._changes(live, self._saved, forward=False)
        present = {path for part in live for path in part.paths}
        changes |= {e: math.inf for e in self._saved if present.isdisjoint(e.paths)}
        return {part.address: change for part, change in changes.items() if change}

    def assert_unchanged(self, *selectors: str) -> None:
        """Raise `AssertionError` if a selected leaf has changed. The default is all of them.

        Examples:
            >>> import torch
            >>> from slicenn import SlicedTensor, at, leaf, snapshot
            >>> vector = SlicedTensor(torch.zeros(4), {"last": at[-1]})
            >>> before = snapshot(vector)
            >>> leaf(vector, "last").data += 2
            >>> before.assert_unchanged("rest")

        A selector may use the model's present regions, or those it had at the snapshot.

        Raises:
            AssertionError: If a selected leaf has changed.
            SliceError: If a selector matches nothing that the snapshot holds.
        """
        moved = {} if selectors else self.moved()
        for selector in flatten(selectors):
            moved |= {e.address: c for e, c in self._selected_changes(selector).items() if c}
        if moved:
            worst = sorted(moved.items(), key=lambda item: -item[1])
            lines = [f"  {address} moved by {change:.3g}" for address, change in worst[:10]]
            more = [f"  and {len(worst) - 10} more"] if len(worst) > 10 else []
            raise AssertionError("\n".join(["Changed since the snapshot:", *lines, *more]))

    def __repr__(self) -> str:
        return f"<snapshot of {len(self._saved):,} {'leaf' if len(self._saved) == 1 else 'leaves'}>"

    def __deepcopy__(self, memo: object) -> Snapshot:
        return self  # it never changes, and a copy is to watch the same model

    def __reduce__(self) -> Reduced:
        """A pickle holds the model too, and has floats for quantized leaves."""
        saved = [(e.paths, e.region, e.partition, e.floats()) for e in self._saved]
        return reduced("snapshot", self._reader, saved)

    def _selected_changes(self, selector: str) -> dict[Part, float]:
        live = self._reader.read()
        picked = set(select([*live, *self._saved], [selector]))
        live_matches = [part for part in live if part in picked]
        # Where the selector matches nothing now, use the regions' names at the snapshot.
        matched_paths = {path for part in live_matches for path in part.paths}
        renamed = [e for e in self._saved if e in picked and matched_paths.isdisjoint(e.paths)]
        changes = self._changes(live_matches, self._saved, forward=False)
        changes |= dict.fromkeys(renamed, math.inf) | self._changes(renamed, live, forward=True)
        if not changes:
            raise SliceError(
                f"the snapshot holds nothing of {selector!r}, which was left out or added later. "
                "Take a snapshot that selects it."
            )
        return changes

    def _changes(self, leaves: Parts, others: Parts, forward: bool) -> dict[Part, float]:
        """How far each of `leaves` is from `others`, if they hold any of its elements.

        `forward` says that `others` are the later ones.
        """
        weights = _by_weight(others)
        owners = {path: paths for paths in weights for path in paths}
        changes: dict[Part, float] = {}
        for paths, weight_leaves in _by_weight(leaves).items():
            # There are several if weights were tied or untied in between.
            for other in dict.fromkeys(owners[path] for path in paths if path in owners):
                for part, change in self._compare(weight_leaves, weights[other], forward):
                    changes[part] = max(change, changes.get(part, 0.0))
        return changes

    def _compare(self, leaves: Parts, others: Parts, forward: bool) -> Iterator[tuple[Part, float]]:
        """Compare some leaves of one weight with some that it had at another time."""
        shapes = leaves[0].weight_shape, others[0].weight_shape
        old, new = shapes if forward else shapes[::-1]
        if len(old) != len(new) or any(a > b for a, b in zip(old, new, strict=True)):
            yield from ((part, math.inf) for part in leaves)
        elif old == new and leaves[0].partition == others[0].partition:
            by_region = {part.region: part for part in others}
            for part in (part for part in leaves if part.region in by_region):
                pair = self._values(part), self._values(by_region[part.region])
                yield part, _largest_change(*pair, part.uncovered())
        else:
            whole, known = self._assembled(others, new)
            for part in leaves:
                shared = known[part.key()] & part.uncovered()
                if shared.any():
                    yield part, _largest_change(self._values(part), whole[part.key()], shared)

    def _assembled(self, leaves: Parts, shape: Shape) -> tuple[HostArray, Mask]:
        """A weight of `shape` made from the leaves, and a mask of the elements that they hold."""
        values = [self._values(part) for part in leaves]
        whole = np.zeros(shape, np.result_type(*{array.dtype for array in values}))
        known = np.zeros(shape, bool)
        for part, array in zip(leaves, values, strict=True):  # an overlay's `rest` comes first
            whole[part.key()], known[part.key()] = array, part.uncovered()
        return whole, known

    def _values(self, part: Part) -> HostArray:
        with about(part.address):
            return type(self._reader).to_numpy(part.floats())


@builds("snapshot")
def _unpickled(reader: LeafReader, saved: Sequence[tuple[Any, ...]]) -> Snapshot:
    return Snapshot(reader, [Part(*fields) for fields in saved])


def _by_weight(leaves: Parts) -> dict[tuple[str, ...], list[Part]]:
    weights: dict[tuple[str, ...], list[Part]] = {}
    for part in leaves:
        weights.setdefault(part.paths, []).append(part)
    return weights


def _largest_change(a: HostArray, b: HostArray, where: Mask | bool) -> float:
    differs = (a != b) & where
    if not differs.any():
        return 0.0
    a, b = a[differs], b[differs]
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(a, b, dtype=np.result_type(a, b, np.float64)))
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":
        return max(1.0, float(gaps.max()))  # float64 cannot tell all int64 values apart
    gaps = gaps[~(np.isnan(a) & np.isnan(b))]
    return math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0.0))
