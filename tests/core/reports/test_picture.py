"""The figure is rendered, and its pixels are compared with NumPy masks."""

import sys

import numpy as np
import pytest
from matplotlib import pyplot

from slicenn import at, pattern
from slicenn._core.partition import Partition
from slicenn._core.reports.picture import draw


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def render(partition, *trainable, path="weight"):
    """The axes, and their pixels inside the frame."""
    figure = draw(path, partition, {name: name in trainable for name in partition.names})
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
    left, bottom, right, top = figure.axes[0].get_window_extent().extents.round().astype(int)
    return figure.axes[0], pixels[bottom + 1 : top - 1, left + 1 : right - 1][::-1]


def strong(pixels):
    """Where there is a saturated colour, which only a trainable region has."""
    return np.ptp(pixels, axis=-1) > 100


def stripes(flags):
    return np.diff(np.flatnonzero(np.diff(flags, prepend=False, append=False)))[::2]


@pytest.mark.parametrize(
    ("shape", "region"),
    [
        ((12, 8), at[2:5, 1:4] | at[-1]),
        ((12, 8), at[np.random.default_rng(0).random((12, 8)) < 0.3]),
        ((24, 5), pattern("(qkv head d) i", qkv=3, head=4).at(head=[0, 2])),
        ((4, 3, 2, 2), at[1:, [2, 0], 1]),
        ((10,), at[2:-2]),
    ],
)
def test_a_small_weight_is_drawn_exactly(shape, region):
    _, pixels = render(Partition.whole(shape).carved({"a": region}), "a")
    mask = region.mask(shape).reshape(shape[0] if len(shape) > 1 else 1, -1)
    sizes = zip(mask.shape, pixels.shape, strict=False)
    centres = [
        ((np.arange(elements) + 0.5) * size / elements).astype(int) for elements, size in sizes
    ]
    assert np.array_equal(strong(pixels)[np.ix_(*centres)], mask)


def test_three_rows_of_a_large_table_are_visible():
    table = Partition.whole((50_000, 768))
    axes, pixels = render(table.grown("new", 0, 3), "new")
    assert strong(pixels)[-8:, 2:-2].all()
    assert not strong(pixels)[:-20].any()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0", "50,000", "50,003"]
    assert "widened" in axes.get_ylabel()

    _, pixels = render(table.carved({"tokens": [5, 17_000, 42_000]}), "tokens")
    heights = stripes(strong(pixels)[:, 50])
    assert len(heights) == 3
    assert heights.min() >= 8


def test_rare_rows_survive_beside_a_region_too_fine_to_draw():
    regions = {"even": at[::2], "rare": [1001, 25_001, 49_001]}
    _, pixels = render(Partition.whole((50_000, 768)).carved(regions), "rare")
    assert len(stripes(strong(pixels)[:, 50])) == 3


def test_a_large_mask_keeps_its_place_and_density():
    mask = np.random.default_rng(0).random((1024, 1024)) < 0.4
    mask[512:] = False
    _, pixels = render(Partition.whole(mask.shape).carved({"a": mask}), "a")
    middle = len(pixels) // 2
    assert strong(pixels)[: middle - 2].mean() == pytest.approx(0.4, abs=0.05)
    assert not strong(pixels)[middle + 2 :].any()


def test_frozen_is_hatched_and_trainable_is_solid():
    _, pixels = render(Partition.whole((2, 2)).carved({"a": at[0], "b": at[1]}), "a")
    assert pixels[10:60, 10:60].std(axis=(0, 1)).max() == 0
    assert pixels[-60:-10, 10:60].std(axis=(0, 1)).min() > 3


def test_a_long_legend_keeps_what_trains_and_a_path_is_no_formula():
    heads = Partition.whole((64, 4)).carved(pattern("(h d) i", h=32).each("h"))
    axes, _ = render(heads, "h30", path=r"$\nonsense$")
    assert [text.get_text() for text in axes.get_legend().get_texts()][-2:] == [
        "h30 (trainable): [60:62, :]",
        "and 19 more, 0 of them trainable",
    ]


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"slicenn\[plot\]"):
        draw("weight", Partition.whole((2,)), {"rest": True})
