"""`save_regions` and `load_regions`: what was trained, in one small file."""

from __future__ import annotations

from collections.abc import Mapping

import mlx.nn as nn

from slicenn._core.files import load_file, save_file
from slicenn._core.files.encoding import FileOrStream
from slicenn._core.files.load_file import Files
from slicenn.mlx._surgery.weight_editor import Editor


def save_regions(model: nn.Module, file: FileOrStream, *selectors: str) -> None:
    """Save the regions and whatever else has trained, without the frozen base.

    Examples:
        >>> import os, tempfile
        >>> from slicenn.mlx import grow, save_regions, train_only
        >>> table = nn.Embedding(10_000, 64)
        >>> grow(table, "", 2)
        >>> train_only(table, "new")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(table, f"{folder}/rows.safetensors")
        ...     os.path.getsize(f"{folder}/rows.safetensors") < 4_000
        True

    As `slicenn.torch.save_regions`, and both back ends read the file. It refuses float64, and a
    selector of quantized values.
    """
    save_file.save(Editor(model), file, selectors)


def load_regions(
    model: nn.Module,
    file: Files,
    *,
    paths: Mapping[str, str] | None = None,
    check_base: bool = True,
) -> None:
    """Give a base model the regions in a file, with their values and what is frozen of them.

    Examples:
        >>> import copy, tempfile
        >>> from slicenn.mlx import grow, load_regions, save_regions
        >>> base = nn.Linear(8, 10)
        >>> trained = copy.deepcopy(base)
        >>> grow(trained, "", 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(trained, f"{folder}/rows.safetensors", "new")
        ...     load_regions(base, f"{folder}/rows.safetensors")
        >>> base.weight.shape
        (12, 8)

    As `slicenn.torch.load_regions`. Convolutions saved from torch are transposed to MLX's axis
    order, and `paths` bridges other names, as in `{"0": "layers.0"}`. A layer may be quantized if
    the file has whole rows, whole columns or blocks of it.
    """
    editor = Editor(model)
    with editor.rollback.on_error():
        load_file.load_regions(editor, file, paths, check_base)
