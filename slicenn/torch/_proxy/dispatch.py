"""What torch's functions do when they are given a weight proxy.

Products and lookups go to the fast paths. Views stay proxies, so that a write through one
still reaches the leaves, and a slice along the first axis stands for only the leaves under it. Any
other operation runs on an assembled copy, which is written back if the operation changed it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from types import EllipsisType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn.torch._compat import internals
from slicenn.torch._proxy.fast_paths import FAST_PATHS, Operand
from slicenn.torch._proxy.proxy import PickedExperts, Proxy, Slice, Source, View, shell_of

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]


def _named(holder: object, names: str) -> set[object]:
    """The functions that `__torch_function__` is given for these attributes of `holder`."""
    attributes = (getattr(holder, name) for name in names.split())
    return {item if callable(item) else item.__get__ for item in attributes}


_METADATA = (
    _named(Tensor, "shape dtype device ndim layout itemsize nbytes size dim ndimension numel")
    | _named(Tensor, "nelement element_size stride is_contiguous get_device __len__ __hash__")
    | _named(Tensor, "is_cpu is_cuda is_meta is_mps is_xpu is_nested is_quantized is_sparse")
    | _named(Tensor, "is_floating_point is_complex")
    | _named(torch, "numel is_floating_point is_complex")
)
_FACTORIES = _named(Tensor, "new_empty new_zeros new_ones new_full new_tensor")
_LIKE = _named(torch, "empty_like zeros_like ones_like full_like")
_CASTS = _named(Tensor, "to type_as float half bfloat16 double cpu")
_TRANSPOSES = _named(Tensor, "t T mT") | {torch.t}
_MATRIX_TRANSPOSE = _named(Tensor, "mT")
_RESTRIDES = _named(Tensor, "t_ transpose_ as_strided_")
_RESHAPES = "transpose permute reshape flatten unflatten squeeze unsqueeze narrow select"
_VIEWS = (
    _TRANSPOSES
    | _named(Tensor, f"__getitem__ view expand contiguous {_RESHAPES} chunk split unbind")
    | _named(torch, f"{_RESHAPES} chunk split unbind")
)
_MEMORY = _named(Tensor, "data_ptr untyped_storage storage")
# These write only to their first argument, and what they write does not depend on what it held.
_SETTERS = (
    _named(Tensor, "fill_ zero_ copy_ __setitem__ fill_diagonal_ masked_fill_ masked_scatter_")
    | _named(Tensor, "index_fill_ index_copy_ index_put_ scatter_ put_")
    | {torch.nn.init.constant_}
)
_BY_SHAPE: dict[Function, Function] = {
    Tensor.view_as: Tensor.view,
    Tensor.reshape_as: Tensor.reshape,
    Tensor.expand_as: Tensor.expand,
}

_COLLECTIVES = "torch.distributed.distributed_c10d"

USE_LEAVES = "Use its leaves instead, from leaves() or param_groups()."
NO_MEMORY = "a split weight has no memory of its own. Use .detach().clone(), or merge() first."
_NO_GRADIENT = f"no gradient arrives at a split weight as a whole. {USE_LEAVES}"
_REFUSED = {
    function: message
    for holder, names, message in [
        (Tensor, "__dlpack__ share_memory_ set_", NO_MEMORY),
        (Tensor, "register_hook register_post_accumulate_grad_hook retain_grad", _NO_GRADIENT),
        (torch.autograd, "grad backward", _NO_GRADIENT),
    ]
    for function in _named(holder, names)
}


def run(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a torch function whose arguments include proxies."""
    if func in _METADATA:
        with internals.without_torch_function():
            return func(*args, **kwargs)
    if (answer := for_torch_itself(func, args)) is not None:  # as under a dispatch mode
        return answer
    proxies = _proxies_among(args, kwargs)
    if any(type(proxy.source) is PickedExperts for proxy in proxies):
        return _with_picked_experts(func, args, kwargs, proxies)
    if func in _MEMORY:
        return func(_readable_memory(proxies[0]))
    if func in _REFUSED:
        raise proxies[0].source.refusal(_REFUSED[func])
    if func in _BY_SHAPE:
        return _BY_SHAPE[func](args[0], (args[1] if len(args) > 1 else kwargs["other"]).shape)
    for shortcut in (_as_view_proxy, _fast_path, _from_metadata):
        result = shortcut(func, args, kwargs, proxies)
        if result is not NotImplemented:
            return result
    return _on_copies(func, args, kwargs, proxies)


