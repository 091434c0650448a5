from typing import NamedTuple

import pytest

from slicenn import SliceError
from slicenn._core.selector import address, claim, select, select_one


class Entry(NamedTuple):
    paths: tuple[str, ...]
    region: str | None
    value: object

    @property
    def address(self):
        return address(self.paths[0], self.region)


TIED = ("body.embed.weight", "head.weight")
ENTRIES = [
    Entry(TIED, "rest", 0),
    Entry(TIED, "new", 1),
    Entry(("body.norm.bias",), None, 2),
    Entry(("head.bias",), "rest", 3),
    Entry(("head.bias",), "new", 4),
    Entry(("body.fc.weight",), "body", 5),
]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("new", [1, 4]),
        ("ne*", [1, 4]),
        ("rest", [0, 3]),
        ("head", [0, 1, 3, 4]),
        ("head:new", [1, 4]),
        ("head.weight:new", [1]),
        ("body.embed.weight:n*", [1]),
        ("*.bias", [2, 3, 4]),
        ("*:body", [5]),
        ("body:*", [0, 1, 2, 5]),
        ("*", [0, 1, 2, 3, 4, 5]),
        ("", [0, 1, 2, 3, 4, 5]),
        (["body.norm", "new"], [1, 2, 4]),
    ],
)
def test_selects(selector, expected):
    assert [entry.value for entry in select(ENTRIES, [selector])] == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("nwe", "Did you mean 'new'"),
        ("embed", "Did you mean 'body.embed'"),
        ("hea", "matches no leaf"),
        ("body.norm:new", "matches no leaf"),
        ("body", "both a region and a path"),
        (3, "a selector is a string"),
        ("new", "selects 2 leaves"),
    ],
)
def test_refusals(selector, message):
    with pytest.raises(SliceError, match=message):
        select_one(ENTRIES, selector)


def test_claims_share_out_the_entries():
    shares, others = claim(ENTRIES, [("new", "head:new"), "rest"])
    assert [[entry.value for entry in share] for share in [*shares, others]] == [
        [1, 4],
        [0, 3],
        [2, 5],
    ]
    with pytest.raises(SliceError, match="claimed by both 'new' and 'head'"):
        claim(ENTRIES, ["new", "head"])
