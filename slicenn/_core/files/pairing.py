"""Finding the weight or buffer of a model that each part of a file loads into, by its path."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, suggest
from slicenn._core.files.manifest import FileEntry, Manifest
from slicenn._core.model.weight_info import WeightInfo
from slicenn._core.model.weights import W
from slicenn._core.selector import join

Paths = Mapping[str, str] | None  # saved paths to the model's, as `load_regions` takes them
Pair = tuple[FileEntry, WeightInfo[Any]]


def paired(contents: Manifest, model: Sequence[WeightInfo[W]], paths: Paths) -> list[Pair]:
    """Each entry of the file, with each weight that it loads into."""
    _check_paths(contents, paths)
    index = path_index(model)
    pairs = [(entry, info) for entry in contents.weights for info in by_path(entry, index, paths)]
    check_distinct(pairs)
    return pairs


def paired_buffers(contents: Manifest, buffers: Sequence[W], paths: Paths) -> dict[W, str]:
    """The model's buffers that the file holds, each with its tensor's key."""
    index, found = {path: buffer for buffer in buffers for path in buffer.paths}, {}
    for key in contents.buffers:
        path, shape = mapped(key, paths), contents.tensors[key].shape
        if path not in index and key.endswith("num_batches_tracked"):
            continue  # MLX keeps no such count
        if path not in index:
            raise _absent(path, index)
        if index[path].shape != shape and key not in contents.resized_buffers:
            raise SliceError(f"{path}: {wrong_shape(shape, index[path].shape)}")
        found[index[path]] = key
    return found


def path_index(model: Sequence[WeightInfo[W]]) -> dict[str, WeightInfo[W]]:
    return {path: info for info in model for path in info.paths}


def by_path(
    entry: FileEntry, index: Mapping[str, WeightInfo[W]], paths: Paths = None
) -> list[WeightInfo[W]]:
    """The weights at an entry's paths: several, if the model does not tie what the file did."""
    wanted = [mapped(path, paths) for path in entry.paths]
    found = list(dict.fromkeys(index[path] for path in wanted if path in index))
    if not found and not entry.optional:
        raise _absent(wanted[0], index)
    return found


def check_distinct(pairs: Sequence[Pair]) -> None:
    """Raise if two entries would load into one weight."""
    seen: dict[object, FileEntry] = {}
    for entry, info in pairs:
        if seen.setdefault(info, entry) is not entry:
            raise SliceError(
                f"{info.paths[0]}: the file's {seen[info].paths[0]!r} and {entry.paths[0]!r} "
                "would both load into it. Load into a model that does not tie them."
            )


def mapped(path: str, paths: Paths) -> str:
    """`path`, with its longest beginning that is a key of `paths` replaced."""
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        if paths and ".".join(parts[:depth]) in paths:
            return join(paths[".".join(parts[:depth])], ".".join(parts[depth:]))
    return path


def wrong_shape(saved: Shape, own: Shape) -> SliceError:
    return SliceError(
        f"its shape is {own}, and the file's base has {saved}. Load onto the base that the file "
        "was trained on."
    )


def _check_paths(contents: Manifest, paths: Paths) -> None:
    if paths is None:
        return
    if not isinstance(paths, Mapping) or not all(
        isinstance(text, str) for pair in paths.items() for text in pair
    ):
        raise SliceError(
            "paths must be a dict of saved path to this model's, as in {'fc': 'head'}."
        )
    known = [path for entry in contents.weights for path in entry.paths] + [*contents.buffers]
    for key in paths:
        if key and not any(f"{path}.".startswith(f"{key}.") for path in known):
            raise SliceError(f"paths: the file has nothing at {key!r}. {suggest(key, known)}")


def _absent(path: str, known: Collection[str]) -> SliceError:
    return SliceError(
        f"{path}: the file holds it, but the model does not. Load into the model that was saved, "
        f"map it with load_regions(paths=...), or save with selectors that leave it out. "
        f"{suggest(path, known)}"
    )