def for_torch_itself(operator: Function, args: Args) -> torch.device | Proxy | None:
    """Answer the two operators that autograd's C++ calls on a proxy: its device, and `detach`.

    None for any other operator.
    """
    if operator is internals.DEVICE_QUERY:
        return args[0].source.leaves[0].device
    # Autograd detaches what saved-tensor hooks give back, as in activation offloading.
    if operator is internals.DETACH and internals.inside_backward():
        return args[0].alias()
    return None


def _proxies_among(args: Args, kwargs: Kwargs) -> list[Proxy]:
    items = [*args, *kwargs.values()]
    if not all(item is None or isinstance(item, Tensor | int | slice) for item in items):
        items = internals.tree_leaves(items)  # which is slow
    return [item for item in items if isinstance(item, Proxy)]


def _with_picked_experts(func: Function, args: Args, kwargs: Kwargs, proxies: list[Proxy]) -> Any:
    """Run an operation on `weight[ids]`. That is a copy, so nothing is written back."""
    source = proxies[0].source
    if isinstance(source, PickedExperts) and not source.is_joined:
        result = _fast_path(func, args, kwargs, proxies)
        if result is not NotImplemented:
            return result
    return _call(
        func, args, kwargs, lambda p: p.value() if isinstance(p.source, PickedExperts) else p
    )


class NoMemoryError(SliceError, NotImplementedError):
    """Something asked for the address of a split weight.

    It is also a `NotImplementedError`, and so a `RuntimeError`, because PEFT and TRL catch those
    when they only want to know which tensors share memory.
    """


def _readable_memory(proxy: Proxy) -> Tensor:
    """A host copy of a detached proxy, for savers such as safetensors, which read by address."""
    if proxy.tracked:
        raise NoMemoryError(f"{proxy.source.split.path}: {NO_MEMORY}")
    proxy.source.check_readable()
    return proxy.value(proxy.source.host_copy())


def _wrap_views(
    proxy: Proxy, result: Any, whole: Tensor, view: View, transposed: bool | None = None
) -> Any:
    """`result`, with a proxy in place of each tensor in it that is a view of `whole`."""
    if isinstance(result, Tensor) and internals.share_storage(result, whole):
        keeps_flag = result.requires_grad == whole.requires_grad
        tracked = proxy.tracked and torch.is_grad_enabled() and keeps_flag
        if transposed is None and (part := _as_slice(proxy, result)):
            return proxy.make(part, shell_of(result), (), tracked, False)
        return proxy.make(proxy.source, shell_of(result), (*proxy.views, view), tracked, transposed)
    if type(result) in (tuple, list):
        return type(result)(
            _wrap_views(proxy, item, whole, lambda t, i=i: view(t)[i])  # type: ignore[misc]
            for i, item in enumerate(result)
        )
    return result


def _can_slice(proxy: Proxy) -> bool:
    """Whether it is a whole weight of floats, so that a `Slice` can stand for its rows."""
    source = proxy.source
    return type(source) is Source and not proxy.views and source.split.quantization is None


def _as_slice(proxy: Proxy, view: Tensor) -> Slice | None:
    """The slice of the weight that a view of it amounts to, whichever function made the view."""
    source = proxy.source
    if not (_can_slice(proxy) and view.numel() and view.is_contiguous()):
        return None
    entry = source.split.shape[1:]
    start, misaligned = divmod(int(view.storage_offset()), math.prod(entry))
    is_cast = view.dtype != source.split.weight_dtype(source.leaves)
    if misaligned or is_cast or view.is_conj() or entry not in (view.shape, view.shape[1:]):
        return None
    index = start if view.shape == entry else range(start, start + len(view))
    return Slice(source.split, source.leaves, index, is_data=source.is_data)


def _entry(proxy: Proxy, index: int) -> Proxy:
    """`weight[index]`, without the general search for a view: a loop over experts repeats it."""
    source, (count, *entry) = proxy.source, proxy.source.split.shape
    if not -count <= index < count:
        raise IndexError(f"index {index} is out of bounds for dimension 0 with size {count}")
    shell = torch.empty(entry, dtype=source.split.weight_dtype(source.leaves), device="meta")
    part = Slice(source.split, source.leaves, index % count, is_data=source.is_data)
    return proxy.make(part, shell, (), proxy.tracked and torch.is_grad_enabled(), False)


