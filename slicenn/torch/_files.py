"""`save_regions` and `load_regions`: what was trained, in one small file."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from slicenn._core.files import load_file, save_file
from slicenn._core.files.encoding import FileOrStream
from slicenn._core.files.load_file import Files
from slicenn.torch._surgery.weight_editor import Editor


def save_regions(model: nn.Module, file: FileOrStream, *selectors: str) -> None:
    """Write what a fresh copy of the base model needs to become this one.

    Examples:
        >>> import os, tempfile
        >>> from slicenn import grow, save_regions, train_only
        >>> table = nn.Embedding(50_000, 64)
        >>> grow(table, "", 3)
        >>> train_only(table, "new")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(table, f"{folder}/new.safetensors")
        ...     os.path.getsize(f"{folder}/new.safetensors") < 4_000
        True

    The file is safetensors, and replaces an older one only once it is whole. On a model that DDP
    wraps or FSDP2 shards, every rank must call this, and the first one writes.

    To save from one DDP rank alone, pass `model.module`. With selectors, the file also holds the
    changed buffers of those leaves' modules.

    Args:
        model: Left as it is.
        file: A path in a folder that exists, or a binary file object.
        selectors: The leaves to save. The default is every named region, every parameter and
            buffer that differs from what it was when slicenn first changed the model, and every
            parameter that `from_pretrained` drew at random.

    Raises:
        SliceError: If there is nothing to save, a selector matches nothing, a weight has no values,
            or the folder is missing.
    """
    save_file.save(Editor(model), file, selectors)


def load_regions(
    model: nn.Module,
    file: Files,
    *,
    paths: Mapping[str, str] | None = None,
    check_base: bool = True,
) -> None:
    """Split and grow a model as a saved one was, and set the saved leaves' values and flags.

    Examples:
        >>> import copy, tempfile, torch
        >>> from slicenn import grow, load_regions, save_regions
        >>> head = nn.Linear(8, 10)
        >>> base = copy.deepcopy(head)
        >>> grow(head, "", 2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_regions(head, f"{folder}/new.safetensors", "new")
        ...     load_regions(base, f"{folder}/new.safetensors")
        >>> base.out_features, torch.equal(base.weight, head.weight)
        (12, True)

    Everything is checked before anything changes. Leaves that the model already has are set in
    place, so an optimizer or FSDP2 keeps its hold on them. Other leaves keep their flags.
    `unload` takes it all back.

    Each whole parameter that it overwrites is first copied to the host, for `unload`. If two loads
    set the same leaf, the later wins. Load growth in the order in which it was made. In a dict of
    files, regions of one name are united, and those of different names must not overlap.

    Args:
        model: Changed in place.
        file: From `save_regions` or `save_tokens`, of either back end, or a trainer's folder.
            Several go in a dict of file to strength: each element becomes
            `base + sum(strength * (saved - base))`, and grown entries load as saved.
        paths: Saved path to this model's, for parameters or for the modules above them.
        check_base: Whether to refuse a model that is not the file's base. The same base in
            another precision, or quantized, is accepted.

    Raises:
        SliceError: If the file is damaged, or does not fit the model's paths, shapes, regions or
            base values.
    """
    load_file.load_regions(Editor(model), file, paths, check_base)
