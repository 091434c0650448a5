"""The verbs that make, merge and remove regions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.model import choosing, surgery, undoing
from slicenn._core.model.choosing import By, Unit
from slicenn._core.region import Array, RegionLike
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

    As `slicenn.torch.split`, with regions in MLX's order of axes. On a quantized layer they must be
    whole rows, whole columns or blocks, and become trainable floats. It refuses an array that
    another module holds too, since that is no tie in MLX.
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

    As `slicenn.torch.choose`, and one seed makes one choice in both. The default paths are all
    linear layers and mlx-lm's `SwitchLinear`, but for the output head.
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

    As `slicenn.torch.grow`. `axis` is in MLX's order, where a convolution's input channels are
    `-1`. `init` is an array, or an initializer that returns one, like those of `nn.init`. A
    quantized layer can grow only by rows.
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

    As `slicenn.torch.merge`. `requantize=True` quantizes again only the rows that regions have
    changed. If the call is interrupted, the model still works, and calling again finishes it.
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

    As `slicenn.torch.unload`. The model's `vocab_size` follows.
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

    As `slicenn.torch.disabled`. The block may stand inside a loss function. A step that was
    compiled outside it notices it, provided that it captures `model.state`.
    """
    with undoing.disabled(ModelIndex(model), selectors):
        yield
