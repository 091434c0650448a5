"""A model's summary: one row for each leaf, shown as a table that fits a screen."""

from __future__ import annotations

import html
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate

from slicenn._core.errors import about, listing
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import Leaf, W, dtype_name
from slicenn._core.partition import REST
from slicenn._core.pickling import pickled_as
from slicenn._core.selector import join

_SCREEN = 30  # in a table with more lines than this, repeated layers are folded
_MISSING = "NOT IN OPTIMIZER"
_HALVES = ("bfloat16", "float16")
_HEADERS = ("address", "selection", "shape", "dtype", "count", "trainable", "lr")
_ALIGNMENT = ("left", "left", "left", "left", "right", "left", "left")


@pickled_as("summary.row")
@dataclass(frozen=True)
class Row:
    """One leaf, or one unsplit parameter."""

    address: str
    selection: str  # `Partition.describe`, or "all" for an unsplit parameter
    shape: tuple[int, ...]  # of the leaf as it is stored
    dtype: str
    count: int  # the weight's elements that the leaf holds
    trainable: bool
    lr: float | None = None
    in_optimizer: bool | None = None  # None if no optimizer was given
    tied: tuple[str, ...] = ()  # the weight's other paths


@pickled_as("summary")
class Summary:
    """What a model trains. Print it, or leave it as the last value of a notebook cell.

    Examples:
        >>> from slicenn import SlicedEmbedding, at, summary
        >>> table = SlicedEmbedding(100, 8, regions={"new": at[-3:]})
        >>> [(row.address, row.count) for row in summary(table)]
        [('weight:rest', 776), ('weight:new', 24)]

    Attributes:
        rows: One for each leaf, however the table is folded. Iterating gives them too. Each has
            `address`, `selection`, `shape`, `dtype`, `count`, `trainable`, `lr`, `in_optimizer`
            and `tied`.
        trainable: How many elements train.
        total: How many elements there are. A tied weight counts once.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = tuple(rows)
        self.trainable = sum(row.count for row in self.rows if row.trainable)
        self.total = sum(row.count for row in self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return "\n".join([self._table("simple"), "", *self._notes()])

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, self._notes()))
        return f"{self._table('html')}\n<p>{notes}</p>"  # tabulate escapes the cells

    def _table(self, style: str) -> str:
        named = [(row.address, row) for row in self.rows]
        lines = _lines(named, fold=False)
        if len(lines) > _SCREEN:
            lines = _lines(named, fold=True)
        width = len(_HEADERS) - all(row.in_optimizer is None for row in self.rows)
        return tabulate(
            [line._replace(elements=f"{line.elements:,}")[:width] for line in lines],
            _HEADERS[:width],
            tablefmt=style,
            disable_numparse=bool(lines),
            colalign=_ALIGNMENT[:width] if lines else None,
        )

    def _notes(self) -> list[str]:
        share = f" ({100 * self.trainable / self.total:.3g}%)" if self.total else ""
        notes = [f"{self.trainable:,} of {self.total:,} elements train{share}."]
        tied = dict.fromkeys(path for row in self.rows for path in row.tied)
        if tied:
            notes.append(f"Tied, and counted under the first owner: {listing(tied, 3)}.")
        missing = [row.address for row in self.rows if _rate(row) == _MISSING]
        if missing:
            notes.append(
                f"Trainable but not in the optimizer, so never updated: {listing(missing, 3)}. "
                "Build the optimizer after splitting, or freeze them."
            )
        regions = (row for row in self.rows if row.trainable and ":" in row.address)
        named = (row for row in regions if not row.address.endswith(":rest"))
        narrow = [row.address for row in named if row.dtype in _HALVES]
        if narrow:
            notes.append(
                f"Half precision rounds small updates away in {listing(narrow, 3)}. Pass "
                "dtype=float32 when you make these regions."
            )
        return notes


def summarize(
    index: ModelIndex[W],
    leaves: Iterable[Leaf[W]],
    rates: Callable[[Leaf[W]], Sequence[float | None]] | None,
) -> Summary:
    """The summary of `leaves`.

    `rates` gives the learning rate of each optimizer group that holds a leaf.
    """
    rows = []
    for leaf in leaves:
        partition = leaf.weight.split_partition
        leaf_rates = () if rates is None else rates(leaf)
        with about(leaf.address):
            count = leaf.weight.size if partition is None else partition.count(leaf.name)
        packed = leaf.weight.packed and leaf.name == REST
        shape = leaf.weight.partition.elements[REST].shape if packed else tuple(leaf.array.shape)
        rows.append(
            Row(
                address=leaf.address,
                selection="all" if partition is None else partition.describe(leaf.name),
                shape=shape,
                dtype=dtype_name(leaf.array.dtype),
                count=count,
                trainable=index.trains(leaf),
                lr=leaf_rates[0] if leaf_rates else None,
                in_optimizer=None if rates is None else bool(leaf_rates),
                tied=leaf.paths[1:],
            )
        )
    return Summary(rows)


class _Line(NamedTuple):
    """A line of the table. Its name is relative to the module that is being laid out."""

    name: str
    selection: str
    shape: str
    dtype: str
    elements: int | str
    trainable: str
    rate: str


_Named = Sequence[tuple[str, Row]]


def _lines(named: _Named, fold: bool) -> list[_Line]:
    """The table's lines for one module. `named` has its rows, by paths relative to it."""
    children: dict[str, list[tuple[str, Row]]] = {}
    for name, row in named:
        child, _, below = name.partition(".")
        children.setdefault(child, []).append((below, row))
    blocks = [(child, _child_lines(rows, fold)) for child, rows in children.items()]
    return [
        line._replace(name=join(child, line.name))
        for child, lines in (_fold_repeats(blocks) if fold else blocks)
        for line in lines
    ]


def _child_lines(named: _Named, fold: bool) -> list[_Line]:
    """The lines of one child module. A wholly frozen one gets a single line."""
    rows = [row for _, row in named]
    if len(rows) == 1:
        return [_line(*named[0])]
    if any(row.trainable for row in rows):
        return _lines(named, fold)
    dtype, rate = _common(row.dtype for row in rows), _common(map(_rate, rows))
    count = sum(row.count for row in rows)
    return [_Line("*", f"{len(rows):,} leaves", "", dtype, count, "no", rate)]


def _fold_repeats(blocks: Sequence[tuple[str, list[_Line]]]) -> Iterator[tuple[str, list[_Line]]]:
    """Fold each run of consecutive layers that have equal lines into one, as `{0..11}`."""

    def repeat_key(place: int) -> object:
        child, lines = blocks[place]
        return (int(child) - place, lines) if child.isdecimal() else child

    for _, places in itertools.groupby(range(len(blocks)), repeat_key):
        run = [blocks[place] for place in places]
        (first, lines), (last, _) = run[0], run[-1]
        name = first if len(run) == 1 else f"{{{first}..{last}}}"
        yield name, [line._replace(elements=int(line.elements) * len(run)) for line in lines]


def _line(name: str, row: Row) -> _Line:
    shape = " x ".join(map(str, row.shape)) or "scalar"
    trainable = "yes" if row.trainable else "no"
    return _Line(name, row.selection, shape, row.dtype, row.count, trainable, _rate(row))


def _rate(row: Row) -> str:
    if row.trainable and row.in_optimizer is False:
        return _MISSING
    return "" if row.lr is None else f"{row.lr:.4g}"


def _common(values: Iterable[str]) -> str:
    first, *others = set(values)
    return "mixed" if others else first
