"""MLX's side of saving and loading."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import cast

import mlx.core as mx

from slicenn._core.errors import SliceError
from slicenn._core.files import encoding
from slicenn._core.files.encoding import File, FileOrStream, IndexArrays
from slicenn._core.files.manifest import Manifest
from slicenn._core.model.editor import LeafWrite
from slicenn.mlx._module.weights import Leaf, Weight
from slicenn.mlx._storage.arrays import as_index, index, owned
from slicenn.mlx._surgery.editor import Editor


class Store(Editor):
    """See `slicenn._core.files.store`."""

    def exported(self, leaf: Leaf) -> mx.array:
        return leaf.array

    def write(
        self, file: FileOrStream, contents: Manifest, tensors: Mapping[str, mx.array]
    ) -> None:
        _refuse_float64(key for key, array in tensors.items() if array.dtype == mx.float64)

        def save(path: str, indices: IndexArrays, metadata: dict[str, str]) -> None:
            arrays = {key: mx.array(array) for key, array in indices.items()}
            mx.save_safetensors(path, {**tensors, **arrays}, metadata)

        encoding.write(file, contents, save)

    def read(self, file: File, contents: Manifest) -> dict[str, mx.array]:
        _refuse_float64(key for key, stored in contents.tensors.items() if stored.dtype == "F64")
        tensors = cast(dict[str, mx.array], mx.load(os.fspath(file), format="safetensors"))
        mx.eval(tensors)
        return tensors

    def check_writable(self, weight: Weight) -> None:
        if weight.split is not None:
            weight.split.check_enabled()

    def write_leaf(self, leaf: Leaf, write: LeafWrite, values: mx.array) -> None:
        old = leaf.array
        values = values if write.key is None else values.transpose(write.order)
        values = (values[as_index(write.pick)] if write.pick else values).astype(old.dtype)
        if write.into:
            new = mx.array(old)
            new[as_index(write.into)] = values
        else:
            new = mx.array(mx.broadcast_to(values, old.shape))
        for elements in write.keep:
            new[index(elements)] = old[index(elements)]
        with self._changing(leaf.weight):
            leaf.weight.substitute(leaf.name, owned(new))

    def note_in_file(self, leaves: Iterable[Leaf]) -> None:
        """No adapter library for MLX asks."""


def _refuse_float64(keys: Iterable[str]) -> None:
    for key in keys:
        raise SliceError(f"{key}: MLX has no files of float64. Cast the model to float32 to save.")
