"""Selectors, such as `"new"` or `"layers.*:rest"`, which pick leaves by path and region."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from slicenn._core.errors import SliceError, listing, suggest

T = TypeVar("T")


class Addressed(Protocol):
    """A leaf or an unsplit parameter, as far as a selector needs to know it."""

    @property
    def paths(self) -> tuple[str, ...]: ...

    @property
    def region(self) -> str | None: ...

    @property
    def address(self) -> str: ...


E = TypeVar("E", bound=Addressed)
Selectors = str | Iterable["Selectors"]  # lists and tuples of them may nest
# A selector, or a tuple of them, to what their leaves get. A mapping's key type is invariant.
Groups = Mapping[str, T] | Mapping[tuple[str, ...], T] | Mapping[str | tuple[str, ...], T]


def address(path: str, region: str | None) -> str:
    return path if region is None else f"{path}:{region}"


def join(prefix: str, name: str) -> str:
    """A dotted path of two parts, either of which may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def select(entries: Sequence[E], selectors: Iterable[Selectors]) -> list[E]:
    """The entries that any selector picks, in the model's order. Each selector must pick some."""
    chosen = {entry for picked in _pick_each(entries, flatten(selectors)) for entry in picked}
    return [entry for entry in entries if entry in chosen]


def select_one(entries: Sequence[E], selector: str) -> E:
    """The entry that `selector` picks. It must pick exactly one."""
    hits = select(entries, [selector])
    if len(hits) != 1:
        raise SliceError(
            f"{selector!r} selects {len(hits)} leaves: {listing(e.address for e in hits)}. Use "
            "one of those addresses, or leaves() for all of them."
        )
    return hits[0]


def select_some(entries: Sequence[E], selectors: Iterable[Selectors], verb: str) -> list[E]:
    """The entries that any selector picks. Giving `verb` no selector at all is refused."""
    flat = flatten(selectors)
    if not flat:
        raise SliceError(f"{verb}() needs a selector. Pass '*' for every parameter.")
    return select(entries, flat)


def claim(entries: Sequence[E], keys: Iterable[Selectors]) -> tuple[list[list[E]], list[E]]:
    """Assign entries to optimizer groups: those that each key selects, and the remainder.

    A key is a selector, or a tuple of them. It raises if two keys select one entry.
    """
    keys = list(keys)
    selectors = [flatten([key]) for key in keys]
    picks = _pick_each(entries, [selector for group in selectors for selector in group])
    claims: dict[E, int] = {}
    for number, group in enumerate(selectors):
        for entry in (entry for _ in group for entry in next(picks)):
            if claims.setdefault(entry, number) != number:
                raise SliceError(
                    f"{entry.address} is claimed by both {keys[claims[entry]]!r} and "
                    f"{keys[number]!r}. Narrow one of them, so that each leaf has one group."
                )
    shares: list[list[E]] = [[] for _ in range(len(keys) + 1)]
    for entry in entries:
        shares[claims.get(entry, -1)].append(entry)
    return shares[:-1], shares[-1]


def flatten(selectors: Iterable[Selectors]) -> list[str]:
    """The strings in nested lists, tuples and sets of selectors."""
    flat = []
    for selector in selectors:
        if isinstance(selector, str):
            flat.append(selector)
        elif isinstance(selector, list | tuple | set | frozenset):
            flat += flatten(selector)
        else:
            raise SliceError(
                f"a selector is a string, not a {type(selector).__name__}. Pass a region's name, "
                "a path, or 'path:region'."
            )
    return flat


def _pick_each(entries: Sequence[E], selectors: list[str]) -> Iterator[set[E]]:
    """Each selector's matches, in turn. It raises for a selector that has none."""
    by_path: dict[str, set[E]] = {}
    by_region: dict[str, set[E]] = {}
    for entry in entries:
        if entry.region is not None:
            by_region.setdefault(entry.region, set()).add(entry)
        for parts in (path.split(".") for path in entry.paths):
            for depth in range(len(parts) + 1):
                by_path.setdefault(".".join(parts[:depth]), set()).add(entry)
    for selector in selectors:
        picked = _pick(selector, by_path, by_region)
        if not picked:
            known = [*by_region, *(entry.address for entry in entries), *by_path]
            raise SliceError(f"{selector!r} matches no leaf. {suggest(selector, known)}")
        yield picked


def _pick(selector: str, by_path: dict[str, set[E]], by_region: dict[str, set[E]]) -> set[E]:
    """One selector's matches. `by_path` has every prefix of every path."""
    path, colon, region = selector.rpartition(":")
    if colon and selector not in by_path:
        beneath = _look_up(by_path, path)
        return beneath if region == "*" else beneath & _look_up(by_region, region)
    as_path, as_region = _look_up(by_path, selector), _look_up(by_region, selector)
    exactly_both = selector in by_path and selector in by_region
    if exactly_both or (as_path and not as_region <= as_path):
        raise SliceError(
            f"{selector!r} is both a region and a path. Write '*:{selector}' for the region, or "
            f"'{selector}:*' for the path."
        )
    return as_path or as_region


def _look_up(index: dict[str, set[E]], glob: str) -> set[E]:
    if glob in index:
        return index[glob]
    return set().union(*(entries for name, entries in index.items() if fnmatchcase(name, glob)))
