"""Copies of leaves, compared element by element with what the model holds later."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from slicenn._core.elements import ArrayKey, Block, Mask, Shape
from slicenn._core.errors import SliceError, about
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import HostArray, Module, Packed, Values
from slicenn._core.partition import REST, Partition
from slicenn._core.pickling import Reduced, builds, reduced
from slicenn._core.selector import Entry, flatten, select


class Part(NamedTuple):
    """A leaf's values, in a back end's own type, and how its weight is divided."""

    partition: Partition | None  # None for an unsplit parameter
    array: Values


Parts = Sequence[Entry[Part]]


@dataclass(frozen=True)
class LeafReader:
    """Reads one model's leaves afresh. A back end's subclass sets the two class attributes."""

    model: Module
    index_type: ClassVar[Callable[[Module], ModelIndex[Any]]]
    to_numpy: ClassVar[Callable[[Values], HostArray]]

    def read(self, selectors: Sequence[str] = (), copy: bool = False) -> Parts:
        """The selected leaves as they are now, or all, each weight's in partition order."""
        entries = []
        for leaf in type(self).index_type(self.model).leaves(selectors):
            with about(leaf.address):
                part = Part(leaf.weight.split_partition, leaf.weight.for_snapshot(leaf.name, copy))
            entries.append(Entry(leaf.paths, leaf.region, part))
        return entries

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
        present = {path for entry in live for path in entry.paths}
        changes |= {e: math.inf for e in self._saved if present.isdisjoint(e.paths)}
        return {entry.address: change for entry, change in changes.items() if change}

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
        saved = [(e.paths, e.region, e.value.partition, _floats(e)) for e in self._saved]
        return reduced("snapshot", self._reader, saved)

    def _selected_changes(self, selector: str) -> dict[Entry[Part], float]:
        live = self._reader.read()
        picked = set(select([*live, *self._saved], [selector]))
        live_matches = [entry for entry in live if entry in picked]
        # Where the selector matches nothing now, use the regions' names at the snapshot.
        matched_paths = {path for entry in live_matches for path in entry.paths}
        renamed = [e for e in self._saved if e in picked and matched_paths.isdisjoint(e.paths)]
        changes = self._changes(live_matches, self._saved, forward=False)
        changes |= dict.fromkeys(renamed, math.inf) | self._changes(renamed, live, forward=True)
        if not changes:
            raise SliceError(
                f"the snapshot holds nothing of {selector!r}, which was left out or added later. "
                "Take a snapshot that selects it."
            )
        return changes

    def _changes(self, leaves: Parts, others: Parts, forward: bool) -> dict[Entry[Part], float]:
        """How far each of `leaves` is from `others`, if they hold any of its elements.

        `forward` says that `others` are the later ones.
        """
        weights = _by_weight(others)
        owners = {path: paths for paths in weights for path in paths}
        changes: dict[Entry[Part], float] = {}
        for paths, weight_leaves in _by_weight(leaves).items():
            # There are several if weights were tied or untied in between.
            for other in dict.fromkeys(owners[path] for path in paths if path in owners):
                for entry, change in self._compare(weight_leaves, weights[other], forward):
                    changes[entry] = max(change, changes.get(entry, 0.0))
        return changes

    def _compare(
        self, leaves: Parts, others: Parts, forward: bool
    ) -> Iterator[tuple[Entry[Part], float]]:
        """Compare some leaves of one weight with some that it had at another time."""
        shapes = _shape(leaves[0]), _shape(others[0])
        old, new = shapes if forward else shapes[::-1]
        if len(old) != len(new) or any(a > b for a, b in zip(old, new, strict=True)):
            yield from ((entry, math.inf) for entry in leaves)
        elif old == new and leaves[0].value.partition == others[0].value.partition:
            by_region = {entry.region: entry for entry in others}
            for entry in (entry for entry in leaves if entry.region in by_region):
                pair = self._values(entry), self._values(by_region[entry.region])
                yield entry, _largest_change(*pair, _uncovered(entry))
        else:
            whole, known = self._assembled(others, new)
            for entry in leaves:
                shared = known[_key(entry)] & _uncovered(entry)
                if shared.any():
                    yield entry, _largest_change(self._values(entry), whole[_key(entry)], shared)

    def _assembled(self, leaves: Parts, shape: Shape) -> tuple[HostArray, Mask]:
        """A weight of `shape` made from the leaves, and a mask of the elements that they hold."""
        values = [self._values(entry) for entry in leaves]
        whole = np.zeros(shape, np.result_type(*{array.dtype for array in values}))
        known = np.zeros(shape, bool)
        for entry, array in zip(leaves, values, strict=True):  # an overlay's `rest` comes first
            whole[_key(entry)], known[_key(entry)] = array, _uncovered(entry)
        return whole, known

    def _values(self, entry: Entry[Part]) -> HostArray:
        with about(entry.address):
            return type(self._reader).to_numpy(_floats(entry))


@builds("snapshot")
def _unpickled(
    reader: LeafReader,
    saved: Sequence[tuple[tuple[str, ...], str | None, Partition | None, Values]],
) -> Snapshot:
    entries = [Entry(paths, region, Part(split, array)) for paths, region, split, array in saved]
    return Snapshot(reader, entries)


def _floats(entry: Entry[Part]) -> Values:
    array = entry.value.array
    return array.unpack()[: array.shape[0]] if isinstance(array, Packed) else array


def _by_weight(leaves: Parts) -> dict[tuple[str, ...], list[Entry[Part]]]:
    weights: dict[tuple[str, ...], list[Entry[Part]]] = {}
    for entry in leaves:
        weights.setdefault(entry.paths, []).append(entry)
    return weights


def _shape(entry: Entry[Part]) -> Shape:
    """The shape of the leaf's whole weight."""
    partition, array = entry.value
    return tuple(array.shape) if partition is None else partition.shape


def _key(entry: Entry[Part]) -> ArrayKey:
    """Where the leaf lies in its weight, even if that has grown since."""
    partition = entry.value.partition
    if partition is None or entry.region is None:
        return Block.whole(_shape(entry)).key()
    return partition.elements[entry.region].key()


def _uncovered(entry: Entry[Part]) -> Mask | bool:
    """A mask of the leaf's elements that the model uses: for `rest`, those no region covers."""
    partition = entry.value.partition
    if partition is None or entry.region != REST or not partition.covering:
        return True
    mask = np.ones(partition.base, bool)
    for name in partition.covering:
        mask[partition.elements[name].key()] = False
    return mask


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
