import functools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicenn import SliceError, at, pattern
from slicenn._core.region import resolve
from tests import strategies


def numbered(shape):
    return np.arange(np.prod(shape)).reshape(shape)


@given(st.data(), strategies.shapes())
def test_masks_match_numpy(data, shape):
    region, mask = data.draw(strategies.regions(shape))
    np.testing.assert_array_equal(region.mask(shape), mask, strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(region)).mask(shape), mask)


@given(st.data(), strategies.shapes())
def test_plain_leaf_is_that_indexing_with_axes_kept(data, shape):
    key, weight = data.draw(strategies.keys(shape)), numbered(shape)
    leaf = weight[resolve(at[key], shape).key()]
    np.testing.assert_array_equal(leaf, strategies.numpy_take(weight, key), strict=True)


@given(st.data(), strategies.shapes())
def test_other_leaves_are_ascending_blocks_or_flat(data, shape):
    region, mask = data.draw(strategies.regions(shape).filter(lambda pair: pair[1].any()))
    weight = numbered(shape)
    box = np.ix_(*map(np.unique, mask.nonzero()))
    expected = weight[box] if mask[box].all() else weight[mask]
    np.testing.assert_array_equal(weight[resolve(~~region, shape).key()], expected, strict=True)


@pytest.mark.parametrize(
    "spelling",
    [
        at[1:3],
        at[1:3, ...],
        at[..., 1:3, :],
        at[[1, 2]],
        at[[-3, -2]],
        at[(1, 2), :],
        at[np.array([False, True, True, False])],
        slice(1, 3),
        range(1, 3),
        [1, 2],
        np.array([1, 2], dtype=np.uint8),
        np.s_[1:3, :],
        at[1] | [2],
        np.array([1, 2]) & at[:],
    ],
    ids=repr,
)
def test_spellings_agree(spelling):
    assert resolve(spelling, (4, 3)) == resolve(at[1:3, :], (4, 3))


def test_region_keeps_its_own_copy_of_the_indices():
    ids = np.array([0])
    region = at[ids]
    ids[0] = 1
    assert region.mask((2,)).tolist() == [True, False]


def test_long_unions_need_no_recursion():
    union = functools.reduce(operator.or_, (at[i] for i in range(0, 3000, 2)))
    assert union.mask((3000,)).sum() == 1500


def test_blocks_of_a_huge_weight_need_no_mask():
    elements = resolve(~at[[5, 9]] & at[:, :7], (10**6, 10**6))
    assert elements.shape == (10**6 - 2, 7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at[[1, 1]], "duplicate"),
        (lambda: at[[3, -1]], "duplicate"),
        (lambda: at[2:2], "empty"),
        (lambda: at[[]], "empty"),
        (lambda: at[0] & at[1], "empty"),
        (lambda: at[4], "out of range"),
        (lambda: at[[-5]], "out of range"),
        (lambda: at[:5], "out of range"),
        (lambda: at[-5:], "out of range"),
        (lambda: at[[0, 1], [0, 1]], r"at\[rows\] & at\[:, cols\].*at\[mask\]"),
        (lambda: at[0, 0, 0], "more axes"),
        (lambda: at[..., ...], "twice"),
        (lambda: at[::0], "step"),
        (lambda: at[:1.5], "not integers"),
        (lambda: at[[0.0]], "float64"),
        (lambda: at[None], "NoneType"),
        (lambda: at["a"], "str"),
        (lambda: at[True], "lone"),
        (lambda: at[[[0, 1]]], "1-D"),
        (lambda: at[[True]], "booleans"),
        (lambda: at[np.ones((3, 4), bool)], "does not fit"),
        (lambda: (0, 1), "rows or one element"),
        (lambda: at[0] or at[1], "truth value"),
        (lambda: pattern("(a b) c", a=3).at(a=0), "does not divide"),
        (lambda: pattern("(a b) c", a=2).at(a=2), "out of range"),
        (lambda: pattern("(a b) c", a=2).at(z=0), "no axis 'z'"),
        (lambda: pattern("(a b) c", a=2, z=1), "no axis 'z'"),
        (lambda: pattern("(a b) c", a=0), "positive"),
        (lambda: pattern("(a b) c"), "inferred"),
        (lambda: pattern("a b c").at(a=0), "numbers of axes"),
        (lambda: pattern("a b -> b a"), "one side"),
        (lambda: pattern("a b").each("a"), "size of 'a'"),
        (lambda: pattern("a b", a=4).each("a", names=["x"]), "4 different names"),
        (lambda: pattern("a b").each("a", names=["x", "y"])["x"], "does not divide"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SliceError, match=message):
        resolve(make(), (4, 3))


@given(st.data(), st.tuples(*[st.integers(1, 4)] * 4))
def test_patterns_match_a_reshaped_mask(data, sizes):
    key = data.draw(strategies.keys(sizes))
    places = numbered(sizes)
    shape = (sizes[0] * sizes[1], sizes[2] * sizes[3])
    expected = np.isin(places, strategies.numpy_take(places, key)).reshape(shape)
    region = pattern("(a b) (c d)", a=sizes[0], d=sizes[3]).at(
        **dict(zip("abcd", key, strict=True))
    )
    np.testing.assert_array_equal(region.mask(shape), expected)


def test_pattern_with_dots_and_numbers():
    region = pattern("(2 head d) 1 ...", d=2).at(head=1)
    np.testing.assert_array_equal(region.mask((8, 1, 3)), at[[2, 3, 6, 7]].mask((8, 1, 3)))


def test_each_names_one_region_for_each_index():
    parts = pattern("(qkv d) x", qkv=3).each("qkv")
    assert list(parts) == ["qkv0", "qkv1", "qkv2"]
    assert resolve(parts["qkv1"], (6, 2)) == resolve(at[2:4], (6, 2))


@pytest.mark.parametrize("names", ["head", b"head", 4, {"a", "b", "c", "d"}])
def test_each_needs_its_names_in_a_list(names):
    with pytest.raises(SliceError, match="Give a list"):
        pattern("(qkv d) d_in", d=2).each("qkv", names)


@pytest.mark.parametrize("spell", [lambda i: np.array([i], np.uint64), np.uint64, lambda i: [i]])
def test_a_huge_unsigned_index_does_not_count_from_the_end(spell):
    assert at[spell(2)].mask((3,)).tolist() == [False, False, True]
    for select in (lambda i: at[i], lambda i: pattern("row").at(row=i)):
        with pytest.raises(SliceError, match="out of range"):
            select(spell(2**64 - 1)).mask((3,))
