"""torchao's `quantize_` on a split layer: `rest` is packed, and the regions stay floats."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from slicenn._core.cells import Block
from slicenn._core.errors import SliceError
from slicenn._core.partition import REST
from slicenn.torch._compat.quantized import Torchao
from slicenn.torch._storage.assemble import dense
from slicenn.torch._storage.checksums import CHANGED
from slicenn.torch._storage.layout import Layout, Leaves


def over_packed(layout: Layout, leaves: Leaves, packed: Any) -> tuple[Layout, Leaves] | None:
    """The weight with `packed`, which was made from all of it, as its `rest`.

    None, with a warning, if it has to stay as it is. An error would leave a model half packed.
    """
    format, partition = Torchao(), layout.partition
    obstacle = _obstacle(layout, packed, format)
    if obstacle is not None:
        warnings.warn(
            f"{layout.path}: it was left as it is, and not quantized, since {obstacle} Quantize "
            "the model first, or merge() it.",
            stacklevel=2,
        )
        return None
    named = dict(zip(layout.names, leaves, strict=True))
    base = Block.whole(partition.base)
    first = {name: values for name, values in layout.first.items() if not values.is_meta}
    with torch.no_grad():
        trained = any(
            name not in first or not torch.equal(first[name].to(named[name]), named[name])
            for name in partition.carved_names
        )
        changed = layout.rest_changed(leaves[0])
        if format.can_pack(packed) and (trained or partition.growth):  # as the base alone would be
            parts: list[Tensor | None] = [first.get(name, leaf) for name, leaf in named.items()]
            packed = format.pack(dense(partition, parts, packed.dtype)[base.key()], packed)
        else:
            changed |= trained
        rest, whole = nn.Parameter(packed, requires_grad=False), format.unpack(packed)
        first |= {n: whole[partition.cells[n].key()].clone() for n in partition.carved_names}
    cells = {**partition.cells, REST: base}
    after = replace(partition, cells=cells, holed=True, overlay=True, taken=0)
    made = Layout(layout.path, after, packed.dtype, layout.stored, CHANGED, first, format)
    if not changed:
        made.origin = made.rest.checksum(rest)
    return made, [rest, *leaves[1:]]


def _obstacle(layout: Layout, packed: Any, format: Torchao) -> str | None:
    layout.check_enabled()
    try:
        format.check(packed)
    except SliceError:
        return f"regions cannot lie over this {type(packed).__name__}."
    if len(layout.owners) > 1:
        return "another layer shares its regions."
    if REST not in layout.names or layout.format is not None:
        return "it has no 'rest' of floats."
    if tuple(packed.shape) != layout.shape or (
        layout.base != layout.shape and not format.can_pack(packed)
    ):
        return "it has grown."
    return None
