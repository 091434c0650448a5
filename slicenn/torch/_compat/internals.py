"""Calls into torch's private API, for tensors and modules. `test_internals.py` pins each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

__all__ = ["tree_leaves", "tree_map_only"]

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

PARAMETERS = "_parameters"  # the attribute that holds a module's table of parameters
DETACH = torch.ops.aten.detach.default
DEVICE_QUERY = torch.ops.prim.device.default
any_autocast = torch._C._is_any_autocast_enabled
grouped_mm = torch._grouped_mm  # what `F.grouped_mm` calls
without_torch_function = torch._C.DisableTorchFunctionSubclass


def tracing() -> bool:
    """Whether torch.compile, torch.jit, torch.func or forward-mode autograd is tracing.

    Those support only ordinary operations: no weight proxy, and no custom autograd function.
    """
    return (
        torch.compiler.is_compiling()
        or transforming()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def never_compiled(function: F) -> F:
    """Keep a function out of compiled graphs, without importing the compiler yet."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_batched(grad: Tensor) -> bool:
    """Whether `autograd.grad(..., is_grads_batched=True)` is mapping over this gradient."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def storageless(cls: type[T], like: Tensor) -> T:
    """An instance of a tensor subclass with the shape, strides and dtype of `like`, and no data.

    It must answer `DEVICE_QUERY` in `__torch_dispatch__`. Underneath it is on `meta`, so that
    `other.data = tensor`, which no override sees, raises and does not leave a null pointer.
    """
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), dtype=like.dtype, device=like.device, dispatch_device=True
    )


def pass_for_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    vars(tensor)["_is_param"] = True


def version(tensor: Tensor) -> int:
    """A count that in-place writes to the tensor, or to any view of it, increase."""
    return tensor._version


def history(tensor: Tensor) -> Node | None:
    """The `grad_fn` of a tensor or of its base. Only a write that autograd records changes it."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def is_running(sharded: FSDPModule) -> bool:
    """Whether an FSDP2 module is in the middle of its forward or backward pass."""
    return sharded._get_fsdp_state()._training_state.name != "IDLE"


def share_storage(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def writes_arguments(operator: torch._ops.OpOverload) -> bool:
    """Whether a dispatcher operator writes into a tensor that it is given."""
    return bool(operator._schema.is_mutable or operator.namespace == "c10d")


def rebuilt_from_host(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
    """How to pickle a tensor so that it returns to its device, while the pickler holds a host copy.

    `torch.load` allows this with `weights_only=True`, and applies `map_location` to it.
    """
    arguments = (tensor.cpu(), tensor.dtype, str(tensor.device), False)
    return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live, ordered table of a module's own parameters. Absent ones are None."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    module.__dict__[PARAMETERS] = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers."""
    return module._buffers


def persistent_buffer_names(module: nn.Module) -> list[str]:
    """The names of the module's own buffers that its state dict holds."""
    skipped = module._non_persistent_buffers_set
    return [name for name in module._buffers if name not in skipped]


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's children by name. Unlike `named_children`, it has each of a child's names."""
    return module._modules


def convolve(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """A convolution layer's operation, padding mode included, with another weight and no bias."""
    return layer._conv_forward(x, weight, None)


def convolves_as(layer: Any, stock: Any) -> bool:
    """Whether the layer's class keeps the stock `_conv_forward`."""
    return type(layer)._conv_forward is stock._conv_forward


class UncachedRNN(nn.RNNBase):
    """An RNN that reads its weights afresh at each call. A stock one caches them in a list."""

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        self.__dict__["_flat_weights"] = []

    def _weights_have_changed(self) -> bool:
        return False

    def flatten_parameters(self) -> None:
        """Leaves cannot be packed."""


def refresh_flat_weights(layer: nn.RNNBase) -> None:
    layer._init_flat_weights()


def sampled_products(a: Tensor, b: Tensor, rows: Tensor, starts: Tensor, columns: Tensor) -> Tensor:
    """`(a[rows] * b[columns]).sum(1)` without the gathers. Row `r` begins at `starts[r]`."""
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(a, b, columns, starts, rows, 0)


def inside_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running, as a reentrant checkpoint's does.

    Unlike `no_grad`, that turns forward-mode gradients off too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def inside_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def transforming() -> bool:
    """Whether `vmap` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()
