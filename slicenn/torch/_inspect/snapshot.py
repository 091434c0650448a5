"""`snapshot`: did the right weights move?"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model.weight import HostArray
from slicenn._core.partition import REST
from slicenn._core.pickling import pickled_as
from slicenn._core.reports.snapshot import Packed, Part, Snapshot, take_snapshot
from slicenn._core.selector import Entry
from slicenn.torch._compat import zero
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.quantized import Quantization
from slicenn.torch._module.weights import Leaf, ModelIndex
from slicenn.torch._storage.assemble import to_numpy


def snapshot(model: nn.Module, *selectors: str) -> Snapshot:
    """Copy the selected leaves' values, to learn later which have changed. The default is all.

    Examples:
        >>> import torch
        >>> from slicenn import SlicedTensor, at, leaf, snapshot
        >>> vector = SlicedTensor(torch.zeros(4), {"last": at[-1]})
        >>> before = snapshot(vector)
        >>> _ = nn.init.constant_(leaf(vector, "last"), 0.5)
        >>> before.moved()
        {'weight:last': 0.5}
        >>> before.assert_unchanged("rest")

    The copies are kept on the CPU, and those of quantized weights stay packed. Buffers are not
    included. On a sharded model, every rank must make the same calls.

    It compares values, whatever their dtypes are then and now.

    Raises:
        SliceError: If a selector matches nothing, or a leaf has no values yet.
    """
    return take_snapshot(_LeafReader(model), selectors)


@pickled_as("torch.snapshot_reader")
@dataclass(frozen=True)
class _LeafReader:
    model: nn.Module

    def read(self) -> list[Entry[Part]]:
        leaves = ModelIndex(self.model).leaves()
        return [Entry(x.paths, x.region, Part(x.weight.split_partition, _array(x))) for x in leaves]

    def copy(self, array: Tensor | Packed) -> Tensor | Packed:
        if isinstance(array, Packed):
            assert isinstance(array.unpack, _Unpacking)
            return Packed(array.unpack.quantization.copied(array.unpack.packed), array.shape)
        if nn.parameter.is_lazy(array) or array.is_meta:
            raise SliceError("it has no values yet. Load or run the model first.")
        return gathered(array.detach()).to("cpu", copy=True)

    def to_numpy(self, array: Tensor) -> HostArray:
        return to_numpy(array)


@dataclass(frozen=True)
class _Unpacking:
    quantization: Quantization
    packed: Tensor

    def __call__(self) -> Tensor:
        return self.quantization.unpack(self.packed)


def _array(leaf: Leaf) -> Tensor | Packed:
    quantization = leaf.weight.quantization
    if quantization is None or leaf.name != REST:
        return zero.whole(leaf.array)
    return Packed(_Unpacking(quantization, leaf.array), leaf.weight.partition.base)
