"""MLX's `Weight` and `ModelIndex`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError
from slicenn._core.model import model_index
from slicenn._core.model import weight as core
from slicenn._core.model.weight import Owner, dtype_name
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.mlx._compat.internals import frozen_keys
from slicenn.mlx._compat.quantized import COMPANIONS, QUANTIZED, Packed
from slicenn.mlx._module.flags import set_flags
from slicenn.mlx._storage.arrays import Location, can_train, contents, dotted, flat, get_at, set_at
from slicenn.mlx._storage.measuring import Identity, Measurer
from slicenn.mlx._storage.rest import PackedRest, Rest
from slicenn.mlx._storage.state import SplitState, SplitValues, splits, update_split


@dataclass(eq=False)
class Weight(core.Weight):
    """A parameter of one module, split or not. MLX ties weights only by reusing a module."""

    module: nn.Module
    location: Location
    owners: list[Owner]

    @property
    def name(self) -> str:
        return self.owners[0].name

    @property
    def split(self) -> SplitState | None:
        return splits(self.module).get(self.owners[0].name)

    @property
    def packed(self) -> bool:
        return self.name == "weight" and isinstance(self.module, QUANTIZED)

    @property
    def values(self) -> SplitValues:
        """Its leaves at this moment. An unsplit weight is all `rest`."""
        if self.split is not None:
            return self.split.read(self.module)
        partition, array, dtype = self.partition, self._whole, dtype_name(self.dtype)
        split = SplitState(self.path, self.location, partition, self.packed, dtype)
        trains = self.name not in frozen_keys(self.module)
        rest = (PackedRest if self.packed else Rest)(partition, self.module, array)
        return SplitValues(split, [array], (trains,), rest)

    @property
    def _whole(self) -> mx.array:
        return get_at(self.module, self.location)

    @property
    def _unsplit(self) -> mx.array | Packed:
        return Packed.of(self.module, self._whole) if self.packed else self._whole

    @property
    def shape(self) -> Shape:
        return (self._unsplit if self.split is None else self.partition).shape

    @property
    def dtype(self) -> mx.Dtype:
        split = self.split
        if split is not None and not (split.region_dtypes or split.quantized):
            return self.array(split.partition.names[0]).dtype
        return (self._unsplit if split is None else self.values).dtype

    def location_of(self, name: str) -> Location:
        return self.location if self.split is None else self.split.locations[name]

    def array(self, name: str) -> mx.array:
        return get_at(self.module, self.location_of(name))

    def substitute(self, name: str, array: mx.array) -> None:
        """Put this array object in a leaf's place, with no copy or check, as `mx.grad` needs."""
        set_at(self.module, self.location_of(name), array)

    def update_split(self, **fields: Any) -> None:
        """Change fields of its `SplitState`, by replacing it: copies of the module may share it."""
        update_split(self.module, replace(self.values.split, **fields))

    def has_initial_values(self, name: str) -> bool:
        return self.split is not None and name not in self.split.without_initial_values

    def read_initial_values(self, name: str) -> mx.array:
        assert self.split is not None
        return self.split.initial_values_of(name, self.split.rest(self.module))

    def axis_order(self, owner: Owner) -> str | None:
        return next(
            (o for o, kinds in _AXIS_ORDERS.items() if isinstance(self.module, kinds)), None
        )

    def disable(self, names: frozenset[str]) -> None:
        self.values.split.disabled = names
        set_flags(self.module)

    @contextmanager
    def substituted(self, values: mx.array) -> Iterator[None]:
        original = self._whole
        try:
            self.substitute(REST, mx.array(values.astype(original.dtype)))
            yield
        finally:
            self.substitute(REST, original)

    @property
    def has_values(self) -> bool:
        try:
            mx.eval(self.first_leaf)
        except ValueError:  # it is being traced by `mx.compile`
            return False
        return True

    @property
    def first_leaf(self) -> mx.array:
        split = self.split
        locations = [self.location] if split is None else split.locations.values()
        return get_at(self.module, next(iter(locations)))

    def rest_floats(self) -> mx.array:
        if self.packed:
            return self.values.rest.floats()
        return self._with_taken_rows(self.first_leaf)

    def packed_bits(self) -> mx.array:
        return self._with_taken_rows(self.first_leaf)

    @property
    def base_shape(self) -> Shape:
        return super().base_shape if self.packed or self.split else self.rest_floats().shape

    def _with_taken_rows(self, array: mx.array) -> mx.array:
        """A quantized matrix or its scales, with the spare rows that new tokens took."""
        split = splits(self.module).get("weight")
        rows = None if split is None else split.taken_rows.get(self.name)
        return array if rows is None else mx.concatenate([array, rows])

    @property
    def bits(self) -> int:
        return self.module.bits if self.packed else 16

    def stamp(self) -> Identity:
        return Identity(self.first_leaf)

    def for_snapshot(self, name: str, copy: bool) -> mx.array | core.Packed:
        """Always new array objects: they cost nothing, and no write in place reaches them."""
        if self.packed and name == REST:
            return core.Packed(deepcopy(self.values.rest).floats, self.partition.base)
        return mx.array(self.array(name))


