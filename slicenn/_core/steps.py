"""Working out which splits and growths give a weight the regions that a file describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from slicenn._core.elements import Block, Elements, Points, Shape, slab
from slicenn._core.errors import SliceError
from slicenn._core.partition import REST, Growth, Partition
from slicenn._core.region import Resolved


class Step(NamedTuple):
    """One `split` or one `grow` of a weight, after which its partition is `after`.

    If `axis` is None, the step cuts the regions `names` out of `rest`.

    Otherwise the weight grows along `axis`, and `names` holds the one region that is appended.
    That region may exist already, if the step before cut it from the end of the weight. Its leaf
    is then replaced by a longer one, and an overlay's `rest` is shortened to end where it begins.
    """

    after: Partition
    names: tuple[str, ...]
    axis: int | None = None


def steps_to(partition: Partition, regions: Mapping[str, Elements]) -> list[Step]:
    """The steps that add `regions` to `partition`, in order. Those that it has are skipped.

    A region may lie within the weight, follow its end, or straddle the end, as do tokens that use
    up a padded vocabulary's spare rows.
    """
    steps: list[Step] = []
    inside: dict[str, Elements] = {}
    for name, elements in regions.items():
        if name in partition.elements or fits(elements, partition.shape):
            inside[name] = elements
            continue
        steps += _carving(partition, inside)
        steps += _growing(steps[-1].after if steps else partition, name, elements)
        partition, inside = steps[-1].after, {}
    return steps + _carving(partition, inside)


def fits(elements: Elements, shape: Shape) -> bool:
    """Whether a weight of `shape` has all these elements."""
    return all(end <= size for end, size in zip(_ends(elements), shape, strict=True))


def _ends(elements: Elements) -> Shape:
    axes = elements.key() if isinstance(elements, Points) else elements.axes
    return tuple(a.stop if isinstance(a, range) else int(a.max()) + 1 for a in axes)


def _carving(partition: Partition, regions: Mapping[str, Elements]) -> list[Step]:
    """The split that makes those of `regions` which the partition lacks, if it lacks any."""
    if not regions:
        return []
    after = partition.carved({name: Resolved(elements) for name, elements in regions.items()})
    fresh = tuple(name for name in regions if name not in partition.elements)
    return [Step(after, fresh)] if fresh else []


def _growing(partition: Partition, name: str, elements: Elements) -> list[Step]:
    """The steps that append a region. Any part of it inside the weight is split off first."""
    shape = partition.shape
    axis = next(d for d, end in enumerate(_ends(elements)) if end > shape[d])
    run = elements.axes[axis] if isinstance(elements, Block) else None
    if not isinstance(run, range) or run.start > shape[axis] or elements != slab(shape, axis, run):
        raise SliceError(
            f"region {name!r} does not continue from the end of shape {shape}. First load or add "
            "whatever came before it."
        )
    if run.start == shape[axis]:
        return [Step(partition.grown(name, axis, len(run)), (name,), axis)]
    (cut,) = _carving(partition, {name: slab(shape, axis, range(run.start, shape[axis]))})
    is_overlay = cut.after.is_overlay
    if is_overlay and not (cut.after.stays_overlay and cut.after.cut_axis == axis == 0):
        raise SliceError(
            f"region {name!r} takes the last entries and more, which needs a weight that is cut "
            "along that axis only: the first, in an overlay. Add it before the other regions, or "
            "as two."
        )
    # The entries that were taken over now count as grown, so the base ends where they begin.
    base = (*shape[:axis], run.start, *shape[axis + 1 :])
    kept = {
        n: c.reframed(base) if isinstance(c, Points) else c for n, c in cut.after.elements.items()
    }
    kept |= {REST: Block.whole(base)} if is_overlay else {}
    longer = (*shape[:axis], run.stop, *shape[axis + 1 :])
    growth, taken = (Growth(name, axis, len(run)),), shape[axis] - run.start
    after = Partition(base, longer, kept | {name: elements}, growth, is_overlay, is_overlay, taken)
    return [cut, Step(after, (name,), axis)]
