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

    Both back ends read the file. An older file of that name stays until the new one is complete.

    Args:
        model: Not changed.
        file: A safetensors file to write, in a folder that exists, or a binary file object.
        selectors: Which leaves to save. Without any: the named regions, and every parameter
            that differs from what it was when slicenn first changed the model.

    Raises:
        SliceError: If there is nothing to save, a selector matches nothing, a leaf is packed or
            float64, or the folder is missing.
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

    Regions that the model lacks are made, and those it has are overwritten. A file that does not
    fit changes nothing, and `unload` takes back one that does.
    Convolutions saved from torch are transposed to MLX's axis order.

    Args:
        model: Changed in place. Its layers may be quantized where the file has whole rows, whole
            columns or blocks.
        file: Written by `save_regions` or `save_tokens`, in MLX or torch. A dict of file to
            strength makes each element `base + sum(strength * (saved - base))`.
        paths: The file's paths to this model's, as in `{"0": "layers.0"}`. A module's path
            stands for all that is under it.
        check_base: Whether to refuse a model that is not the file's base. The same base in
            another precision, or quantized, is accepted.

    Raises:
        SliceError: If the file is damaged, or does not fit the model's paths, shapes, regions or
            base values.
    """
    editor = Editor(model)
    with editor.rollback.on_error():
        load_file.load_regions(editor, file, paths, check_base)
