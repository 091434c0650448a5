"""What a split weight is apart from its values: its partition, dtypes and cached plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

from slicenn._core.model import refusals
from slicenn._core.partition import REST, Partition
from slicenn._core.plan import FEW_LEAVES, tiles
from slicenn.torch._compat import internals
from slicenn.torch._compat.distributed import gathered
from slicenn.torch._compat.quantized import Quantization
from slicenn.torch._storage import plans
from slicenn.torch._storage.checksums import CHANGED
from slicenn.torch._storage.holes import Holes
from slicenn.torch._storage.rest import storage_for

Leaves = Sequence[Tensor]
CPU = torch.device("cpu")

switched_off: WeakSet[SplitState] = WeakSet()  # those inside a `disabled` block
_PICKLED = ("path", "partition", "dtype", "stored", "origin", "initial_values", "quantization")


class SplitState:
    """Shared by all owners of one split weight. It holds no values but the regions' first ones.

    Indices live here and not in buffers, which `to_empty`, `from_pretrained` and weight
    averaging would overwrite.
    """

    def __init__(
        self,
        path: str,
        partition: Partition,
        dtype: torch.dtype,
        stored: dict[str, torch.dtype],
        origin: int | None,
        initial_values: dict[str, Tensor],
        quantization: Quantization | None,
    ) -> None:
        self.path = path  # as it was at the split; for messages only
        self.partition = partition
        self.dtype = dtype  # consulted only when every leaf is in `stored`
        self.stored = stored  # the regions that asked for a dtype of their own
        self.origin = origin  # the checksum of `rest` at the split; None if it was on `meta`
        self.initial_values = (
            initial_values  # each region's first values; on `meta` until some are loaded
        )
        self.quantization = quantization  # of a quantized `rest`
        self._reset()

    def _reset(self) -> None:
        partition = self.partition
        self.names, self.shape, self.base = partition.names, partition.shape, partition.base
        self.axis, self.cut_axis = partition.axis, partition.cut_axis
        self.rest = storage_for(partition, self.quantization)
        self.holes = Holes() if partition.stays_overlay and partition.is_overlay else None
        self.disabled: frozenset[str] = frozenset()  # the regions that are disabled
        self.owners: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.verified: object = None  # the state in which `rest` was last found unchanged
        self.numbers = {name: number for number, name in enumerate(self.names)}
        # Set if joining the leaves in some order, with no cast, gives the weight.
        self.tiles = None if self.stored else tiles(partition)
        # By id: the first leaf of each owner that has since moved on to another split. Owners
        # that `to_empty` untied still share one.
        self.retired: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._anchor = next((i for i, n in enumerate(self.names) if n not in self.stored), None)
        self._by_flags = self.cut_axis is not None and len(self.names) > FEW_LEAVES
        self._primed: dict[torch.device, dict[str, Any]] = {}
        self._cache: dict[tuple[object, torch.device, plans.Flags], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        self.check_enabled()
        return {key: vars(self)[key] for key in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"initial_values": {}, "quantization": None} | state)
        self._reset()

    def weight_dtype(self, leaves: Leaves) -> torch.dtype:
        """The dtype that the layer computes in."""
        if self.quantization is not None:
            return self.quantization.dtype(leaves[0])
        if self._anchor is not None:
            return leaves[self._anchor].dtype
        # FSDP's mixed precision narrows the leaves without telling their owner.
        return self.dtype if self.dtype.itemsize <= leaves[0].dtype.itemsize else leaves[0].dtype

    def leaf_dtype(self, name: str, weight_dtype: torch.dtype) -> torch.dtype:
        return (
            torch.promote_types(self.stored[name], weight_dtype)
            if name in self.stored
            else weight_dtype
        )

    def floats(self, leaves: Leaves) -> Leaves:
        """The leaves, with `rest` unpacked if need be."""
        return leaves if self.quantization is None else [self.rest.floats(leaves[0]), *leaves[1:]]

    def rest_changed(self, rest: Tensor, quick: bool = False) -> bool:
        """Whether `rest` differs from what it was at the split. If that is unknown, it does."""
        assert REST in self.names
        if self.origin is None or self.origin == CHANGED:
            return True
        state = (id(rest), self.origin, rest.is_inference() or internals.version(rest))
        if quick and state == self.verified and not rest.requires_grad:
            return False
        same = self.rest.matches(rest, self.origin)
        self.verified = state if same and not rest.requires_grad else None
        return not same

    def note_loaded(self, leaves: Leaves) -> None:
        """The leaves have been given a checkpoint's values, which may be their first."""
        if REST not in self.names:
            return
        if self.origin is None:
            self.origin = self.rest.checksum(leaves[0])
        dtype = self.weight_dtype(leaves)
        waiting = [name for name, values in self.initial_values.items() if values.is_meta]
        with torch.inference_mode(False), torch.no_grad():
            for name in waiting:
                self.initial_values[name] = gathered(leaves[self.numbers[name]].detach()).to(
                    dtype, copy=True
                )
            if self.quantization is not None and self.partition.covering:
                whole = self.rest.floats(leaves[0])  # a product subtracts what is under a region
                for name in self.partition.covering:
                    self.initial_values[name] = whole[self.partition.elements[name].key()].clone()

    def check_enabled(self) -> None:
        if self.disabled:
            raise refusals.inside_disabled(self.path)

    def plan(self, planner: plans.Planner[plans.P], leaves: Leaves) -> plans.P:
        """The planner's plan for these leaves, built once for each device."""
        device = leaves[0].device
        if internals.tracing():
            primed, name = self._primed[device if device in self._primed else CPU], planner.__name__
            return primed[name] if name in primed else self._build_untraced(planner, device)
        flags = None
        if self._by_flags and planner is not plans.assembly:
            flags = tuple([leaf.requires_grad for leaf in leaves])
        return self._build(planner, device, flags)

    def prime(self, planners: Sequence[plans.Planner[object]], device: torch.device) -> None:
        """Build plans ahead of use, since a compiler can read them but cannot make them."""
        planners = planners if self.holes is None else [*planners, plans.overlay]
        for place in (CPU, device):
            built = {planner.__name__: self._build(planner, place, None) for planner in planners}
            self._primed.setdefault(place, {}).update(built)

    def _build(
        self, planner: plans.Planner[plans.P], device: torch.device, flags: plans.Flags
    ) -> plans.P:
        key = (planner, device, flags)
        if key not in self._cache:
            if len(self._cache) > 32:  # a schedule that keeps changing what trains
                self._cache.clear()
            with torch.inference_mode(False):  # cached indices must stay usable under autograd
                self._cache[key] = planner(self.partition, device, flags)
        return self._cache[key]

    @internals.never_compiled
    def _build_untraced(self, planner: plans.Planner[plans.P], device: torch.device) -> plans.P:
        return planner(self.partition, device, None)


class Slot:
    """One owner's hold on a split weight: the split, and its leaves' names in that owner.

    A leaf is a parameter of the owner named like `weight:new@5d41402a`. The digits identify its
    geometry, so a checkpoint keyed by parameter names cannot load into other elements.
    """

    def __init__(self, name: str, split: SplitState) -> None:
        self.split = split
        self.keys = tuple(f"{name}:{tag}" for tag in split.partition.tags.values())

    def leaves(self, module: nn.Module) -> list[nn.Parameter]:
        table = internals.own_parameters(module)
        if self.keys[0] not in table:  # DataParallel's replicas keep plain attributes
            table = module.__dict__
        return [table[key] for key in self.keys]

    def values(self, module: nn.Module) -> Leaves:
        """What the layer computes with: its leaves, or the first values of those that are off."""
        split, leaves = self.split, self.leaves(module)
        if not split.disabled:
            return leaves
        return [
            split.initial_values[name].to(leaf.device, leaf.dtype)
            if name in split.disabled
            else leaf
            for name, leaf in zip(split.names, leaves, strict=True)
        ]
