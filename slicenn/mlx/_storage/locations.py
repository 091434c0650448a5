"""Finding what a module holds. MLX keeps arrays and children in nested dicts and lists."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

# The dict keys and list positions that lead from a module to something that it holds.
Location = tuple[str | int, ...]


def dotted(location: Location) -> str:
    """The location as `parameters()` spells it, such as `stack.1`."""
    return ".".join(map(str, location))


def flat(tree: object) -> dict[str, mx.array]:
    """A tree's arrays by dotted path."""
    found: dict[str, mx.array] = {}
    tree_flatten(tree, destination=found)
    return found


def get_at(module: nn.Module, location: Location) -> Any:
    """The array, container or child module at `location`."""
    found = module
    for step in location:
        found = found[step]
    return found


def set_at(module: nn.Module, location: Location, value: mx.array | dict[str, mx.array]) -> None:
    """Replace what is at `location`, without a split module's checks on assignments."""
    if len(location) == 1:
        dict.__setitem__(module, location[0], value)
    else:
        get_at(module, location[:-1])[location[-1]] = value


def contents(module: nn.Module) -> Iterator[tuple[Location, object]]:
    """The module's public members, each container before its items. Children are not entered."""

    def walk(location: Location, value: object) -> Iterator[tuple[Location, object]]:
        yield location, value
        if isinstance(value, dict | list) and not isinstance(value, nn.Module):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk((*location, step), inner)

    for key, value in module.items():
        if key.startswith("_"):
            continue
        if type(value) is mx.array:  # a shortcut, since a split weight can have thousands of leaves
            yield (key,), value
        else:
            yield from walk((key,), value)
