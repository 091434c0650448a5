"""Files keep opening: a pickle of the first form that calls `slicenn.unpickle`.

The sample was stored by `python -m tests.released.test_pickle_format_1`, and must stay as it is.
"""

import pickle
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_array_equal

import slicenn
from tests.released import recipes
from tests.released.models_2 import BACKENDS, RATE, prepared
from tests.released.test_release_2 import assert_output, assert_values

FILE = Path(__file__).parents[1] / "data" / "format1.pickle"
SAMPLED_KINDS = ["chosen", "wide", "quantized", "whole"]
each_run = pytest.mark.parametrize(
    ("backend", "kind"),
    [
        pytest.param(b, kind, id=f"{b.name}-{kind}")
        for b in BACKENDS.values()
        for kind in SAMPLED_KINDS
    ],
)


def run(backend, kind):
    """A model and its optimizer after one step, and what was recorded of them."""
    model, optimizer = prepared(backend, kind)
    backend.step(model, optimizer)
    found = {"model": model, "optimizer": optimizer}
    found["output"] = backend.numpy(backend.output(model))
    found["next"] = stepped(backend, *pickle.loads(pickle.dumps((model, optimizer))))
    if kind == "wide":
        found["summary"] = backend.snn.summary(model, optimizer)
        found["snapshot"] = backend.snn.snapshot(model, "first")
    return found


def stepped(backend, model, optimizer):
    backend.step(model, optimizer)
    return backend.trainable(model)


def store():
    sample = {(b.name, kind): run(b, kind) for b in BACKENDS.values() for kind in SAMPLED_KINDS}
    valve = slicenn.gate(torch.ones(2))[1]
    valve.close(slicenn.at[0])
    FILE.write_bytes(pickle.dumps(sample | {"regions": recipes.regions(), "valve": valve}))


@pytest.fixture
def sample():
    return pickle.loads(FILE.read_bytes())


@each_run
def test_training_resumes_as_if_unbroken(sample, backend, kind):
    found = sample[backend.name, kind]
    assert_output(backend, kind, found["model"], found["output"])
    tolerance = RATE / 4 if kind == "wide" else RATE / 1000
    assert_values(stepped(backend, found["model"], found["optimizer"]), found["next"], tolerance)


@each_run
def test_unload_gives_the_base_unless_it_was_trained(sample, backend, kind):
    model = sample[backend.name, kind]["model"]
    if kind == "whole":
        with pytest.raises(slicenn.SliceError, match="outside any region"):
            backend.snn.unload(model)
    else:
        backend.snn.unload(model)
        assert_values(backend.state(model), backend.state(backend.stock(kind)))


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_a_summary_and_a_snapshot_describe_their_model(sample, backend):
    found = sample[backend.name, "wide"]
    model, optimizer = found["model"], found["optimizer"]
    assert list(found["summary"]) == list(backend.snn.summary(model, optimizer))
    found["snapshot"].assert_unchanged()
    backend.step(model, optimizer)
    assert f"{backend.prefix}0.weight:first" in found["snapshot"].moved()


def test_regions_and_a_valve(sample):
    for name, region in recipes.regions().items():
        assert_array_equal(sample["regions"][name].mask(recipes.SHAPE), region.mask(recipes.SHAPE))
    assert repr(sample["valve"]) == "<partly closed valve of shape (2,)>"


if __name__ == "__main__":
    store()
