"""`Editor` and `OptimizerSync`: the interfaces for changing a back end's model and optimizers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias

from slicenn._core.axes import Order
from slicenn._core.elements import ArrayKey, Elements, Shape
from slicenn._core.errors import SliceError
from slicenn._core.model import refusals
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import DType, HostArray, Leaf, Module, Values, W, leaf_of
from slicenn._core.partition import Partition

Batch: TypeAlias = Any  # whatever the user's loss takes
Loss = Callable[[Module, Batch], Values]


class LeafWrite(NamedTuple):
    """Set the leaf `name`: `leaf[into] = tensors[key].transpose(order)[pick]`.

    An unsplit weight's one leaf is named `rest`. With no `key`, every entry along the weight's
    token axis gets the mean that the weight had before the edit.
    """

    name: str
    key: str | None
    trainable: bool
    order: Order = ()
    pick: ArrayKey = ()  # empty for the whole
    into: ArrayKey = ()
    keep: tuple[Elements, ...] = ()  # elements of the leaf that stay as they are


class Editor(Protocol[W]):
    """A back end's operations on the weights of one model.

    The `check_*` methods raise `SliceError` and change nothing. A verb calls them all first, and
    the other methods do not raise once they have passed.
    """

    framework: str  # its name, for messages
    index: ModelIndex[W]
    optimizers: OptimizerSync[W]
    dtypes: Mapping[str, DType]  # those that a region can be stored in, as safetensors spells them

    def check_changeable(self, weights: Sequence[W]) -> None:
        """Raise unless these weights' leaves can be replaced by new parameters."""

    def check_dtype(self, weight: W, dtype: DType | None) -> None:
        """Raise unless a region of the weight can be stored in `dtype`."""
        if dtype is not None and not _holds_all_values(dtype, weight.dtype):
            raise SliceError(
                f"dtype={dtype!r} is narrower than the weight's {weight.dtype}, or of another "
                f"kind, so values would change. Give a wider {self.framework} dtype, or none."
            )

    def check_partition(self, weight: W, after: Partition) -> None:
        """Raise unless the weight's layers can compute with the regions of `after`."""
        if weight.packed:
            refusals.check_packable(after)

    def is_linear(self, weight: W) -> bool:
        """Whether it is the weight of linear layers only, none of them known to be the head."""

    def expert_axis_order(self, weight: W) -> str | None:
        """`EOI` or `EIO`, if it is the fused weight of a mixture of experts."""

    def gradients(
        self, weights: Sequence[W], loss: Loss, batches: Iterable[Batch]
    ) -> Mapping[W, HostArray]:
        """The gradients summed over the batches, of the leaves `rest` that the loss reaches."""

    def values(self, weight: W) -> Values:
        """The whole weight as floats, to be read and not written."""

    def to_numpy(self, values: Values) -> HostArray:
        """`values` on the host. A dtype that NumPy lacks is widened, so nothing is lost."""
        return self.index.measurer.to_numpy(values)

    def from_numpy(self, values: HostArray) -> Values: ...

    def mean(self, weight: W, axis: int) -> Values:
        """The weight's mean along `axis`, with that axis kept, in fp32 at the least."""

    def new_values(self, weight: W, shape: Shape, dtype: DType, init: object = None) -> Values:
        """Values for a new leaf, from an array or an initializer. The default is zeros."""

    def carve(self, weight: W, after: Partition, dtype: DType | None) -> None:
        """Split the regions that are new in `after` off `rest`."""

    def append(self, weight: W, after: Partition, values: Values, dtype: DType | None) -> None:
        """Add `values` as the region that `after` has grown by, and update the layers' sizes."""

    def join(self, weight: W, requantize: bool) -> None:
        """Replace the leaves by one ordinary parameter. A quantized one may be quantized again."""

    def check_unpackable(self, weight: W, requantize: bool) -> None:
        """Raise unless a quantized weight can be merged in the way that `requantize` asks."""

    def dissolve(self, weight: W, after: Partition, restore: bool) -> None:
        """Return the regions that `after` lacks to `rest`.

        They bring their initial values if `restore`, and otherwise their trained ones.
        """

    def replace(self, tensor: W, values: Values) -> None:
        """Give an unsplit tensor a copy of `values`, in new memory. Its layers' sizes follow."""

    def widen(self, leaf: Leaf[W], dtype: DType) -> None:
        """Store a region in `dtype` from now on."""

    def keep_as_initial_values(self, leaf: Leaf[W]) -> None:
        """Make a grown region's present values its initial values.

        Entries that the region took over from the base keep the base's values.
        """

    def drop_initial_values(self, weight: W) -> None:
        """Drop the initial values of the weight's regions."""

    def follow_sizes(self, before: Mapping[W, Shape]) -> None:
        """Update the configs after these weights were resized. `before` has their old shapes."""

    def release(self, module: Module) -> None:
        """Give a module that has no split weight left its original class back."""

    def set_trainable(self, train: Sequence[Leaf[W]], frozen: Sequence[Leaf[W]]) -> None:
        """Let the leaves `train` train, and freeze the leaves `frozen`. It checks first."""

    def check_writable(self, weight: W) -> None:
        """Raise unless the weight's leaves can take values."""

    def write_leaf(self, leaf: Leaf[W], write: LeafWrite, values: Values) -> None:
        """Do what `write` says, with `values` as its tensor or its mean."""

    def values_to_save(self, leaf: Leaf[W]) -> Values:
        """All of a leaf's values, gathered if it is sharded. It raises if the leaf has none."""

    def write_tensors(
        self, path: str, tensors: Mapping[str, Values], metadata: dict[str, str]
    ) -> None:
        """Write a safetensors file. The core cannot, since NumPy has no bfloat16."""

    def read_tensors(self, path: str) -> Mapping[str, Values]:
        """A safetensors file's tensors, by key."""

    def on_first_rank(self, write: Callable[[], None]) -> None:
        """Call `write` once. A distributed model's other ranks wait, and share any failure."""
        write()

    def note_in_file(self, leaves: Iterable[Leaf[W]]) -> None:
        """Note that a file holds these leaves as they are now, so that they count as saved."""
        return


