"""The config fields that count a model's tokens, and the tensors whose shapes follow them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import nn

from slicenn._core.elements import Shape
from slicenn.torch._compat.configs import config_of, counts_tokens


def sizes(holders: Iterable[object]) -> list[tuple[object, str, int]]:
    """Each attribute of these configs or modules that is the size of some vocabulary."""
    return [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) is int and counts_tokens(name)
    ]


def set_sizes(holders: Iterable[object], changes: Mapping[int, int]) -> None:
    """Replace each vocabulary size that is a key of `changes` by its value."""
    for holder, name, value in sizes(holders):
        if value in changes:
            setattr(holder, name, changes[value])


def shapes_with(model: nn.Module, changes: Mapping[int, int]) -> dict[str, Shape]:
    """The tensors' shapes in an empty model of that class with other vocabulary sizes.

    There are none if a config alone does not build the class.
    """
    config = config_of(model)
    assert config is not None
    fields = config.sizes().items()
    empty = config.empty_model(
        {f: changes[size] for f, size in fields if size in changes and counts_tokens(f[-1])}
    )
    if empty is None:
        return {}
    tensors = [
        *empty.named_parameters(remove_duplicate=False),
        *empty.named_buffers(remove_duplicate=False),
    ]
    return {path: tuple(tensor.shape) for path, tensor in tensors}
