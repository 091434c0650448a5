"""Files keep opening: the folders, files, checkpoints and pickles that release 0.3 wrote."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import mlx_lm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from slicenn import hf
from slicenn.mlx import lm
from tests.released import recipes, recipes_3
from tests.released.models_2 import BACKENDS, RATE
from tests.released.test_release_2 import (
    assert_is_the_trained_model,
    assert_leaves,
    assert_values,
    opened,
    run_folder,
)

FOLDER = Path(__file__).parents[1] / "data" / "release3"
BASE = FOLDER / "base"
LIBRARIES = {"hf": hf, "lm": lm}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_gives_stored_outputs(name, model, tokenizer):
    actual, expected = recipes_3.outputs(model, tokenizer), np.load(FOLDER / f"{name}.npz")
    assert_array_equal(actual["ids"], expected["ids"])
    assert_allclose(actual["logits"], expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", recipes_3.FOLDERS)
def test_a_folder_loads_on_the_base_that_it_names_and_saves_again(name, tmp_path, monkeypatch):
    library = LIBRARIES[name[:2]]
    monkeypatch.chdir(FOLDER)
    loaded = library.load(name)
    assert_gives_stored_outputs(name, *loaded)
    library.save(*loaded, tmp_path)
    assert_gives_stored_outputs(name, *library.load(tmp_path))


@pytest.mark.parametrize(("library", "name"), [("lm", "hf_tokens"), ("hf", "lm_tokens")])
def test_a_folder_loads_in_the_other_library(library, name):
    assert_gives_stored_outputs(name, *LIBRARIES[library].load(FOLDER / name, base=BASE))


def test_a_folder_keeps_its_settings_and_what_was_trainable():
    model, tokenizer = hf.load(FOLDER / "hf_tokens", base=BASE)
    assert model.config.max_position_embeddings == 64
    assert tokenizer.eos_token == "<end>"
    assert tokenizer.eos_token_id in np.ravel(model.generation_config.eos_token_id)
    trainable = BACKENDS["torch"].trainable(model)
    assert {address.partition(":")[2] for address in trainable} == {"learned", "new"}


@pytest.mark.parametrize("name", ["hf_tokens", "lm_tokens"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_token_file_loads_in_both_libraries(library, name):
    model, tokenizer = recipes_3.torch_base(BASE) if library == "hf" else mlx_lm.load(str(BASE))
    LIBRARIES[library].load_tokens(model, tokenizer, FOLDER / f"{name}.safetensors")
    assert_gives_stored_outputs(name, model, tokenizer)


def test_a_trainer_resumes_as_if_unbroken(tmp_path):
    trainer = recipes_3.trainer(BASE, tmp_path)
    trainer.train(str(FOLDER / "trainer" / "checkpoint-2"))
    assert_leaves(BACKENDS["torch"], trainer.model, FOLDER / "trainer" / "end.npz", RATE / 1000)


def test_a_pickled_language_model_saves_as_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(FOLDER)
    model, callback = unpickled("hf_tokens")
    assert type(callback) is hf.RegionsCallback
    hf.save(model, callback.tokenizer, tmp_path)
    assert_gives_stored_outputs("hf_tokens", *hf.load(tmp_path, base=BASE))


@pytest.mark.parametrize("kind", recipes_3.KINDS)
@pytest.mark.parametrize("source", ["pickle", "dense", "regions", "file"])
def test_a_model_is_as_it_was_stored_and_trains_on(backend, kind, source):
    model, optimizer = opened(backend, kind, source, FOLDER)
    assert_is_the_trained_model(backend, kind, model, FOLDER)
    if optimizer is not None:
        backend.step(model, optimizer)
        tolerance = RATE / 4 if kind == "wide" else RATE / 1000
        assert_leaves(backend, model, run_folder(backend, kind, FOLDER) / "next.npz", tolerance)
    if kind != "whole":
        backend.snn.unload(model)
        assert_values(backend.state(model), backend.state(backend.stock(kind)))


def test_pickled_drop_in_layers_keep_their_classes_and_values(backend):
    snn = backend.snn
    classes = (snn.SlicedLinear, snn.SlicedEmbedding, snn.SlicedTensor)
    for (layer, weight), cls in zip(unpickled(f"{backend.name}_layers"), classes, strict=True):
        assert isinstance(layer, cls)
        assert_array_equal(backend.numpy(layer.weight), weight)


def test_a_pickled_summary_and_snapshot_describe_their_model(backend):
    model, optimizer, snapshot, summary, text = unpickled(f"{backend.name}_reports")
    assert str(summary) == text
    snapshot.assert_unchanged()
    backend.step(model, optimizer)
    assert f"{backend.prefix}0.weight:first" in snapshot.moved()


def test_pickled_regions_and_a_valve():
    stored = unpickled("regions")
    for name, region in recipes.regions().items():
        assert_array_equal(stored[name].mask(recipes.SHAPE), region.mask(recipes.SHAPE))
    assert repr(unpickled("valve")) == "<partly closed valve of shape (2,)>"


def test_pickled_functions_classes_and_methods_are_the_public_ones():
    for path, value in unpickled("callables").items():
        package, _, name = path.rpartition(".")
        assert value is getattr(importlib.import_module(package), name)
    assert unpickled("methods") == recipes_3.methods()


def test_pickles_open_in_a_process_that_has_imported_nothing():
    files = sorted([*FOLDER.glob("mlx_*/run.pickle"), *FOLDER.glob("torch_wide/run.pickle")])
    code = "import pickle, sys\nfor file in sys.argv[1:]: pickle.load(open(file, 'rb'))"
    assert subprocess.run([sys.executable, "-c", code, *files]).returncode == 0
