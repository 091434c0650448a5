"""What importing slicenn does, and does not, bring in."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import slicenn
import slicenn.torch
from slicenn._core.errors import needs_extra


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_importing_slicenn_imports_no_framework():
    run(
        "import sys; from slicenn import at, pattern, Region, SliceError; at[:2].mask((3,))\n"
        "assert 'split' in dir(sys.modules['slicenn'])\n"
        "assert not {'torch', 'mlx', 'transformers', 'matplotlib'} & set(sys.modules)"
    )


def test_importing_slicenn_changes_no_global_table():
    run(
        """
import builtins, copyreg, os, sys, warnings
import einops, numpy, tabulate

def tables():
    lists = sys.meta_path, sys.path, sys.path_hooks, warnings.filters
    dicts = copyreg.dispatch_table, vars(builtins), os.environ
    return [*map(list, lists), *map(dict, dicts), sys.gettrace(), sys.getprofile()]

before = tables()
import slicenn
assert tables() == before
"""
    )


def test_every_entry_in_sys_modules_is_the_module_in_its_own_file():
    run(
        """
import pathlib, sys, slicenn.hf, slicenn.mlx, slicenn.torch

root = pathlib.Path(slicenn.__file__).parents[1]
for name in [name for name in sys.modules if name.startswith("slicenn")]:
    file = pathlib.Path(sys.modules[name].__spec__.origin).relative_to(root).with_suffix("")
    assert ".".join(file.parts).removesuffix(".__init__") == name, name
"""
    )


def test_a_search_of_all_modules_for_a_name_imports_nothing():
    """That is how pickle finds a function with no `__module__`, such as a ufunc of SciPy's."""
    run(
        """
import pickle, sys, slicenn

before = set(sys.modules)
assert pickle.whichmodule(object(), "expit") == "__main__"
assert not {name for name in set(sys.modules) - before if name.startswith(("slicenn", "torch"))}
"""
    )


def test_the_checks_of_a_stock_trainer_need_no_more_than_that_trainer_does():
    """A split model imports them in its first step, also where the `hf` extra is not installed."""
    run(
        "import sys; sys.modules.update(dict.fromkeys(['peft', 'sentencepiece', 'google']))\n"
        "import slicenn.hf._trainer.stock_checks"
    )


def test_files_share_a_name_only_as_twins_in_the_two_back_ends():
    root, folders = Path(slicenn.__file__).parent, defaultdict(set)
    for file in root.rglob("*.py"):
        if file.stem != "__init__":
            folder = file.parent.relative_to(root).as_posix()
            folders[file.name].add(folder.replace("mlx", "torch"))
    assert {name: places for name, places in folders.items() if len(places) > 1} == {}


def test_every_torch_name_is_offered_at_the_top():
    assert slicenn.__all__ == [*slicenn.torch.__all__, "unpickle"]
    assert all(getattr(slicenn, n) is getattr(slicenn.torch, n) for n in slicenn.torch.__all__)
    with pytest.raises(AttributeError, match="no attribute 'splitt'"):
        slicenn.splitt  # noqa: B018


@pytest.mark.parametrize(
    ("absent", "use", "extra"),
    [
        ("transformers", "import slicenn.hf", "hf"),
        ("mlx", "import slicenn.mlx", "mlx"),
        ("mlx", "import slicenn.mlx.lm", "mlx"),
    ],
)
def test_missing_extra_is_named(absent, use, extra):
    run(
        f"import sys; sys.modules[{absent!r}] = None\n"
        f"try: {use}\n"
        f"except ImportError as error: assert 'slicenn[{extra}]' in str(error), error\n"
        "else: raise SystemExit('no ImportError')"
    )


@pytest.mark.parametrize(
    "statement",
    ["from transformers import Absent", "import transformers.absent", "import absent_dependency"],
)
def test_an_import_that_fails_for_another_reason_does_not_name_the_extra(statement):
    with pytest.raises(ImportError, match=r"(?i)absent") as caught, needs_extra("hf"):
        exec(statement)
    assert "slicenn[hf]" not in str(caught.value)
