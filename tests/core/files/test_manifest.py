"""The file format and the planning of a load, with NumPy as the back end."""

import contextlib
import copy
import json
import tracemalloc
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from slicenn import SliceError, at
from slicenn._core.files import encoding
from slicenn._core.files.load_plan import plan_load
from slicenn._core.files.manifest import (
    TOKEN_OPTIONS,
    FileEntry,
    Manifest,
    Token,
)
from slicenn._core.model.edits import WeightInfo
from slicenn._core.partition import Partition

FINGERPRINT = [16, 1.5, *range(12)]
MASK = np.random.default_rng(1).random((6, 4)) < 0.3


def held(array, layout=None):
    return WeightInfo(None, ("w",), array.shape, "F32", None, layout)


def write(file, split, leaves, layout=None):
    regions = {name: elements for name, elements in split.elements.items() if name != "rest"}
    saved = dict.fromkeys(leaves, True)
    fields = {"paths": ("w",), "base": split.base, "dtype": "F32", "axis_order": layout}
    entry = FileEntry(regions, split.growth, saved=saved, fingerprint=FINGERPRINT, **fields)
    tensors = {entry.key(name): np.ascontiguousarray(leaf) for name, leaf in leaves.items()}
    base = {"layers.*.weight": [2, 48, *FINGERPRINT]}
    numpy_editor = SimpleNamespace(
        from_numpy=np.asarray,
        write_tensors=lambda path, tensors, metadata: save_file(tensors, path, metadata),
    )
    encoding.write(
        numpy_editor,
        file,
        Manifest((entry,), base=base, tokens=(Token(6, "<é>", **OPTIONS),), base_tokens=6),
        tensors,
    )


def rewrite(file, body, tensors):
    """A file with this metadata, and the checksum that the manual describes."""
    text = json.dumps(body)
    total = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        dtype = f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}"
        total = zlib.crc32(" ".join([key, dtype, *map(str, tensor.shape)]).encode(), total)
        total = zlib.crc32(tensor.tobytes(), total)
    save_file(tensors, file, {"slicenn": text, "slicenn_crc32": f"{total:08x}"})


OPTIONS = dict.fromkeys(TOKEN_OPTIONS, False)
BASE = np.random.default_rng(0).standard_normal((6, 4), dtype=np.float32)
REGIONS = {"rows": at[[5, 0]], "points": at[MASK] & at[1:5]}
SPLIT = Partition.whole(BASE.shape).carved(REGIONS).grown("new", 0, 2)


@pytest.fixture
def file(tmp_path):
    leaves = {name: np.ones(SPLIT.elements[name].shape, np.float32) for name in SPLIT.names[1:]}
    write(tmp_path / "file", SPLIT, leaves)
    return tmp_path / "file"


def opened(file):
    with safe_open(file, "numpy") as source:
        return json.loads(source.metadata()["slicenn"]), load_file(file)


def load(file):
    return plan_load(encoding.read(file), [held(BASE)]).edits


def test_the_steps_end_at_the_saved_partition(file):
    (plan,) = load(file)
    assert plan.steps[-1].after == SPLIT
    assert encoding.read(file).tokens == (Token(6, "<é>", **OPTIONS),)


def test_the_metadata_is_as_documented(file):
    body, tensors = opened(file)
    numbers = [16, 1.5, *range(12)]
    assert body["weights"][0].pop("fingerprint") == numbers
    assert body.pop("base") == {"layers.*.weight": [2, 48, *numbers]}
    assert body.pop("base_tokens") == 6
    regions = [
        {"name": "rows", "block": ["w:rows/axis0", [0, 4]]},
        {"name": "points", "points": "w:points/points"},
        {"name": "new", "axis": 0, "added": 2},
    ]
    weight = {"paths": ["w"], "shape": [6, 4], "dtype": "F32", "regions": regions}
    weight["trainable"] = {"rows": True, "points": True, "new": True}
    tokens = [{"id": 6, "content": "<é>", **OPTIONS}]
    assert body == {"version": 3, "weights": [weight], "buffers": [], "tokens": tokens}
    assert tensors["w:rows/axis0"].tolist() == [5, 0]
    assert tensors["w:points/points"].tolist() == (np.flatnonzero(MASK[1:5]) + 4).tolist()


def test_a_file_cut_short_anywhere(file):
    whole = file.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        file.write_bytes(whole[:length])
        with pytest.raises(SliceError, match="cut short"):
            encoding.read(file)


def test_the_checksum_is_as_documented(file):
    rewrite(file, *opened(file))
    assert load(file)