_WITHOUT = "Leave out optimizer=, and build a new optimizer afterwards."

# A key in `Membership.state` for what an optimizer such as L-BFGS keeps of all parameters together.
JOINT = "joint"


class Membership(NamedTuple):
    """A leaf's parameter group and state in one optimizer."""

    optimizer: object
    group: Any
    state: Mapping[str, Any]


class OptimizerSync(ABC, Generic[W]):
    """Updates the optimizers given to `split`, `grow` or `merge`. This base has the checks."""

    def __init__(self, given: object, attribute: str) -> None:
        """`given` is the verb's argument. An optimizer is recognized by having `attribute`."""
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self.optimizers: list[Any] = list({id(item): item for item in listed}.values())
        for optimizer in self.optimizers:
            if not hasattr(optimizer, attribute):
                kind = type(optimizer).__name__
                raise SliceError(f"optimizer= takes an optimizer or a list of them, not a {kind}.")

    @abstractmethod
    def memberships(self, leaf: Leaf[W]) -> list[Membership]:
        """The leaf's group and state in each optimizer that holds it."""

    @abstractmethod
    def has_vacancy(self, leaf: Leaf[W]) -> bool:
        """Whether a merged region at this address left its group reserved for a new one."""

    def check_divisible(self, leaf: Leaf[W]) -> None:
        """Raise unless the leaf's optimizer state is elementwise, and so can be split with it."""
        for optimizer, _, state in self.memberships(leaf):
            if not all(is_shared(v) or is_per_element(v, leaf.array) for v in state.values()):
                raise SliceError(
                    f"{type(optimizer).__name__}'s state is not kept element by element, so it "
                    f"cannot be divided or joined. {_WITHOUT}"
                )

    def active(self, leaves: Sequence[Leaf[W]], trains: Callable[[Leaf[W]], bool]) -> list[Leaf[W]]:
        """The leaves that train or have optimizer state, or else the first leaf.

        A merged weight joins their parameter group.
        """
        active = [x for x in leaves if trains(x) or any(m.state for m in self.memberships(x))]
        return active or list(leaves[:1])

    def check_joinable(self, leaves: Sequence[Leaf[W]]) -> None:
        """Raise unless the leaves' optimizer state can be joined into one parameter's."""
        memberships = list(map(self.memberships, leaves))
        groups = {tuple(id(membership.group) for membership in of_leaf) for of_leaf in memberships}
        if len(groups) > 1:
            raise SliceError(f"its leaves are not all in the same optimizer group. {_WITHOUT}")
        for leaf in leaves:
            self.check_divisible(leaf)
        progress = [list(map(self.progress, of_leaf)) for of_leaf in memberships]
        if any(of_leaf != progress[0] for of_leaf in progress):
            raise SliceError(f"its leaves have different step counts. {_WITHOUT}")

    def progress(self, membership: Membership) -> dict[str, float | None]:
        """The step count and other scalar state, which must agree among leaves that are joined."""
        return {k: float(v) for k, v in membership.state.items() if v is not None and is_shared(v)}

    def source_for_growth(self, weight: W) -> Leaf[W]:
        """The leaf whose parameter group a new region joins. Raises if no optimizer has one."""
        leaves = (leaf_of(weight, name) for name in weight.partition.names)
        for leaf in filter(self.memberships, leaves) if self.optimizers else leaves:
            if any(JOINT in membership.state for membership in self.memberships(leaf)):
                self.check_divisible(leaf)
            return leaf
        raise SliceError(
            "the optimizer does not hold it, so the new region has no group to join. Leave out "
            "optimizer=, and give the region to an optimizer afterwards."
        )


def is_per_element(value: object, leaf: Values) -> bool:
    """Whether a piece of state, such as momentum, has one number for each element of the leaf."""
    return getattr(value, "shape", None) == leaf.shape


def is_shared(value: object) -> bool:
    """Whether a piece of state, such as the step count, holds for every element alike."""
    return value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _holds_all_values(dtype: object, other: DType) -> bool:
    """Whether `dtype` is `other`, or a wider dtype of the same kind and framework."""
    if not isinstance(dtype, type(other)):
        return False
    wide, narrow = (re.search(r"(float|complex)(\d+)", str(d)) for d in (dtype, other))
    return dtype == other or bool(
        wide and narrow and wide[1] == narrow[1] and int(wide[2]) > int(narrow[2])
    )
