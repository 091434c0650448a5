"""The ways to store `rest`. A new one is a subclass here, and a line in `storage_for`."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slicenn._core.partition import REST, Partition
from slicenn.torch._compat.distributed import gathered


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

    def checksum(self, leaf: Tensor) -> int | None:
        """A checksum of the leaf's bits, or None if it has no values. Every rank must call it."""
        if leaf.is_meta:
            return None
        bits = gathered(leaf.detach()).cpu().contiguous().view(-1).view(torch.uint8)
        return zlib.crc32(np.from_dlpack(bits).data)  # `.numpy()` would pin the storage's size


class BlockRest(Rest):
    """The remainder is a block, and its leaf holds just that. So it is when nothing remains."""

    def share(self, whole: Tensor) -> Tensor:
        return whole[self.partition.cells[REST].key()]

    def cut(self, before: Partition, old: Tensor) -> Tensor:
        return old[before.within_rest(self.partition.cells[REST]).key()]

    def ground(self, parts: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        return parts[0].new_zeros(self.shape), parts


class HoledRest(Rest):
    """The leaf keeps the base shape, with zeros under the regions.

    Products subtract whatever those entries hold, in case a loop over all parameters fills them.
    """

    def share(self, whole: Tensor) -> Tensor:
        return self._emptied(whole[self.partition.cells[REST].key()].clone())

    def cut(self, before: Partition, old: Tensor) -> Tensor:
        base = old.new_zeros(self.base)
        base[before.cells[REST].key()] = old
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
        for hole in self.partition.holes:
            base[self.partition.cells[hole].key()] = 0
        return base


def storage_for(partition: Partition) -> Rest:
    return (HoledRest if partition.holed else BlockRest)(partition)
