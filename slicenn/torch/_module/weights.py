"""torch's `Weight` and `ModelIndex`. Paths leave out wrappers such as DDP's `module`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, suggest
from slicenn._core.model import base, model_index
from slicenn._core.model import weight as core
from slicenn._core.model.weight import Owner
from slicenn._core.partition import REST
from slicenn._core.selector import join
from slicenn.torch._compat import distributed, internals, zero
from slicenn.torch._compat.distributed import flattened_by, gathered, is_flat_piece, is_sharded
from slicenn.torch._compat.global_hooks import check_not_replaced
from slicenn.torch._compat.libraries import (
    WRAPPED_NAMES,
    is_offloaded,
    layer_kind,
    offloaded_values,
    wraps,
)
from slicenn.torch._compat.quantized import Quantization, quantization_of
from slicenn.torch._storage.assemble import host_copy
from slicenn.torch._storage.measuring import Measurer
from slicenn.torch._storage.state import SplitState, splits
from slicenn.torch._transformers import pretrained


@dataclass(eq=False)
class Weight(core.Weight):
    """A parameter of one or more modules, split or not."""

    owners: list[Owner]

    _table = staticmethod(internals.own_parameters)  # where a module keeps tensors of this kind

    @property
    def split(self) -> SplitState | None:
        module, name, _ = self.owners[0]
        return splits(module).get(name)

    @property
    def keys(self) -> tuple[str, ...]:
        """Its leaves' names among the first owner's parameters."""
        name, split = self.owners[0].name, self.split
        return (name,) if split is None else split.keys(name)

    @property
    def attributes(self) -> list[tuple[nn.Module, str]]:
        """Each module that has it, with the name that it has there."""
        return [(owner.module, owner.name) for owner in self.owners]

    @property
    def leaves(self) -> list[nn.Parameter]:
        """In the order of `partition.names`. An unsplit weight is its own one leaf."""
        return list(map(self._table(self.owners[0].module).__getitem__, self.keys))

    @property
    def first_leaf(self) -> nn.Parameter:
        module, name, _ = self.owners[0]
        split = splits(module).get(name)
        return self._table(module)[name if split is None else split.keys(name)[0]]

    @property
    def quantization(self) -> Quantization | None:
        """How it is quantized, if it is."""
        (module, name, _), split = self.owners[0], self.split
        if split is not None:
            return split.quantization
        return quantization_of(module, name, self.first_leaf)

    @property
    def packed(self) -> bool:
        return self.quantization is not None

    @property
    def floats(self) -> list[Tensor]:
        """Its leaves, with a packed one unpacked."""
        if self.is_offloaded:
            return [offloaded_values(*self.attributes[0]).to(self.dtype)]
        leaves = list(map(zero.whole, self.leaves))
        if self.split is not None:
            return list(self.split.floats(leaves))
        leaf, quantization = leaves[0], self.quantization
        return [leaf if quantization is None else quantization.unpack(leaf)]

    @property
    def shape(self) -> Shape:
        if (split := self.split) is not None:
            return split.shape
        leaf = self.first_leaf
        if nn.parameter.is_lazy(leaf):
            raise SliceError("it has no shape yet. Run the model once, then try again.")
        quantization = self.quantization
        return zero.shape_of(leaf) if quantization is None else quantization.shape(leaf)

    @property
    def dtype(self) -> torch.dtype:
        split, quantization = self.split, self.quantization
        if quantization is not None:
            return quantization.dtype(self.first_leaf)
        if split is not None and split.region_dtypes:
            return split.weight_dtype(self.leaves)
        return self.first_leaf.dtype

    def array(self, name: str) -> nn.Parameter:
        number = 0 if self.split is None else self.split.positions[name]
        return self._table(self.owners[0].module)[self.keys[number]]

    def axis_order(self, owner: Owner) -> str | None:
        kind = layer_kind(owner.module.__class__)
        return None if kind is None else kind.axis_order

    def disable(self, names: frozenset[str]) -> None:
        assert self.split is not None
        self.split.disable(names)

    def has_initial_values(self, name: str) -> bool:
        return self.split is not None and name in self.split.initial_values

    def read_initial_values(self, name: str) -> Tensor:
        assert self.split is not None
        return self.split.read_initial_values(name, [zero.whole(self.first_leaf)])

    @property
    def has_values(self) -> bool:
        leaf, split = self.first_leaf, self.split
        if internals.tracing() or nn.parameter.is_lazy(leaf) or leaf.is_meta:
            return False
        if split is not None and split.awaits_values:
            return False
        if flattened_by(leaf) and is_flat_piece(leaf):
            return False
        if self.quantization is not None:
            return self.quantization.can_unpack(leaf)
        # A sparse tensor, or another library's packed one, has no plain bytes to read.
        is_wrapper = hasattr(leaf, "__tensor_flatten__") and not self.is_sharded
        return leaf.layout == torch.strided and not (leaf.is_quantized or is_wrapper)

    @property
    def is_offloaded(self) -> bool:
        is_plain = self.first_leaf.is_meta and self.split is None and not self.packed
        return is_plain and is_offloaded(self.owners[0].module)

    @property
    def is_sharded(self) -> bool:
        return is_sharded(self.first_leaf)

    def rest_floats(self) -> Tensor:
        return gathered(self.floats[0].detach())

    def packed_bits(self) -> Tensor:
        assert self.quantization is not None
        return gathered(self.quantization.packed_bits(zero.whole(self.first_leaf)).detach())

    @property
    def bits(self) -> int:
        if self.quantization is not None:
            return self.quantization.bits_per_value(self.first_leaf)
        return min(16, 8 * self.first_leaf.itemsize)

    def stamp(self) -> tuple[int, int]:
        leaf = self.first_leaf
        return id(leaf), 0 if leaf.is_inference() else internals.version(leaf)

    def for_snapshot(self, name: str, copy: bool) -> Tensor | core.Packed:
        leaf, quantization = self.array(name), self.quantization
        if quantization is not None and name == REST:
            unpack = quantization.copied(leaf) if copy else partial(quantization.unpack, leaf)
            return core.Packed(unpack, self.partition.base)
        return host_copy(zero.whole(leaf)) if copy else zero.whole(leaf)

    @contextmanager
    def substituted(self, values: Tensor) -> Iterator[None]:
        original = self.first_leaf
        stand_in = values.to(original.device, original.dtype, copy=True)
        stand_in = nn.Parameter(stand_in, False) if isinstance(original, nn.Parameter) else stand_in
        try:
            self.set_tensor(stand_in)
            yield
        finally:
            self.set_tensor(original)

    def set_tensor(self, tensor: Tensor) -> None:
        """Put another tensor in an unsplit one's place, in each of its owners."""
        for module, name in self.attributes:
            self._table(module)[name] = tensor
            if isinstance(module, nn.RNNBase):
                internals.refresh_flat_weights(module)

    def check_whole(self) -> None:
        if flattened_by(self.first_leaf) == distributed.FSDP1:  # ZeRO-3's pieces can be gathered
            if is_flat_piece(self.first_leaf):
                raise SliceError(distributed.WHAT_FAILS[distributed.FSDP1])
            if self.split is not None:
                self.split.check_whole(self.leaves)

    def check_readable(self) -> None:
        """Raise unless `floats` gives its values."""
        if not self.is_offloaded:
            self.check_has_values()

    def check_has_values(self) -> None:
        """Raise unless its leaves can be read and written."""
        self.check_whole()
        if 0 not in self.shape and self.first_leaf.is_meta:
            raise SliceError(
                "it is on the meta device, or offloaded, so it has no values. Load the model's "
                "weights into memory first."
            )


