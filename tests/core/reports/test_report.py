import re
from xml.etree import ElementTree

from slicenn._core.reports.summary import Row, Summary


def row(address, trainable=False, **others):
    fields = {"selection": "all", "shape": (10, 100), "dtype": "float32", "count": 1000}
    return Row(address, trainable=trainable, **fields | others)


def table(rows):
    """The printed table's lines, as lists of their elements."""
    lines = str(Summary(rows)).split("\n\n")[0].splitlines()
    return [re.split(r"\s{2,}", line.strip()) for line in lines[2:]]


def names(rows):
    return [elements[0] for elements in table(rows)]


def layers(count, trains):
    parts = ["attention.q", "attention.k", "mlp.up", "mlp.down"]
    return [row(f"layers.{i}.{p}", trains(i, p)) for i in range(count) for p in parts]


def test_a_wholly_frozen_module_is_one_line():
    rows = [
        row("body.a.weight", dtype="float16"),
        row("body.a.bias"),
        row("body.b.weight"),
        row("head.weight:rest"),
        row("head.weight:new", True, selection="[7:10, :]"),
        row("norm.weight"),
    ]
    assert table(rows) == [
        ["body.*", "3 leaves", "mixed", "3,000", "no"],
        ["head.weight:rest", "all", "10 x 100", "float32", "1,000", "no"],
        ["head.weight:new", "[7:10, :]", "10 x 100", "float32", "1,000", "yes"],
        ["norm.weight", "all", "10 x 100", "float32", "1,000", "no"],
    ]
    summary = Summary(rows)
    assert (list(summary), len(summary)) == (rows, 6)
    assert str(summary).endswith("1,000 of 6,000 elements train (16.7%).")


def test_like_layers_share_lines_only_in_a_long_table():
    assert names(layers(2, lambda *_: True)) == [r.address for r in layers(2, lambda *_: True)]
    rows = layers(40, lambda i, part: i >= 8 and i != 20 and part == "attention.q")
    assert names(rows) == [
        "layers.{0..7}.*",
        *(f"layers.{{8..19}}.{name}" for name in ("attention.q", "attention.k", "mlp.*")),
        "layers.20.*",
        *(f"layers.{{21..39}}.{name}" for name in ("attention.q", "attention.k", "mlp.*")),
    ]
    assert sum(int(elements[-2].replace(",", "")) for elements in table(rows)) == 160_000


def test_sharing_hides_no_gap_rate_or_flag():
    rows = [
        row(f"{i}.w", True, lr=0.1 if i < 30 else 1e-5, in_optimizer=i != 35)
        for i in range(40)
        if i != 10
    ]
    assert [(elements[0], elements[-1]) for elements in table(rows)] == [
        ("{0..9}.w", "0.1"),
        ("{11..29}.w", "0.1"),
        ("{30..34}.w", "1e-05"),
        ("35.w", "NOT IN OPTIMIZER"),
        ("{36..39}.w", "1e-05"),
    ]
    assert "never updated: '35.w'" in str(Summary(rows))


def test_a_name_that_looks_like_a_number_is_kept():
    assert names([row("007"), row("1e3")]) == ["007", "1e3"]


def test_names_stay_text_in_html():
    name = "<b onclick='x'>&amp;</b>"
    summary = Summary([row(name, True, in_optimizer=False, tied=(name,))])
    page = ElementTree.fromstring(f"<div>{summary._repr_html_().replace('<br>', ' ')}</div>")
    assert page.find(".//b") is None
    assert page.find(".//td").text.strip() == name
    assert page.find("p").text.count(name) == 2
