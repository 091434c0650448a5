"""Refusals of `split`, `grow` and `merge` that read the same in every back end."""

from __future__ import annotations

from typing import Any

from slicenn._core.cells import Shape
from slicenn._core.errors import SliceError

_WITHOUT = "Leave out optimizer=, and build a new optimizer afterwards."


def narrow_dtype(dtype: Any, weight_dtype: Any, framework: str) -> SliceError:
    return SliceError(
        f"dtype={dtype!r} is narrower than the weight's {weight_dtype}, or of another kind, so "
        f"values would change. Give a wider {framework} dtype, or none."
    )


def already_stored(name: str, dtype: Any) -> SliceError:
    return SliceError(
        f"region {name!r} is already stored as {dtype}. To change that, merge() first."
    )


def cannot_follow(kind: str) -> SliceError:
    return SliceError(
        f"a {kind}'s other tensors and sizes cannot follow. Build a larger {kind}, and copy the "
        "values in."
    )


def lone_bias() -> SliceError:
    return SliceError("a bias cannot grow without its weight. Give the layer's path.")


def kernel_or_groups(kind: str) -> SliceError:
    return SliceError(
        "growing a kernel, or a grouped convolution, would change what the old entries compute. "
        f"Build a larger {kind}, and copy the values in."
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


def not_an_optimizer(value: Any) -> SliceError:
    return SliceError(
        f"optimizer= takes an optimizer or a list of them, not a {type(value).__name__}."
    )


def indivisible_state(optimizer: Any) -> SliceError:
    return SliceError(
        f"{type(optimizer).__name__}'s state is not kept element by element, so it cannot be "
        f"divided or joined. {_WITHOUT}"
    )


def groups_differ() -> SliceError:
    return SliceError(f"its leaves are not all in the same optimizer group. {_WITHOUT}")


def steps_differ() -> SliceError:
    return SliceError(f"its leaves have different step counts. {_WITHOUT}")


def stale_optimizer(path: str) -> str:
    """The warning of an optimizer that was left out of a change."""
    return (
        f"{path}: this optimizer holds the parameter from before a split, grow or merge, so that "
        "weight does not train. Pass optimizer= to that call, or build the optimizer after it."
    )