class Buffer(Weight):
    """A buffer, which slicenn saves and restores as it does an unsplit parameter."""

    _table = staticmethod(internals.own_buffers)


Leaf = core.Leaf[Weight]


class ModelIndex(model_index.ModelIndex[Weight]):
    """A torch model's parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        walked = list(modules(model))
        distributed.reshard(module for _, module in walked)
        super().__init__(model, dict(walked), _weights(walked))

    @cached_property
    def buffers(self) -> list[Weight]:
        by_id: dict[int, Weight] = {}
        for path, module in modules(self.model):
            for name in internals.persistent_buffer_names(module):
                if (tensor := internals.own_buffers(module)[name]) is not None:
                    buffer = by_id.setdefault(id(tensor), Buffer([]))
                    buffer.owners.append(Owner(module, name, path))
        return list(by_id.values())

    @cached_property
    def measurer(self) -> Measurer:
        leaves = [w.first_leaf for w in self.weights if not nn.parameter.is_lazy(w.first_leaf)]
        sharded = distributed.is_distributed() and any(map(is_sharded, leaves))
        return Measurer(sharded, max((leaf.numel() for leaf in leaves), default=0))

    def drawn_at_random(self) -> set[Weight]:
        return pretrained.drawn_at_random(self)

    def stock_path(self, path: str) -> str:
        """PEFT keeps a layer that it copies, or trains some rows of, inside a wrapper."""
        return path.replace(".original_module.", ".").replace(".token_adapter.", ".")

    def trains(self, leaf: Leaf) -> bool:
        return leaf.array.requires_grad

    @cached_property
    def _adapters(self) -> set[str]:
        return {name for _, m in modules(self.model) for name in vars(m).get("peft_config", ())}

    def is_adapter(self, weight: Weight) -> bool:
        """PEFT has the adapter's name in the path of each parameter that it adds."""
        return not self._adapters.isdisjoint(weight.path.split("."))

    def why_no_parameter(self, path: str) -> str | None:
        module_path, _, name = path.rpartition(".")
        module = self.modules().get(module_path)
        if self.at(module, name) or not isinstance(getattr(module, name, None), torch.Tensor):
            return None
        if hasattr(module, f"{name}_mask"):
            return "it is pruned. Make that lasting with torch.nn.utils.prune.remove() first."
        return (
            "it is a buffer or a computed tensor (as under weight_norm or quantization), not a "
            f"parameter. {suggest(path, (p for w in self.weights for p in w.paths))}"
        )


def modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths. A wrapper and what it wraps share a path."""
    if not isinstance(model, nn.Module):
        raise SliceError(
            f"expected a torch.nn.Module, not a {type(model).__name__}. For a bare tensor, use "
            "SlicedTensor; for an MLX model, use slicenn.mlx."
        )
    pending: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", model, ())]
    while pending:
        path, module, above = pending.pop()
        yield path, module
        above = (*above, id(module))
        for name, child in reversed(internals.own_children(module).items()):
            if child is not None and id(child) not in above:
                pending.append((path if wraps(module, name) else join(path, name), child, above))


def modules_above(module: nn.Module, path: str) -> Iterator[nn.Module]:
    """The modules on the way to `path`, outermost first."""
    yield module
    children, (step, _, further) = internals.own_children(module), path.partition(".")
    for name in (*WRAPPED_NAMES, step):
        child, is_wrapped = children.get(name), wraps(module, name)
        if child is not None and (is_wrapped or name == step):
            yield from modules_above(child, path if is_wrapped else further)
            return


def _weights(walked: Iterable[tuple[str, nn.Module]]) -> list[Weight]:
    """Every weight once, in the order of `model.parameters()`."""
    by_id: dict[int, Weight] = {}
    for path, module in walked:
        own_splits = splits(module)
        split_at = {split.keys(name)[0]: name for name, split in own_splits.items()}
        for key, parameter in internals.own_parameters(module).items():
            if parameter is None or (key not in split_at and key.partition(":")[0] in own_splits):
                continue
            owner = Owner(module, split_at.get(key, key), path)
            check_not_replaced(parameter, owner)
            by_id.setdefault(id(parameter), Weight([])).owners.append(owner)
    return list(by_id.values())


def record_loaded(module: nn.Module, name: str) -> None:
    """Record as the base the values that a split weight on the meta device has just loaded."""
    base.record_again(Measurer(), [Weight([Owner(module, name, "")])])


def set_resized(module: nn.Module, name: str, resized: Tensor) -> None:
    """Replace a buffer or plain parameter whose shape follows that of a weight which has grown."""
    kind = Weight if isinstance(resized, nn.Parameter) else Buffer
    with base.follow_resizing(ModelIndex(module), kind([Owner(module, name, "")])):
        setattr(module, name, resized)
