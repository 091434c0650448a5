"""`layer.weight` of a split layer: a tensor with no storage that stands for the leaves.

Products and lookups go to the tuned paths. Views stay handles, so that a write through one
still reaches the leaves. Any other operation runs on an assembled copy, which is written back
if the operation changed it.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from slicenn.torch import _internals
from slicenn.torch._assemble import owned, take
from slicenn.torch._layout import Layout, Leaves
from slicenn.torch._routes import ROUTES, Operand
from slicenn.torch._sources import Gradient, Slab, Source

Step = Callable[[Tensor], Tensor]


def _named(holder: Any, names: str) -> set[Any]:
    """The functions that `__torch_function__` is given for these attributes of `holder`."""
    found = (getattr(holder, name) for name in names.split())
    return {item if callable(item) else item.__get__ for item in found}


_METADATA = (
    _named(Tensor, "shape dtype device ndim layout itemsize nbytes size dim ndimension numel")
    | _named(Tensor, "nelement element_size stride is_contiguous get_device __len__ __hash__")
    | _named(Tensor, "is_cpu is_cuda is_meta is_mps is_xpu is_nested is_quantized is_sparse")
    | _named(Tensor, "is_floating_point is_complex")
    | _named(torch, "numel is_floating_point is_complex")
)
_FACTORIES = _named(Tensor, "new_empty new_zeros new_ones new_full new_tensor")
_CASTS = _named(Tensor, "to type_as float half bfloat16 double cpu")
_TRANSPOSES = _named(Tensor, "t T mT") | {torch.t}
_RESHAPES = "transpose permute reshape flatten unflatten squeeze unsqueeze narrow select"
_VIEWS = (
    _TRANSPOSES
    | _named(Tensor, f"__getitem__ view expand contiguous {_RESHAPES} chunk split unbind")
    | _named(torch, f"{_RESHAPES} chunk split unbind")
)

_USE_LEAVES = "Use its leaves instead, from leaves() or param_groups()."
_NO_MEMORY = "a split weight has no memory of its own. Use .detach().clone(), or merge() first."
_NO_GRADIENT = f"no gradient arrives at a split weight as a whole. {_USE_LEAVES}"
_REFUSED = {
    function: message
    for holder, names, message in [
        (Tensor, "data_ptr untyped_storage storage __dlpack__ share_memory_ set_", _NO_MEMORY),
        (Tensor, "register_hook register_post_accumulate_grad_hook retain_grad", _NO_GRADIENT),
        (torch.autograd, "grad backward", _NO_GRADIENT),
    ]
    for function in _named(holder, names)
}


class Handle(Tensor):
    """A split weight, or a view of one."""

    source: Source
    steps: tuple[Step, ...]  # the views that lead from the source to this tensor
    tracked: bool  # false once detached
    transposed: bool | None  # None unless the steps amount to nothing or to one transpose

    @property
    def is_whole(self) -> bool:
        """Whether this is the weight itself, as the layer gives it."""
        return type(self.source) is Source and self.tracked and not self.steps

    def value(self, whole: Tensor | None = None) -> Tensor:
        """The current values as an ordinary tensor, taken from `whole` if that was read already."""
        self.source.check_current()
        tensor = self.source.read() if whole is None else whole
        tensor = tensor if self.tracked else tensor.detach()
        return functools.reduce(lambda viewed, step: step(viewed), self.steps, tensor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with _internals.without_torch_function():
                return func(*args, **kwargs)
        handles = [a for a in _internals.tree_leaves((args, kwargs)) if isinstance(a, Handle)]
        if func in _REFUSED:
            raise handles[0].source.refusal(_REFUSED[func])
        for shortcut in (_viewed, _routed, _without_values):
            result = shortcut(func, args, kwargs, handles)
            if result is not NotImplemented:
                return result
        return _on_copies(func, args, kwargs, handles)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by callers that bypass `__torch_function__`. Autograd is above this."""

        def read(handle: Handle) -> Tensor:
            if _internals.writes_arguments(func):
                raise handle.source.refusal(f"{func} may write in place, but {_NO_MEMORY}")
            return handle.value()

        with torch.no_grad():
            args, kwargs = _internals.tree_map_only(Handle, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def detach(self) -> Tensor:
        return _make(self.source, _shell(self), self.steps, False, self.transposed)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise self.source.refusal(
                "assigning .data cannot change a split weight's shape, dtype or device. Use grow() "
                "or slicenn.hf.add_tokens() to enlarge it, and model.to() to cast or move it."
            )
        self.detach().copy_(values.detach())

    @property
    def requires_grad(self) -> bool:
        return self.tracked and any(leaf.requires_grad for leaf in self.source.leaves)

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.source.check_current()
        if self.is_whole:
            for leaf in self.source.leaves:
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
        if not self.is_whole or all(leaf.grad is None for leaf in self.source.leaves):
            return None
        return _make(
            Gradient(self.source.layout, self.source.leaves), _shell(self), (), False, None
        )

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        layout, leaves = self.source.layout, self.source.leaves
        if not self.is_whole or (values is not None and values.shape != self.shape):
            raise self.source.refusal(f"only the whole weight's gradient can be set. {_USE_LEAVES}")
        values = values.value() if isinstance(values, Handle) else values
        for name, leaf in zip(layout.names, leaves, strict=True):
            if values is None or not leaf.requires_grad:
                leaf.grad = None
            else:
                leaf.grad = owned(take(layout.partition, values, name), values, leaf.dtype)

    is_leaf = False
    grad_fn = None  # as for a parameter; `register_parameter` refuses a tensor that has one

    @property
    def retains_grad(self) -> NoReturn:  # type: ignore[override]
        """Optimizers ask this of a tensor that is no leaf, so it is where to tell their users."""
        raise self.source.refusal(f"an optimizer cannot hold a split weight. {_USE_LEAVES}")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.value().numpy(force=force)
        array.flags.writeable = False  # a write to it could not reach the leaves
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy().astype(dtype or self.numpy().dtype, copy=bool(copy))

    def _copy(self) -> Tensor:
        values = self.value().detach().clone()
        return nn.Parameter(values, self.requires_grad) if self.is_whole else values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:
        values = repr(self.value().detach())
        return (
            f"Split weight ({', '.join(self.source.layout.names)}):\n{values}"
            if self.is_whole
            else values
        )


def weight_handle(layout: Layout, leaves: Leaves) -> Handle:
    """The handle of a whole weight. Tied owners give the same object while one is in use."""
    dtype = layout.weight_dtype(leaves)
    state = (
        dtype,
        leaves[0].device,
        torch.is_inference_mode_enabled(),
        [(id(leaf), leaf.requires_grad) for leaf in leaves],
    )
    known_state, known = layout.notes.get("handle", (None, lambda: None))
    handle = known() if known_state == state else None
    if handle is None:
        shell = torch.empty(layout.shape, dtype=dtype, device="meta")
        handle = _make(Source(layout, leaves), shell, (), True, False)
        _internals.pass_for_parameter(handle)
        layout.notes["handle"] = (state, weakref.ref(handle))
    return handle


def _make(
    source: Source, shell: Tensor, steps: tuple[Step, ...], tracked: bool, transposed: bool | None
) -> Handle:
    def make() -> Handle:
        handle = _internals.storageless(Handle, shell, source.leaves[0].device)
        handle.source, handle.steps = source, steps
        handle.tracked, handle.transposed = tracked, transposed
        return handle

    trainable = [leaf for leaf in source.leaves if leaf.requires_grad]
    if not (tracked and trainable):
        return make()
    with torch.enable_grad():
        return _Tether.apply(make, *trainable)


class _Tether(torch.autograd.Function):
    """Joins a handle to its leaves for custom autograd functions, which no override can see."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Handle], *trainable: Tensor) -> Handle:
        ctx.make, ctx.trainable = make, trainable
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            handle = ctx.make()
            layout, leaves = handle.source.layout, handle.source.leaves
            # Stand-ins keep this inner pass from firing the leaves' hooks a second time.
            stand_ins = {id(leaf): leaf.detach().requires_grad_() for leaf in ctx.trainable}
            swapped = [stand_ins.get(id(leaf), leaf) for leaf in leaves]
            handle.source = type(handle.source)(
                **vars(handle.source) | {"layout": layout, "leaves": swapped}
            )
            return None, *torch.autograd.grad(
                handle.value(), list(stand_ins.values()), grad, create_graph=higher
            )


def _shell(handle: Handle) -> Tensor:
    return torch.empty_strided(handle.shape, handle.stride(), dtype=handle.dtype, device="meta")


def _as_views(
    handle: Handle, result: Any, whole: Tensor, step: Step, transposed: bool | None
) -> Any:
    """`result`, with a handle in place of each tensor in it that is a view of `whole`."""
    if isinstance(result, Tensor) and _internals.share_storage(result, whole):
        shell = torch.empty_strided(
            result.shape, result.stride(), dtype=result.dtype, device="meta"
        )
        tracked = (
            handle.tracked
            and torch.is_grad_enabled()
            and result.requires_grad == whole.requires_grad
        )
        return _make(handle.source, shell, (*handle.steps, step), tracked, transposed)
    if type(result) in (tuple, list):
        return type(result)(
            _as_views(handle, item, whole, lambda t, i=i: step(t)[i], None)  # type: ignore[misc]
            for i, item in enumerate(result)
        )
    return result


def _viewed(func: Any, args: Any, kwargs: Any, handles: list[Handle]) -> Any:
    """A common view, worked out from the shape alone."""
    if func not in _VIEWS or len(handles) != 1 or not args or args[0] is not handles[0]:
        return NotImplemented
    handle, rest = handles[0], args[1:]
    if (
        func is Tensor.__getitem__
        and isinstance(rest[0], Tensor)
        and rest[0].dim() == 0
        and rest[0].dtype != torch.bool
    ):
        rest = (operator.index(rest[0]),)
    if any(isinstance(item, Tensor) for item in _internals.tree_leaves((rest, kwargs))):
        return NotImplemented
    shell = _shell(handle)
    result = func(shell, *rest, **kwargs)
    if result is shell:
        return handle
    if not _internals.share_storage(_internals.tree_leaves(result)[0], shell):
        return NotImplemented
    source = handle.source
    if (
        func is Tensor.__getitem__
        and type(rest[0]) is int
        and type(source) is Source
        and not handle.steps
        and source.layout.axis == 0
    ):
        plan = source.layout.plan("lookup_by_leaf", source.leaves)
        group, row = plan.host_table[rest[0]].tolist()
        slab = Slab(source.layout, source.leaves, plan.groups[group][0], row)
        return _make(slab, result, (), handle.tracked and torch.is_grad_enabled(), False)
    swaps = func in _TRANSPOSES or (
        func in (Tensor.transpose, torch.transpose)
        and not kwargs
        and {d % shell.dim() for d in rest} == {shell.dim() - 2, shell.dim() - 1}
    )
    transposed = None if handle.transposed is None or not swaps else not handle.transposed
    return _as_views(
        handle, result, shell, lambda tensor: func(tensor, *rest, **kwargs), transposed
    )


def _routed(func: Any, args: Any, kwargs: Any, handles: list[Handle]) -> Any:
    """An operation that has a tuned path. A split bias is small, so it is assembled."""
    if func not in ROUTES:
        return NotImplemented
    weights = [handle for handle in handles if handle.dim() > 1]
    if (
        len(weights) != 1
        or weights[0].transposed is None
        or (torch.is_grad_enabled() and not weights[0].tracked)
    ):
        return NotImplemented
    weight = weights[0]
    weight.source.check_current()
    operand = Operand(weight.source, bool(weight.transposed), weight.dim())

    def swap(item: Any) -> Any:
        return operand if item is weight else item.value() if isinstance(item, Handle) else item

    return ROUTES[func](*map(swap, args), **{key: swap(item) for key, item in kwargs.items()})


def _without_values(func: Any, args: Any, kwargs: Any, handles: list[Handle]) -> Any:
    """An operation that needs only the dtype and device, such as a cast that changes neither."""
    if func not in _CASTS and func not in _FACTORIES:
        return NotImplemented
    first, others = args[0], list(args[1:])
    if func in _CASTS:
        others = [item.new_empty(0) if isinstance(item, Handle) else item for item in others]
    if not isinstance(first, Handle):
        return func(first, *others, **kwargs) if func in _CASTS else NotImplemented
    probe = torch.empty(0, dtype=first.dtype, device=first.device)
    if func in _FACTORIES:
        return func(probe, *others, **kwargs)
    return (
        first
        if "memory_format" not in kwargs and func(probe, *others, **kwargs) is probe
        else NotImplemented
    )


def _on_copies(func: Any, args: Any, kwargs: Any, handles: list[Handle]) -> Any:
    """Run on assembled copies, then write back those that changed.

    The copy's version tells of a write. Names would not: `_foreach_add_`, `out=` and
    `inplace=True` all write.
    """
    recording = torch.is_grad_enabled()
    # An inference tensor has no version.
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        copies = {source: source.read() for source in dict.fromkeys(h.source for h in handles)}
        values = {id(h): h.value(copies[h.source]) for h in handles}
    before = {source: (_internals.version(copy), copy.grad_fn) for source, copy in copies.items()}
    result = _call(func, args, kwargs, lambda handle: values[id(handle)])

    written = [s for s, copy in copies.items() if _internals.version(copy) != before[s][0]]
    for handle in (handle for handle in handles if handle.source in written):
        value = values[id(handle)]
        if copies[handle.source].grad_fn is not before[handle.source][1]:
            raise handle.source.refusal(
                "autograd cannot record a write to a weight. Write under torch.no_grad()."
            )
        if value.shape != handle.shape or func in (
            Tensor.t_,
            Tensor.transpose_,
            Tensor.as_strided_,
        ):
            raise handle.source.refusal(
                "a split weight cannot be reshaped in place. Use grow(), or merge() first."
            )
    for source in written:
        source.write(copies[source])

    for handle in handles:
        if result is values[id(handle)]:
            return handle
    if len(values) > 1 or written:
        return result
    return _as_views(
        handles[0],
        result,
        copies[handles[0].source],
        lambda t: _call(func, args, kwargs, lambda _: t),
        None,
    )


def _call(func: Any, args: Any, kwargs: Any, substitute: Callable[[Handle], Tensor]) -> Any:
    args, kwargs = _internals.tree_map_only(Handle, substitute, (args, kwargs))
    return func(*args, **kwargs)
