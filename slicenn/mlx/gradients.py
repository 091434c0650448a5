"""Changing the gradient that flows back through an activation, and not its values."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from slicenn._core.errors import SliceError
from slicenn._core.region import RegionLike
from slicenn._core.where import check_broadcast, check_factor, where_mask
from slicenn.mlx._storage.arrays import can_train

_Pair = tuple[mx.array, mx.array]  # an activation, and the scale of its gradient


def stop_gradient(x: mx.array, where: RegionLike | None = None) -> mx.array:
    """`mx.stop_gradient` for part of an array.

    Examples:
        >>> from slicenn.mlx import at, stop_gradient
        >>> cubes = mx.grad(lambda x: (stop_gradient(x, at[-1]) ** 3).sum())
        >>> cubes(mx.array([1.0, 2.0, 3.0])).tolist()
        [3.0, 12.0, 0.0]

    As `slicenn.torch.stop_gradient`. Unlike `mx.where(mask, mx.stop_gradient(x), x)`, it stops an
    infinite or NaN gradient too.
    """
    _check_differentiable(x)
    return mx.stop_gradient(x) if where is None else scale_gradient(x, 0.0, where)


def scale_gradient(
    x: mx.array, factor: float | mx.array, where: RegionLike | None = None
) -> mx.array:
    """The values of `x`, with `factor` times the gradient where selected.

    Examples:
        >>> from slicenn.mlx import at, scale_gradient
        >>> mx.grad(lambda x: scale_gradient(x, -2, at[:1]).sum())(mx.ones(3)).tolist()
        [-2.0, 1.0, 1.0]

    As `slicenn.torch.scale_gradient`.
    """
    _check_differentiable(x)
    dtype = mx.float64 if x.dtype == mx.float64 else mx.float32
    if isinstance(factor, mx.array) and factor.dtype != mx.complex64:
        check_broadcast("factor", factor.shape, x.shape)
        scale = factor.astype(dtype)
    else:
        check_factor(factor)
        scale = mx.array(float(factor), dtype)
    if where is not None:
        scale = mx.where(_mask(where, x.shape), scale, 1)
    return _scaled(x, mx.stop_gradient(mx.broadcast_to(scale, x.shape)))


def _check_differentiable(x: object) -> None:
    if not isinstance(x, mx.array):
        raise SliceError(f"x is a {type(x).__name__}. Pass an mx.array.")
    if not can_train(x):
        raise SliceError(f"x is {x.dtype}, which has no gradient. Pass x.astype(mx.float32).")


def _mask(where: RegionLike, shape: tuple[int, ...]) -> mx.array:
    if isinstance(where, mx.array) and where.dtype == mx.bool_:  # it may be traced: leave it lazy
        check_broadcast("where", where.shape, shape)
        return where
    return mx.array(where_mask(where, shape))  # type: ignore[arg-type]


def _times(gradient: mx.array, scale: mx.array) -> mx.array:
    return mx.where(scale == 0, 0, gradient * scale).astype(gradient.dtype)


_scaled: Any = mx.custom_function(lambda x, scale: mx.array(x))


@_scaled.vjp
def _(primals: _Pair, cotangent: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    return _times(cotangent, primals[1]), mx.zeros_like(primals[1])


@_scaled.jvp
def _(primals: _Pair, tangents: _Pair) -> mx.array:
    return _times(tangents[0], primals[1])


@_scaled.vmap
def _(inputs: _Pair, axes: tuple[int | None, int | None]) -> tuple[mx.array, int]:
    """Without this rule, MLX would map the plain function and forget its gradient."""
    pairs = zip(inputs, axes, strict=True)
    batched = [x[None] if axis is None else mx.moveaxis(x, axis, 0) for x, axis in pairs]
    return _scaled(*mx.broadcast_arrays(*batched)), 0
