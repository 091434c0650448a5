"""MLX's side of saving and loading."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from slicenn._core.errors import SliceError
from slicenn._core.files import manifest
from slicenn._core.files.loading import LeafWrite
from slicenn._core.files.manifest import File, FileOrStream, Manifest
from slicenn._core.partition import REST
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage.arrays import as_index, owned
from slicenn.mlx._storage.routes import store
from slicenn.mlx._surgery.editor import Editor


class Store(Editor):
    """See `slicenn._core.files.transfer`."""

    def statistics(self) -> dict[str, tuple[nn.Module, mx.array]]:
        return {path: (w.module, w.array(REST)) for w in self.index.statistics for path in w.paths}

    def set_statistic(self, module: nn.Module, name: str, values: mx.array) -> None:
        store(module, (name,), values.astype(module[name].dtype))

    def exported(self, leaf: Leaf) -> mx.array:
        return leaf.array

    def write(
        self, file: FileOrStream, contents: Manifest, tensors: Mapping[str, mx.array]
    ) -> None:
        _refuse_float64(key for key, array in tensors.items() if array.dtype == mx.float64)

        def save(path: str, indices: Mapping[str, Any], metadata: dict[str, str]) -> None:
            arrays = {key: mx.array(array) for key, array in indices.items()}
            mx.save_safetensors(path, {**tensors, **arrays}, metadata)

        manifest.write(file, contents, save)

    def read(self, file: File, contents: Manifest) -> dict[str, mx.array]:
        _refuse_float64(key for key, stored in contents.tensors.items() if stored.dtype == "F64")
        tensors: Any = mx.load(os.fspath(file), format="safetensors")
        mx.eval(tensors)
        return tensors

    def check_writable(self, weight: Weight) -> None:
        weight.parts.split.check_enabled()

    def write_leaf(self, leaf: Leaf, write: LeafWrite, values: mx.array) -> None:
        weight, array = leaf.weight, mx.array(leaf.array)
        values = values if write.key is None else values.transpose(write.order)
        values = (values[as_index(write.pick)] if write.pick else values).astype(array.dtype)
        if write.into:
            array[as_index(write.into)] = values
        else:
            array = mx.array(mx.broadcast_to(values, array.shape))
        for key in (as_index(elements.key()) for elements in write.keep):
            array[key] = leaf.array[key]
        weight.set(leaf.name, owned(array))

    def note_in_file(self, leaves: Iterable[Leaf]) -> None:
        """No adapter library for MLX asks."""


def _refuse_float64(keys: Iterable[str]) -> None:
    for key in keys:
        raise SliceError(f"{key}: MLX has no files of float64. Cast the model to float32 to save.")
