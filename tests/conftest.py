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

CARVE = surgery.carve


@pytest.fixture(params=[False, True], ids=["plain", "overlay"], scope="module")
def overlay(request):
    """Runs a test twice. The second time, every split is an overlay."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setattr(surgery, "carve", lambda editor, cuts, overlay: CARVE(editor, cuts, True))
        yield request.param


@pytest.fixture(autouse=True)
def _overlays_only_if_asked(request):
    """`overlay` lasts for a module, which may also have tests that do not use it."""
    with pytest.MonkeyPatch.context() as patch:
        if "overlay" not in request.fixturenames:
            patch.setattr(surgery, "carve", CARVE)
        yield


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/torch and tests/contract there, as in cuda or mps")


def on_device(node):
    """Tensors that a module makes on import go to the device too."""
    name = node.config.getoption("--device")
    chosen = name and node.nodeid.startswith(("tests/torch", "tests/contract"))
    return torch.device(name) if chosen else contextlib.nullcontext()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    with on_device(collector):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with contextlib.nullcontext() if item.get_closest_marker("on_cpu") else on_device(item):
        return (yield)
