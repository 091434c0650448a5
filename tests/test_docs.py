"""The manual is true: its `python` blocks run, and its API page names all that is public."""

import re
import textwrap
from pathlib import Path

import pytest

import slicenn.hf
import slicenn.mlx.lm
import slicenn.torch
from slicenn._cli import main
from tests.distributed.conftest import LOOPBACK

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
# What torchrun would set for a single process. Port 0 is any that is free.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "distributed.md":
        for name, value in (ONE_RANK | LOOPBACK).items():
            monkeypatch.setenv(name, value)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(2))  # so that tracebacks give page lines
        exec(compile(padding + textwrap.dedent(block[2]), str(page), "exec"), namespace)


def test_the_api_page_has_a_line_for_each_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    lines = re.findall(r"^- `([\w. ]+)(?:\[\.\.\.\])?`(?: and `([\w.]+)`)?", page, re.MULTILINE)
    listed = [name for names in lines for name in names if name]
    public = {*slicenn.torch.__all__, *slicenn.mlx.__all__, "unpickle"}
    public |= {f"hf.{name}" for name in slicenn.hf.__all__}
    public |= {f"lm.{name}" for name in slicenn.mlx.lm.__all__}
    public |= {f"slicenn {name}" for name in main.commands}
    assert public <= set(listed)
