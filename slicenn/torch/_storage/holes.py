"""Writing an overlay's regions into the holes of its `rest`, which is then the whole weight."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slicenn.torch._compat import internals
from slicenn.torch._compat.distributed import is_distributed
from slicenn.torch._storage.plans import Overlay, Patch


def put(target: Tensor, patches: Sequence[Patch], values: Sequence[Tensor]) -> Tensor:
    """Write each patch's values into `target`, which has the base's shape."""
    for patch, part in zip(patches, values, strict=True):
        part = part if part.dtype == target.dtype else part.to(target.dtype)
        if patch.index is None or (patch.key and isinstance(patch.key[patch.axis or 0], slice)):
            target[patch.key] = part
        elif patch.axis is not None:
            target.index_copy_(patch.axis, patch.index, part)
        elif target.is_contiguous():
            target.view(-1).index_copy_(0, patch.index, part)
        else:
            target[torch.unravel_index(patch.index, target.shape)] = part
    return target


def is_writable(rest: Tensor) -> bool:
    """Whether it is plain memory, and not a shard, a stand-in or a copy that autograd made."""
    return type(rest) is nn.Parameter


class Holes:
    """What the holes of one weight hold now.

    Fused optimizers and writes through `.data` leave a leaf's version as it is, so nothing but
    its bytes shows that it is unchanged.
    """

    def __init__(self) -> None:
        self.stamp: object = None  # stands for the latest write
        self._seen: _Seen | None = None

    def write(self, rest: Tensor, plan: Overlay, values: Sequence[Tensor]) -> Tensor:
        """`rest` with these values in its holes. Autograd sees no write, and must be off."""
        self.stamp, self._seen = object(), None
        if rest.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return put(rest.data, plan.patches, values)
        return put(rest.data, plan.patches, values)

    def is_current(self, stamp: object) -> bool:
        """Whether that write still stands. Sharding may have gathered `rest` anew since."""
        return stamp is self.stamp and not is_distributed()

    def hold(self, leaves: Sequence[Tensor]) -> bool:
        """Whether they are known to hold these leaves, as they did when `watch` was called."""
        seen = self._seen
        return seen is not None and seen.is_true_of(leaves) and not internals.is_observed()

    def watch(self, leaves: Sequence[Tensor], plan: Overlay) -> None:
        """The leaves have just been written. On a CPU, comparing is cheaper than writing again."""
        plain = all(type(t) in (nn.Parameter, Tensor) and t.is_contiguous() for t in leaves)
        if plain and all(leaf.is_cpu for leaf in leaves) and not is_distributed():
            self._seen = _Seen(leaves, plan.probes)

    def forget(self) -> None:
        self.stamp, self._seen = None, None


class _Seen:
    """Copies of the regions' bytes, and of a few in the holes, each beside a view of the memory."""

    def __init__(self, leaves: Sequence[Tensor], probes: Sequence[int]) -> None:
        rest = leaves[0]
        self._rest, self._places = weakref.ref(rest), _places(leaves)
        spans = [(leaf.data_ptr(), leaf.nbytes) for leaf in leaves[1:]]
        spans += [(rest.data_ptr() + probe * rest.itemsize, rest.itemsize) for probe in probes]
        # They own nothing, and are read only while the leaves are where they were.
        self._views = [(ctypes.c_char * size).from_address(start) for start, size in spans]
        self._copies = list(map(bytearray, self._views))

    def is_true_of(self, leaves: Sequence[Tensor]) -> bool:
        return (
            self._rest() is leaves[0]
            and self._places == _places(leaves)
            and self._copies == self._views
        )


def _places(leaves: Sequence[Tensor]) -> tuple[object, ...]:
    rest = leaves[0]
    version = rest.is_inference() or internals.version(rest)
    return version, [(leaf.data_ptr(), leaf.nbytes) for leaf in leaves]
