"""The pytest plugin of `make floors`, which runs `tests/hf` on the packages in floors.txt."""

import fnmatch
import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.version import Version

# The tests that these versions cannot run, with or without slicenn.
IMPOSSIBLE = {
    "test_a_table_for_each_layer_follows": "no Gemma 4",
    "test_save_pretrained_gives_a_plain_model_with_its_ties[bart-untied]": "the stock one fails",
    "test_the_implied_reference_gives_the_losses_of_a_copy[KTO-*": "KTO is experimental",
    "test_a_reference_that_trains_along_is_told[KTO]": "KTO is experimental",
}


def pytest_configure(config):
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    extra = re.search(r"^hf = \[(.*)\]$", project, re.MULTILINE)[1]
    for name, floor in re.findall(r'"(\w+)>=([\d.]+)"', extra):
        found = Version(importlib.metadata.version(name))
        if found.release[:2] != Version(floor).release[:2]:
            raise pytest.UsageError(f"{name} is {found}, and its floor is {floor}.")
    # PEFT says this of any model that has no name.
    config.addinivalue_line("filterwarnings", "ignore:Could not find a config file in  -")


def pytest_collection_modifyitems(config, items):
    patterns = [pattern.replace("[", "[[]") for pattern in IMPOSSIBLE]
    dropped = [i for i in items if any(fnmatch.fnmatchcase(i.name, p) for p in patterns)]
    items[:] = [item for item in items if item not in dropped]
    config.hook.pytest_deselected(items=dropped)
