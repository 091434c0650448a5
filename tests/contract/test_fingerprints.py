"""The numbers by which a file knows its base, and a model its own past."""

import json
import math

import numpy as np
import pytest
from safetensors import safe_open

from slicenn import SliceError, at
from slicenn._migrations import band_fingerprint
from tests.contract.backends import normal


def mix(x):
    x = x * 0x9E3779B97F4A7C15 % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def sign(x):
    return -1 if mix(x) >> 63 else 1


def documented_sums(values):
    """The twelve sums and the sum of squares, by the recipe in fingerprint.py."""
    flat = np.clip(np.nan_to_num(values.ravel().astype(np.float64)), -60_000, 60_000)
    n, c, sums, squares = flat.size, min(flat.size, 768), np.zeros(12), 0
    for j in range(c):
        sample = flat[(j * n + mix(j + 1) % n) // c]
        sums[j // math.ceil(c / 12)] += sample * sign(j + 2**32)
        squares += sample**2
    return sums, squares


def assert_fingerprint(found, sums, squares):
    assert found[:2] == [16, pytest.approx(math.sqrt(squares), rel=1e-4)]
    assert found[2:] == pytest.approx(1000 * sums / math.sqrt(squares), abs=0.6)


def test_fingerprints_are_as_documented(b, tmp_path):
    assert mix(1) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    table, others = normal(150, 30), [normal(5, 4, seed=1), normal(9, seed=2)]
    others[0][0, :2] = np.nan, -np.inf
    holders = [b.bare(values) for values in others]
    holders = b.nn.ModuleList(holders) if hasattr(b.nn, "ModuleList") else holders
    model = b.model(None, table=b.parameter(table), parts=holders)
    b.snn.split(model, "table", {"rows": at[7:30]})
    b.snn.save_regions(model, tmp_path / "file")
    with safe_open(tmp_path / "file", "numpy") as opened:
        body = json.loads(opened.metadata()["slicenn"])
    table[7:30] = 0
    assert_fingerprint(body["weights"][0]["fingerprint"], *documented_sums(table))
    members = list(map(documented_sums, others))
    signs = [[sign(12 * m + k + 2**33) for k in range(12)] for m in range(2)]
    sums = sum(own * np.array(row) for (own, _), row in zip(members, signs, strict=True))
    assert body["base"]["parts.*.table"][:2] == [2, 29]
    assert_fingerprint(body["base"]["parts.*.table"][2:], sums, sum(own for _, own in members))


def accepts(b, file, saved, other, region=None):
    model, base = b.bare(saved), b.bare(other)
    b.snn.split(model, "table", {"first": at[0]})
    b.snn.save_regions(model, file)
    if region is not None:
        b.snn.split(base, "table", {"other": region})
        b.set(base, "table:other", b.numpy(b.snn.leaf(base, "other")) + 9)
    try:
        b.snn.load_regions(base, file)
    except SliceError as error:
        assert "check_base" in str(error)
        return False
    return True


def bfloat16(array):
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("shape", [(300,), (7, 5), (1001, 96), (3, 4097), (9, 4, 3, 3)])
def test_rounding_is_allowed_and_little_more(b, shape, tmp_path):
    file, values = tmp_path / "file", normal(*shape)
    # Every element of the constant one is rounded the same way, and by nearly the most.
    for own in (values, values * 1e-6, values**5, np.full(shape, 1.0038, np.float32), 0 * values):
        for rounded in (bfloat16(own), own.astype(np.float16).astype(np.float32)):
            assert accepts(b, file, own, rounded)
            assert accepts(b, file, rounded, bfloat16(own))
    noisy = values + np.float32(0.03) * normal(*shape, seed=1)
    for other in (noisy, values * np.float32(1.02), -values, np.roll(values, 1, -1)):
        assert not accepts(b, file, values, other)


@pytest.mark.parametrize("region", [at[100:110], at[1:, :3]])
def test_other_regions_do_not_hide_the_base(b, region, tmp_path):
    values = normal(200, 16)
    assert accepts(b, tmp_path / "file", values, values, region)
    assert not accepts(b, tmp_path / "file", values, normal(200, 16, seed=1), region)


def test_the_bands_of_earlier_formats_are_as_documented():
    weight, bands = normal(150, 3), []
    weight[7, 1] = weight[20, 0] = 0
    for band in range(64):
        rows = range(band * 150 // 64, (band + 1) * 150 // 64)
        own = weight[rows].ravel()
        signs = [sign(i // 2 + 2**31) * (-1) ** i * sign(j) for i in rows for j in range(3)]
        bands.append([own @ signs, np.linalg.norm(own), own[mix(band + 1) % own.size]])
    weight[7, 1], weight[20, 0] = 5, np.inf

    def matches(values):
        regions = [at[7, 1]._elements(weight.shape)]
        return band_fingerprint.matches(bands, weight.shape, regions, lambda i, j: values[i:j])

    assert matches(weight) and matches(bfloat16(weight)) and matches(weight[:140])
    assert not matches(weight * 1.02) and not matches(np.roll(weight, 1, 1))


@pytest.mark.parametrize("size", [5, 1024, 2**20 + 3])
@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
def test_checksums_never_change(b, size, as_on_an_accelerator, monkeypatch):
    """Pickled models hold them, and a model may move to another device."""
    values = normal(size)
    measurer = b.index(b.bare(values)).measurer
    if as_on_an_accelerator:
        on_device = measurer._reduce_on_device
        monkeypatch.setattr(measurer, "_reduce", lambda x: on_device(x.view(b.dtype("uint8"))))
    keys = np.array([mix(i + 1) % 2**32 | 1 for i in range(1024)], np.uint32).view(np.int32)
    words = values.view(np.int32)
    while len(words) > 1:
        rows = np.pad(words, (0, -len(words) % 1024)).reshape(-1, 1024)
        words = ((rows ^ (rows >> 16)) * keys).sum(1, dtype=np.int32)
    assert int(measurer.checksum(b.array(values))) == words[0]
