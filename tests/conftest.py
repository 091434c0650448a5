import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from slicenn._core.model import surgery

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=[False, True], ids=["plain", "overlay"], scope="module")
def overlay(request):
    """Runs a test twice. The second time, every split is an overlay."""
    carve = surgery.carve
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setattr(surgery, "carve", lambda editor, cuts, overlay: carve(editor, cuts, True))
        yield request.param


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/torch and tests/contract there, as in cuda or mps")


@pytest.fixture(autouse=True, scope="module")
def device(request):
    name = request.config.getoption("--device")
    on_device = name and request.module.__name__.startswith(("tests.torch", "tests.contract"))
    with torch.device(name) if on_device else contextlib.nullcontext():
        yield
