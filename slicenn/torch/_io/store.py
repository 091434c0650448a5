"""torch's side of saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from slicenn._core.errors import SliceError, about
from slicenn._core.files import encoding
from slicenn._core.files.encoding import File, FileOrStream, IndexArrays
from slicenn._core.files.manifest import Manifest
from slicenn._core.model.editor import LeafWrite
from slicenn.torch._compat import zero
from slicenn.torch._compat.distributed import gathered, is_sharded, sharded_like
from slicenn.torch._module.unsaved import note_in_file
from slicenn.torch._module.weights import Leaf, Weight
from slicenn.torch._surgery.editor import Editor


class Store(Editor):
    """See `slicenn._core.files.store`."""

    def exported(self, leaf: Leaf) -> Tensor:
        with about(leaf.weight.path):
            leaf.weight.check_has_values()
        return gathered(zero.whole(leaf.array).detach())

    def write(self, file: FileOrStream, contents: Manifest, tensors: Mapping[str, Tensor]) -> None:
        def save(path: str, indices: IndexArrays, metadata: dict[str, str]) -> None:
            # safetensors refuses views of one buffer, which an RNN's weights are on a GPU.
            separate = {
                key: t.to("cpu", copy=t.untyped_storage().nbytes() != t.nbytes).contiguous()
                for key, t in tensors.items()
            }
            arrays = {key: torch.from_numpy(array) for key, array in indices.items()}
            safetensors.torch.save_file(separate | arrays, path, metadata)

        on_first_rank(self.index.model, lambda: encoding.write(file, contents, save))

    def read(self, file: File, contents: Manifest) -> dict[str, Tensor]:
        return safetensors.torch.load_file(file)

    def check_writable(self, weight: Weight) -> None:
        weight.check_has_values()
        zero.check_not_running(weight.owners[0].module, weight.first_leaf)

    def write_leaf(self, leaf: Leaf, write: LeafWrite, values: Tensor) -> None:
        target = leaf.array
        with (
            torch.inference_mode(target.is_inference()),
            torch.no_grad(),
            zero.editing(lambda: [target]),
        ):
            values = values if write.key is None else values.permute(write.order)
            values = values[write.pick].to(target.device, target.dtype)
            whole = gathered(target)
            if write.keep:  # other threads may be reading them, so they never change for a moment
                new = whole.clone()
                new[write.into] = values
                for elements in write.keep:
                    new[elements.key()] = whole[elements.key()]
                whole.copy_(new)
            else:
                whole[write.into] = values
            if is_sharded(target):
                target.copy_(sharded_like(whole, target))

    def note_in_file(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf.weight.split is not None:
                note_in_file(leaf.weight.split, {leaf.name: leaf.array}, self.index.measurer)


def on_first_rank(model: nn.Module, write: Callable[[], None]) -> None:
    """For a distributed model, the other ranks wait for the first one, and share its failure."""
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    if not wrappers and not any(
        is_sharded(p) or zero.is_partitioned(p) for p in model.parameters()
    ):
        write()
        return
    group = wrappers[0].process_group if wrappers else dist.group.WORLD
    failure: list[Exception | None] = [None]
    if dist.get_rank(group) == 0:
        try:
            write()
        except Exception as error:
            # An error from safetensors cannot be sent as it is.
            sendable = isinstance(error, OSError | SliceError)
            failure[0] = error if sendable else OSError(f"the file was not written: {error!r}")
    dist.broadcast_object_list(failure, group=group, group_src=0)
    if failure[0] is not None:
        raise failure[0]
