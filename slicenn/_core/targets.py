"""Which weights the `path` of `split`, `grow` or `merge` names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from slicenn._core.errors import SliceError, suggest
from slicenn._core.selector import Entry, join, matches, select


class Owned(Protocol):
    """A back end's weight. Each of its places has a `module`, `name`, `module_path` and `path`."""

    @property
    def places(self) -> Sequence[Any]: ...


W = TypeVar("W", bound=Owned)
IsLayer = Callable[[Any], Any]  # true of a linear, convolution or embedding module


def check_path(path: Any) -> None:
    if not isinstance(path, str):
        raise SliceError(
            f"a path is a dotted string, not a {type(path).__name__}. Pass a name from "
            "model.named_modules(), or the path of a parameter."
        )


def named(weights: Sequence[W], path: str, is_layer: IsLayer) -> list[tuple[W, bool]]:
    """The weights that `path` names, each with whether it named the layer and not the parameter."""
    check_path(path)
    found = []
    for weight in weights:
        layers = [p for p in weight.places if matches(p.module_path, path) and is_layer(p.module)]
        if any(place.name == "weight" for place in layers):
            found.append((weight, True))
        elif not layers and any(matches(place.path, path) for place in weight.places):
            found.append((weight, False))
    return found


def beneath(weights: Sequence[W], path: str, biases: Callable[[W], Iterable[W]]) -> list[W]:
    """The weights at or under `path`, with the biases of the layers among their owners."""
    check_path(path)
    listed = [Entry(tuple(place.path for place in w.places), None, w) for w in weights]
    chosen = [entry.value for entry in select(listed, [path])]
    layers = [w for w in chosen if any(matches(place.module_path, path) for place in w.places)]
    return list(dict.fromkeys(chosen + [bias for weight in layers for bias in biases(weight)]))


def no_match(
    weights: Sequence[Owned], path: str, is_layer: IsLayer, modules: Mapping[str, Any]
) -> SliceError:
    """The error for a path that `named` found nothing for. `modules` is keyed by path."""
    places = [place for weight in weights for place in weight.places]
    paths = [place.path for place in places]
    if path in modules:
        inside = [p for p in paths if p.startswith(join(path, "*")[:-1])]
        return SliceError(
            f"{path!r} is a {type(modules[path]).__name__}, which is not a linear, convolution or "
            "embedding layer with a plain weight. Name a parameter. "
            f"{suggest(join(path, 'weight'), inside)}"
        )
    layers = [place.module_path for place in places if is_layer(place.module)]
    return SliceError(f"{path!r} matches no parameter or layer. {suggest(path, layers + paths)}")
