"""One optimizer for each selector, behind the interface of a single one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer
from mlx.utils import tree_map_with_path

from slicenn._core.errors import SliceError, listing, warn
from slicenn._core.model import refusals
from slicenn._core.pickling import pickled_as
from slicenn._core.selector import Groups, claim
from slicenn.mlx._compat.internals import LEAF_STEP, counting_by_leaf
from slicenn.mlx._module.weights import Leaf, ModelIndex, Weight, flat_keys, trainable_paths
from slicenn.mlx._storage.arrays import flat

Tree = dict[str, Any]  # nested dicts and lists, as MLX keeps parameters and optimizer state


def optimizer(
    model: nn.Module, groups: Groups[Optimizer], default: Optimizer | None = None
) -> Optimizer:
    """An optimizer that hands each selector's leaves to an optimizer of their own.

    Examples:
        >>> import mlx.optimizers as optim
        >>> from slicenn.mlx import SlicedLinear, at, optimizer
        >>> layer = SlicedLinear(10, 10, regions={"left": at[:, :5]})
        >>> both = optimizer(layer, {"left": optim.Adam(1e-2)}, default=optim.SGD(1e-3))
        >>> loss, grads = nn.value_and_grad(layer, lambda x: layer(x).sum())(mx.ones(10))
        >>> both.update(layer, grads)

    Leaves may be frozen and unfrozen between steps, also under `mx.compile`. A leaf has no state
    until it first trains, and keeps its state while it is frozen. `learning_rate` reads the
    first group's; to change a rate, set it on that group's own optimizer.

    Args:
        model: The model whose leaves are shared out.
        groups: A selector, or a tuple of them, to an optimizer. No leaf may be claimed twice.
        default: The optimizer of all other parameters. Without one, they must be frozen.

    Raises:
        SliceError: If a selector matches nothing, a leaf is claimed twice, or a trainable leaf has
            no group.
    """
    if not isinstance(groups, Mapping) or (not groups and default is None):
        raise SliceError("groups must map selectors to optimizers, as in {'new': Adam(0.01)}.")
    named = [*groups.items(), *([] if default is None else [("default", default)])]
    for key, given in named:
        if not isinstance(given, Optimizer) or isinstance(given, MultiOptimizer | GroupedOptimizer):
            raise SliceError(
                f"{key!r} is given a {type(given).__name__}. Give it a single MLX optimizer, such "
                "as mlx.optimizers.Adam(0.01)."
            )
    shares, others = claim(ModelIndex(model).leaves(), groups)
    made = GroupedOptimizer(model, [given for _, given in named], {}, {})
    for inner, share in zip([*groups.values(), default], [*shares, others], strict=True):
        for leaf in share:
            made.put(leaf, inner, {})
    made.check_claimed(trainable_paths(model))
    return made


@pickled_as("mlx.optimizer.member")
class Member(NamedTuple):
    """A leaf, as a `GroupedOptimizer` knows it."""

    inner: Optimizer | None  # None for a leaf that no group claimed
    key: str  # of its state. It has no dot, so a state that is flattened and rebuilt keeps it
    address: str


@pickled_as("mlx.optimizer", "_model", "_inners", "_members", "vacant")
class GroupedOptimizer(Optimizer):
    """What `optimizer` returns. Each inner optimizer sees a flat dict of its leaves."""

    def __init__(
        self,
        model: nn.Module,
        inners: list[Optimizer],
        members: dict[str, Member],
        vacant: dict[str, Optimizer],
    ) -> None:
        super().__init__()
        self._model = model
        self._inners = list({id(inner): inner for inner in inners}.values())
        self._members = members  # by each key in the flattened parameters
        self.vacant = vacant  # the group of each merged region, by its address
        # One lasting dict, so that a compiled step which captured it sees every later change.
        self._state: Tree = {"groups": []}

    def containers(self, weight: Weight) -> list[Tree]:
        """The dicts that change when a leaf is added or removed."""
        return [self._members, self.vacant, *(inner.state for inner in self._inners)]

    def entry(self, leaf: Leaf) -> tuple[Optimizer | None, Tree] | None:
        """The leaf's group, if one claimed it, and its state there. None for an unknown leaf."""
        member = self._members.get(flat_keys(leaf)[0])
        if member is None:
            return None
        return member.inner, {} if member.inner is None else member.inner.state.get(member.key, {})

    def put(self, leaf: Leaf, inner: Optimizer | None, state: Tree) -> None:
        key = flat_keys(leaf)[0].replace(".", "/")
        self._members |= dict.fromkeys(flat_keys(leaf), Member(inner, key, leaf.address))
        if inner is not None and state:
            inner.state[key] = state

    def remove(self, leaf: Leaf) -> None:
        for path in flat_keys(leaf):
            member = self._members.pop(path, None)
            if member is not None and member.inner is not None:
                member.inner.state.pop(member.key, None)

    def check_claimed(self, paths: set[str]) -> None:
        """Raise if a parameter at one of these paths is in no group."""
        unclaimed = [m.address for p, m in self._members.items() if p in paths and m.inner is None]
        if unclaimed:
            raise SliceError(
                f"{listing(dict.fromkeys(unclaimed))}: trainable, but in no group of this "
                "optimizer. Freeze them, add a selector for them, or pass default=."
            )

    def init(self, parameters: Tree) -> None:
        """Make state for these parameters now, and not at their first update."""
        members = [(self._members.get(path), array) for path, array in flat(parameters).items()]
        for inner in self._inners:
            arrays = {m.key: array for m, array in members if m and m.inner is inner}
            _init_missing_state(inner, arrays)

    def apply_gradients(self, gradients: Tree, parameters: Tree) -> Tree:
        """The updated parameters, laid out as `gradients`. Frozen ones come back as they are."""
        model = parameters if isinstance(parameters, nn.Module) else self._model
        values = flat(model.parameters() if parameters is model else parameters)
        summed = self._gradients_by_member(flat(gradients), values, model)
        current = {m: values[path] for path, m in self._members.items() if path in values}
        updated: dict[str, mx.array] = {}
        for inner in self._inners:
            arrays = {member.key: current[member] for member in summed if member.inner is inner}
            _init_missing_state(inner, arrays)
            grads = {member.key: summed[member] for member in summed if member.inner is inner}
            with counting_by_leaf(inner):
                updated |= inner.apply_gradients(grads, arrays)
        values |= {path: updated[m.key] for path, m in self._members.items() if m.key in updated}
        return tree_map_with_path(lambda path, _: values[path], gradients)

    def _gradients_by_member(
        self, gradients: dict[str, mx.array], values: dict[str, mx.array], model: nn.Module
    ) -> dict[Member, mx.array]:
        """The gradients of the leaves that still train, summed over the uses of a tied module."""
        unknown = [path for path in gradients if path not in values]
        if unknown:
            raise SliceError(
                f"{listing(unknown)}: there is a gradient but no such parameter. After a split, "
                "grow or merge, compute the gradients again."
            )
        training = trainable_paths(model) & gradients.keys()
        self.check_claimed(training)
        newer = sorted(training - self._members.keys())
        if newer:
            warn(refusals.stale_optimizer(newer[0].partition("@")[0]))
        summed: dict[Member, mx.array] = {}
        for path, gradient in gradients.items():
            if path in training and path in self._members:
                member = self._members[path]
                summed[member] = summed[member] + gradient if member in summed else gradient
        return summed

    @property
    def state(self) -> Tree:
        self._state["groups"][:] = [inner.state for inner in self._inners]
        return self._state

    @state.setter
    def state(self, state: Tree) -> None:
        saved = state.get("groups") if isinstance(state, dict) else None
        if not isinstance(saved, list) or len(saved) != len(self._inners):
            raise SliceError(
                f"this is not the state of an optimizer with {len(self._inners)} groups. Build the "
                "optimizer with the selectors that it had when it was saved."
            )
        for inner, group_state in zip(self._inners, saved, strict=True):
            keys = {member.key for member in self._members.values() if member.inner is inner}
            unknown = [k for k, v in group_state.items() if isinstance(v, dict) and k not in keys]
            if unknown:
                raise SliceError(
                    f"{listing(unknown)}: the state has them in a group that does not hold them "
                    "here. Split the model and build the optimizer as they were when it was saved."
                )
        for inner, group_state in zip(self._inners, saved, strict=True):
            _overwrite(inner.state, group_state)

    @property
    def step(self) -> mx.array:
        return self._inners[0].step

    @property
    def learning_rate(self) -> mx.array:
        return self._inners[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: float | mx.array) -> None:
        if len(self._inners) > 1:
            raise SliceError(
                f"this optimizer has {len(self._inners)} groups, each with its own rate. Set "
                "learning_rate on the optimizer that you gave for the group."
            )
        self._inners[0].learning_rate = learning_rate


def _init_missing_state(inner: Optimizer, parameters: dict[str, mx.array]) -> None:
    """Make state for the parameters that have none. A stock optimizer does that only once."""
    fresh = {key: array for key, array in parameters.items() if key not in inner.state}
    inner.init(fresh)
    for key in fresh:
        inner.state[key][LEAF_STEP] = mx.array(0, mx.uint64)


def _overwrite(state: Tree, saved: Tree) -> None:
    """Make `state` equal `saved`, in place and in its own order: `mx.compile` goes by position."""
    for key in state.keys() - saved.keys():
        del state[key]
    for key, value in saved.items():
        if isinstance(value, dict):
            _overwrite(state.setdefault(key, {}), value)
        else:
            state[key] = value
