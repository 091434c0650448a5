"""The file format, the fingerprint and the planning of a load, with NumPy as the back end."""

import contextlib
import copy
import json
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from slicenn import SliceError, at
from slicenn._core.files import manifest
from slicenn._core.files.loading import WeightInfo, entry_for, plan_load
from slicenn._core.partition import Partition

MASK = np.random.default_rng(1).random((6, 4)) < 0.3


def held(array, split=None, layout=None):
    """`array` has the weight's values, without any growth."""
    rest = array if split is None else array[split.elements["rest"].key()]

    def read(axis, start, stop):
        return rest.take(range(start, stop), axis).astype(np.float32)

    shape = array.shape if split is None else split.shape
    return WeightInfo(None, ("w",), shape, "F32", split, layout, lambda: read)


def write(file, array, split, leaves, layout=None):
    record = entry_for(held(array, split, layout), dict.fromkeys(leaves, True))
    tensors = {record.key(name): np.ascontiguousarray(leaf) for name, leaf in leaves.items()}
    manifest.write(
        file,
        manifest.Manifest((record,), (), (manifest.Token(6, "<é>", OPTIONS),)),
        lambda path, indices, metadata: save_file(tensors | indices, path, metadata),
    )


OPTIONS = dict.fromkeys(manifest.TOKEN_OPTIONS, False)
BASE = np.random.default_rng(0).standard_normal((6, 4), dtype=np.float32)
REGIONS = {"rows": at[[5, 0]], "points": at[MASK] & at[1:5]}
SPLIT = Partition.whole(BASE.shape).carved(REGIONS).grown("new", 0, 2)


@pytest.fixture
def file(tmp_path):
    leaves = {name: np.ones(SPLIT.elements[name].shape, np.float32) for name in SPLIT.names[1:]}
    write(tmp_path / "file", BASE, SPLIT, leaves)
    return tmp_path / "file"


def opened(file):
    with safe_open(file, "numpy") as source:
        return json.loads(source.metadata()["slicenn"]), load_file(file)


def load(file):
    return plan_load(manifest.read(file), [held(BASE)])


def test_the_steps_end_at_the_saved_partition(file):
    (plan,) = load(file)
    assert plan.steps[-1].after == SPLIT
    assert manifest.read(file).tokens == ((6, "<é>", OPTIONS, None),)


def test_the_metadata_is_as_documented(file):
    body, tensors = opened(file)
    assert len(body["weights"][0].pop("fingerprint")) == 6
    regions = [
        {"name": "rows", "block": ["w:rows/axis0", [0, 4]]},
        {"name": "points", "points": "w:points/points"},
        {"name": "new", "axis": 0, "added": 2},
    ]
    weight = {"paths": ["w"], "shape": [6, 4], "dtype": "F32", "regions": regions}
    weight["trainable"] = {"rows": True, "points": True, "new": True}
    tokens = [{"id": 6, "content": "<é>", **OPTIONS}]
    assert body == {"version": 2, "weights": [weight], "statistics": [], "tokens": tokens}
    assert tensors["w:rows/axis0"].tolist() == [5, 0]
    assert tensors["w:points/points"].tolist() == (np.flatnonzero(MASK[1:5]) + 4).tolist()


def test_a_file_cut_short_anywhere(file):
    whole = file.read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        file.write_bytes(whole[:length])
        with pytest.raises(SliceError, match="cut short"):
            manifest.read(file)


