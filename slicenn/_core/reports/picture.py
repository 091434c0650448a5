"""A figure of one weight's regions, drawn from its partition without a weight-sized array."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slicenn._core.elements import Block, Elements, Indices, Points, Shape, as_indices, flat_places
from slicenn._core.errors import SliceError, about, listing, needs_extra
from slicenn._core.model.model_index import ModelIndex
from slicenn._core.model.weight import W, leaves_of
from slicenn._core.partition import REST, Partition

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_MOST_BANDS = 128  # along one axis; beyond this, a band stands for several positions
_THIN, _WIDENED = 0.01, 0.04  # as shares of an axis: too thin to see, and what is drawn instead
_RARE = 0.1  # a scattered region may take this share of the tiles, however small it is
_TICK_GAP = (0.038, 0.08)  # the least distance between labels, down and across
_MOST_LEGEND = 14
_HATCH: dict[str, Any] = {"hatch": "///", "edgecolor": "0.6", "linewidth": 0}


class _Footprint(NamedTuple):
    """A leaf's rows and columns in the picture: all combinations, or `paired` for points."""

    rows: Indices
    columns: Indices
    paired: bool


class _Bands(NamedTuple):
    """One axis of the picture. Band `i` shows positions `edges[i]` to `edges[i + 1]`."""

    edges: Indices
    places: NDArray[np.float64]  # where each edge is drawn, from 0 to 1
    note: str

    def of(self, positions: Indices) -> Indices:
        return np.searchsorted(self.edges, positions, side="right") - 1


def plot(index: ModelIndex[W], path: str) -> Figure:
    weight, *others = named = index.targets(path)
    if others:
        raise SliceError(
            f"{path!r} names {len(named)} weights: {listing(w.path for w in named)}. Plot one at "
            "a time."
        )
    with about(weight.path):
        partition = weight.partition
    return draw(weight.path, partition, {x.name: index.trains(x) for x in leaves_of(weight)})


def draw(path: str, partition: Partition, trainable: Mapping[str, bool]) -> Figure:
    """Axis 0 runs down and the other axes across. `trainable` has a flag for each leaf's name."""
    with needs_extra("plot"):
        from matplotlib import colormaps, patches, pyplot

    shape = partition.shape
    height, width = (1, *shape) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))
    footprints = {name: _footprint(part, shape) for name, part in partition.elements.items()}
    down = _bands([_boundaries(f.rows, f.paired) for f in footprints.values()], height)
    across = _bands([_boundaries(f.columns, f.paired) for f in footprints.values()], width)
    tiles = _tiles(partition, footprints, down, across)
    flags = np.array([bool(trainable[name]) for name in partition.names])
    colors = _colors(partition, flags, colormaps["tab20"](np.arange(20))[:, :3])

    figure, axes = pyplot.subplots(figsize=(8, 2 if len(shape) == 1 else 4), layout="compressed")
    # The hatching covers the whole picture, and the trainable tiles are painted over it.
    axes.pcolormesh(across.places, down.places, colors[tiles], zorder=0)
    if not flags.all():
        axes.add_patch(patches.Rectangle((0, 0), 1, 1, fill=False, zorder=1, **_HATCH))
        over = np.column_stack([colors, flags])
        axes.pcolormesh(across.places, down.places, over[tiles], zorder=2)
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.set_title(f"{path}  ({' x '.join(map(str, shape))})", parse_math=False, fontsize=11)
    _set_ticks(axes.xaxis, across, _TICK_GAP[1], _x_label(shape))
    if len(shape) == 1:
        axes.set_yticks([])
    else:
        _set_ticks(axes.yaxis, down, _TICK_GAP[0], "axis 0")

    keys = [
        patches.Patch(
            facecolor=color, label=_legend_label(partition, name, flag), **{} if flag else _HATCH
        )
        for name, color, flag in zip(partition.names, colors, flags, strict=True)
    ]
    if len(keys) > _MOST_LEGEND:
        shown, hidden = np.split(np.argsort(~flags, kind="stable"), [_MOST_LEGEND - 1])
        label = f"and {len(hidden)} more, {flags[hidden].sum()} of them trainable"
        keys = [*(keys[i] for i in sorted(shown)), patches.Patch(visible=False, label=label)]
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    return figure


