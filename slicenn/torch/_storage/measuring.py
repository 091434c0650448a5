"""Checksums and fingerprints of tensors, computed on the device where each lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from slicenn._core.elements import ArrayKey, Indices, Shape
from slicenn._core.model.measurer import KEYS, ROW, SAMPLE_LIMIT, reduce_on_host
from slicenn._core.model.weight import HostArray
from slicenn.torch._storage.assemble import to_numpy

# Elements at a time: few enough that a CPU reuses its memory, and enough to fill an accelerator.
_CPU_CHUNK, _CHUNK = 2**20, 2**22
_SERIAL = 32_000  # torch runs an operation on fewer than 32,768 elements in one thread
_LEAST_CHUNK = 4 * ROW  # whole rows of words, even if an element is one byte


class Measurer:
    """torch's side of `slicenn._core.model.measurer`.

    `sharded` says whether the model is. `largest` is the size of its largest weight, if that is
    known: a checksum then needs no temporary of more than a sixteenth of it.
    """

    def __init__(self, sharded: bool = False, largest: int = 16 * _CHUNK) -> None:
        self._sharded = sharded
        self._most = max(1, largest // 16 // _LEAST_CHUNK) * _LEAST_CHUNK
        self._scratch = np.empty(0, np.uint8)
        self._uploads: dict[tuple[int, torch.device], tuple[NDArray[Any], Tensor]] = {}

    def checksum(self, values: Tensor, dtype: str | None = None, exact: bool = False) -> Tensor:
        words = []
        size = min(self._most, _CPU_CHUNK if values.is_cpu else _CHUNK)
        for chunk in _flat(values).split(size):
            cast = chunk if dtype is None else self._cast(chunk, getattr(torch, dtype))
            words.append(self._reduce(cast))
            if exact:
                words[-1] += (cast.to(chunk.dtype) != chunk).any()
        total = words[0] if len(words) == 1 else torch.cat(words)
        while total.numel() > 1:
            total = self._reduce(total)
        return total[0]

    def _cast(self, flat: Tensor, dtype: torch.dtype) -> Tensor:
        """`flat.to(dtype)`, valid until the next call. On a CPU it takes one thread.

        See `reduce_on_host` for that. With new memory each time, the heap would grow by a chunk
        for each weight, since small objects come to lie between the freed blocks.
        """
        if not flat.is_cpu or flat.dtype == dtype or flat.numel() <= _SERIAL:
            return flat.to(dtype)
        if len(self._scratch) < (size := flat.numel() * dtype.itemsize):
            self._scratch = np.empty(size, np.uint8)
        cast = torch.from_numpy(self._scratch[:size]).view(dtype)
        for target, source in zip(cast.split(_SERIAL), flat.split(_SERIAL), strict=True):
            target.copy_(source)
        return cast

    def _reduce(self, flat: Tensor) -> Tensor:
        """One word for each row of `ROW` words in the tensor's bytes."""
        data = flat.view(torch.uint8)
        if not data.is_cpu:
            return self._reduce_on_device(data)
        shared = np.from_dlpack(data)  # `.numpy()` would stop FSDP from freeing the memory
        return torch.from_numpy(reduce_on_host(shared.view(np.uint8)))

    def _reduce_on_device(self, data: Tensor) -> Tensor:
        if data.numel() % (4 * ROW) or not data.numel():
            data = F.pad(data, (0, 4 * ROW - data.numel() % (4 * ROW)))
        elif data.storage_offset() % 4:
            data = data.clone()
        words = data.view(torch.int32).view(-1, ROW)
        mixed = (words >> 16).bitwise_xor_(words).mul_(self._uploaded(KEYS, data.device))
        return mixed.sum(1, dtype=torch.int32)

    def signed_sums(
        self, values: Tensor, positions: tuple[Indices, ...], signs: NDArray[np.float32]
    ) -> Tensor:
        picked = values[tuple(self._uploaded(axis, values.device) for axis in positions)]
        picked = picked.real + picked.imag if picked.is_complex() else picked
        picked = picked.float().nan_to_num().clamp_(-SAMPLE_LIMIT, SAMPLE_LIMIT)
        terms = picked * self._uploaded(signs, values.device)
        return torch.cat([terms.sum(1), terms.square().sum()[None]])

    def fetch(self, results: Sequence[Tensor]) -> list[HostArray]:
        fetched = {
            device: iter(torch.stack([r for r in results if r.device == device]).cpu().numpy())
            for device in {result.device for result in results}
        }
        return [next(fetched[result.device]) for result in results]

    def to_numpy(self, values: Tensor) -> HostArray:
        return to_numpy(torch.as_tensor(values))

    def assemble(self, shape: Shape, pieces: Sequence[tuple[ArrayKey, Tensor]]) -> Tensor:
        whole = pieces[0][1].new_zeros(shape)
        for key, piece in pieces:
            whole[key] = piece.to(whole)
        return whole

    def copy(self, values: Tensor, to_host: bool) -> Tensor:
        with torch.inference_mode(False):
            return values.to("cpu" if to_host else values.device, copy=True)

    def agree(self, verdicts: list[bool]) -> list[bool]:
        """Ranks may have different records, as when only rank 0 read the checkpoint."""
        shared = [verdicts]
        if self._sharded:
            dist.broadcast_object_list(shared, src=0)
        return shared[0]

    def _uploaded(self, array: NDArray[Any], device: torch.device) -> Tensor:
        """A constant array on the device, cached so that it is sent only once."""
        if (id(array), device) not in self._uploads:
            self._uploads[id(array), device] = array, torch.tensor(array, device=device)
        return self._uploads[id(array), device][1]


def _flat(values: Tensor) -> Tensor:
    """The elements in row-major order, in contiguous memory."""
    flat = values.resolve_conj().reshape(-1)
    return flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
