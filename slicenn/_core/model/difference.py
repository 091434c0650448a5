"""What a model has that its base, freshly loaded, lacks. A file must hold that.

The base is the model's checkpoint where that can be read, and else the record of `base.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from slicenn._core.elements import Shape
from slicenn._core.model import base
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import Leaf, W, dtype_name, leaves_of
from slicenn._core.partition import REST


class StockTensor(NamedTuple):
    """A parameter or buffer as it is right after the checkpoint has been loaded."""

    shape: Shape
    is_loaded: bool  # false if the checkpoint lacks it, so that it is random
    measured: Shape = ()  # the part that `checksums` cover, which ends where the live tensor does
    checksums: Mapping[str, int] = {}  # as in a `BaseRecord`


Stock = Mapping[str, StockTensor]  # by path


@dataclass(frozen=True)
class Difference(Generic[W]):
    """The tensors that differ from the base outside their regions."""

    index: ModelIndex[W]
    tensors: Collection[W]
    drawn: Collection[W] = ()  # those of `tensors` that are random in every fresh base
    base_shapes: Mapping[W, Shape] = field(default_factory=dict)  # where a checkpoint told them
    mismatched: Collection[W] = ()  # those that a checkpoint has other values for

    @property
    def leaves(self) -> list[Leaf[W]]:
        """Every region, and the `rest` of each of `tensors`. A buffer is an unsplit leaf."""
        leaves = (leaf for tensor in self.index.tensors for leaf in leaves_of(tensor))
        return [leaf for leaf in leaves if leaf.name != REST or leaf.weight in self.tensors]

    def base_shape(self, tensor: W) -> Shape:
        """The shape that a fresh base has for the tensor."""
        return self.base_shapes.get(tensor) or base.shape_of(tensor)


def from_record(index: ModelIndex[W]) -> Difference[W]:
    """The difference from what the first verb found. If sharded, every rank must call this."""
    drawn = index.drawn_at_random()
    return Difference(index, {*base.tensors_to_save(index, index.tensors), *drawn}, drawn)


def from_checkpoint(
    index: ModelIndex[W], stock: Mapping[W, StockTensor | None], resized: Mapping[W, bool]
) -> Difference[W]:
    """The difference from a checkpoint. If the model is sharded, every rank must call this.

    Args:
        index: The model's.
        stock: What the checkpoint gives for each tensor that it is to supply, or None for nothing.
            The model's other tensors are compared with the record.
        resized: The tables that loading resizes, each with whether regions hold its added rows.
    """
    missing = {tensor for tensor, given in stock.items() if given is None or not given.is_loaded}
    loaded = {t: given for t, given in stock.items() if given is not None and t not in missing}
    comparable = {t: given for t, given in loaded.items() if base.can_compare(t, given.checksums)}
    followers = [tensor for tensor in comparable if (r := base.record_of(tensor)) and r.resized]
    refilled = set(followers).difference(base.changed(index, followers))
    refilled |= {t for t, held in resized.items() if held and not base.was_resized(t)}
    records = {
        tensor: base.BaseRecord(given.measured, given.checksums)
        for tensor, given in comparable.items()
        if given.shape == tensor.base_shape or tensor in refilled
        if given.measured == tuple(map(min, given.shape, tensor.base_shape))
        if tensor.packed or dtype_name(tensor.dtype) in given.checksums  # else it was widened
    }
    drawn = {tensor for tensor in missing if tensor.has_rest and not tensor.packed}
    same = base.matching(index, records)
    others = [t for t in index.tensors if t not in drawn and t not in comparable]
    shapes = {t: given.shape for t, given in stock.items() if given and t not in resized}
    differing = {*drawn, *(comparable.keys() - same), *base.tensors_to_save(index, others)}
    return Difference(index, differing, drawn, shapes, records.keys() - same)


def paired(index: ModelIndex[W], stock: Stock) -> dict[W, StockTensor | None]:
    """What the checkpoint gives each of the model's float tensors, for `from_checkpoint`."""
    pairs: dict[W, StockTensor | None] = {}
    for tensor in index.tensors:
        if not index.is_adapter(tensor) and not index.is_part_of_quantized(tensor):
            first, *tied = (stock.get(index.stock_path(path)) for path in tensor.paths)
            pairs[tensor] = first if all(other in (first, None) for other in tied) else None
    return pairs


def never_trained(difference: Difference[W]) -> list[W]:
    """The weights that had other values than the checkpoint's before slicenn met the model."""
    mismatched = (w for w in difference.index.weights if w in difference.mismatched)
    weights = [weight for weight in mismatched if not base.is_pending(weight)]
    trained = set(base.changed(difference.index, weights))
    return [weight for weight in weights if weight not in trained]
