"""`snapshot`: did the right weights move?"""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.reports.snapshot import Part, Snapshot
from slicenn._core.selector import Entry
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._module.weights import ModelIndex

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def snapshot(model: nn.Module, *selectors: str) -> Snapshot:
    """Copy the selected leaves' values, to learn later which have changed. The default is all.

    Examples:
        >>> from slicenn import SlicedTensor, at, leaf, snapshot
        >>> vector = SlicedTensor(torch.zeros(4), {"last": at[-1]})
        >>> before = snapshot(vector)
        >>> _ = nn.init.constant_(leaf(vector, "last"), 0.5)
        >>> before.moved()
        {'weight:last': 0.5}
        >>> before.assert_unchanged("rest")

    The copies are kept on the CPU. Buffers are not included. On a sharded model, every rank must
    make the same calls.

    Raises:
        SliceError: If a selector matches nothing, or a leaf has no values yet.
    """

    def read() -> list[Entry[Part]]:
        leaves = ModelIndex(model).leaves()
        return [Entry(x.paths, x.region, Part(x.weight.split, x.array)) for x in leaves]

    return Snapshot(read, selectors, lambda leaf: _values(leaf).to("cpu", copy=True), _to_numpy)


def _values(leaf: Tensor) -> Tensor:
    if nn.parameter.is_lazy(leaf) or leaf.is_meta:
        raise SliceError("it has no values yet. Load or run the model first.")
    return gathered(leaf.detach())


def _to_numpy(leaf: Tensor) -> NDArray[Any]:
    values = _values(leaf).cpu().to_dense()
    if values.is_floating_point() and values.dtype not in _IN_NUMPY:
        values = values.float()  # which holds bfloat16 and the 8-bit formats exactly
    return values.numpy(force=True)
