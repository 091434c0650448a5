"""`SplitState`: a split weight's partition, dtypes, initial values and cached plans."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import SupportsIndex, cast
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.model import refusals
from slicenn._core.partition import REST, Partition
from slicenn._core.pickling import pickled_as
from slicenn._core.plan import FEW_LEAVES, tiles
from slicenn.torch._compat import ddp, internals
from slicenn.torch._compat.autograd import Switches
from slicenn.torch._compat.distributed import WHAT_FAILS, flattened_by, gathered
from slicenn.torch._compat.quantized import Quantization
from slicenn.torch._storage import plans

Leaves = Sequence[Tensor]  # in the order of `partition.names`
# A copy of each region's initial values, or None where `rest` holds them under the region.
InitialValues = dict[str, Tensor | None]

_CPU = torch.device("cpu")
_MOST_PLANS = 32  # a schedule that keeps changing what trains would otherwise pile them up
# A covered value this many times larger than its region's largest counts as uninitialized memory.
_PLAUSIBLE = 256


@pickled_as("torch.split")
class SplitState:
    """The record of one split weight, which all the modules that tie it share.

    Each leaf is a parameter of those modules, named like `weight:new@5d41402a`. The digits
    identify its geometry, so a checkpoint that is keyed by parameter names cannot load into other
    elements. Indices live here and not in buffers, which `to_empty`, `from_pretrained` and weight
    averaging would overwrite.

    In an overlay, `rest` is the base weight. The elements under a region are that region's initial
    values, and slicenn never changes them, so other models and threads may share its memory.
    """

    def __init__(
        self,
        path: str,
        partition: Partition,
        dtype: torch.dtype,
        region_dtypes: dict[str, torch.dtype],
        initial_values: InitialValues,
        quantization: Quantization | None,
        awaits_values: bool = False,
    ) -> None:
        self.path = path  # as it was at the split; for messages only
        self.partition = partition
        self.dtype = dtype  # used only when every leaf is in `region_dtypes`
        self.region_dtypes = region_dtypes  # a cast of the model does not narrow these regions
        self.initial_values = initial_values  # without the regions whose values are unknown
        self.quantization = quantization
        self.awaits_values = awaits_values  # it is or was on `meta`, and nothing is loaded yet
        self._derive()

    def _derive(self) -> None:
        """Set the attributes that are derived or temporary, and so are not pickled."""
        partition = self.partition
        self.names, self.shape, self.base = partition.names, partition.shape, partition.base
        self.axis, self.cut_axis = partition.axis, partition.cut_axis
        self.is_overlay = partition.is_overlay
        self.positions = {name: position for position, name in enumerate(self.names)}
        self._tiles, self._wide_dtypes = tiles(partition), tuple({*self.region_dtypes.values()})
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id
        # By id, the first leaf of each module that has since been split, grown or merged again.
        # Modules that `to_empty` untied still share this record, and move on one at a time.
        self.replaced: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # How the weight has been used outside compiled code: by its layer's "forward", or through
        # the attribute in a matrix "product" or lookup, or in some "other" operation.
        self.uses: set[str] = set()
        self.disabled: frozenset[str] = frozenset()
        self._switches: Switches | None = None  # until the first `disabled` block
        # For `beside_peft.py`: each leaf's checksum when it was last saved or loaded, and whether a
        # callback writes the regions beside each adapter that is saved.
        self.in_file: dict[str, Tensor] = {}
        self.saved_with_adapters = False
        # What the modules that tie the weight tell each other within one call of `state_dict()`:
        # the key, the id of the first leaf, and the entry. And within one of `load_state_dict`:
        # that call's list of missing keys, and the leaves that it loaded.
        self._last_entry: tuple[str, int, ref[Tensor]] | None = None
        self.last_load: tuple[list[str], list[ref[nn.Parameter]]] | None = None
        self._while_disabled: dict[frozenset[str], SplitState] = {}
        plain = (i for i, name in enumerate(self.names) if name not in self.region_dtypes)
        self._dtype_leaf = next(plain, None)
        self._plans_follow_flags = self.cut_axis is not None and len(self.names) > FEW_LEAVES
        self._keys: dict[str, tuple[str, ...]] = {}
        self._plans: dict[tuple[object, torch.device, plans.Flags], object] = {}
        self._plans_for_compilers: dict[torch.device, dict[str, object]] = {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        self.check_enabled()
        return self.__reduce__()

    @property
    def tiles(self) -> tuple[list[int], list[int]] | None:
        """The order and sizes in which the leaves concatenate to the weight, with no cast."""
        return self._tiles if self._wide_dtypes in ((), (self.dtype,)) else None

    def keys(self, attribute: str) -> tuple[str, ...]:
        """The leaves' parameter names, in a module that has the weight as `attribute`."""
        if attribute not in self._keys:
            tags = self.partition.tags.values()
            self._keys[attribute] = tuple(f"{attribute}:{tag}" for tag in tags)
        return self._keys[attribute]

    def leaves(self, module: nn.Module, attribute: str) -> list[nn.Parameter]:
        table, keys = internals.own_parameters(module), self.keys(attribute)
        if keys[0] not in table:  # DataParallel's replicas keep plain attributes
            table = module.__dict__
        return [table[key] for key in keys]

    def in_use(self, module: nn.Module, attribute: str) -> tuple[SplitState, Leaves]:
        """The state and the leaves to compute with: a disabled region gives its initial values."""
        leaves = self.leaves(module, attribute)
        if torch.is_grad_enabled():
            ddp.check_running_wrapper()
            if self._switches is not None:
                self._switches.check_recomputation(self.path)
        if not self.disabled:
            return self, leaves
        state = self._while_disabled[self.disabled]
        values: list[Tensor] = []
        for name in state.names:
            leaf = leaves[self.positions[name]]
            initial = self.initial_values[name] if name in self.disabled else None
            values.append(leaf if initial is None else initial.to(leaf.device, leaf.dtype))
        return state, values

    def for_forward(self, layer: nn.Module) -> tuple[SplitState, Leaves]:
        """`in_use` for the layer's `weight`, noting that the layer's `forward` ran."""
        if not torch.compiler.is_compiling():
            self.uses.add("forward")
        return self.in_use(layer, "weight")

    def disable(self, names: frozenset[str]) -> None:
        """Have the layers compute with the initial values of exactly these regions."""
        if names and names not in self._while_disabled:
            self._while_disabled[names] = self._without(names)
        self._switches = self._switches or Switches()
        self._switches.note(names)
        self.disabled = names

    def _without(self, names: frozenset[str]) -> SplitState:
        """The state for when these regions are disabled: an overlay leaves them out."""
        lifted = names.intersection(self.partition.covering)
        elements = {n: e for n, e in self.partition.elements.items() if n not in lifted}
        partition = dataclasses.replace(self.partition, elements=elements)
        state = SplitState(
            self.path, partition, self.dtype, self.region_dtypes, {}, self.quantization
        )
        state.disabled, state.replaced, state.uses = names, self.replaced, self.uses
        for device, built in self._plans_for_compilers.items():
            state.prepare_plans([getattr(plans, planner) for planner in built], device)
        return state

    def for_part(self, partition: Partition) -> SplitState:
        """A state for one matrix of a 3-D weight, whose leaves the caller casts to one dtype."""
        state = object.__new__(SplitState)
        vars(state).update(vars(self), partition=partition, region_dtypes={}, initial_values={})
        state._derive()
        return state

    def check_enabled(self) -> None:
        if self.disabled:
            raise refusals.inside_disabled(self.path)

    def check_whole(self, leaves: Leaves) -> None:
        """Raise if a leaf is a flat shard, as it is outside `summon_full_params` or its like."""
        if engine := flattened_by(leaves[0]):
            floats = list(zip(self.partition.elements.values(), leaves, strict=True))
            if any(e.shape != leaf.shape for e, leaf in floats[self.quantization is not None :]):
                raise SliceError(WHAT_FAILS[engine])

    def weight_dtype(self, leaves: Leaves) -> torch.dtype:
        """The dtype that the layer computes in."""
        if self.quantization is not None:
            return self.quantization.dtype(leaves[0])
        if self._dtype_leaf is not None:
            return leaves[self._dtype_leaf].dtype
        # FSDP's mixed precision narrows the leaves without telling their module.
        return self.dtype if self.dtype.itemsize <= leaves[0].dtype.itemsize else leaves[0].dtype

    def leaf_dtype(self, name: str, weight_dtype: torch.dtype) -> torch.dtype:
        """The dtype in which that leaf is stored, in a weight of `weight_dtype`."""
        if name not in self.region_dtypes:
            return weight_dtype
        if weight_dtype.itemsize == 1:  # torch promotes no float8
            return self.region_dtypes[name]
        return torch.promote_types(self.region_dtypes[name], weight_dtype)

    def rest_floats(self, rest: Tensor) -> Tensor:
        """The values of the leaf `rest`, dequantized if need be."""
        if self.quantization is None:
            return rest
        # Packed values cannot be cut, so they keep any last rows that a grown region took over.
        return self.quantization.unpack(rest)[: self.base[0]]

    def floats(self, leaves: Leaves) -> Leaves:
        """The leaves, with `rest` unpacked if it is quantized."""
        return [self.rest_floats(leaves[0]), *leaves[1:]]

    def read_initial_values(self, name: str, leaves: Leaves) -> Tensor:
        """What a region held when it was made. The result may be a view of `rest`."""
        values = self.initial_values[name]
        if values is not None:
            return values
        base = self.rest_floats(leaves[0])
        return gathered(base.detach())[self.partition.elements[name].key()]

    def keep_covered(self, new: Tensor, rest: Tensor) -> Tensor:
        """`new` values for `rest`, except under the regions, where the initial values stay."""
        if self.awaits_values or not self.is_overlay:
            return new
        # What uninitialized memory may hold is not kept. The products multiply covered elements by
        # zero or subtract them, so a NaN or a huge value there would spoil every output.
        kept = new.clone()
        for name in self.partition.covering:
            key = self.partition.elements[name].key()
            under, over = rest[key].to(kept), new[key]
            limit = _PLAUSIBLE * _magnitudes(over).max().clamp(min=1)
            kept[key] = under.where(_magnitudes(under) <= limit, over)
        return kept

    def cast_to(self, dtype: torch.dtype, device: torch.device, keeps_values: bool) -> None:
        """Follow a cast or move of the leaves. `to_empty` and `meta` keep no values."""
        self.dtype = dtype
        self._while_disabled = {n: self._without(n) for n in [self.disabled] if n}
        if not keeps_values:
            self.initial_values, self.awaits_values = {}, True
        for name, values in self.initial_values.items():
            if values is not None:
                kept = dtype if self.quantization is None else values.dtype
                self.initial_values[name] = values.to(device, kept)

    def note_loaded(self, leaves: Leaves) -> None:
        """After a load into a weight that had no values, take them as the regions' initial ones."""
        if not self.awaits_values or leaves[0].is_meta:
            return
        self.awaits_values = False
        if REST not in self.names:
            return
        self.initial_values |= dict.fromkeys(self.partition.covering)
        dtype = self.weight_dtype(leaves)
        with torch.inference_mode(False), torch.no_grad():
            for name, leaf in zip(self.names[1:], leaves[1:], strict=True):
                if name not in self.initial_values:
                    self.initial_values[name] = gathered(leaf.detach()).to(dtype, copy=True)

    def note_entry(self, leaves: Leaves, key: str, entry: Tensor) -> None:
        """Remember the entry that a module has just put into a state dict for this weight."""
        self._last_entry = (key, id(leaves[0]), ref(entry))

    def forget_entry(self) -> None:
        self._last_entry = None

    def tied_entry(self, leaves: Leaves, state: Mapping[str, Tensor]) -> Tensor | None:
        """The entry that a tied module put into this state dict. Savers find ties by identity."""
        if self._last_entry is None:
            return None
        key, leaf_id, entry = self._last_entry
        return entry() if leaf_id == id(leaves[0]) and state.get(key) is entry() else None

    def plan(self, planner: plans.Planner[plans.P], leaves: Leaves) -> plans.P:
        """The planner's plan for these leaves. It is built once for each device."""
        device = leaves[0].device
        if internals.tracing():
            prepared = self._plans_for_compilers
            built = prepared[device if device in prepared else _CPU]
            if planner.__name__ in built:
                return cast(plans.P, built[planner.__name__])
            return self._build_untraced(planner, device)
        flags = None
        if self._plans_follow_flags and planner is not plans.assembly:
            flags = tuple([leaf.requires_grad for leaf in leaves])
        return self._cached(planner, device, flags)

    def prepare_plans(
        self, planners: Sequence[plans.Planner[object]], device: torch.device
    ) -> None:
        """Build plans ahead of their use, since a compiler can read them but cannot make them."""
        if self.is_overlay:
            planners = [*planners, plans.overlay]
        for target in (_CPU, device):
            built = {planner.__name__: self._cached(planner, target, None) for planner in planners}
            self._plans_for_compilers.setdefault(target, {}).update(built)

    def _cached(
        self, planner: plans.Planner[plans.P], device: torch.device, flags: plans.Flags
    ) -> plans.P:
        key = (planner, device, flags)
        try:
            return self._plans[key]  # type: ignore[return-value]
        except KeyError:
            with torch.inference_mode(False):  # cached indices must stay usable under autograd
                plan = planner(self.partition, device, flags)
        if len(self._plans) > _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    @internals.never_compiled
    def _build_untraced(self, planner: plans.Planner[plans.P], device: torch.device) -> plans.P:
        return planner(self.partition, device, None)


def _magnitudes(values: Tensor) -> Tensor:
    return (values if values.is_complex() else values.float()).abs()


SPLITS = "_slicenn_splits"  # the attribute that maps each split weight's name to its record


def splits(module: nn.Module) -> Mapping[str, SplitState]:
    """The module's own split weights, by attribute name."""
    return vars(module).get(SPLITS, {})
