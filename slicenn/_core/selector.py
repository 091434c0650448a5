"""Addresses, and the selectors that pick leaves by them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from slicenn._core.errors import SliceError, listing, suggest

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Entry(Generic[T]):
    """One leaf of a model, or one unsplit parameter, with whatever a back end keeps for it."""

    paths: tuple[str, ...]  # one for each owner; the first gives the address
    region: str | None  # None for an unsplit parameter
    value: T

    @property
    def address(self) -> str:
        return address(self.paths[0], self.region)


def address(path: str, region: str | None) -> str:
    return path if region is None else f"{path}:{region}"


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def matches(path: str, glob: str) -> bool:
    return path == glob or fnmatchcase(path, glob)


def select(entries: Sequence[Entry[T]], selectors: Iterable[Any]) -> list[Entry[T]]:
    """The entries that any selector picks, in the model's order. Each selector must pick some."""
    chosen = {entry for picked in _pick_each(entries, flatten(selectors)) for entry in picked}
    return [entry for entry in entries if entry in chosen]


def select_one(entries: Sequence[Entry[T]], selector: str) -> Entry[T]:
    found = select(entries, [selector])
    if len(found) != 1:
        raise SliceError(
            f"{selector!r} selects {len(found)} leaves: {listing(e.address for e in found)}. Use "
            "one of those addresses, or leaves() for all of them."
        )
    return found[0]


def select_some(entries: Sequence[Entry[T]], selectors: Iterable[Any], verb: str) -> list[Entry[T]]:
    """As `select`, for verbs where an empty list of selectors is more likely a slip than meant."""
    flat = flatten(selectors)
    if not flat:
        raise SliceError(f"{verb}() needs a selector. Pass '*' for every parameter.")
    return select(entries, flat)


def claim(
    entries: Sequence[Entry[T]], keys: Iterable[Any]
) -> tuple[list[list[Entry[T]]], list[Entry[T]]]:
    """Share entries among keys, each a selector or a tuple of them. Also returns the unclaimed."""
    keys = list(keys)
    selectors = [flatten([key]) for key in keys]
    picks = _pick_each(entries, [selector for group in selectors for selector in group])
    claims: dict[Entry[T], int] = {}
    for number, group in enumerate(selectors):
        for entry in (entry for _ in group for entry in next(picks)):
            if claims.setdefault(entry, number) != number:
                raise SliceError(
                    f"{entry.address} is claimed by both {keys[claims[entry]]!r} and "
                    f"{keys[number]!r}. Narrow one of them, so that each leaf has one group."
                )
    shares: list[list[Entry[T]]] = [[] for _ in range(len(keys) + 1)]
    for entry in entries:
        shares[claims.get(entry, -1)].append(entry)
    return shares[:-1], shares[-1]


def flatten(selectors: Iterable[Any]) -> list[str]:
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


def _pick_each(entries: Sequence[Entry[T]], selectors: list[str]) -> Iterator[set[Entry[T]]]:
    by_path: dict[str, set[Entry[T]]] = {}
    by_region: dict[str, set[Entry[T]]] = {}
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


def _pick(
    selector: str, by_path: dict[str, set[Entry[T]]], by_region: dict[str, set[Entry[T]]]
) -> set[Entry[T]]:
    path, colon, region = selector.rpartition(":")
    if colon:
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


def _look_up(index: dict[str, set[Entry[T]]], glob: str) -> set[Entry[T]]:
    if glob in index:
        return index[glob]
    return set().union(*(found for name, found in index.items() if fnmatchcase(name, glob)))