Leaf = core.Leaf[Weight]


def own_key(leaf: Leaf) -> str:
    """A leaf's name within its module, as `parameters()` and `freeze()` spell it."""
    return dotted(leaf.weight.location_of(leaf.name))


def flat_keys(leaf: Leaf) -> list[str]:
    """A leaf's keys in the model's flattened `parameters()`."""
    return [join(owner.module_path, own_key(leaf)) for owner in leaf.weight.owners]


class ModelIndex(model_index.ModelIndex[Weight]):
    """A model's weights. MLX keeps running statistics among them; here those are `buffers`."""

    def __init__(self, model: nn.Module) -> None:
        walked = dict(modules(model))
        tensors = _weights(walked.items())
        self._statistics = [w for w in tensors if is_statistic(w.module, w.name)]
        super().__init__(model, walked, [w for w in tensors if not is_statistic(w.module, w.name)])

    @property
    def buffers(self) -> list[Weight]:
        return self._statistics

    @cached_property
    def measurer(self) -> Measurer:
        return Measurer()

    def stock_path(self, path: str) -> str:
        """mlx-lm's LoRA and DoRA layers keep the layer that they wrap as their one child."""
        layer, _, name = path.rpartition(".")
        wrapper = layer.rpartition(".")[0]
        return join(wrapper, name) if layer and "lora_a" in self._modules.get(wrapper, ()) else path

    def is_adapter(self, weight: Weight) -> bool:
        return "lora_a" in weight.module

    def is_part_of_quantized(self, tensor: Weight) -> bool:
        return isinstance(tensor.module, QUANTIZED) and tensor.name in ("weight", *COMPANIONS)

    @cached_property
    def _training(self) -> set[str]:
        return trainable_paths(self.model)

    def trains(self, leaf: Leaf) -> bool:
        """Whether it trained at the first call. Integers never do, even if they are unfrozen."""
        return not self._training.isdisjoint(flat_keys(leaf)) and can_train(leaf.array)

    def why_no_parameter(self, path: str) -> str | None:
        if any(weight.path == path for weight in self._statistics):
            return "it is a running statistic, which never trains. Leave it out."
        return None


def modules(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths."""
    if not isinstance(model, nn.Module):
        raise SliceError(
            f"expected an mlx.nn.Module, not a {type(model).__name__}. For a bare array, use "
            "SlicedTensor; for a torch model, use slicenn.torch."
        )
    yield path, model
    for location, child in contents(model, nn.Module):
        yield from modules(child, join(path, dotted(location)))


def _weights(walked: Iterable[tuple[str, nn.Module]]) -> list[Weight]:
    """Every weight once, a module's own before its children's."""
    weights: dict[tuple[int, Location], Weight] = {}
    for path, module in walked:
        leaves = {x: s.location for s in splits(module).values() for x in s.locations.values()}
        for location in {leaves.get(x, x): None for x, _ in contents(module, mx.array)}:
            weight = weights.setdefault((id(module), location), Weight(module, location, []))
            weight.owners.append(Owner(module, dotted(location), path))
    return list(weights.values())


def trainable_paths(model: nn.Module) -> set[str]:
    """The flattened keys of what trains. A module's own flags do not tell: a parent can hide it."""
    return set(flat(model.trainable_parameters()))


EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
LINEARS = (nn.Linear, nn.QuantizedLinear)
_AXIS_ORDERS = {
    "OI": EMBEDDINGS + LINEARS,
    "OWI": (nn.Conv1d, nn.ConvTranspose1d),
    "OHWI": (nn.Conv2d, nn.ConvTranspose2d),
    "ODHWI": (nn.Conv3d, nn.ConvTranspose3d),
}


def is_statistic(module: nn.Module, name: str) -> bool:
    """MLX keeps running statistics among the parameters, but they never train."""
    return isinstance(module, nn.BatchNorm) and name in ("running_mean", "running_var")