def _footprint(elements: Elements, shape: Shape) -> _Footprint:
    width = shape[0] if len(shape) == 1 else math.prod(shape[1:])
    if isinstance(elements, Points):
        return _Footprint(*np.divmod(elements.reframed(shape).flat, width), paired=True)
    if len(shape) == 1:
        return _Footprint(np.zeros(1, np.int64), as_indices(elements.axes[0]), paired=False)
    columns = flat_places(Block(elements.axes[1:]), shape[1:]).ravel()
    return _Footprint(as_indices(elements.axes[0]), columns, paired=False)


def _boundaries(positions: Indices, paired: bool) -> Indices:
    """Where a leaf may change along an axis: at the ends of a block's runs, or at any point."""
    held = np.unique(positions)
    return np.union1d(held, held + 1) if paired else np.setxor1d(held, held + 1)


def _bands(cuts: list[Indices], size: int) -> _Bands:
    """Divide an axis at `cuts`, and widen the bands that would be too thin to see."""
    edges, note = np.unique(np.concatenate([[0, size], *cuts])), ""
    if len(edges) - 1 > _MOST_BANDS:
        edges, note = np.linspace(0, size, _MOST_BANDS + 1).round().astype(np.int64), "sampled"
    shares = np.diff(edges) / size
    drawn = np.maximum(shares, min(_WIDENED, 0.5 / len(shares)) if shares.min() < _THIN else 0)
    places = np.concatenate([[0], np.cumsum(drawn)]) / drawn.sum()
    return _Bands(edges, places, note or ("thin parts widened" if (drawn > shares).any() else ""))


def _tiles(
    partition: Partition, footprints: Mapping[str, _Footprint], down: _Bands, across: _Bands
) -> Indices:
    """The number of the leaf that each tile shows. Smaller leaves are painted over larger ones.

    A leaf that fills only part of some tiles gets a share of them in proportion, or all of them
    if they are few.
    """
    areas = np.outer(np.diff(down.edges), np.diff(across.edges))
    tiles, chance = np.full(areas.shape, -1), np.random.default_rng(0)
    leaves = sorted(enumerate(partition.names), key=lambda leaf: -partition.elements[leaf[1]].size)
    for number, name in leaves:
        rows, columns = down.of(footprints[name].rows), across.of(footprints[name].columns)
        if footprints[name].paired:
            counts = np.bincount(rows * areas.shape[1] + columns, minlength=areas.size)
        else:
            counts = np.outer(
                np.bincount(rows, minlength=areas.shape[0]),
                np.bincount(columns, minlength=areas.shape[1]),
            )
        share = counts.reshape(areas.shape) / areas
        odds = np.maximum(share, _RARE * areas.size / np.count_nonzero(share))
        tiles[(share > 0) & ((tiles < 0) | (chance.random(areas.shape) < odds))] = number
    return tiles


def _colors(
    partition: Partition, flags: NDArray[np.bool_], tab20: NDArray[np.float64]
) -> NDArray[np.float64]:
    """A hue for each region and grey for `rest`: strong if it trains, and pale if it is frozen."""
    hues = np.delete(tab20[::2], 7, axis=0)  # without the palette's own grey
    colors = hues[(np.arange(len(flags)) - (REST in partition.elements)) % len(hues)]
    if REST in partition.elements:
        colors[0] = 0.55
    return np.where(flags[:, None], colors, 0.75 + 0.25 * colors)


def _x_label(shape: Shape) -> str:
    return f"axes 1 to {len(shape) - 1}, flattened" if len(shape) > 2 else f"axis {len(shape) - 1}"


def _set_ticks(axis: Axis, bands: _Bands, gap: float, name: str) -> None:
    """Mark both ends, and the edges between that have room for a label."""
    if bands.note == "sampled":
        marked = list(range(0, _MOST_BANDS + 1, _MOST_BANDS // 4))
    else:
        marked = [0]
        for edge, place in enumerate(bands.places):
            if min(place - bands.places[marked[-1]], 1 - place) >= gap:
                marked.append(edge)
        marked.append(len(bands.places) - 1)
    axis.set_ticks(bands.places[marked], [f"{edge:,}" for edge in bands.edges[marked]], fontsize=8)
    axis.set_label_text(f"{name} ({bands.note})" if bands.note else name, fontsize=9)


def _legend_label(partition: Partition, name: str, trainable: bool) -> str:
    state = "trainable" if trainable else "frozen"
    if partition.names == (REST,):
        return f"whole weight ({state})"
    return f"{name} ({state}): {partition.describe(name)}"
