"""Hypothesis strategies for regions, each paired with the NumPy mask it should select."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from slicenn import at


def shapes(min_dims=1, max_dims=3):
    return npst.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=1, max_side=7)


@st.composite
def slices(draw, size):
    start = draw(st.integers(0, size - 1))
    stop = draw(st.integers(start + 1, size))
    plain = slice(start, stop, draw(st.sampled_from([None, 2, 3])))
    return draw(
        st.sampled_from([plain, slice(start - size, None), slice(None), slice(start, None, -1)])
    )


def lists(size):
    return st.lists(st.integers(0, size - 1), min_size=1, max_size=size, unique=True)


@st.composite
def keys(draw, shape):
    """An index for `at[...]`, with at most one list."""
    listed = draw(st.integers(-1, len(shape) - 1))
    return tuple(
        draw(lists(size) if dim == listed else slices(size) | st.integers(-size, size - 1))
        for dim, size in enumerate(shape)
    )


def numpy_take(array, key):
    """NumPy's answer for `key`, with every axis kept."""
    for dim, index in enumerate(key):
        array = array.take(np.atleast_1d(np.arange(array.shape[dim])[index]), axis=dim)
    return array


def regions(shape):
    """Pairs of a region, possibly empty, and its mask."""
    places = np.arange(np.prod(shape)).reshape(shape)
    indexed = keys(shape).map(lambda key: (at[key], np.isin(places, numpy_take(places, key))))
    masked = npst.arrays(bool, shape).map(lambda mask: (at[mask], mask))
    return st.recursive(
        indexed | masked,
        lambda inner: (
            st.tuples(inner, inner).map(lambda p: (p[0][0] | p[1][0], p[0][1] | p[1][1]))
            | st.tuples(inner, inner).map(lambda p: (p[0][0] & p[1][0], p[0][1] & p[1][1]))
            | inner.map(lambda p: (~p[0], ~p[1]))
        ),
        max_leaves=3,
    )


@st.composite
def along_axis(draw, shape, axis):
    """Named regions that cut one axis, in any order, and their masks."""
    size = shape[axis]
    order = draw(st.just(list(range(size))) | st.permutations(range(size)))
    cuts = sorted(draw(st.sets(st.integers(0, size), min_size=2, max_size=8)))
    named, masks = {}, {}
    for number in range(len(cuts) - 1):
        key = (*[slice(None)] * axis, order[cuts[number] : cuts[number + 1]])
        named[f"r{number}"], masks[f"r{number}"] = at[key], np.zeros(shape, bool)
        masks[f"r{number}"][key] = True
    return named, masks


@st.composite
def anywhere(draw, shape):
    """Named regions of any kind that do not overlap, and their masks."""
    named, masks, taken = {}, {}, np.zeros(shape, bool)
    for number in range(draw(st.integers(1, 3))):
        region, mask = draw(regions(shape).filter(lambda pair: pair[1].any()))
        if (mask & taken).any():
            region, mask = region & ~at[taken], mask & ~taken
        if mask.any():
            named[f"r{number}"], masks[f"r{number}"] = region, mask
            taken = taken | mask
    return named, masks


def partitions(shape):
    """A dict of name to region that `split` accepts, and a dict of name to mask."""
    return st.one_of(*(along_axis(shape, axis) for axis in range(len(shape))), anywhere(shape))
