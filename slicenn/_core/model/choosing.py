"""`choose`: one overlaid region in each weight, picked at random or by a score."""

from __future__ import annotations

import itertools
import math
import numbers
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from slicenn._core import architectures
from slicenn._core.elements import Elements, Grid, Mask, as_axis, cover, mix, slab
from slicenn._core.errors import SliceError, about, listing, warn
from slicenn._core.model import surgery
from slicenn._core.model.editor import Batch, Editor, Loss
from slicenn._core.model.model_index import check_path
from slicenn._core.model.weight import DType, HostArray, Leaf, Values, W
from slicenn._core.partition import REST, check_name
from slicenn._core.region import Resolved
from slicenn._core.selector import flatten, join

Unit = Literal["inputs", "outputs", "elements"]
By = Literal["random", "magnitude", "gradient"] | Callable[[Values], Values]

_PASSES = 8  # gradients are taken for about this share of the weights at a time


class _Budget(NamedTuple):
    """How many units to choose from one weight, and along which axis."""

    axis: int | None  # None for single elements
    order: list[int]  # the weight's axes in an order that does not depend on the back end
    units: int


def choose(
    editor: Editor[W],
    paths: Sequence[str],
    share: float,
    unit: Unit,
    by: By,
    loss: Loss | None,
    batches: Iterable[Batch] | None,
    name: str,
    seed: int,
    dtype: DType | None,
) -> None:
    _check_options(share, unit, by, loss, batches, seed)
    check_name(name)
    targets = _targets(editor, flatten(paths))
    editor.check_changeable(list(targets))
    budgets = {}
    for weight in targets:
        with about(weight.path):
            budgets[weight] = _budget(editor, weight, share, unit, name, dtype)
    cuts = []
    for weight, scores in _scores(editor, list(targets), by, loss, batches):
        with about(weight.path):
            elements = _top_elements(weight, budgets[weight], scores, operator.index(seed))
        default = surgery.training_dtype(editor, weight, through_casts=True)
        regions = {name: Resolved(elements)}
        cuts.append(surgery.Cut(weight, targets[weight], regions, dtype, default))
    made = surgery.carve(editor, cuts, overlay=True)
    editor.set_trainable([Leaf(weight, name) for weight in made], [])


def _check_options(
    share: object, unit: object, by: object, loss: object, batches: object, seed: object
) -> None:
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise SliceError(f"share is {share!r}. Give a number above 0 and up to 1, as in 0.02.")
    if unit not in ("inputs", "outputs", "elements"):
        raise SliceError(f"unit is {unit!r}. Use 'inputs', 'outputs' or 'elements'.")
    if not (callable(by) or (isinstance(by, str) and by in ("random", "magnitude", "gradient"))):
        raise SliceError(
            f"by is a {type(by).__name__} that names no method. Use 'random', 'magnitude', "
            "'gradient', or a function of the weight that scores each element."
        )
    if by == "gradient" and not (callable(loss) and isinstance(batches, Iterable)):
        raise SliceError("by='gradient' needs batches, and loss, a function of model and batch.")
    if by == "gradient" and (isinstance(batches, Mapping | str) or hasattr(batches, "shape")):
        raise SliceError(f"batches is one {type(batches).__name__}. Pass a list, as in [batch].")
    if by != "gradient" and not (loss is None and batches is None):
        raise SliceError("loss and batches are for by='gradient'. Pass that, or leave them out.")
    if not hasattr(seed, "__index__"):
        raise SliceError(f"seed is {seed!r}. Give an integer.")


def _targets(editor: Editor[W], paths: Sequence[str]) -> dict[W, bool]:
    """The weights to choose from, each with whether its layer's bias follows."""
    index, targets = editor.index, dict[W, bool]()
    for path in paths:
        experts = _experts_at(editor, path)
        targets |= (index.named(path) | experts) if experts else index.targets(path)
    if paths:
        return targets
    for weight in index.weights:
        is_head = architectures.is_head(weight.owners[0].module_path)
        is_linear = editor.is_linear(weight) and not (is_head or index.is_adapter(weight))
        if is_linear or editor.expert_axis_order(weight):
            targets[weight] = is_linear
    if not targets:
        raise SliceError(
            "the model has no linear layer but its output head, or those tied to an embedding. "
            "Pass the paths of the weights to choose from."
        )
    return targets


def _experts_at(editor: Editor[W], path: str) -> dict[W, bool]:
    """The fused weights of the modules of experts that `path` names. No bias follows them."""
    check_path(path)
    fused = [weight for weight in editor.index.weights if editor.expert_axis_order(weight)]
    names = {owner.name for weight in fused for owner in weight.owners}
    named = {weight for name in names for weight in editor.index.named(join(path, name))}
    return {weight: False for weight in fused if weight in named}


