"""Error messages that both back ends raise."""

from __future__ import annotations

from slicenn._core.elements import Points, Shape
from slicenn._core.errors import SliceError
from slicenn._core.partition import Partition


def already_stored(name: str, dtype: object) -> SliceError:
    return SliceError(
        f"region {name!r} is already stored as {dtype}. To change that, merge() first."
    )


def bad_init(fault: str, shape: Shape) -> SliceError:
    return SliceError(
        f"init {fault}. Give a tensor of shape {shape}, or a function that fills one."
    )


def check_init_shape(given: Shape, shape: Shape) -> None:
    """Raise unless the shape `given` broadcasts to `shape`."""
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


def inside_disabled(path: str) -> SliceError:
    return SliceError(
        f"{path}: its regions are disabled, so they cannot be saved or changed. Do this outside "
        "the `with disabled(...)` block."
    )


def check_packable(partition: Partition) -> None:
    """Raise unless these regions can overlay a quantized weight."""
    if any(isinstance(elements, Points) for elements in partition.elements.values()):
        raise SliceError(
            "on a quantized layer, regions must be whole rows, whole columns or blocks. Choose "
            "those, or keep this layer as floats."
        )
    if any(growth.axis for growth in partition.growth):
        raise SliceError(
            "on a quantized layer, new entries must be whole rows. Keep this layer as floats."
        )


def packed_rest_in_file(address: str) -> SliceError:
    return SliceError(
        f"{address}: it is selected, or is no longer the base's, but these files hold no "
        "packed rows. Select the named regions, or save the whole model."
    )
