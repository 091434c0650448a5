"""Input in another spelling gives the same result, or a `SliceError` with nothing changed."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slicenn import SliceError, at
from tests.contract.backends import assert_equal, normal


class Text(str):
    pass


def rows(b):
    mask = np.isin(np.arange(6), [1, 3])
    same = [range(1, 4, 2), np.array([1, 3], np.uint8), b.array([1, 3]), mask, list(mask)]
    same += [b.array(mask), [np.int64(1), -3], at[1:4:2], slice(1, 4, 2), at[1] | at[3]]
    return [[1, 3], *same, (1, 3), {1, 3}, [1.0, 3.0], "1,3", iter([1, 3]), [[1, 3]], None, ()]


def count(n):
    return [n, np.int64(n), np.array(n), float(n), str(n), [n], None]


def name(text):
    return [text, Text(text), np.str_(text), text.encode(), Path(text), [text], (text,), {text}, 0]


def file(path):
    return [path, str(path), bytes(path), io.BytesIO(path.read_bytes()), {path: 1.0}, [path], None]


# For each verb: the spellings of each argument, the plainest first, and the call.
VERBS = {
    "split": lambda b, s, _: (
        [name("b"), name("part"), rows(b)],
        lambda m, path, key, region: s.split(m, path, {key: region} if key.__hash__ else key),
    ),
    "grow": lambda b, s, _: (
        [
            name("c"),
            count(2),
            count(0),
            name("more"),
            [1.0, 1, [[1.0]], np.ones(6), "1", np.ones_like],
        ],
        lambda m, path, n, axis, key, init: s.grow(m, path, n, axis=axis, name=key, init=init),
    ),
    "choose": lambda b, s, _: (
        [name("b"), [0.5, np.float32(0.5), "0.5", 50, True, [0.5]], name("outputs"), count(1)],
        lambda m, path, share, unit, seed: s.choose(m, path, share=share, unit=unit, seed=seed),
    ),
    "load_regions": lambda b, s, path: ([file(path)], s.load_regions),
    **{
        verb: lambda b, s, _, verb=verb: ([name("top")], getattr(s, verb))
        for verb in ("merge", "unload", "freeze", "unfreeze", "train_only", "leaves", "snapshot")
    },
}


def start(b):
    model = b.mlp()
    b.snn.split(model, "a", {"top": at[:2]})
    b.snn.train_only(model, "top", "a.bias")
    return model


@pytest.fixture(scope="module")
def saved(b, tmp_path_factory):
    model, path = b.mlp(), tmp_path_factory.mktemp("odd") / "regions"
    b.snn.split(model, "b", {"low": at[4:]})
    b.set(model, "b.weight:low", normal(2, 6))
    b.snn.save_regions(model, path, "low")
    return path


@pytest.mark.parametrize("verb", VERBS)
@settings(max_examples=120)
@given(data=st.data())
def test_any_spelling(b, saved, verb, data):
    spellings, call = VERBS[verb](b, b.snn, saved)
    expected, model = start(b), start(b)
    call(expected, *(each[0] for each in VERBS[verb](b, b.snn, saved)[0]))
    before = b.everything(model)
    picks = [data.draw(st.just(0) | st.integers(0, len(each) - 1)) for each in spellings]
    try:
        call(model, *(each[pick] for each, pick in zip(spellings, picks, strict=True)))
    except SliceError:
        assert any(picks)
        assert b.everything(model) == before
    else:
        assert b.everything(model)[:2] == b.everything(expected)[:2]


def test_an_initializer_may_return_numpy(b):
    table = b.nn.Embedding(3, 2)
    b.snn.grow(table, "", 1, init=lambda values: np.full((1, 2), 7, np.float32))
    assert_equal(b.values(table)["weight:new"], [[7, 7]])


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ((), "is empty"),
        (range(10**18), "out of range"),
        (range(-(10**18), 0), "out of range"),
        ([slice(0, 2), slice(3, 4)], r"Join regions with \|"),
        (["0"], "a list that holds '0'"),
    ],
    ids=str,
)
def test_regions_that_are_refused(b, region, message):
    with pytest.raises(SliceError, match=message):
        b.snn.split(b.nn.Linear(4, 10), "", {"part": region})


def test_a_long_range_that_fits(b):
    tensor = b.snn.SlicedTensor(
        b.array(np.arange(2e5, dtype=np.float32)), {"odd": range(1, 200_000, 2)}
    )
    assert_equal(b.values(tensor)["weight:odd"], np.arange(1, 2e5, 2))


def test_an_exact_path_is_no_glob_and_no_address(b):
    model = b.chain(**{path: b.nn.Linear(4, 4) for path in ("w[0]", "w0", "a:b")})
    b.snn.split(model, "w[0]", {"top": at[0]})
    b.snn.grow(model, "w[0].weight", 1, axis=1)
    assert list(b.snn.leaves(model, "w0")) == ["w0.weight", "w0.bias"]
    assert list(b.snn.leaves(model, "a:b")) == ["a:b.weight", "a:b.bias"]
    b.snn.split(model, "w0", {"top": at[0]})
    b.snn.merge(model, "w[0]")
    assert list(b.snn.leaves(model, "top")) == ["w0.weight:top", "w0.bias:top"]


def test_file_objects(b, other):
    model, base, stream = start(b), other.mlp(), io.BytesIO()
    b.set(model, "a.weight:top", normal(2, 4))
    b.snn.save_regions(model, stream)
    with pytest.raises(SliceError, match=r"seek\(0\)"):
        other.snn.load_regions(base, stream)
    with pytest.raises(SliceError, match="Open it with 'wb'"):
        b.snn.save_regions(model, io.StringIO())
    stream.seek(0)
    other.snn.load_regions(base, stream)
    assert_equal(other.values(base), b.values(model))


def zeroed_end(data):
    return data[:-8] + bytes(8)


def as_four_bits(data):
    """The same bytes, said to hold eight times as many numbers of four bits."""
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    header["b.bias:low"] |= {"dtype": "F4", "shape": [16]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + size :]


@pytest.mark.parametrize(("damage", "message"), [(zeroed_end, "checksum"), (as_four_bits, "is F4")])
def test_damaged_files(other, saved, damage, message):
    model = other.mlp()
    before = other.everything(model)
    with pytest.raises(SliceError, match=message):
        other.snn.load_regions(model, io.BytesIO(damage(saved.read_bytes())))
    assert other.everything(model) == before


def test_the_summary_points_half_precision_regions_to_dtype(b):
    narrow, wide = (b.cast(b.nn.Embedding(4, 4), b.bfloat16) for _ in range(2))
    b.snn.grow(narrow, "", 1, dtype=b.bfloat16)
    b.snn.grow(wide, "", 1)
    assert "dtype=float32" in str(b.snn.summary(narrow))
    assert "dtype=float32" not in str(b.snn.summary(wide))