def _as_view_proxy(func: Function, args: Args, kwargs: Kwargs, proxies: list[Proxy]) -> Any:
    """A proxy for a common view, worked out from the shape alone; or else `NotImplemented`."""
    if func not in _VIEWS or len(proxies) != 1 or not args or args[0] is not proxies[0]:
        return NotImplemented
    proxy = proxies[0]
    if func is Tensor.__getitem__:
        keys = args[1] if isinstance(args[1], tuple) else args[1:]
        if not all(map(_is_basic, keys)):
            return NotImplemented
        keys = tuple(operator.index(k) if hasattr(k, "__index__") else k for k in keys)
        if len(keys) == 1 and type(keys[0]) is int and _can_slice(proxy):
            return _entry(proxy, keys[0])
        rest: Args = keys if len(keys) == 1 else (keys,)
    elif not kwargs and all(type(item) is int for item in args[1:]):
        rest = args[1:]
    else:
        rest, kwargs = _frozen_arguments(args[1:], kwargs)
        if any(isinstance(item, Tensor) for item in internals.tree_leaves((rest, kwargs))):
            return NotImplemented
    shell = shell_of(proxy)
    result = func(shell, *rest, **kwargs)
    if result is shell:
        return proxy
    if not internals.share_storage(result if isinstance(result, Tensor) else result[0], shell):
        return NotImplemented
    swaps = _swaps_last_axes(func, rest, shell.dim()) and not kwargs
    transposed = None if proxy.transposed is None or not swaps else not proxy.transposed
    return _wrap_views(
        proxy, result, shell, lambda tensor: func(tensor, *rest, **kwargs), transposed
    )


def _swaps_last_axes(func: Function, args: Args, ndim: int) -> bool:
    if func in (Tensor.transpose, torch.transpose):
        return ndim > 1 and {dim % ndim for dim in args} == {ndim - 2, ndim - 1}
    return func in _TRANSPOSES and (ndim == 2 or (ndim > 2 and func in _MATRIX_TRANSPOSE))


