"""A model's weights, and which of them a path or selector names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Generic

from slicenn._core.elements import Shape
from slicenn._core.errors import SliceError, suggest
from slicenn._core.model import refusals
from slicenn._core.model.measurer import Measurer
from slicenn._core.model.weight import Leaf, Module, Owner, W, leaves_of
from slicenn._core.selector import Selectors, join, select


class ModelIndex(ABC, Generic[W]):
    """A model's weights, found in one walk. They stay valid through a split, grow or merge."""

    def __init__(self, model: Module, modules: dict[str, Module], weights: list[W]) -> None:
        self.model, self.weights, self._modules = model, weights, modules
        self._at = {(id(o.module), o.name): w for w in weights for o in w.owners}

    def modules(self) -> Mapping[str, Module]:
        """Every module, by path."""
        return self._modules

    @property
    @abstractmethod
    def buffers(self) -> list[W]:
        """The tensors that a checkpoint holds and that never train, such as running statistics."""

    @property
    def tensors(self) -> list[W]:
        return [*self.weights, *self.buffers]

    @property
    @abstractmethod
    def measurer(self) -> Measurer: ...

    def drawn_at_random(self) -> set[W]:
        """The weights that the base's checkpoint lacks, so that each load makes them anew."""
        return set()

    def stock_path(self, path: str) -> str:
        """Where the model had a tensor before an adapter library wrapped its layer."""
        return path

    def is_part_of_quantized(self, tensor: W) -> bool:
        """Whether it is a quantized weight, or holds the scales of one."""
        return tensor.packed

    @abstractmethod
    def trains(self, leaf: Leaf[W]) -> bool: ...

    @abstractmethod
    def why_no_parameter(self, path: str) -> str | None:
        """An error message, if `path` names a tensor that is no parameter, such as a buffer."""

    @abstractmethod
    def is_adapter(self, weight: W) -> bool:
        """Whether it belongs to a LoRA or the like, and so is no part of the base model."""

    def check_enabled(self) -> None:
        """Raise inside a `disabled` block."""
        for weight in self.weights:
            if (split := weight.split) is not None and split.disabled:
                raise refusals.inside_disabled(weight.path)

    def leaves(self, selectors: Iterable[Selectors] = ()) -> list[Leaf[W]]:
        """The selected leaves and unsplit parameters, each once. Without selectors, all."""
        all_leaves = [leaf for weight in self.weights for leaf in leaves_of(weight)]
        return select(all_leaves, selectors) if selectors else all_leaves

    def at(self, module: Module, name: str) -> W | None:
        """The weight that `module` holds as its attribute `name`, if any."""
        return self._at.get((id(module), name))

    def biases(self, weight: W) -> list[tuple[Owner, W]]:
        """The bias of each layer that owns `weight`, with that owner."""
        layers = (o for o in weight.owners if o.name == "weight" and weight.axis_order(o))
        return [(o, bias) for o in layers if (bias := self.at(o.module, "bias")) is not None]

    def check_biases_follow(self, shapes: Mapping[W, Shape], fault: str) -> None:
        """Raise unless, with these new shapes, each bias still fits its layer's outputs."""

        def added(weight: W, axis: int) -> int:
            return shapes[weight][axis] - weight.shape[axis] if weight in shapes else 0

        for weight in self.weights:
            for owner, bias in self.biases(weight):
                if added(weight, weight.out_axis(owner) or 0) != added(bias, 0):
                    raise SliceError(
                        f"{bias.path}: it grew with its weight, and {fault}, such as the region's "
                        "name."
                    )

    def named(self, path: str) -> dict[W, bool]:
        """The weights that `path` matches, each with whether it matched the weight's layer.

        If it did, the layer's bias follows a split.
        """
        check_path(path)
        weights, matches = {}, self._matcher(path)
        for weight in self.weights:
            layers = [o for o in weight.owners if matches(o.module_path) and weight.axis_order(o)]
            if any(owner.name == "weight" for owner in layers):
                weights[weight] = True
            elif not layers and any(matches(owner.path) for owner in weight.owners):
                weights[weight] = False
        return weights

    def targets(self, path: str) -> dict[W, bool]:
        """`named`, but it raises if nothing matches."""
        weights = self.named(path)
        if not weights:
            raise self._no_match(path)
        return weights

    def beneath(self, path: str) -> list[W]:
        """The weights at or under `path`, with the biases of the layers among their owners."""
        check_path(path)
        chosen = [x.weight for x in select([Leaf(w, None) for w in self.weights], [path])]
        matches = self._matcher(path)
        layers = [w for w in chosen if any(matches(owner.module_path) for owner in w.owners)]
        return list(dict.fromkeys(chosen + [bias for w in layers for _, bias in self.biases(w)]))

    def _matcher(self, path: str) -> Callable[[str], bool]:
        """A test for paths: equality if the model has something at `path`, else a glob match."""
        is_glob = not set(path).isdisjoint("*?[")
        if not is_glob or path in self.modules() or any(path in w.paths for w in self.weights):
            return path.__eq__
        return lambda candidate: fnmatchcase(candidate, path)

    def _no_match(self, path: str) -> SliceError:
        modules = self.modules()
        for meant in (path, join(path, "weight")):
            if cause := self.why_no_parameter(meant):
                return SliceError(f"{meant}: {cause}")
        paths = [weight_path for weight in self.weights for weight_path in weight.paths]
        if path in modules:
            inside = [p for p in paths if p.startswith(join(path, "*")[:-1])]
            return SliceError(
                f"{path!r} is a {type(modules[path]).__name__}, which is not a linear, convolution "
                "or embedding layer with a plain weight. Name a parameter. "
                f"{suggest(join(path, 'weight'), inside)}"
            )
        layers = [o.module_path for w in self.weights for o in w.owners if w.axis_order(o)]
        nearest = suggest(path, layers + paths)
        return SliceError(f"{path!r} matches no parameter or layer. {nearest}")


def check_path(path: object) -> None:
    if not isinstance(path, str):
        raise SliceError(
            f"a path is a dotted string, not a {type(path).__name__}. Pass a name from "
            "model.named_modules(), or the path of a parameter."
        )
