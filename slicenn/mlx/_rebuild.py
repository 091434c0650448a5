"""Replacing one weight's leaves. Every check has passed by the time anything here runs."""

from __future__ import annotations

import dataclasses

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.partition import REST, Partition
from slicenn.mlx import _assemble
from slicenn.mlx._assemble import emptied, index, owned
from slicenn.mlx._flags import set_flags
from slicenn.mlx._layout import Parts, checksum, dtype_name
from slicenn.mlx._optimizers import Holders
from slicenn.mlx._owner import install, install_plain, release
from slicenn.mlx._packed import COMPANIONS
from slicenn.mlx._weights import Weight


def carve(weight: Weight, after: Partition, dtype: mx.Dtype | None, holders: Holders) -> None:
    """Cut the regions that are new in `after` out of `rest`."""
    parts, old = weight.parts, weight.leaves[0]
    before, source = parts.layout.partition, parts.leaves[0]
    fresh = [name for name in after.names if name not in before.cells]
    changed = weight.layout is not None and parts.rest_changed()

    def cut(array: mx.array, name: str) -> mx.array:
        """A leaf's share of an array that is laid out as the old `rest`."""
        if name != REST or not after.holed:
            return array[index(before.within_rest(after.cells[name]))]
        base = mx.zeros(after.base, array.dtype)
        base[index(before.cells[REST])] = array
        return emptied(after, base)

    made = {}
    for name in fresh:
        packed = parts.packed
        part = cut(source, name) if packed is None else packed.rows(index(after.cells[name])[0])
        made[name] = owned(part if dtype is None else part.astype(dtype))
    if REST in after.names and parts.packed is None:
        made[REST] = owned(cut(source, REST))
    origin = None if changed or REST not in after.names else checksum(made.get(REST, source))
    # Packed rows are frozen because they cannot train. Floats cut from them can.
    frozen = set() if parts.trainable[0] or parts.packed is not None else set(fresh)
    _replace(weight, parts, after, made, frozen, dtype, origin)
    new = [leaf for leaf in weight.leaves if leaf.region == REST or leaf.region in fresh]
    holders.divide(old, source, new, cut)


def append(
    weight: Weight, after: Partition, values: mx.array, dtype: mx.Dtype | None, holders: Holders
) -> None:
    """Add `values` as the region that `after` has grown by."""
    parts, old, was_split = weight.parts, weight.leaves, weight.layout is not None
    origin = parts.layout.origin if was_split else checksum(parts.leaves[0])
    source, made = holders.source_for_growth(old), {after.names[-1]: owned(values)}
    if parts.packed is not None and parts.packed.shape[0] > after.base[0]:
        # The region has taken over the last rows, as tokens do the spare ones of a vocabulary.
        kept = {key: array[: after.base[0]] for key, array in parts.packed.arrays.items()}
        made[REST] = owned(kept.pop("weight"))
        origin = None if parts.rest_changed() else checksum(made[REST])
        weight.module.update(kept)
    _replace(weight, parts, after, made, set(), dtype, origin)
    if not was_split:
        holders.divide(old[0], parts.leaves[0], weight.leaves[:1], lambda state, _: state)
    holders.add(weight.leaves[source], weight.leaves[-1])
    if isinstance(weight.module, nn.QuantizedEmbedding) and weight.quantized:
        weight.module.num_embeddings = after.shape[0]


def join(weight: Weight, requantize: bool | None, holders: Holders) -> None:
    """Replace the leaves by one ordinary parameter."""
    module, parts, old = weight.module, weight.parts, weight.leaves
    if parts.packed is not None and requantize:
        arrays = _assemble.repack(parts)
        mx.eval(arrays)
        install_plain(module, weight.route, arrays.pop("weight"), frozen=True)
        module.update(arrays)
    else:
        whole = owned(_assemble.assemble(parts))
        install_plain(module, weight.route, whole, frozen=not any(parts.trainable))
    holders.join(old, parts, weight.leaves[0])


def dequantized(module: nn.Module) -> None:
    """Make a quantized layer, whose weight is floats by now, the stock layer of floats."""
    set_flags(module, COMPANIONS)
    release(module)
    for key in COMPANIONS:
        module.pop(key, None)
    for attribute in ("group_size", "bits", "mode", "num_embeddings", "dims", "biases"):
        vars(module).pop(attribute, None)
    module.__class__ = nn.Linear if isinstance(module, nn.QuantizedLinear) else nn.Embedding


def _replace(
    weight: Weight,
    parts: Parts,
    after: Partition,
    made: dict[str, mx.array],
    frozen: set[str],
    dtype: mx.Dtype | None,
    origin: int | None,
) -> None:
    old, leaves = parts.layout, parts.named()
    frozen = frozen | {name for name, on in zip(leaves, parts.trainable, strict=True) if not on}
    if parts.packed is not None:
        leaves[REST] = parts.packed.arrays["weight"]
    wide = {} if dtype is None else {name: dtype_name(dtype) for name in made if name != REST}
    layout = dataclasses.replace(
        old,
        path=weight.path,
        partition=after,
        dtype=dtype_name(parts.dtype),
        stored={**old.stored, **wide},
        origin=origin,
    )
    install(weight.module, layout, leaves | made, frozen & set(after.names))
