"""The two ways to store a split weight: cut into blocks, or overlaid.

Cut into blocks, `rest` holds only the elements that no region has. Overlaid, `rest` is the weight
as it was, and the regions take precedence over the elements that they cover. Nothing writes to
covered elements, so they are the regions' initial values. A quantized weight is always overlaid.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.elements import Elements, Shape
from slicenn._core.partition import REST, Partition
from slicenn.mlx._storage.arrays import Arrays, Span, index, refine


class Divided(NamedTuple):
    """A stock layer's arrays for one weight, as a split layer holds them."""

    leaves: Arrays  # by region name
    companions: Arrays  # a packed matrix's scales and biases, by the module's keys
    dtype: mx.Dtype  # what the layer computes in


class Rest(ABC):
    """The leaf of `rest` at one moment, with what is needed to read it as part of the weight."""

    can_train = True

    def __init__(self, partition: Partition, module: nn.Module, leaf: mx.array) -> None:
        self.partition, self.leaf = partition, leaf

    @staticmethod
    @abstractmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        """Lay out per-element data of `rest`, such as optimizer state, for a new partition.

        `old` has the shape of the `rest` of `before`. Elements that regions cover get zeros.
        """

    @staticmethod
    def covered_regions(partition: Partition) -> tuple[str, ...]:
        """The regions whose initial values the leaf holds."""
        return partition.covering

    @abstractmethod
    def read(self, elements: Elements) -> mx.array:
        """The floats that the leaf holds for these elements of the weight."""

    @abstractmethod
    def holds(self, after: Partition) -> bool:
        """Whether the leaf has all the base's values that the `rest` of `after` needs."""

    def with_values(self, values: mx.array) -> mx.array:
        """The leaf after it is assigned `values`, which have its shape."""
        return values

    def take_rows(self, count: int) -> tuple[mx.array, Arrays, Arrays]:
        """Keep the first `count` rows of the base, because a grown region takes the others.

        Returns the leaf, its companion arrays, and whatever `put_rows` needs to undo this.
        """
        return self.leaf, {}, {}

    def rearranged(self, after: Partition, base: Callable[[], mx.array]) -> mx.array:
        """The leaf for another partition. `base` assembles the weight with initial values."""
        wanted = after.elements[REST]
        if not self.holds(after):
            return base()[index(wanted)]
        return self.leaf if wanted == self.partition.elements[REST] else self.read(wanted)

    def put_rows(self, rows: Arrays) -> tuple[mx.array, Arrays]:
        """The leaf and its companion arrays with the rows that `take_rows` set aside."""
        return self.leaf, {}

    @property
    def dtype(self) -> mx.Dtype | None:
        """What the layer computes in, if the dtypes of its leaves do not tell."""
        return None

    def floats(self) -> mx.array:
        """The whole leaf as floats."""
        return self.leaf

    def times(self, x: mx.array) -> mx.array:
        """`x @ leaf.T`."""
        return x @ self.leaf.T

    def rows(self, ids: Span) -> mx.array:
        """`leaf[ids]`, as floats."""
        return self.leaf[ids]

    def stock_shapes(self, name: str) -> dict[str, Shape]:
        """The shapes of the stock layer's arrays for the weight `name`, by their keys."""
        return {name: self.partition.shape}

    def to_stock(self, name: str, regions: Arrays, whole: Callable[[], mx.array]) -> Arrays:
        """The stock layer's arrays for the weight `name`. `whole` assembles the weight."""
        return {name: whole()}

    def from_stock(self, stock: Arrays, exact: Arrays) -> Divided:
        """Divide the stock layer's arrays among the leaves.

        `exact` has regions in a wider dtype. Each is used only where it rounds to the stock value.
        """
        (whole,) = stock.values()
        leaves = {name: whole[index(part)] for name, part in self.partition.elements.items()}
        for name, leaf in leaves.items():
            if name == REST:
                leaves[name] = self.with_values(leaf)
            elif name in exact:
                leaves[name] = refine(leaf, exact[name])
        return Divided(leaves, {}, whole.dtype)


class BlockRest(Rest):
    """The `rest` of a weight that is cut into blocks, or whose regions leave nothing."""

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        return old[index(before.within_rest(after.elements[REST]))]

    def read(self, elements: Elements) -> mx.array:
        return self.leaf[index(self.partition.within_rest(elements))]

    def holds(self, after: Partition) -> bool:
        before = self.partition
        if REST not in before.elements or after.base != before.base:
            return False
        still_cut_out = set(after.carved_names).difference(after.covering)
        return still_cut_out.issuperset(before.carved_names)


class OverlayRest(Rest):
    """The `rest` of an overlaid weight of floats: the whole base, covered elements included."""

    @staticmethod
    def cut(before: Partition, after: Partition, old: mx.array) -> mx.array:
        base = mx.zeros(after.base, old.dtype)
        base[index(before.elements[REST])] = old
        for name in after.covering:
            base[index(after.elements[name])] = 0
        return base

    def read(self, elements: Elements) -> mx.array:
        return self.leaf[index(elements)]

    def holds(self, after: Partition) -> bool:
        return after.base == self.partition.base

    def with_values(self, values: mx.array) -> mx.array:
        values = mx.array(values)  # a new object, so that the caller's is not written to
        for name in self.partition.covering:
            covered = index(self.partition.elements[name])
            values[covered] = self.leaf[covered]
        return values

    def take_rows(self, count: int) -> tuple[mx.array, Arrays, Arrays]:
        return self.leaf[:count], {}, {}  # the grown region's initial values have the others


def storage_for(partition: Partition) -> type[Rest]:
    """How a weight of floats with this partition is stored."""
    return OverlayRest if partition.is_overlay else BlockRest
