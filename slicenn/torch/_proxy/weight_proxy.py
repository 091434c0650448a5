"""`layer.weight` of a split layer: a tensor with no storage that stands for the leaves."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any, NoReturn

import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from slicenn._core.partition import REST
from slicenn.torch._compat import ddp, internals
from slicenn.torch._proxy import dispatch
from slicenn.torch._proxy.proxy import Gradient, Proxy, Source, detached_aliases, shell_of
from slicenn.torch._storage.assemble import as_own_tensor, take, zero_covered
from slicenn.torch._storage.state import Leaves, SplitState

# The proxy that each weight last gave out, and the state of the leaves for which it is valid.
_latest: weakref.WeakKeyDictionary[SplitState, tuple[object, weakref.ref[WeightProxy]]]
_latest = weakref.WeakKeyDictionary()


class WeightProxy(Proxy):
    """A split weight, or a view of one, that behaves as a stock parameter does."""

    # Libraries set attributes on parameters, such as "already initialised". The leaves keep them.

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self.source.leaves[0]) if "source" in vars(self) and self.is_whole else {}
        if name not in attributes:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return attributes[name]

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(WeightProxy, name) or not self.is_whole:
            super().__setattr__(name, value)
        else:
            for leaf in self.source.leaves:
                setattr(leaf, name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ code, which bypasses `__torch_function__`. Autograd has already run."""
        if (answer := dispatch.for_torch_itself(func, args)) is not None:
            return answer

        def read(proxy: WeightProxy) -> Tensor:
            if internals.writes_arguments(func):
                raise proxy.source.refusal(f"{func} may write in place, but {dispatch.NO_MEMORY}")
            return proxy.value()

        with torch.no_grad():
            args, kwargs = internals.tree_map_only(WeightProxy, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def detach(self) -> Tensor:
        return self.make(self.source, shell_of(self), self.views, False, self.transposed)

    @property
    def data(self) -> Tensor:
        source = replace(self.source, is_data=True)
        return self.make(source, shell_of(self), self.views, False, self.transposed)

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise self.source.refusal(
                "assigning .data cannot change a split weight's shape, dtype or device. Use grow() "
                "or slicenn.hf.add_tokens() to enlarge it, and model.to() to cast or move it."
            )
        if isinstance(values, WeightProxy):
            same = values.source.identity == self.source.identity and not values.views
            if same and self.is_whole and type(values.source) is Source:  # as after `.data += 1`
                return
            values = values.value()
        if self.is_whole:
            self.source.check_writable()
            self._unlink_detached_aliases()
        self.data.copy_(values.detach())

    def _unlink_detached_aliases(self) -> None:
        """Give earlier `.data` aliases a copy, as stock ones outlive `weight.data = x`."""
        aliases = detached_aliases(self.source)
        old = [leaf.detach().clone() for leaf in self.source.leaves] if aliases else []
        for proxy in aliases:
            vars(proxy)["source"] = replace(proxy.source, leaves=old)

    @property
    def requires_grad(self) -> bool:
        return self.tracked and any(leaf.requires_grad for leaf in self.source.leaves)

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.source.check_current()
        if self.is_whole:
            split = self.source.split
            split.check_enabled()
            floats = self.source.leaves[split.quantization is not None :]
            ddp.note_change()
            for leaf in floats:
                leaf.requires_grad_(requires_grad)
        elif requires_grad != self.requires_grad:
            raise self.source.refusal(
                "a view of a split weight has no requires_grad of its own. Call .clone() first "
                "for a new tensor, or split() this part off and freeze() it."
            )
        return self

    @property
    def grad(self) -> Tensor | None:
        self.source.check_current()
        split, leaves = self.source.split, self.source.leaves
        grads = [leaf.grad for leaf in leaves]
        if not self.is_whole or all(grad is None for grad in grads):
            return None
        source = Gradient(split, leaves, grads)
        return WeightProxy.make(source, shell_of(self), (), False, None)

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        split, leaves = self.source.split, self.source.leaves
        if not self.is_whole or (values is not None and values.shape != self.shape):
            raise self.source.refusal(
                f"only the whole weight's gradient can be set. {dispatch.USE_LEAVES}"
            )
        values = values.value() if isinstance(values, WeightProxy) else values
        for name, leaf in zip(split.names, leaves, strict=True):
            if values is None or not leaf.requires_grad:
                leaf.grad = None
            else:
                part = take(split, values, name)
                part = zero_covered(split.partition, part) if name == REST else part
                leaf.grad = as_own_tensor(part, values, leaf.dtype)

    is_leaf = False  # so that an optimizer asks `retains_grad`
    grad_fn = None  # as for a parameter; `register_parameter` refuses a tensor that has one

    @property
    def retains_grad(self) -> NoReturn:  # type: ignore[override]
        """Optimizers ask this of a tensor that is no leaf, so it is where to tell their users."""
        raise self.source.refusal(f"an optimizer cannot hold a split weight. {dispatch.USE_LEAVES}")

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        array = self.value().numpy(force=force)
        array.flags.writeable = False  # a write to it could not reach the leaves
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.numpy().astype(dtype or self.numpy().dtype, copy=bool(copy))

    def _copy(self) -> Tensor:
        values = self.value().detach().clone() if self.views else self.value().detach()
        return nn.Parameter(values, self.requires_grad) if self.is_whole else values

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_whole or self.is_cpu or self.is_meta:
            return self._copy().__reduce_ex__(protocol)
        # A pickler keeps every tensor until it is done, and the device need not hold them all.
        return internals.rebuilt_from_host(self.value().detach())

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        values = repr(self.value().detach())
        names = ", ".join(self.source.split.names)
        return f"Split weight ({names}):\n{values}" if self.is_whole else values


def weight_proxy(split: SplitState, leaves: Leaves) -> WeightProxy:
    """The proxy of a whole weight. Tied owners give the same object while one is in use."""
    state = (
        split.weight_dtype(leaves),
        leaves[0].device,
        torch.is_inference_mode_enabled(),
        [(id(leaf), leaf.requires_grad) for leaf in leaves],
    )
    known_state, known = _latest.get(split, (None, lambda: None))
    proxy = known() if known_state == state else None
    if proxy is None:
        proxy = _new_proxy(split, leaves)
        _latest[split] = (state, weakref.ref(proxy))
    return proxy


def frozen_proxy(split: SplitState, leaves: Leaves) -> WeightProxy:
    """The proxy that the weight would have if all its leaves were frozen."""
    return _new_proxy(split, [leaf.detach() for leaf in leaves])


def _new_proxy(split: SplitState, leaves: Leaves) -> WeightProxy:
    shell = torch.empty(split.shape, dtype=split.weight_dtype(leaves), device="meta")
    proxy = WeightProxy.make(Source(split, leaves), shell, (), True, False)
    internals.pass_for_parameter(proxy)
    return proxy


class StateDictEntry(WeightProxy):
    """A split weight's dense entry in a state dict: a detached proxy, which costs no memory.

    Like a stock entry, it shows the current values, and a write to it reaches the model. It holds
    the leaves' memory and not the parameters, so a later cast, merge or unload leaves it as it was.
    """

    outlives_data_assignment = False

    @classmethod
    def of(cls, split: SplitState, leaves: Leaves) -> StateDictEntry:
        shell = torch.empty(split.shape, dtype=split.weight_dtype(leaves), device="meta")
        source = Source(split, [leaf.detach() for leaf in leaves])
        return cls.make(source, shell, (), tracked=False, transposed=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_is_param":
            trains = vars(self).pop("wants_gradient", False)
            self._swap_with(nn.Parameter(self.value(), trains))
        elif name == "data" and isinstance(value, Tensor):
            self._assign_data(value)
        else:
            super().__setattr__(name, value)

    def _assign_data(self, values: Tensor) -> None:
        """As with a stock entry, `entry.data = values` unlinks it from the model."""
        if isinstance(values, WeightProxy):
            if values.source.identity == self.source.identity and values.views == self.views:
                return  # as after `entry.data += 1`
            values = values.value()
        self.source.split.forget_entry()  # torch swaps no tensor that has a weak reference
        self._swap_with(values.detach())

    def _swap_with(self, tensor: Tensor) -> None:
        with internals.without_torch_function():
            torch.utils.swap_tensors(self, tensor)

    # `nn.Parameter(entry)`, which `load_state_dict(assign=True)` also calls, detaches the entry,
    # sets the result's flag, and marks it with `_is_param`. That turns it into a real parameter.

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        vars(self)["wants_gradient"] = requires_grad
        return self

    def value(self, whole: Tensor | None = None) -> Tensor:
        if vars(self).get("wants_gradient"):
            raise self.source.refusal("its state dict entry cannot take a gradient. Use .clone().")
        return super().value(whole)
