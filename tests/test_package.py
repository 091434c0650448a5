"""What importing slicenn does, and does not, bring in."""

import subprocess
import sys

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
        "assert not {'torch', 'mlx', 'transformers', 'matplotlib'} & set(sys.modules)"
    )


def test_every_torch_name_is_offered_at_the_top():
    assert slicenn.__all__ == slicenn.torch.__all__
    assert all(getattr(slicenn, name) is getattr(slicenn.torch, name) for name in slicenn.__all__)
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
