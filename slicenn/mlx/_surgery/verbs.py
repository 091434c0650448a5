"""`split`, `grow` and `merge`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError, about
from slicenn._core.index import Array
from slicenn._core.model import surgery
from slicenn._core.region import RegionLike
from slicenn.mlx._compat.quantized import QUANTIZED
from slicenn.mlx._module.weights import Weight
from slicenn.mlx._storage.layout import layouts
from slicenn.mlx._surgery import rebuild
from slicenn.mlx._surgery.editor import Editor
from slicenn.mlx._surgery.optimizers import Optimizers

Init = Array | Sequence[object] | float | Callable[[mx.array], Array] | None


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike],
    *,
    dtype: mx.Dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Give each named region of a parameter an array of its own. What is left over is `rest`.

    Examples:
        >>> from slicenn.mlx import at, leaves, split
        >>> model = nn.Sequential(nn.Embedding(100, 8))
        >>> split(model, "layers.0", {"digits": at[10:20]})
        >>> {address: array.shape for address, array in leaves(model).items()}
        {'layers.0.weight:rest': (90, 8), 'layers.0.weight:digits': (10, 8)}

    Outputs and gradients stay as they were, and the leaves are frozen if the parameter was. A
    second split takes its regions from `rest`. On a quantized layer the regions must be whole
    rows: they become trainable floats, and `rest` stays packed.

    Args:
        model: Changed in place.
        path: The dotted path of a parameter, or of a linear, convolution or embedding layer
            (`""` for the model itself); globs are allowed. For a layer, regions of whole output
            units take their bias entries with them.
        regions: Name to region, in MLX's layout of the weight.
        dtype: A wider dtype to store these regions in. The layer computes as before.
        optimizer: One or a list, to carry the parameter's group and state over to its leaves.

    Raises:
        SliceError: If the path or a region does not fit, regions overlap, another module holds the
            same array, or an optimizer's state cannot be divided.
    """
    surgery.split(Editor(model, optimizer, path), path, regions, dtype)


def grow(
    model: nn.Module,
    path: str,
    count: int,
    *,
    name: str = "new",
    axis: int = 0,
    init: Init = None,
    dtype: mx.Dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Make a weight `count` entries longer along `axis`. They train, and nothing is frozen.

    Examples:
        >>> from slicenn.mlx import grow
        >>> head = nn.Linear(8, 10)
        >>> grow(head, "", 2, name="task2", init=nn.init.normal(std=0.02))
        >>> head(mx.ones(8)).shape
        (12,)

    A layer's bias gains zeros when its outputs grow. A quantized layer can grow only by rows.

    Args:
        model: Changed in place.
        path: A parameter or layer, as in `split`.
        count: The number of new classes, rows or channels.
        name: The region that holds them; each growth of one weight needs its own.
        axis: An axis in MLX's layout, where a convolution's input channels are `-1`.
        init: An array that broadcasts to the new entries, or an initializer such as those of
            `nn.init`. Without one, entries along axis 0 are the mean of the old, others zero.
        dtype: A wider dtype to store the region in.
        optimizer: One or a list, in which the region joins its weight's group with fresh state.

    Raises:
        SliceError: If the name is taken, `count`, `axis` or `init` does not fit, or the layer
            cannot grow so: a grouped convolution, a kernel axis, a norm. Also where `split` does.
    """
    surgery.grow(Editor(model, optimizer, path), path, count, name, axis, init, dtype)


def merge(
    model: nn.Module,
    path: str | None = None,
    *,
    optimizer: Optimizers = None,
    requantize: bool | None = None,
) -> None:
    """Join the leaves into plain arrays again, and give the layers their stock classes back.

    Examples:
        >>> from slicenn.mlx import SlicedEmbedding, at, merge
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> merge(table)
        >>> type(table) is nn.Embedding, list(table.parameters())
        (True, ['weight'])

    A weight trains afterwards if any of its leaves did. Wider regions are rounded to its dtype.

    Args:
        model: Changed in place.
        path: Merge only this parameter, or what is under this module; globs are allowed.
        optimizer: One or a list. It must hold a weight's leaves in one group, equally far along.
        requantize: Required for a quantized layer. `False` makes it a layer of floats. `True`
            packs the regions' rows, which loses precision, and leaves the other rows as they are.

    Raises:
        SliceError: If the path matches nothing, a quantized layer lacks `requantize`, or the
            optimizer treats a weight's leaves differently.
    """
    editor = Editor(model, optimizer, path)
    chosen, editor.requantize = surgery.to_merge(editor.index, path), requantize
    merging = [weight for weight in chosen if weight.layout is not None]
    packed = [weight for weight in merging if weight.quantized]
    for weight in packed:
        with about(weight.path):
            _check_choice(weight, requantize, merging)
    surgery.merge(editor, chosen)
    for weight in () if requantize else packed:
        rebuild.dequantized(weight.module)


def _check_choice(weight: Weight, requantize: bool | None, merging: list[Weight]) -> None:
    if not isinstance(requantize, bool):
        raise SliceError(
            "it is quantized, and its regions are floats. Pass requantize=False to make the whole "
            "layer floats, or requantize=True to pack the regions' rows with some loss."
        )
    module = weight.module
    left = set(layouts(module)) - {other.name for other in merging if other.module is module}
    if not requantize and left:
        raise SliceError(
            f"its layer would change class while {left.pop()!r} is still split. Give the layer's "
            "path."
        )
    if not requantize and module._slicenn_plain not in QUANTIZED:
        raise SliceError(
            f"a {type(module).__name__} has no stock layer of floats to become. Pass "
            "requantize=True, or leave it split."
        )
