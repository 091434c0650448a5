"""The two ways to store a split weight: cut into blocks, or as an overlay."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from slicenn._core.partition import REST, Partition
from slicenn.torch._compat.quantized import Quantization

# A covered value this many times larger than its region's largest counts as uninitialized memory.
_PLAUSIBLE = 256


class Storage:
    """How the leaf `rest` of one weight relates to its regions. It holds no values itself.

    By default the weight is cut into blocks, and `rest` is the block that the regions leave.
    """

    def __init__(self, partition: Partition) -> None:
        self.partition = partition

    def floats(self, rest: Tensor) -> Tensor:
        """The values of the leaf `rest`, dequantized if need be."""
        return rest

    def start_assembly(self, leaves: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return a full-size tensor, and the leaves that must still be copied into it."""
        return leaves[0].new_zeros(self.partition.shape), leaves

    def keep_covered(self, new: Tensor, old: Tensor) -> Tensor:
        """New values for `rest`, with the old ones kept wherever a region covers it."""
        return new

    def zero_covered(self, values: Tensor) -> Tensor:
        """A gradient or optimizer state for `rest`, with zeros wherever a region covers it."""
        return values

    def from_earlier_rest(self, earlier: Partition, values: Tensor) -> Tensor:
        """Convert a tensor that is shaped like the `rest` of `earlier` to this `rest`'s shape."""
        return values[earlier.within_rest(self.partition.elements[REST]).key()]


class Overlay(Storage):
    """`rest` is the base weight, floats or quantized, and the regions take precedence over it.

    The elements under a region are that region's initial values, and slicenn never changes them.
    So other models and threads may share the memory of `rest`.
    """

    def __init__(self, partition: Partition, quantization: Quantization | None) -> None:
        super().__init__(partition)
        self.quantization = quantization

    def floats(self, rest: Tensor) -> Tensor:
        if self.quantization is None:
            return rest
        # Packed values cannot be cut, so they keep any last rows that a grown region took over.
        return self.quantization.unpack(rest)[: self.partition.base[0]]

    def start_assembly(self, leaves: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        base, shape = self.partition.base, self.partition.shape
        if base == shape:
            return leaves[0], leaves[1:]
        sizes = zip(shape[::-1], base[::-1], strict=True)
        padding = [amount for new, old in sizes for amount in (0, new - old)]
        return F.pad(leaves[0], padding), leaves[1:]

    def keep_covered(self, new: Tensor, old: Tensor) -> Tensor:
        # What uninitialised memory may hold is not kept. The products multiply covered elements by
        # zero or subtract them, so a NaN or a huge value there would spoil every output.
        kept = new.clone()
        for name in self.partition.covering:
            key = self.partition.elements[name].key()
            under, over = old[key].to(kept), new[key]
            limit = _PLAUSIBLE * _magnitudes(over).max().clamp(min=1)
            kept[key] = under.where(_magnitudes(under) <= limit, over)
        return kept

    def zero_covered(self, values: Tensor) -> Tensor:
        zeroed = values.clone()
        for name in self.partition.covering:
            zeroed[self.partition.elements[name].key()] = 0
        return zeroed

    def from_earlier_rest(self, earlier: Partition, values: Tensor) -> Tensor:
        if earlier.is_overlay or not earlier.carved_names:
            return values
        base = values.new_zeros(self.partition.base)
        base[earlier.elements[REST].key()] = values
        return base


def _magnitudes(values: Tensor) -> Tensor:
    return (values if values.is_complex() else values.float()).abs()


def storage_for(partition: Partition, quantization: Quantization | None = None) -> Storage:
    return Overlay(partition, quantization) if partition.is_overlay else Storage(partition)
