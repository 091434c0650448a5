"""What `layer.weight` gives when the weight is split."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn.mlx._kernels.linear import linear
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._storage.state import Parts, splits


class _Watched(mx.array):
    """An array that stands for some leaves, until it is edited in place."""

    _parts: Parts | None

    def _edit(self, operation: str, *args: object) -> None:
        getattr(mx.array, operation)(self, *args)
        self._parts = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return mx.array(self).__reduce_ex__(protocol)


def _editing(operation: str) -> Callable[..., Any]:
    def method(self: _Watched, *args: object) -> _Watched:
        self._edit(operation, *args)
        return self

    return method


_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul"
for _name in _IN_PLACE.split():
    setattr(_Watched, f"__{_name}__", _editing(f"__{_name}__"))


class WeightProxy(_Watched):
    """The assembled weight, which costs nothing until its values are needed.

    Writes in place reach the leaves. `weight[ids]` and `x @ weight.T` take the fast paths.
    """

    def __init__(self, owner: nn.Module, name: str) -> None:
        parts = splits(owner)[name].values(owner)
        if parts.split.quantized:
            raise _no_single_array(parts)
        super().__init__(assemble(parts))
        self._owner, self._name = weakref.ref(owner), name
        self._parts = parts

    def _edit(self, operation: str, *args: object) -> None:
        owner, read = self._owner(), self._parts
        if read is not None:
            read.split.check_enabled()
        super()._edit(operation, *args)
        if owner is None or read is None or self._name not in splits(owner):
            return
        # As with a stock layer, an array that the layer has replaced since is on its own.
        now = splits(owner)[self._name].read(owner)
        if list(map(id, now.leaves)) == list(map(id, read.leaves)):
            owner._slicenn_assign(self._name, self)
            self._parts = splits(owner)[self._name].read(owner)

    def __getitem__(self, key: Any) -> mx.array:
        if self._parts is not None and self.ndim == 2 and isinstance(key, mx.array):
            return lookup(key, self._parts)
        return super().__getitem__(key)

    @property
    def T(self) -> mx.array:
        plain = self.transpose()
        return plain if self._parts is None or self.ndim != 2 else _Transposed(plain, self._parts)


class _Transposed(_Watched):
    """`weight.T`. Python asks a subclass first, so `x @ weight.T` arrives here."""

    def __init__(self, values: mx.array, parts: Parts) -> None:
        super().__init__(values)
        self._parts = parts

    def __rmatmul__(self, x: mx.array) -> mx.array:
        return mx.matmul(x, self) if self._parts is None else linear(x, self._parts)


class Outline:
    """The `weight` attribute of a split quantized layer: the sizes that mlx-lm reads, no values."""

    def __init__(self, parts: Parts) -> None:
        packed = parts.rest.leaf
        self._parts, self.dtype, self.ndim = parts, packed.dtype, packed.ndim
        self.shape = (parts.split.partition.shape[0], packed.shape[1])
        self.size = self.shape[0] * self.shape[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _no_single_array(self._parts)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _no_single_array(self._parts)

    __getitem__ = __setitem__ = __array__ = __mlx_array__ = _refuse

    def __repr__(self) -> str:
        return f"<{_no_single_array(self._parts)}>"


def _no_single_array(parts: Parts) -> SliceError:
    return SliceError(
        f"{parts.split.path}: it is partly packed and partly floats, so it has no single array. "
        "Call the layer, or merge() with requantize=True or False first."
    )
