"""The verbs that make, merge and remove regions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.index import Array
from slicenn._core.model import choosing, surgery, undoing
from slicenn._core.model.choosing import By, Unit
from slicenn._core.region import RegionLike
from slicenn.mlx._module.weights import ModelIndex
from slicenn.mlx._surgery.optimizers import Optimizers
from slicenn.mlx._surgery.weight_editor import Editor

Init = Array | Sequence[object] | float | Callable[[mx.array], Array] | None


def split(
    model: nn.Module,
    path: str,
    regions: Mapping[str, RegionLike | Callable[[mx.array], RegionLike]],
    *,
    overlay: bool = False,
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
    rows, whole columns or blocks: they become trainable floats, and `rest` stays packed.

    Args:
        model: Changed in place.
        path: The dotted path of a parameter, or of a linear, convolution or embedding layer
            (`""` for the model itself); globs are allowed. For a layer, regions of whole output
            units take their bias entries with them.
        regions: Name to region, in MLX's order of axes, or to a function of the weight that
            returns one.
        overlay: Whether `rest` is the weight's own array, untouched, with the regions over it. That
            is always so if the layer is quantized, or the regions leave no block. A later split
            follows the first.
        dtype: A wider dtype to store these regions in. The layer computes as before. The default
            is fp32 for an overlay on a half-precision weight.
        optimizer: One or a list, to carry the parameter's group and state over to its leaves.

    Raises:
        SliceError: If the path or a region does not fit, regions overlap, another module holds the
            same array, or an optimizer's state cannot be divided.
    """
    surgery.split(Editor(model, optimizer), path, regions, dtype, overlay)


def choose(
    model: nn.Module,
    *paths: str,
    share: float = 0.02,
    unit: Unit = "inputs",
    by: By = "random",
    loss: Callable[[Any, Any], mx.array] | None = None,
    batches: Iterable[Any] | None = None,
    name: str = "chosen",
    seed: int = 0,
    dtype: mx.Dtype | None = None,
    optimizer: Optimizers = None,
) -> None:
    """Make a share of each weight a trainable, overlaid region. Nothing is frozen.

    Examples:
        >>> from slicenn.mlx import choose, summary, train_only
        >>> model = nn.Sequential(nn.QuantizedLinear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        >>> choose(model, share=1 / 32)
        >>> train_only(model, "chosen")
        >>> summary(model).trainable
        74

    The arguments are those of `slicenn.torch.choose`, and one seed makes one choice in both. The
    default paths are all linear layers and mlx-lm's `SwitchLinear`, but for the output head.

    Raises:
        SliceError: If `share` is not in (0, 1], there is no linear layer, the name is taken,
            scores have the wrong shape or are not finite, or the loss reaches no weight. Also
            where `split` does.
    """
    editor = Editor(model, optimizer)
    with editor.rollback.on_error():
        choosing.choose(editor, paths, share, unit, by, loss, batches, name, seed, dtype)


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
        axis: An axis in MLX's order, where a convolution's input channels are `-1`.
        init: An array that broadcasts to the new entries, or an initializer such as those of
            `nn.init`. Without one, entries along axis 0 are the mean of the old, others zero.
        dtype: How the region is stored. The default is fp32 in a half-precision weight.
        optimizer: One or a list, in which the region joins its weight's group with fresh state.

    Raises:
        SliceError: If the name is taken, `count`, `axis` or `init` does not fit, or the layer
            cannot grow so: a grouped convolution, a kernel axis, a norm. Also where `split` does.
    """
    editor = Editor(model, optimizer)
    with editor.rollback.on_error():
        surgery.grow(editor, path, count, name, axis, init, dtype)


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
    If the call is interrupted, the model still works, and calling again finishes the merge.

    Args:
        model: Changed in place.
        path: Merge only this parameter, or what is under this module; globs are allowed. Given a
            selector of regions, only those return to `rest`, which keeps its flag.
        optimizer: One or a list. A weight's leaves that train must be in one group, equally far
            along.
        requantize: Required for a quantized layer. `False` makes it a layer of floats. `True`
            packs the rows that regions have changed, which loses precision, and leaves the others.

    Raises:
        SliceError: If the path matches nothing, a quantized layer lacks `requantize`, or the
            optimizer treats a weight's leaves differently.
    """
    undoing.merge(Editor(model, optimizer), path, requantize)


def unload(model: nn.Module, *selectors: str) -> None:
    """Remove regions, and put back what was under them, bit for bit. The default is all of them.

    Examples:
        >>> from slicenn.mlx import grow, unload
        >>> table = nn.QuantizedEmbedding(100, 64)
        >>> grow(table, "", 2)
        >>> unload(table, "new")
        >>> type(table) is nn.QuantizedEmbedding, table.num_embeddings
        (True, 100)

    Grown entries go, last first, and a model's `vocab_size` follows. A tokenizer is not touched.
    Whole parameters that a file overwrote go back to the base too, and so do running statistics.

    Raises:
        SliceError: If a region has no initial values, a later growth stays, or training or a merge
            has changed a parameter outside the regions.
    """
    editor = Editor(model)
    with editor.rollback.on_error():
        undoing.unload(editor, selectors)


@contextmanager
def disabled(model: nn.Module, *selectors: str) -> Iterator[None]:
    """A block in which the selected regions, or all of them, have their initial values.

    Examples:
        >>> from slicenn.mlx import at, disabled, leaf, split
        >>> layer = nn.Linear(4, 4, bias=False)
        >>> stock = layer.weight
        >>> split(layer, "", {"top": at[:1]})
        >>> leaf(layer, "top")[:] = 1
        >>> with disabled(layer):
        ...     mx.array_equal(layer.weight, stock).item()
        True

    Running statistics, and unsplit parameters that a file overwrote, are the base's in the block.
    Blocks nest, and may stand inside a loss function. A step that was compiled outside the block
    notices it, provided that it captures `model.state`.

    Raises:
        SliceError: If a region has no initial values, or training or a merge has changed a
            parameter outside the regions. Inside the block, saving or changing regions raises it.
    """
    with undoing.disabled(ModelIndex(model), selectors):
        yield
