"""Checksums that tell whether a tensor has changed since it was the base model's."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.quantized import Quantization

CHANGED = -1  # no checksum equals it
_HALVES = (torch.bfloat16, torch.float16)
_CHUNK, _ROW = 2**22, 2**10


def crc(values: Tensor) -> int:
    """Of the tensor's bits. Pickles hold it, so it must never change."""
    bits = values.cpu().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(np.from_dlpack(bits).data)  # `.numpy()` would pin the storage's size


def of_rest(rest: Tensor, quantization: Quantization | None) -> int | None:
    """A checksum of the leaf's bits, or None if it has no values. Every rank must call it."""
    bits = rest if quantization is None else quantization.bits(rest)
    return None if bits.is_meta else crc(gathered(bits.detach()))


def rest_matches(rest: Tensor, quantization: Quantization | None, origin: int) -> bool:
    """Whether the leaf has that checksum, or had it before someone widened its `.data`."""
    if of_rest(rest, quantization) == origin:
        return True
    if rest.is_meta or quantization is not None:
        return False
    return origin in map(crc, narrower(gathered(rest.detach())))


def narrower(values: Tensor) -> Iterator[Tensor]:
    """`values` in each half dtype that holds them exactly, as if they had only been widened."""
    for dtype in _HALVES if values.dtype == torch.float32 else ():
        parts = (values.reshape(-1)[:64], *values.reshape(-1).split(_CHUNK))
        if all(torch.equal(part.to(dtype).float(), part) for part in parts):
            yield values.to(dtype)


def digest(values: Tensor, through: torch.dtype | None = None) -> int:
    """Of the values as fp32, perhaps once cast `through` a dtype. Little leaves their device."""
    total = 0
    for chunk in values.reshape(-1).split(_CHUNK):
        chunk = torch.view_as_real(chunk).flatten() if chunk.is_complex() else chunk
        chunk = chunk if through is None else chunk.to(through)
        bits = chunk.to(torch.promote_types(chunk.dtype, torch.float32)).contiguous()
        bits, whole = bits.view(torch.int32), len(chunk) // _ROW * _ROW
        sums = bits[:whole].view(-1, _ROW).sum(1)
        total = zlib.crc32(torch.cat([sums, bits[whole:].long()]).cpu().numpy().data, total)
    return total


def digests(values: Tensor) -> tuple[int, ...]:
    """What `digest` gives for these values, now or after any cast of the model."""
    others = [dtype for dtype in (torch.float32, *_HALVES) if dtype != values.dtype]
    narrow = [dtype for dtype in others if dtype.itemsize <= values.itemsize]
    return tuple(digest(values, dtype) for dtype in (None, *narrow))
