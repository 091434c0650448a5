"""The ways to store `rest`. A new one is a subclass here, and a line in `storage_for`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn._core.partition import REST, Partition
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.quantized import Quantization
from slicenn.torch._storage import checksums


class Rest(ABC):
    """How the leaf of `rest` holds what a partition's regions leave. It has no values itself."""

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.base, self.shape = partition.base, partition.shape

    @abstractmethod
    def share(self, whole: Tensor) -> Tensor:
        """The leaf's share of a tensor of the weight's shape. It may be a view."""

    @abstractmethod
    def cut(self, before: Partition, old: Tensor) -> Tensor:
        """The leaf's share of a tensor that is laid out as the `rest` of `before`."""

    @abstractmethod
    def ground(self, parts: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """A tensor of the weight's shape, and the leaves that are yet to be written over it."""

    def has_own_product(self, leaf: Tensor) -> bool:
        """Whether a product with the leaf as it lies gives it the right gradient."""
        return True

    def floats(self, leaf: Tensor) -> Tensor:
        """The values that the leaf stands for."""
        return leaf

    def own_share(self, whole: Tensor) -> Tensor:
        """As `share`, with zeros in any holes, as a gradient and optimizer state need."""
        return self.share(whole)

    def checksum(self, leaf: Tensor) -> int | None:
        """A checksum of the leaf's bits, or None if it has no values. Every rank must call it."""
        return None if leaf.is_meta else checksums.crc(gathered(leaf.detach()))

    def matches(self, leaf: Tensor, origin: int) -> bool:
        """Whether the leaf has that checksum, or had it before someone widened its `.data`."""
        if leaf.is_meta:
            return False
        values = gathered(leaf.detach())
        earlier = map(checksums.crc, checksums.narrower(values))
        return checksums.crc(values) == origin or origin in earlier


class BlockRest(Rest):
    """The remainder is a block, and its leaf holds just that. So it is when nothing remains."""

    def share(self, whole: Tensor) -> Tensor:
        return whole[self.partition.elements[REST].key()]

    def cut(self, before: Partition, old: Tensor) -> Tensor:
        return old[before.within_rest(self.partition.elements[REST]).key()]

    def ground(self, parts: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        return parts[0].new_zeros(self.shape), parts


class HoledRest(Rest):
    """The leaf keeps the base shape, with zeros under the regions.

    Products subtract whatever those entries hold, in case a loop over all parameters fills them.
    """

    def share(self, whole: Tensor) -> Tensor:
        return self._emptied(whole[self.partition.elements[REST].key()].clone())

    def cut(self, before: Partition, old: Tensor) -> Tensor:
        base = old.new_zeros(self.base)
        base[before.elements[REST].key()] = old
        return self._emptied(base)

    def ground(self, parts: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        if self.base == self.shape:
            return parts[0], parts[1:]
        sizes = zip(self.shape[::-1], self.base[::-1], strict=True)
        return F.pad(parts[0], [pad for new, old in sizes for pad in (0, new - old)]), parts[1:]

    def has_own_product(self, leaf: Tensor) -> bool:
        """Its gradient must have exact zeros in the holes."""
        return not (leaf.requires_grad and torch.is_grad_enabled())

    def _emptied(self, base: Tensor) -> Tensor:
        for hole in self.partition.covering:
            base[self.partition.elements[hole].key()] = 0
        return base


class OverlayRest(HoledRest):
    """The leaf is the weight's own memory. Its holes hold the regions' values of some time.

    `overlay.py` brings them up to date for a product. Nothing else may depend on them.
    """

    def share(self, whole: Tensor) -> Tensor:
        return whole[self.partition.elements[REST].key()]

    def own_share(self, whole: Tensor) -> Tensor:
        return super().share(whole)

    def checksum(self, leaf: Tensor) -> int | None:
        with self._without_holes(leaf) as values:
            return super().checksum(values)

    def matches(self, leaf: Tensor, origin: int) -> bool:
        with self._without_holes(leaf) as values:
            return super().matches(values, origin)

    @contextmanager
    def _without_holes(self, leaf: Tensor) -> Iterator[Tensor]:
        """The leaf with zeros in its holes for a while, which spares a copy of it."""
        keys = [self.partition.elements[hole].key() for hole in self.partition.covering]
        with torch.inference_mode(leaf.is_inference()), torch.no_grad():
            values = gathered(leaf.data)
            kept = [values[key].clone() for key in keys]
            try:
                yield self._emptied(values)
            finally:
                for key, part in zip(keys, kept, strict=True):
                    values[key] = part


class PackedRest(HoledRest):
    """The leaf is a quantized weight, which is never written to. The regions take precedence.

    It is longer than the base if a grown region has taken over its last rows.
    """

    def __init__(self, partition: Partition, quantization: Quantization) -> None:
        super().__init__(partition)
        self.quantization = quantization

    def floats(self, leaf: Tensor) -> Tensor:
        return self.quantization.unpack(leaf)[: self.base[0]]

    def times(self, x: Tensor, leaf: Tensor, bias: Tensor | None) -> Tensor:
        """The stock layer's product, for the outputs of the base."""
        y = self.quantization.times(x, leaf, bias)
        return y if y.shape[-1] == self.base[0] else y[..., : self.base[0]].contiguous()

    def checksum(self, leaf: Tensor) -> int | None:
        return super().checksum(self.quantization.bits(leaf))

    def matches(self, leaf: Tensor, origin: int) -> bool:
        return self.checksum(leaf) == origin


def storage_for(partition: Partition, quantization: Quantization | None = None) -> Rest:
    if quantization is not None:
        return PackedRest(partition, quantization)
    if not partition.is_overlay:
        return BlockRest(partition)
    return (OverlayRest if partition.stays_overlay else HoledRest)(partition)
