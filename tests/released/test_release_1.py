"""Files keep opening: pickles and checkpoints that the first release wrote."""

import functools
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_unflatten

import slicenn
import slicenn.mlx
from tests.contract.backends import assert_close, assert_equal
from tests.released import recipes

FOLDER = Path(__file__).parents[1] / "data" / "release1"
STEPS = {"torch": recipes.torch_step, "mlx": recipes.mlx_step}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def elements(leaves):
    """The leaves, less what the masked layer's `rest` has under its region, which is no element."""
    return {
        address: np.where(recipes.DIAGONAL, 0, x) if address.endswith("1.weight:rest") else x
        for address, x in leaves.items()
    }


def assert_resumes(backend, model, optimizer):
    saved, after = (elements(np.load(FOLDER / f"{backend}_{n}.npz")) for n in ("saved", "next"))
    assert_equal(elements(recipes.values(model)), saved)
    STEPS[backend](model, optimizer)
    # A step without the optimizer's state misses by about its rate, 0.01 or 0.1.
    found = elements(recipes.values(model))
    for address, expected in after.items():
        assert np.abs(found[address] - expected.astype(float)).mean() < 5e-4


@pytest.mark.parametrize("backend", STEPS)
def test_a_pickled_model_and_optimizer_train_on(backend):
    assert_resumes(backend, *unpickled(backend))


def test_a_pickled_torch_model_keeps_its_ties_and_takes_every_verb(tmp_path):
    model, _ = unpickled("torch")
    ids = torch.tensor(recipes.IDS)
    assert model[3].weight is model[0].weight
    assert type(model[1]) is slicenn.SlicedLinear
    slicenn.save_regions(model, tmp_path / "regions.safetensors")
    assert (tmp_path / "regions.safetensors").stat().st_size < 8_000  # no `rest` counts as changed
    expected = model(ids).float()
    slicenn.split(model, "2", {"right": slicenn.at[:, -2:]})
    slicenn.merge(model)
    assert_close(model(ids).float().detach(), expected.detach(), 0.05)


def test_a_pickled_mlx_model_takes_every_verb():
    model, _ = unpickled("mlx")
    expected = np.array(model(mx.array(recipes.IDS)))
    assert model.layers[1] is model.layers[2]
    slicenn.mlx.split(model, "layers.3", {"more": slicenn.at[0]})
    slicenn.mlx.merge(model, requantize=False)
    assert_close(np.array(model(mx.array(recipes.IDS))), expected, 1e-4)


@pytest.mark.parametrize("backend", STEPS)
def test_a_pickled_model_has_no_initial_values_to_go_back_to(backend):
    with pytest.raises(slicenn.SliceError, match="no initial values"):
        getattr(slicenn, backend).unload(unpickled(backend)[0], "diagonal")


@pytest.mark.parametrize("name", ["torch", "mlx", "reports", "regions"])
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(name):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    data = (FOLDER / f"{name}.pickle").read_bytes()
    assert subprocess.run([sys.executable, "-c", code], input=data).returncode == 0


@pytest.mark.parametrize("format", ["dense", "regions"])
def test_a_torch_checkpoint_resumes(format):
    model, state = recipes.torch_model(), torch.load(FOLDER / f"torch_{format}.pt")
    optimizer = recipes.torch_optimizer(model)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert_resumes("torch", model, optimizer)


@pytest.mark.parametrize("format", ["dense", "regions"])
def test_an_mlx_checkpoint_resumes(format):
    model = recipes.mlx_model()
    optimizer = recipes.mlx_optimizer(model)
    model.load_weights(str(FOLDER / f"mlx_{format}.safetensors"))
    optimizer.state = tree_unflatten(mx.load(FOLDER / "mlx_optimizer.safetensors"))
    saved = dict(np.load(FOLDER / "mlx_saved.npz"))
    for packed in ("weight:rest", "scales", "biases"):  # rows under a region are no elements
        address = f"layers.3.{packed}"
        slicenn.mlx.leaf(model, address)[[5, 1]] = mx.array(saved[address][[5, 1]])
    assert_resumes("mlx", model, optimizer)


def test_pickled_regions_and_patterns_select_what_they_did():
    found, expected = unpickled("regions"), recipes.regions()
    assert list(map(repr, found["regions"].values())) == list(map(repr, expected.values()))
    for name, region in found["regions"].items():
        assert np.array_equal(region.mask(recipes.SHAPE), expected[name].mask(recipes.SHAPE))
    assert found["pattern"].at(head=1).mask(recipes.SHAPE)[:, 0].nonzero()[0].tolist() == [
        4,
        5,
        6,
        7,
    ]


def test_a_pickled_summary_and_valve_work():
    found, valve = unpickled("reports"), unpickled("valve")
    table, _, note = str(found["summary"]).rpartition("\n")
    assert table == found["text"]
    assert note.startswith("Half precision")
    valve.close()
    assert repr(valve) == "<closed valve of shape (2,)>"


def test_pickled_functions_and_classes_are_the_public_ones():
    found = unpickled("callables")
    assert isinstance(found.pop("partial"), functools.partial)
    for path, value in found.items():
        package, _, name = path.rpartition(".")
        assert value is getattr(importlib.import_module(package), name)