def test_foreign_and_newer_files(file):
    body, tensors = opened(file)
    for metadata, message in [
        (None, "not one that save_regions"),
        ({"slicenn": "{"}, "not JSON"),
        ({"slicenn": "[" * 100_000}, "not JSON"),
        ({"slicenn": json.dumps(body | {"version": 3, "weights": 0})}, "version 3.*Upgrade"),
    ]:
        save_file(tensors, file, metadata)
        with pytest.raises(SliceError, match=message):
            manifest.read(file)
    with pytest.raises(SliceError, match="folder"):
        manifest.read(file.parent)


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
    save_file(tensors, file, {"slicenn": json.dumps(edited(body, ("weights", 0, *place), value))})
    tracemalloc.start()
    try:
        with pytest.raises(SliceError, match=r"damaged|its shape is"):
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
    save_file(tensors | {key: tensor}, file, {"slicenn": json.dumps(body)})
    with pytest.raises(SliceError, match="damaged"):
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
            save_file(tensors, file, {"slicenn": json.dumps(edited(body, place, value))})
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
    write(tmp_path / "file", base, split, leaves, source)

    target = held(base.transpose(order), layout="OHWI")
    (plan,) = plan_load(manifest.read(tmp_path / "file"), [target])
    after, tensors = plan.steps[-1].after, load_file(tmp_path / "file")
    loaded = {"rest": base.transpose(order).copy()}
    loaded |= {name: np.empty(after.elements[name].shape) for name in after.names[1:]}
    for each in plan.writes:
        loaded[each.name][each.into] = tensors[each.key].transpose(each.order)[each.pick]
    whole = np.empty(after.shape)
    for name, elements in after.elements.items():
        whole[elements.key()] = loaded[name]
    assert np.array_equal(whole, trained.transpose(order))


def bfloat16(array):
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def is_same_base(file, saved, other, split=None):
    own = Partition.whole(saved.shape).carved({"first": at[0]})
    write(file, saved, own, {"first": saved[:1]})
    try:
        plan_load(manifest.read(file), [held(other, split)])
    except SliceError as error:
        assert "check_base" in str(error)
        return False
    return True


@pytest.mark.parametrize("shape", [(300,), (7, 5), (1001, 96), (3, 4097), (9, 4, 3, 3)])
def test_the_fingerprint_allows_rounding_and_little_more(shape, tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "file"
    normal = rng.standard_normal(shape, dtype=np.float32)
    # Every element of the constant one is rounded the same way, and by nearly the most.
    for values in (
        normal,
        normal * 1e-6,
        normal**5,
        np.full(shape, 1.0038, np.float32),
        0 * normal,
    ):
        for rounded in (bfloat16(values), values.astype(np.float16).astype(np.float32)):
            assert is_same_base(file, values, rounded)
            assert is_same_base(file, rounded, bfloat16(values))
    noise = rng.standard_normal(shape, dtype=np.float32)
    for other in (normal + 0.03 * noise, normal * 1.02, -normal, np.roll(normal, 1, -1)):
        assert not is_same_base(file, normal, other)


@pytest.mark.parametrize("region", [at[100:110], at[:, :3]])
def test_the_fingerprint_looks_around_other_regions(region, tmp_path):
    rng = np.random.default_rng(0)
    base, other = rng.standard_normal((2, 200, 16), dtype=np.float32)
    region = region & at[1:]
    split = Partition.whole(base.shape).carved({"other": region})
    assert is_same_base(tmp_path / "file", base, np.where(region.mask(base.shape), 9, base), split)
    assert not is_same_base(tmp_path / "file", base, other, split)


def test_the_fingerprint_is_as_documented():
    def mix(x):
        x = x * 0x9E3779B97F4A7C15 % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def sign(x):
        return -1 if mix(x) >> 63 else 1

    assert mix(1) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    weight = np.random.default_rng(0).standard_normal((150, 3), dtype=np.float32)
    split = Partition.whole(weight.shape).carved({"a": at[7, 1]})
    weight[20, 0] = np.inf
    found = entry_for(held(weight, split), {"a": True}).fingerprint
    weight[7, 1] = weight[20, 0] = 0
    for b in range(64):
        rows = range(b * 150 // 64, (b + 1) * 150 // 64)
        band = weight[rows].ravel()
        signs = [sign(i // 2 + 2**31) * (-1) ** i * sign(j) for i in rows for j in range(3)]
        expected = [band @ signs, np.linalg.norm(band), band[mix(b + 1) % band.size]]
        assert found[b] == pytest.approx(expected, rel=1e-4)
