import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slicenn import SliceError, at
from slicenn._core.partition import Partition
from slicenn._core.plan import lookup_plan, product_plan, stitch_plan
from tests import strategies


def leaves_of(partition, weight):
    leaves = [weight[elements.key()].copy() for elements in partition.elements.values()]
    for name in partition.carved_names if partition.is_overlay else ():
        leaves[0][partition.elements[name].key()] = 0
    return leaves


def values(shape):
    return np.random.default_rng(0).normal(size=shape)


@given(st.data(), strategies.shapes())
def test_leaves_hold_each_element_once(data, shape):
    regions, masks = data.draw(strategies.partitions(shape))
    partition = Partition.whole(shape).carved(regions)
    left = ~np.any(list(masks.values()), axis=0)
    masks = ({"rest": left} if left.any() else {}) | masks
    assert partition.names == tuple(masks)
    weight = values(shape)
    for (name, mask), leaf in zip(masks.items(), leaves_of(partition, weight), strict=True):
        assert sorted(leaf[leaf != 0]) == sorted(weight[mask])
        assert partition.count(name) == mask.sum()
    assert partition.is_overlay == (not left[np.ix_(*map(np.unique, left.nonzero()))].all())


@given(st.data(), strategies.shapes())
def test_carving_in_steps_gives_the_same_leaves(data, shape):
    regions, _ = data.draw(strategies.partitions(shape))
    partition, weight = Partition.whole(shape), values(shape)
    for name, region in regions.items():
        before, partition = partition, partition.carved({name: region})
        elements = partition.elements[name]
        rest = leaves_of(before, weight)[0]
        np.testing.assert_array_equal(
            rest[before.within_rest(elements).key()], weight[elements.key()]
        )
    assert partition == Partition.whole(shape).carved(regions)
    assert partition.carved(regions) is partition


@given(st.data(), strategies.shapes())
def test_overlap_is_refused_exactly_when_masks_meet(data, shape):
    some = strategies.regions(shape).filter(lambda pair: pair[1].any())
    (a, mask_a), (b, mask_b) = data.draw(some), data.draw(some)
    if (mask_a & mask_b).any():
        with pytest.raises(SliceError, match="'a' and 'b' overlap"):
            Partition.whole(shape).carved({"a": a, "b": b})
    else:
        assert Partition.whole(shape).carved({"a": a, "b": b}).count("b") == mask_b.sum()


@given(st.data(), strategies.shapes())
def test_what_growth_carries_over_is_what_a_fresh_partition_computes(data, shape):
    partition = Partition.whole(shape).as_overlay(data.draw(st.booleans()))
    partition = partition.carved(data.draw(strategies.partitions(shape))[0])
    for number, axis in enumerate(data.draw(st.lists(st.integers(0, len(shape) - 1), max_size=3))):
        partition = partition.grown(f"grown{number}", axis, 2)
        fresh = dataclasses.replace(partition)
        assert (partition.cut_axis, partition.tags) == (fresh.cut_axis, fresh.tags)
        assert tuple(partition.tags) == partition.names
        if fresh.cut_axis is not None:
            assert list(map(list, partition.leaf_axes)) == list(map(list, fresh.leaf_axes))


def test_growth_and_carving_commute():
    diagonal = np.eye(5, 3, dtype=bool)
    first = Partition.whole((3, 3)).carved({"d": diagonal[:3]}).grown("new", 0, 2)
    second = Partition.whole((3, 3)).grown("new", 0, 2).carved({"d": diagonal})
    assert first == second
    assert first.carved({"d": diagonal, "new": at[3:]}) is first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.carved({"a": at[1]}), "already belongs"),
        (lambda p: p.grown("a", 0, 1), "already belongs"),
        (lambda p: p.carved({"rest": at[1]}), "reserved"),
        (lambda p: p.carved({"_a": at[1]}), "identifier"),
        (lambda p: p.carved({"a.b": at[1]}), "identifier"),
        (lambda p: p.carved({}), "dict of name"),
        (lambda p: p.carved(at[1]), "dict of name"),
        (lambda p: p.grown("b", 2, 1), "no axis 2"),
        (lambda p: p.grown("b", 0, 0), "positive"),
        (lambda p: p.grown("b", 0, 1.0), "positive"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(SliceError, match=message):
        change(Partition.whole((4, 3)).carved({"a": at[0]}))


def test_digests_never_change():
    """They are part of checkpoint keys."""
    partition = Partition.whole((4, 4)).carved(
        {"a": at[[3, 2]], "b": np.eye(4, dtype=bool) & at[:2]}
    )
    assert [partition.digest(name) for name in partition.names] == [
        "f2112ce2",
        "2c179bba",
        "7c799c28",
    ]


@given(st.data(), st.integers(1, 90))
def test_stitch_and_lookup_plans_rebuild_the_rows(data, rows):
    regions, _ = data.draw(strategies.along_axis((rows, 2), 0))
    partition, weight = Partition.whole((rows, 2)).carved(regions), values((rows, 2))
    leaves = leaves_of(partition, weight)

    stitch = stitch_plan(partition.leaf_axes)
    pieces = [np.split(leaf, np.cumsum(s)) for leaf, s in zip(leaves, stitch.sizes, strict=True)]
    joined = np.concatenate([pieces[i][j] for i, j in stitch.order])
    np.testing.assert_array_equal(
        joined if stitch.gather is None else joined[stitch.gather], weight
    )

    lookup = lookup_plan(partition, [i % 2 == 0 for i in range(len(leaves))])
    groups = [np.concatenate([leaves[i] for i in group]) for group in lookup.groups]
    np.testing.assert_array_equal([groups[group][row] for group, row in lookup.table], weight)


def test_many_thin_leaves_make_one_frozen_and_one_trainable_product():
    partition = Partition.whole((200, 8)).carved({f"r{i}": at[i] for i in range(20)})
    plan = product_plan(partition, trainable=[False] + [i < 5 for i in range(20)])
    assert [term.outputs for term in plan] == [range(20, 200), range(5, 20), range(5)]
