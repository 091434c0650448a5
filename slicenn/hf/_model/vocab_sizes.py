"""What records a vocabulary's size besides the tables: config fields, and buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from slicenn._core.architectures import EXPERT_ROUTES, PER_TOKEN_BUFFERS, is_vocab_size_field
from slicenn._core.elements import Shape
from slicenn.torch._module.weights import set_resized
from slicenn.torch._transformers.configs import config_of


def size_fields(holders: Iterable[object]) -> list[tuple[object, str, int]]:
    """Each attribute of these configs or modules that is the size of some vocabulary."""
    return [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) is int and is_vocab_size_field(name)
    ]


def config_size(configs: Iterable[PretrainedConfig], row_count: int) -> int:
    """The size in the configs that a table is built from. Mllama's has `vocab_size + 8` rows."""
    fields = size_fields(configs)
    sizes = [size for _, name, size in fields if name == "vocab_size" or size == row_count]
    return min(sizes, key=lambda size: abs(size - row_count), default=row_count)


def shapes_with(model: PreTrainedModel, changes: Mapping[int, int]) -> dict[str, Shape]:
    """The tensors' shapes in an empty model of that class, with other vocabulary sizes.

    `changes` maps old sizes to new ones. There are no shapes if a config does not build the class.
    """
    config = config_of(model)
    assert config is not None
    fields = config.sizes().items()
    empty = config.empty_model(
        {f: changes[size] for f, size in fields if size in changes and is_vocab_size_field(f[-1])}
    )
    return {} if empty is None else {path: tuple(t.shape) for path, t in named_tensors(empty, True)}


def per_token_buffers(model: PreTrainedModel, size: int) -> Iterator[tuple[nn.Module, str, int]]:
    """The module, name and token axis of each tensor with `size` entries and nothing to train."""
    for module in model.modules():
        for name, tensor in list(named_tensors(module)):
            is_bias = isinstance(module, PreTrainedModel) and "bias" in name  # BART's
            is_listed = (is_bias or name in PER_TOKEN_BUFFERS) and not isinstance(
                tensor, nn.Parameter
            )
            is_empty = not tensor.numel()  # as half of MobileBERT's head may be
            axis = tensor.dim() - 1 if is_bias or is_empty else 0
            if (is_listed or is_empty) and tensor.dim() and tensor.shape[axis] == size:
                yield module, name, axis


def grow_buffers(model: PreTrainedModel, old_size: int, size: int) -> None:
    """Give each per-token buffer an entry for every new token."""
    for module, name, axis in per_token_buffers(model, old_size):
        old = getattr(module, name)
        if name == EXPERT_ROUTES:  # a new token goes where an old one does, to keep the balance
            new = old[torch.arange(size, device=old.device) % old_size]
        else:
            zeros = old.new_zeros((*old.shape[:axis], size - old_size, *old.shape[axis + 1 :]))
            new = torch.cat([old.detach(), zeros], axis)
        is_parameter = isinstance(old, nn.Parameter)
        set_resized(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)


def named_tensors(module: nn.Module, recurse: bool = False) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)
