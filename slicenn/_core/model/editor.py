"""What a back end does to single weights, so that the core can run whole verbs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from slicenn._core.elements import Shape
from slicenn._core.model.index import ModelIndex
from slicenn._core.model.optimizers import OptimizerSync
from slicenn._core.model.weights import DType, Leaf, Module, Values, W
from slicenn._core.partition import Partition


class Editor(Protocol[W]):
    """The checks raise `SliceError` and change nothing. Once they have passed, nothing raises."""

    requantize: bool | None  # what `join` makes of a quantized weight

    @property
    def index(self) -> ModelIndex[W]: ...

    @property
    def optimizers(self) -> OptimizerSync[W]: ...

    @property
    def dtypes(self) -> Mapping[str, DType]:
        """The dtypes that a region can be stored in, as safetensors spells them."""

    def check_changeable(self, weights: Sequence[W]) -> None:
        """Whether these weights' leaves can be replaced."""

    def check_dtype(self, weight: W, dtype: DType | None) -> None:
        """Whether a region of the weight can be stored so."""

    def check_partition(self, weight: W, after: Partition) -> None:
        """Whether the weight's layers can compute with such regions."""

    def is_container(self, module: Module) -> bool:
        """Whether the framework gives this module no sizes that its parameters must match."""

    def values(self, weight: W) -> Values:
        """The whole weight as floats, to be read and not written."""

    def to_numpy(self, values: Values) -> NDArray[Any]:
        """With no loss of bits."""

    def from_numpy(self, values: NDArray[Any]) -> Values: ...

    def mean(self, weight: W, axis: int) -> Values:
        """The weight's mean along `axis`, with that axis kept, in fp32 at the least."""

    def new_values(self, weight: W, shape: Shape, dtype: DType, init: object = None) -> Values:
        """Values for a new leaf, from an array or an initializer. The default is zeros."""

    def carve(self, weight: W, after: Partition, dtype: DType | None) -> None:
        """Cut the regions that are new in `after` out of `rest`."""

    def append(self, weight: W, after: Partition, values: Values, dtype: DType | None) -> None:
        """Add `values` as the region that `after` has grown by, and update the layers' sizes."""

    def join(self, weight: W) -> None:
        """Replace the leaves by one ordinary parameter."""

    def check_unpackable(self, weight: W, merging: Sequence[W]) -> None:
        """Whether a quantized weight's layer can become what `requantize` asks for."""

    def dissolve(self, weight: W, after: Partition, restore: bool) -> None:
        """Return the regions that `after` lacks to `rest`, with their first values if `restore`."""

    def remember(self, leaf: Leaf[W]) -> None:
        """Take a grown region's values as its first ones, but for what it took from the base."""

    def forget(self, weight: W) -> None:
        """Drop its first values."""

    def follow_sizes(self, before: Mapping[W, Shape]) -> None:
        """These weights had those shapes. Bring along the configs that record them."""

    def release(self, module: Module) -> None:
        """Give a module that has no split weight left its original class back."""

    def set_trainable(self, train: Sequence[Leaf[W]], frozen: Sequence[Leaf[W]]) -> None:
        """Check, then set the flags."""
