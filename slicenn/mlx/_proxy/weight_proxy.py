"""What `layer.weight` gives when the weight is split."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn.mlx._kernels.linear import linear
from slicenn.mlx._kernels.lookup import lookup
from slicenn.mlx._storage.assemble import assemble
from slicenn.mlx._storage.state import SplitValues, splits


class _SplitArray(mx.array):
    """An array that remembers the leaves it was assembled from, until it is edited in place."""

    _values: SplitValues | None

    def _edit(self, operation: str, *args: object) -> None:
        getattr(mx.array, operation)(self, *args)
        self._values = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return mx.array(self).__reduce_ex__(protocol)


def _editing(operation: str) -> Callable[..., _SplitArray]:
    """A method for an in-place operator, which goes through `_edit`."""

    def method(self: _SplitArray, *args: object) -> _SplitArray:
        self._edit(operation, *args)
        return self

    return method


_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul"
for _name in _IN_PLACE.split():
    setattr(_SplitArray, f"__{_name}__", _editing(f"__{_name}__"))


class WeightProxy(_SplitArray):
    """The assembled weight, which costs nothing until its values are needed.

    Writes in place reach the leaves. `weight[ids]` and `x @ weight.T` take the fast paths.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        values = splits(module)[name].in_effect(module)
        if values.split.quantized:
            raise _no_single_array(values)
        super().__init__(assemble(values))
        self._module, self._name = weakref.ref(module), name
        self._values = values

    def _edit(self, operation: str, *args: object) -> None:
        module, read = self._module(), self._values
        if read is not None:
            read.split.check_enabled()
        super()._edit(operation, *args)
        if module is None or read is None or self._name not in splits(module):
            return
        # As with a stock layer, an array that the layer has replaced since is on its own.
        now = splits(module)[self._name].read(module)
        if list(map(id, now.leaves)) == list(map(id, read.leaves)):
            module._slicenn_assign(self._name, self)
            self._values = splits(module)[self._name].read(module)

    def __getitem__(self, key: Any) -> mx.array:
        if self._values is not None and self.ndim == 2 and isinstance(key, mx.array):
            return lookup(key, self._values)
        return super().__getitem__(key)

    @property
    def T(self) -> mx.array:
        plain = self.transpose()
        return plain if self._values is None or self.ndim != 2 else _Transposed(plain, self._values)


class _Transposed(_SplitArray):
    """`weight.T`. Python asks a subclass first, so `x @ weight.T` arrives here."""

    def __init__(self, transposed: mx.array, values: SplitValues) -> None:
        super().__init__(transposed)
        self._values = values

    def __rmatmul__(self, x: mx.array) -> mx.array:
        return mx.matmul(x, self) if self._values is None else linear(x, self._values)


class PackedWeightOutline:
    """`layer.weight` of a split quantized layer: only the shape and dtype, which mlx-lm reads."""

    def __init__(self, values: SplitValues) -> None:
        packed = values.rest.leaf
        self._values, self.dtype, self.ndim = values, packed.dtype, packed.ndim
        self.shape = (values.split.partition.shape[0], packed.shape[1])
        self.size = self.shape[0] * self.shape[1]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _no_single_array(self._values)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _no_single_array(self._values)

    __getitem__ = __setitem__ = __array__ = __mlx_array__ = _refuse

    def __repr__(self) -> str:
        return f"<{_no_single_array(self._values)}>"


def _no_single_array(values: SplitValues) -> SliceError:
    return SliceError(
        f"{values.split.path}: it is partly packed and partly floats, so it has no single array. "
        "Call the layer (not a method of it that was kept from before the split), or merge() with "
        "requantize=True or False first."
    )