def test_a_flipped_bit_never_changes_what_a_file_says(file):
    whole, (body, tensors), refused = file.read_bytes(), opened(file), 0
    for bit in range(0, 8 * len(whole), 3):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        file.write_bytes(flipped)
        try:
            encoding.read(file)
        except SliceError:
            refused += 1
        else:  # as where one kind of space becomes another, in the header's padding
            np.testing.assert_equal(opened(file), (body, tensors))
    assert refused > 0.99 * 8 * len(whole) / 3


def test_foreign_and_newer_files(file):
    body, tensors = opened(file)
    for metadata, message in [
        (None, "not one that save_regions"),
        ({"slicenn": "{"}, "not JSON"),
        ({"slicenn": "[" * 100_000}, "not JSON"),
        ({"slicenn": json.dumps(body | {"version": 4, "weights": 0})}, "version 4.*Upgrade"),
    ]:
        save_file(tensors, file, metadata)
        with pytest.raises(SliceError, match=message):
            encoding.read(file)
    with pytest.raises(SliceError, match="folder"):
        encoding.read(file.parent)


def edited(body, place, value):
    body = holder = copy.deepcopy(body)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return body


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("shape", 0), 10**11),
        (("shape", 1), 10**11),
        (("regions", 2, "added"), 10**11),
        (("regions", 2, "added"), 3),
        (("regions", 0, "block", 1), [0, 10**11]),
        (("regions", 0, "block", 0), [0, 3]),
        (("trainable", "rest"), True),
    ],
)
def test_sizes_that_the_tensors_do_not_bear_out(place, value, file):
    body, tensors = opened(file)
    rewrite(file, edited(body, ("weights", 0, *place), value), tensors)
    tracemalloc.start()
    try:
        with pytest.raises(SliceError, match=r"damaged: (?!its checksum)|its shape is"):
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("w:rows/axis0", np.array([5, 5])),
        ("w:rows/axis0", np.array([6, 0])),
        ("w:rows/axis0", np.array([-1, 0])),
        ("w:rows/axis0", np.array([5.0, 0.0])),
        ("w:rows/axis0", np.array([5, np.flatnonzero(MASK[1:5].any(1))[0] + 1])),
        ("w:new", np.ones((2, 4), np.int32)),
        ("w:new", np.ones((1, 4), np.float32)),
        ("stranger", np.ones(1)),
    ],
)
def test_tensors_that_the_metadata_does_not_describe(key, tensor, file):
    body, tensors = opened(file)
    rewrite(file, body, tensors | {key: tensor})
    with pytest.raises(SliceError, match=r"damaged: (?!its checksum)"):
        load(file)


def test_no_edit_of_the_metadata_gives_another_kind_of_error(file):
    def places(node, above=()):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*above, key)
            if isinstance(child, dict | list) and len(above) < 6:
                yield from places(child, (*above, key))

    body, tensors = opened(file)
    body["weights"][0] |= {"layout": "OI", "roles": ["head"], "token_axis": 0}
    for place in places(body):
        for value in (None, -1, 0, 10**30, 1.5, float("nan"), "x", [], [[]], {}):
            rewrite(file, edited(body, place, value), tensors)
            with contextlib.suppress(SliceError):
                (plan,) = load(file)
                assert plan.steps[-1].after.shape == (8, 4)


@pytest.mark.parametrize(("source", "order"), [("OIHW", (0, 2, 3, 1)), ("IOHW", (1, 2, 3, 0))])
@pytest.mark.parametrize("with_rest", [False, True])
def test_convolution_layouts_are_converted(source, order, with_rest, tmp_path):
    rng = np.random.default_rng(0)
    base = rng.standard_normal((5, 4, 3, 2), dtype=np.float32)
    regions = {"a": at[[3, 1]], "b": at[rng.random(base.shape) < 0.3] & at[[0, 2]]}
    split = Partition.whole(base.shape).carved(regions).grown("new", 1, 2)
    trained = rng.standard_normal(split.shape, dtype=np.float32)
    if not with_rest:
        trained[:, :4] = np.where((regions["a"] | regions["b"]).mask(base.shape), 7, base)
    leaves = {n: trained[c.key()] for n, c in split.elements.items() if with_rest or n != "rest"}
    write(tmp_path / "file", split, leaves, source)

    target = held(base.transpose(order), layout="OHWI")
    (plan,) = plan_load(encoding.read(tmp_path / "file"), [target]).edits
    after, tensors = plan.steps[-1].after, load_file(tmp_path / "file")
    loaded = {"rest": base.transpose(order).copy()}
    loaded |= {name: np.empty(after.elements[name].shape) for name in after.names[1:]}
    for each in plan.writes:
        loaded[each.name][each.into] = tensors[each.key].transpose(each.order)[each.pick]
    whole = np.empty(after.shape)
    for name, elements in after.elements.items():
        whole[elements.key()] = loaded[name]
    assert np.array_equal(whole, trained.transpose(order))
