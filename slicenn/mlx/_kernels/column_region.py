"""The product with a matrix of floats that has one region of whole columns over it.

That is what `choose` makes by default. On few tokens, a step's time depends on the number of
operations, and this hand-written gradient needs fewer than MLX would derive. It also gives the
region a contiguous gradient, which is quicker to step. `jvp` and `vmap` use the plain function.
"""

from __future__ import annotations

from typing import Any

import mlx.core as mx

_Inputs = tuple[mx.array, mx.array, mx.array, mx.array]
_Outputs = tuple[mx.array, mx.array]


def times_with_columns(x: mx.array, base: mx.array, region: mx.array, which: mx.array) -> mx.array:
    """`x @ weight.T`, where `weight` is `base` with `region` in the columns `which`.

    The three arrays of values must have the same real dtype.
    """
    flat = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out, _ = _product(flat, base, region, mx.broadcast_to(which, (len(flat), len(which))))
    return out.reshape(*x.shape[:-1], len(base))


def _zeroed(x: mx.array, which: mx.array) -> mx.array:
    return mx.put_along_axis(x, which, mx.array(0, x.dtype), -1)


def _forward(x: mx.array, base: mx.array, region: mx.array, which: mx.array) -> _Outputs:
    """The region's inputs are an output too, so that the backward pass need not keep all of `x`."""
    which = mx.stop_gradient(which)  # `jvp` would give every argument a tangent
    inputs = mx.take_along_axis(x, which, -1)
    return mx.addmm(_zeroed(x, which) @ base.T, inputs, region.T), inputs


def _backward(primals: _Inputs, cotangents: _Outputs, outputs: _Outputs) -> _Inputs:
    """MLX evaluates only the gradients that were asked for, so a frozen `base` costs none."""
    x, base, region, which = primals
    grad_out, grad_inputs = cotangents
    grad_x = mx.put_along_axis(grad_out @ base, which, mx.addmm(grad_inputs, grad_out, region), -1)
    transposed = grad_out.T
    return grad_x, transposed @ _zeroed(x, which), transposed @ outputs[1], which


_product: Any = mx.custom_function(_forward)
_product.vjp(_backward)
