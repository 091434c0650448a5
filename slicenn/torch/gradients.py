"""Changing the gradient that flows back through an activation, and not its values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slicenn._core.errors import SliceError
from slicenn._core.pickling import pickled_as
from slicenn._core.region import RegionLike
from slicenn._core.where import check_broadcast, check_factor, plain_key, where_mask
from slicenn.torch._compat import internals
from slicenn.torch._proxy.weight_proxy import WeightProxy
from slicenn.torch._training import graph


def stop_gradient(x: Tensor, where: RegionLike | None = None) -> Tensor:
    """A copy of `x` through which no gradient flows back, where selected.

    Examples:
        >>> from slicenn import at, stop_gradient
        >>> x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
        >>> stop_gradient(x, at[-1]).pow(3).sum().backward()
        >>> x.grad
        tensor([ 3., 12.,  0.])

    The zeros are exact, even if an infinite or NaN gradient arrives. They do not freeze a
    parameter, which weight decay and momentum still move: for that, `split` and `freeze`.

    Args:
        x: A floating-point or complex tensor.
        where: A region of `x`, or a boolean array that broadcasts to it. Without it, the result
            has no graph, as after `detach`.

    Raises:
        SliceError: If `x` holds integers, or `where` does not fit it.
    """
    x = _differentiable(x)
    if where is None:
        return x.detach().clone()
    return torch.where(_mask(where, x.shape, x.device), x.detach(), x)


def scale_gradient(x: Tensor, factor: float | Tensor, where: RegionLike | None = None) -> Tensor:
    """A copy of `x` whose gradient is multiplied by `factor` on the way back, where selected.

    Examples:
        >>> from slicenn import at, scale_gradient
        >>> x = torch.ones(3, requires_grad=True)
        >>> scale_gradient(x, -0.5, at[1:]).sum().backward()
        >>> x.grad
        tensor([ 1.0000, -0.5000, -0.5000])

    This is no learning rate: Adam undoes a constant scale. For that, use `param_groups`.

    Args:
        x: A floating-point or complex tensor.
        factor: A number, or a real tensor that broadcasts to `x` and gets no gradient. A negative
            one reverses the gradient, and zero gives exact zeros.
        where: As for `stop_gradient`. The default is everywhere.

    Raises:
        SliceError: If `x` holds integers, `factor` is not finite and real, or it or `where` does
            not fit.
    """
    x = _differentiable(x)
    dtype = torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32
    if isinstance(factor, Tensor) and not factor.is_complex():
        check_broadcast("factor", factor.shape, x.shape)
        scale = factor.detach().to(x.device, dtype, copy=True)
    else:
        check_factor(factor)
        scale = torch.ones((), dtype=dtype, device=x.device) * float(factor)
    if where is not None:
        scale = torch.where(_mask(where, x.shape, x.device), scale, 1)
    if not torch.compiler.is_compiling():
        return _ScaleBothWays.apply(x, scale)
    return _scale_untraced(x, scale) if internals.transforming() else _Scale.apply(x, scale)


@pickled_as("torch.valve")
@dataclass(eq=False, repr=False)
class Valve:
    """Decides what flows back through one `gate`. It starts open; each call replaces the last.

    Examples:
        >>> from slicenn import gate
        >>> x = torch.ones(3, requires_grad=True)
        >>> y, valve = gate(x)
        >>> valve.close()
        >>> valve.open()
        >>> y.sum().backward()
        >>> x.grad
        tensor([1., 1., 1.])
    """

    _shape: torch.Size
    _device: torch.device
    _replayed: bool  # whether the gate is inside a reentrant checkpoint
    _shut: bool = False
    _blocked: Tensor | None = None

    def close(self, where: RegionLike | None = None) -> None:
        """Block the gradient: all of it, as `detach` would have, or by zeros where selected.

        Examples:
            >>> from slicenn import at, gate
            >>> x = torch.ones(3, requires_grad=True)
            >>> y, valve = gate(x)
            >>> valve.close(at[:2])
            >>> y.sum().backward()
            >>> x.grad
            tensor([0., 0., 1.])

        Raises:
            SliceError: If `where` does not fit, or the gate is inside a reentrant checkpoint.
        """
        if self._replayed:
            raise SliceError(
                "this gate is inside a reentrant checkpoint, whose backward pass makes a new, open "
                "one. Checkpoint with use_reentrant=False, or gate the block's output."
            )
        self._blocked = None if where is None else _mask(where, self._shape, self._device).clone()
        self._shut = where is None

    def open(self) -> None:
        """Let the whole gradient through."""
        self._shut, self._blocked = False, None

    def __repr__(self) -> str:
        state = "closed" if self._shut else "open" if self._blocked is None else "partly closed"
        return f"<{state} valve of shape {tuple(self._shape)}>"


@internals.never_compiled  # a compiled backward pass would not see the valve change
def gate(x: Tensor) -> tuple[Tensor, Valve]:
    """A copy of `x`, and a valve that decides later what flows back through that copy.

    Examples:
        >>> from slicenn import gate
        >>> x = torch.ones(2, requires_grad=True)
        >>> y, valve = gate(x)
        >>> loss = (10 * y + x).sum()
        >>> valve.close()
        >>> loss.backward()
        >>> x.grad
        tensor([1., 1.])

    After `valve.close()`, a parameter that is reached only through the copy keeps `.grad` at
    `None`. `valve.close(where)` passes zeros where selected, and `valve.open()` passes all.

    Raises:
        SliceError: If `x` is no floating-point or complex tensor.
    """
    x = _differentiable(x)
    valve = Valve(x.shape, x.device, internals.inside_function_forward())
    return _Gate.apply(x, valve), valve


def _differentiable(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise SliceError(f"x is a {type(x).__name__}. Pass one torch tensor.")
    if not (x.is_floating_point() or x.is_complex()):
        raise SliceError(
            f"x is {x.dtype}, and integer tensors have no gradient. Convert it with .float(); for "
            "token ids, pass their embeddings."
        )
    return x.value() if isinstance(x, WeightProxy) else x


def _mask(where: RegionLike, shape: torch.Size, device: torch.device) -> Tensor:
    """What `where` selects, as a mask that broadcasts to `shape`."""
    if isinstance(where, Tensor) and where.dtype == torch.bool:
        check_broadcast("where", where.shape, shape)
        return where.to(device)
    key = plain_key(where, shape)
    if key is None:
        return _mask_from_host(where, shape, device)
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    mask[key] = True
    return mask


@internals.never_compiled
def _mask_from_host(where: RegionLike, shape: torch.Size, device: torch.device) -> Tensor:
    return torch.tensor(where_mask(where, tuple(shape)), device=device)


def _scaled(grad: Tensor, scale: Tensor) -> Tensor:
    return (torch.where(scale == 0, 0, grad) * scale).to(grad.dtype)


class _Scale(torch.autograd.Function):
    """Plain arithmetic will not do: `x - x.detach()` is NaN where `x` is infinite."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _scaled(grad, *ctx.saved_tensors), None


class _ScaleBothWays(_Scale):
    """With forward-mode gradients too. The compiler refuses a function that has them."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: object) -> Tensor:
        return _scaled(tangent, *ctx.saved_tensors)


@internals.never_compiled  # the compiler's version of a custom function cannot be vmapped
def _scale_untraced(x: Tensor, scale: Tensor) -> Tensor:
    return _ScaleBothWays.apply(x, scale)


class _Gate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, valve: Valve) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        valve = ctx.valve = inputs[1]
        graph.mark_gate(ctx, lambda: valve._shut)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.valve._shut:
            graph.keep_absent_gradients_absent(ctx)
            return None, None
        blocked = ctx.valve._blocked
        return grad if blocked is None else torch.where(blocked, 0, grad), None
