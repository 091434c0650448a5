"""Refusals of `split`, `grow` and `merge` that read the same in every back end."""

from __future__ import annotations

from slicenn._core.cells import Shape
from slicenn._core.errors import SliceError


def narrow_dtype(dtype: object, weight_dtype: object, framework: str) -> SliceError:
    return SliceError(
        f"dtype={dtype!r} is narrower than the weight's {weight_dtype}, or of another kind, so "
        f"values would change. Give a wider {framework} dtype, or none."
    )


def already_stored(name: str, dtype: object) -> SliceError:
    return SliceError(
        f"region {name!r} is already stored as {dtype}. To change that, merge() first."
    )


def bad_init(fault: str, shape: Shape) -> SliceError:
    return SliceError(
        f"init {fault}. Give a tensor of shape {shape}, or a function that fills one."
    )


def check_init_shape(given: Shape, shape: Shape) -> None:
    """`given` must broadcast to `shape`."""
    trailing = zip(given[::-1], shape[::-1], strict=False)
    if len(given) > len(shape) or any(size not in (1, full) for size, full in trailing):
        raise bad_init(f"has shape {given}", shape)


def stale_optimizer(path: str) -> str:
    """The warning of an optimizer that was left out of a change."""
    return (
        f"{path}: this optimizer holds the parameter from before a split, grow or merge, so that "
        "weight does not train. Pass optimizer= to that call, or build the optimizer after it."
    )


def cannot_train(address: str, dtype: object) -> SliceError:
    return SliceError(f"{address}: {dtype} cannot train. Narrow the selector.")
