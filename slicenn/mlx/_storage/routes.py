"""Finding what a module holds. MLX keeps arrays and children in nested dicts and lists."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

# The keys and list positions that lead from a module to something it holds.
Route = tuple[Any, ...]


def dotted(route: Route) -> str:
    return str(route[0]) if len(route) == 1 else ".".join(map(str, route))


def flat(tree: Any) -> dict[str, mx.array]:
    """A tree's arrays by dotted path."""
    found: dict[str, mx.array] = {}
    tree_flatten(tree, destination=found)
    return found


def fetch(module: nn.Module, route: Route) -> Any:
    found: Any = module
    for step in route:
        found = found[step]
    return found


def store(module: nn.Module, route: Route, value: Any) -> None:
    """Replace what is at `route`, past the checks that an owner makes on assignments."""
    if len(route) == 1:
        dict.__setitem__(module, route[0], value)
    else:
        fetch(module, route[:-1])[route[-1]] = value


def contents(module: nn.Module) -> Iterator[tuple[Route, Any]]:
    """All that the module holds in public, containers before what they hold. Children are ends."""

    def walk(route: Route, value: Any) -> Iterator[tuple[Route, Any]]:
        yield route, value
        if isinstance(value, dict | list) and not isinstance(value, nn.Module):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk((*route, step), inner)

    for key, value in module.items():
        if key.startswith("_"):
            continue
        if type(value) is mx.array:  # a split weight can have thousands of leaves
            yield (key,), value
        else:
            yield from walk((key,), value)