def _frozen_arguments(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments with lists and arrays copied, since a view reads them again at each use."""
    return internals.tree_map_only(np.ndarray, np.copy, (args, kwargs))


def _is_basic(key: object) -> bool:
    """Whether indexing with `key` gives a view."""
    if isinstance(key, Tensor):
        return key.dim() == 0 and key.dtype in (torch.int32, torch.int64)
    return not isinstance(key, bool) and isinstance(key, Integral | slice | EllipsisType | None)


def _fast_path(func: Function, args: Args, kwargs: Kwargs, proxies: list[Proxy]) -> Any:
    """Run an operation that has a fast path. A split bias is small, so it is assembled."""
    if func not in FAST_PATHS:
        return NotImplemented
    with internals.without_torch_function():
        weights = [(proxy, proxy.shape) for proxy in proxies if proxy.dim() > 1]
    if len(weights) != 1 or isinstance(kwargs.get("out"), Proxy):
        return NotImplemented
    weight, shape = weights[0]
    if weight.transposed is None or (torch.is_grad_enabled() and not weight.tracked):
        return NotImplemented
    weight.source.check_readable()
    operand = Operand(weight.source, weight.transposed, shape)

    def swap(item: object) -> object:
        if item is weight:
            return operand
        return item.value() if isinstance(item, Proxy) else item

    if func is Tensor.addmm_ and isinstance(args[0], Proxy):
        return NotImplemented
    result = FAST_PATHS[func](*map(swap, args), **{key: swap(item) for key, item in kwargs.items()})
    if result is not NotImplemented and func is not Tensor.__getitem__:
        weight.source.split.uses.add("product")
    if not isinstance(result, PickedExperts):
        return result
    return weight.make(result, shell_of(result.leaves[0]), (), torch.is_grad_enabled(), False)


def _from_metadata(func: Function, args: Args, kwargs: Kwargs, proxies: list[Proxy]) -> Any:
    """An operation that needs only the shape, dtype and device, or a cast of a slice."""
    if not args or not (func in _CASTS or func in _FACTORIES or func in _LIKE):
        return NotImplemented
    first, others = args[0], list(args[1:])
    if func in _CASTS:
        others = [item.new_empty(0) if isinstance(item, Proxy) else item for item in others]
    if not isinstance(first, Proxy):
        return func(first, *others, **kwargs) if func in _CASTS else NotImplemented
    probe = torch.empty(0, dtype=first.dtype, device=first.device)
    if func in _FACTORIES:
        return func(probe, *others, **kwargs)
    if func in _LIKE:
        like = probe.new_empty(()).expand(first.shape)
        return func(like, *others, **kwargs) if first.is_contiguous() else NotImplemented
    if "memory_format" in kwargs:
        return NotImplemented
    cast, source = func(probe, *others, **kwargs), first.source
    if cast is probe:
        return first
    if not isinstance(source, Slice) or first.views or cast.device != probe.device:
        return NotImplemented
    source.check_readable()
    with torch.set_grad_enabled(first.tracked and torch.is_grad_enabled()):
        return source.read(cast.dtype)  # with no copy in the weight's own dtype on the way


def _on_copies(func: Function, args: Args, kwargs: Kwargs, proxies: list[Proxy]) -> Any:
    """Run on assembled copies, then write back those that changed.

    A copy's version counter shows whether it was written to. The function's name would not, since
    `_foreach_add_`, `out=` and `inplace=True` all write.
    """
    sources = _sources_to_copy(proxies)
    recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(recording):  # so copies have versions
        copies = {source: source.read() for source in dict.fromkeys(sources.values())}
        values = {}
        for proxy in proxies:
            source = sources[proxy.source]
            whole = copies[source]
            part = whole if source is proxy.source else proxy.source.within(whole)
            values[id(proxy)] = proxy.value(part)
    before = {s: (internals.version(c), internals.history(c)) for s, c in copies.items()}
    result = _call(func, args, kwargs, lambda proxy: values[id(proxy)])

    written = [s for s, copy in copies.items() if internals.version(copy) != before[s][0]]
    if getattr(func, "__module__", None) == _COLLECTIVES:  # they bump no version
        if isinstance(result, dist.Work):
            result.wait()
        written = [s for s, copy in copies.items() if not torch.equal(copy, s.read())]
    for source in written:
        source.check_writable()
        if internals.history(copies[source]) is not before[source][1]:
            raise source.refusal(
                "autograd cannot record a write to a weight. Write under torch.no_grad()."
            )
        if func in _RESTRIDES or any(values[id(p)].shape != p.shape for p in proxies):
            raise source.refusal(
                "a split weight cannot be reshaped in place. Use grow(), or merge() first."
            )
    for source in written:
        is_plain = len(sources) == 1 and func in _SETTERS and source.split.region_dtypes
        assigned = _assigned_mask(func, args, kwargs, copies[source]) if is_plain else None
        source.write(copies[source], assigned)

    for proxy in proxies:
        if result is values[id(proxy)]:
            return proxy
    if len(values) > 1 or written:
        return result
    whole, (args, kwargs) = copies[proxies[0].source], _frozen_arguments(args, kwargs)
    return _wrap_views(proxies[0], result, whole, lambda t: _call(func, args, kwargs, lambda _: t))


@torch.no_grad()
def _assigned_mask(func: Function, args: Args, kwargs: Kwargs, like: Tensor) -> Tensor:
    """A mask of the elements that one of `_SETTERS` assigns, even if to the value that they had."""
    unknown = torch.full_like(like, torch.nan)
    _call(func, args, kwargs, lambda proxy: proxy.value(unknown))
    return ~unknown.isnan()


def _sources_to_copy(proxies: list[Proxy]) -> dict[Source, Source]:
    """What to copy for each proxy's source. Parts of one weight share one copy."""
    groups: dict[int, set[Source]] = {}
    for proxy in proxies:
        proxy.source.check_readable()
        groups.setdefault(proxy.source.identity, set()).add(proxy.source)
    sources: dict[Source, Source] = {}
    for group in groups.values():
        first = min(group, key=lambda source: source.is_data)
        sources |= dict.fromkeys(group, first if len(group) == 1 else first.whole_weight())
    return sources


def _call(func: Function, args: Args, kwargs: Kwargs, substitute: Callable[[Proxy], Tensor]) -> Any:
    args, kwargs = internals.tree_map_only(Proxy, substitute, (args, kwargs))
    return func(*args, **kwargs)
