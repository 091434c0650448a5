import contextlib
import copy
import gc
import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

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


class Split:
    """The public `split` of the model's back end, with `overlay=` given. It returns the model."""

    def __init__(self, overlay):
        self.overlay, self.calls = overlay, 0

    def __call__(self, model, path, regions, **options):
        self.calls += 1
        is_torch = isinstance(model, torch.nn.Module | torch.Tensor)
        backend = importlib.import_module("slicenn.torch" if is_torch else "slicenn.mlx")
        backend.split(model, path, regions, overlay=self.overlay, **options)
        return model

    def twin(self, stock, path, regions, **options):
        """A split copy of `stock`."""
        return self(copy.deepcopy(stock), path, regions, **options)


@pytest.fixture(params=[False, True], ids=["plain", "overlay"], scope="module")
def split(request):
    """Runs a test twice: with weights that are cut into blocks, and with overlays."""
    return Split(overlay=request.param)


@pytest.fixture(autouse=True)
def _an_overlay_run_must_split(request):
    """Otherwise it would repeat the plain run, and only seem to test overlays."""
    split = request.getfixturevalue("split") if "split" in request.fixturenames else None
    before = split and split.calls
    yield
    if split and split.overlay and split.calls == before:
        pytest.fail("this test takes the `split` fixture and never calls it")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Spares the garbage collector all that the imported libraries have allocated.

    A full collection over it takes about half a second, and each run of a `Trainer` makes one.
    """
    gc.collect()
    gc.freeze()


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
