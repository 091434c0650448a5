"""Regions picked by the axis names of an einops pattern."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import einops
import numpy as np
from einops.parsing import ParsedExpression

from slicenn._core.elements import Axis, Block, Elements, Shape, as_axis, as_indices
from slicenn._core.errors import SliceError, about, suggest
from slicenn._core.pickling import pickled_as
from slicenn._core.region import Index, IndexLike, Region, parse_index, resolve_index, spell_index

Group = tuple[str, ...]  # the named axes that make up one axis of the weight, outermost first


@pickled_as("pattern")
@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """Names for a weight's axes and their factors. `pattern(...)` makes one.

    Examples:
        >>> from slicenn import Pattern, pattern
        >>> def first_head(axes: Pattern):
        ...     return axes.at(head=0)
        >>> first_head(pattern("(head d)", head=2)).mask((4,))
        array([ True,  True, False, False])
    """

    _text: str
    _groups: tuple[Group | None, ...]  # None stands for `...`
    _sizes: dict[str, int]

    def at(self, /, **picks: IndexLike) -> Region:
        """The region where each named axis takes the given int, slice or list of values.

        Examples:
            >>> from slicenn import pattern
            >>> pattern("(head d)", head=3).at(head=[0, 2]).mask((6,)).astype(int)
            array([1, 1, 0, 0, 1, 1])

        Raises:
            SliceError: If the pattern has no such axis, or a pick is no index.
        """
        for name in picks:
            self._require_axis(name)
        return _Picked(self, {name: parse_index(pick) for name, pick in picks.items()})

    def each(self, axis: str, names: Iterable[str] | None = None) -> dict[str, Region]:
        """One region for each index of `axis`, under `names` or else `axis0`, `axis1`, ...

        Examples:
            >>> from slicenn import pattern
            >>> list(pattern("(head d) d_in", head=3).each("head"))
            ['head0', 'head1', 'head2']

        Raises:
            SliceError: If the pattern has no such axis, its size is unknown, or the names do not
                fit it.
        """
        self._require_axis(axis)
        if names is None:
            if axis not in self._sizes:
                raise SliceError(
                    f"{self} does not know the size of {axis!r}. Pass {axis}=<size> to pattern(), "
                    "or names= to each()."
                )
            names = (f"{axis}{index}" for index in range(self._sizes[axis]))
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise SliceError(
                f"names is {names!r}. Give a list with one name for each index of {axis!r}, as "
                "in ['q', 'k', 'v']."
            )
        if isinstance(names, set | frozenset):
            raise SliceError("names is a set, which has no order. Give a list.")
        names = list(names)
        size = self._sizes.get(axis, len(names))
        if not len(names) == len(set(names)) == size:
            raise SliceError(f"{self} needs {size} different names for {axis!r}, not {names}.")
        sized = Pattern(self._text, self._groups, {**self._sizes, axis: size})
        return {name: sized.at(**{axis: index}) for index, name in enumerate(names)}

    def __repr__(self) -> str:
        sizes = (f", {name}={size}" for name, size in self._sizes.items() if name in self._text)
        return f"pattern({self._text!r}{''.join(sizes)})"

    def _require_axis(self, name: str) -> None:
        known = [axis for group in self._groups for axis in group or ()]
        if name not in known:
            raise SliceError(f"{self} has no axis {name!r}. {suggest(str(name), known)}")

    def _fit(self, shape: Shape) -> list[Group | None]:
        """One group for each axis of `shape`, with None for those that `...` covers."""
        groups = list(self._groups)
        if None in groups and len(groups) <= len(shape) + 1:
            dots = groups.index(None)
            groups[dots : dots + 1] = [None] * (len(shape) + 1 - len(groups))
        if len(groups) != len(shape):
            raise SliceError("the numbers of axes differ. Name each axis, or end with '...'.")
        return groups

    def _positions(self, group: Group, size: int, picks: dict[str, Index]) -> Axis:
        sizes = {name: self._sizes[name] for name in group if name in self._sizes}
        names = " ".join(group)
        try:
            positions = einops.rearrange(np.arange(size), f"({names}) -> {names}", **sizes)
        except einops.EinopsError as error:
            raise SliceError(
                f"({names}), with {math.prod(sizes.values())} as the product of its known sizes, "
                f"does not divide an axis of {size}. Correct the sizes."
            ) from error
        for dim, name in enumerate(group):
            if name in picks:
                picked = resolve_index(picks[name], positions.shape[dim], f"axis {name!r}")
                positions = positions.take(as_indices(picked), axis=dim)
        return as_axis(np.sort(positions, axis=None))


@pickled_as("region.picked")
@dataclass(frozen=True, eq=False, repr=False)
class _Picked(Region):
    pattern: Pattern
    picks: dict[str, Index]

    def _elements(self, shape: Shape) -> Elements:
        with about(f"{self} on shape {shape}"):
            axes = [
                range(size) if group is None else self.pattern._positions(group, size, self.picks)
                for group, size in zip(self.pattern._fit(shape), shape, strict=True)
            ]
        return Block(tuple(axes))

    def __repr__(self) -> str:
        picks = ", ".join(f"{name}={spell_index(pick)}" for name, pick in self.picks.items())
        return f"{self.pattern}.at({picks})"


def pattern(expression: str, /, **sizes: int) -> Pattern:
    """Name a weight's axes as einops does, then pick regions by name.

    Examples:
        >>> from slicenn import pattern
        >>> fused = pattern("(qkv head d) d_in", qkv=3, head=2)
        >>> fused.at(qkv=0, head=1).mask((12, 4))[:, 0].nonzero()[0]
        array([2, 3])
        >>> list(fused.each("qkv", names=["q", "k", "v"]))
        ['q', 'k', 'v']

    One size in each parenthesised group may be left out; the weight's shape gives it.

    Raises:
        SliceError: If the expression is not one side of an einops pattern, or its sizes cannot be
            inferred.
    """
    with about(f"pattern {expression!r}"):
        groups, known = _parse(expression)
        for name, size in sizes.items():
            if not hasattr(size, "__index__") or size < 1:
                raise SliceError(f"{name}={size!r} is not a size. Give a positive integer.")
            known[name] = operator.index(size)
        for group in groups:
            unknown = [name for name in group or () if name not in known]
            if len(unknown) > 1:
                raise SliceError(
                    f"the sizes of {unknown} cannot all be inferred. Give all but one of them."
                )
    made = Pattern(expression, groups, known)
    for name in sizes:
        made._require_axis(name)
    return made


def _parse(expression: str) -> tuple[tuple[Group | None, ...], dict[str, int]]:
    """The expression's groups, and the sizes of the axes that it writes as numbers."""
    remedy = "Write one side of an einops pattern, such as '(head d) d_in'."
    if not isinstance(expression, str):
        raise SliceError(f"it is not a string. {remedy}")
    try:
        parsed = ParsedExpression(expression)
    except einops.EinopsError as error:
        raise SliceError(f"{error}. {remedy}") from error
    if parsed.has_ellipsis_parenthesized:
        raise SliceError("'...' stands inside parentheses. Name those axes.")
    sizes: dict[str, int] = {}

    def named(axis: object) -> str:
        if axis and isinstance(axis, str):
            return axis
        name = f"unnamed{len(sizes)}"
        sizes[name] = getattr(axis, "value", 1)
        return name

    # einops gives a list for each axis (empty for a literal 1), and a string for `...`.
    groups = tuple(
        None if isinstance(group, str) else tuple(named(axis) for axis in group or [""])
        for group in parsed.composition
    )
    return groups, sizes