def _budget(
    editor: Editor[W], weight: W, share: float, unit: Unit, name: str, dtype: DType | None
) -> _Budget:
    """Check that the weight can take the region, and work out its size."""
    partition, first = weight.partition, weight.owners[0]
    if name in partition.elements:
        raise SliceError(f"it has a region {name!r} already. Pass name=, or merge() that first.")
    editor.check_dtype(weight, dtype)
    if not editor.optimizers.has_vacancy(Leaf(weight, name)):
        editor.optimizers.source_for_growth(weight)
    if weight.packed and unit == "elements":
        raise SliceError("it is quantized, so choose whole inputs or outputs of it.")
    axis_order = editor.expert_axis_order(weight) or (
        first.name == "weight" and weight.axis_order(first)
    )
    axis_order = (axis_order or "OI").ljust(len(partition.shape))[: len(partition.shape)]
    order = sorted(range(len(axis_order)), key=lambda axis: "EOIDHW ".index(axis_order[axis]))
    axis = None if unit == "elements" else axis_order.find(unit[0].upper())
    if axis == -1:
        raise SliceError(f"a vector has no {unit}. Use unit='outputs' or 'elements'.")
    size = math.prod(partition.shape) if axis is None else partition.shape[axis]
    count = max(1, round(share * size))
    free = size - np.count_nonzero(_in_regions(weight, axis))
    if free < count:
        raise SliceError(f"only {free:,} of its {unit} are in no region. Give a smaller share.")
    return _Budget(axis, order, count)


def _in_regions(weight: W, axis: int | None) -> Mask | bool:
    """A mask of the slices along `axis`, or else the elements, that a region already touches."""
    if weight.split is None:
        return False
    regions = [elements for name, elements in weight.partition.elements.items() if name != REST]
    grid = cover(weight.shape, regions)[0]
    if axis is None:
        return grid.mask()
    touched = grid.table.any(tuple(d for d in range(grid.table.ndim) if d != axis))
    return np.asarray(touched)[grid.classes[axis]]


def _scores(
    editor: Editor[W], weights: list[W], by: By, loss: Loss | None, batches: Iterable[Batch] | None
) -> Iterator[tuple[W, HostArray | None]]:
    """Each weight, with a score for each element; None for a random choice."""
    if by == "gradient":
        assert loss is not None and batches is not None
        yield from _gradient_scores(editor, weights, loss, list(batches))
        return
    for weight in weights:
        with about(weight.path):
            scores = None if by == "random" else editor.values(weight)
            if callable(by):
                scores = by(scores)
                if getattr(scores, "shape", None) != weight.shape:
                    given = getattr(scores, "shape", type(scores).__name__)
                    raise SliceError(f"by gave {given}. Return scores of shape {weight.shape}.")
        scores = scores if isinstance(scores, np.ndarray | None) else editor.to_numpy(scores)
        yield weight, np.abs(scores) if by == "magnitude" and scores is not None else scores


def _gradient_scores(
    editor: Editor[W], weights: list[W], loss: Loss, batches: list[Batch]
) -> Iterator[tuple[W, HostArray | None]]:
    """Each weight's absolute gradient, in several passes so that few are held at once."""
    if not batches:
        raise SliceError("batches is empty. Give at least one.")
    sizes = np.array([math.prod(weight.shape) for weight in weights])
    passes = (np.cumsum(sizes) - sizes // 2) * _PASSES // (sizes.sum() + 1)
    unreached = []
    for number in tqdm(np.unique(passes), "Taking gradients", leave=False, disable=None):
        in_pass = list(itertools.compress(weights, passes == number))
        gradients = dict(editor.gradients(in_pass, loss, batches))
        unreached += [weight.path for weight in in_pass if weight not in gradients]
        yield from ((w, _gradient_score(w, gradients.pop(w, None))) for w in in_pass)
    if len(unreached) == len(weights):
        raise SliceError("the loss reaches none of the weights. Compute it from the model given.")
    if unreached:
        warn(
            f"the loss does not reach {listing(unreached, 3)}, so the choice there is random. "
            "Pass paths to leave them out."
        )


def _gradient_score(weight: W, grad: HostArray | None) -> HostArray | None:
    """The absolute gradient of `rest` in the whole weight's shape, with zeros for its regions."""
    if grad is None or grad.shape == weight.shape:
        return grad if grad is None else np.abs(grad)
    whole = np.zeros(weight.shape, grad.real.dtype)
    whole[weight.partition.elements[REST].key()] = np.abs(grad)
    return whole


def _top_elements(weight: W, budget: _Budget, scores: HostArray | None, seed: int) -> Elements:
    """The elements with the highest scores, or a seeded random choice if there are none."""
    axis, order, count = budget
    shape = weight.shape
    if scores is None:
        # MLX's `Sequential` puts "layers" into a path, where torch's has nothing.
        path = ".".join(part for part in weight.path.split(".") if part != "layers")
        start = int(mix(np.array([zlib.crc32(f"{seed} {path}".encode())]))[0] >> np.uint64(2))
        drawn = [shape[d] for d in order] if axis is None else [shape[axis]]
        scores = mix(start + np.arange(math.prod(drawn))).reshape(drawn).astype(np.float64)
        scores = scores.transpose(np.argsort(order)) if axis is None else scores
    elif scores.dtype.kind not in "biuf" or not np.isfinite(scores).all():
        raise SliceError("its scores are not all finite real numbers. Check the weight and loss.")
    elif axis is not None:
        across = tuple(d for d in range(len(shape)) if d != axis)
        scores = np.square(scores, dtype=np.float64).sum(across)
    ranked = np.where(_in_regions(weight, axis), -np.inf, scores).ravel()
    least = np.partition(ranked, -count)[-count]
    best = ranked > least
    best[np.flatnonzero(ranked == least)[: count - np.count_nonzero(best)]] = True
    if axis is None:
        return Grid.of_mask(best.reshape(shape)).elements()
    return slab(shape, axis, as_axis(np.flatnonzero(best)))
