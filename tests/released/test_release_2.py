"""Files keep opening: the pickles, checkpoints and region files that release 0.2 wrote."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slicenn
import slicenn.hf
import slicenn.mlx
from tests.released import recipes, trainers_2
from tests.released.models_2 import BACKENDS, KINDS, RATE, prepared

FOLDER = Path(__file__).parents[1] / "data" / "release2"
TORCH = BACKENDS["torch"]
each_kind = pytest.mark.parametrize("kind", KINDS)
each_kind_with_a_base = pytest.mark.parametrize("kind", [k for k in KINDS if k != "whole"])
each_checkpoint = pytest.mark.parametrize("source", ["pickle", "dense", "regions"])
each_source = pytest.mark.parametrize("source", ["pickle", "dense", "regions", "file"])


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def run_folder(backend, kind, release=FOLDER):
    return release / f"{backend.name}_{kind}"


def opened(backend, kind, source, release=FOLDER):
    """The stored model and its optimizer. A region file holds no optimizer."""
    folder = run_folder(backend, kind, release)
    if source == "pickle":
        return pickle.loads((folder / "run.pickle").read_bytes())
    if source == "file":
        model = backend.stock(kind)
        backend.snn.freeze(model, "*")
        backend.snn.load_regions(model, folder / "file.safetensors")
        return model, None
    model, optimizer = prepared(backend, kind)
    backend.load_checkpoint(model, optimizer, folder, source)
    return model, optimizer


def assert_values(found, expected, tolerance=0):
    assert set(found) == set(expected)
    for key, values in found.items():
        last_bit = 2**-7 if tolerance and key.endswith(":narrow") else 0  # of a bfloat16 leaf
        assert_allclose(values, expected[key], last_bit, tolerance, err_msg=key, strict=True)


def assert_leaves(backend, model, file, tolerance=0):
    """The leaves that train are the stored ones. What `rest` has under a region is no element."""
    found, expected = backend.trainable(model), dict(np.load(file))
    covered = {"1.weight:rest": np.s_[:, [5, 0]], "2.weight:rest": np.eye(8, dtype=bool)}
    for address, key in covered.items():
        for values in (found, expected):
            if backend.prefix + address in values:
                values[backend.prefix + address][key] = 0
    assert_values(found, expected, tolerance)


def assert_output(backend, kind, model, expected):
    """Sums in another order round otherwise, most of all in bfloat16."""
    tolerance = (2**-6 if kind == "wide" else 1e-5) * np.abs(expected).max()
    found = backend.numpy(backend.output(model))
    assert_allclose(found[..., : expected.shape[-1]], expected, rtol=0, atol=tolerance)


def assert_is_the_trained_model(backend, kind, model, release=FOLDER):
    folder = run_folder(backend, kind, release)
    assert_leaves(backend, model, folder / "saved.npz")
    assert_output(backend, kind, model, np.load(folder / "output.npy"))


@each_kind
@each_source
def test_the_model_is_the_one_that_was_stored(backend, kind, source):
    assert_is_the_trained_model(backend, kind, opened(backend, kind, source)[0])


@each_kind
@each_checkpoint
def test_training_resumes_as_if_unbroken(backend, kind, source):
    model, optimizer = opened(backend, kind, source)
    backend.step(model, optimizer)
    # A step without the optimizer's state misses by more than either tolerance.
    tolerance = RATE / 4 if kind == "wide" else RATE / 1000
    assert_leaves(backend, model, run_folder(backend, kind) / "next.npz", tolerance)


@each_kind_with_a_base
@each_source
def test_disabled_gives_the_base(backend, kind, source):
    (model, _), stock = opened(backend, kind, source), backend.stock(kind)
    with backend.snn.disabled(model):
        assert_output(backend, kind, model, backend.numpy(backend.output(stock)))
        for layer, base in zip(backend.layers(model), backend.layers(stock), strict=True):
            expected = backend.numpy(base.weight)
            if expected.dtype == np.float32:  # a packed weight is compared after `unload`
                assert_array_equal(backend.numpy(layer.weight)[: len(expected)], expected)
    assert_is_the_trained_model(backend, kind, model)


@each_kind_with_a_base
@each_source
@pytest.mark.parametrize("steps", [0, 1])
def test_unload_gives_the_base_bit_for_bit(backend, kind, source, steps):
    (model, _), stock = opened(backend, kind, source), backend.stock(kind)
    for _ in range(steps):
        backend.step(model, backend.optimizer(model))
    backend.snn.unload(model)
    assert_values(backend.state(model), backend.state(stock))
    assert list(map(type, backend.layers(model))) == list(map(type, backend.layers(stock)))


def test_a_pickle_knows_that_its_base_was_trained(backend):
    model, _ = opened(backend, "whole", "pickle")
    with pytest.raises(slicenn.SliceError):
        backend.snn.unload(model)
    assert_is_the_trained_model(backend, "whole", model)


@each_kind
@each_checkpoint
def test_a_new_file_of_it_loads_on_the_base(backend, kind, source, tmp_path):
    backend.snn.save_regions(opened(backend, kind, source)[0], tmp_path / "file")
    model = backend.stock(kind)
    backend.snn.freeze(model, "*")
    backend.snn.load_regions(model, tmp_path / "file")
    assert_is_the_trained_model(backend, kind, model)


@each_kind
def test_a_pickled_model_splits_further_and_merges(backend, kind):
    model, _ = opened(backend, kind, "pickle")
    backend.snn.split(model, f"{backend.prefix}0", {"more": slicenn.at[9]})
    backend.snn.merge(model, requantize=False)
    assert_output(backend, kind, model, np.load(run_folder(backend, kind) / "output.npy"))


@each_kind
def test_a_pickled_optimizer_follows_a_further_split(backend, kind):
    found, expected = opened(backend, kind, "pickle"), opened(backend, kind, "regions")
    for model, optimizer in (found, expected):
        path = f"{backend.prefix}{3 if kind == 'quantized' else 0}.weight"
        backend.snn.split(model, path, {"more": slicenn.at[9]}, optimizer=optimizer)
        backend.snn.unfreeze(model, "more")
        backend.step(model, optimizer)
    assert_output(backend, kind, found[0], backend.numpy(backend.output(expected[0])))


def test_opening_a_pickle_writes_to_none_of_its_storages():
    """They may be a mapped file, or be shared with another model."""
    storages = []

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)

            def load(data):
                storage = found(data)
                storages.append((storage, found(data)))
                return storage

            return load if name == "_load_from_bytes" else found

    with (FOLDER / "torch_chosen" / "run.pickle").open("rb") as file:
        Watching(file).load()
    assert storages
    for used, fresh in storages:
        assert used._untyped_storage.tolist() == fresh._untyped_storage.tolist()


def test_pickled_models_keep_their_ties():
    model, _ = unpickled("torch_wide/run")
    assert model[4].weight is model[0].weight
    model, _ = unpickled("mlx_wide/run")
    assert model.layers[3] is model.layers[1]


def test_a_model_that_was_merged_and_frozen_still_saves_its_training(backend, tmp_path):
    model, base = unpickled(f"{backend.name}_merged"), backend.stock("chosen")
    backend.snn.save_regions(model, tmp_path / "file")
    backend.snn.load_regions(base, tmp_path / "file")
    backend.snn.merge(base)
    assert_values(backend.state(base), backend.state(model))


@pytest.mark.parametrize("splits_first", [False, True])
def test_a_model_that_was_merged_cannot_go_back_to_its_base(backend, splits_first):
    """None of its layers is split, so none of slicenn's code ran when it was unpickled."""
    model = unpickled(f"{backend.name}_merged")
    if splits_first:
        backend.snn.split(model, f"{backend.prefix}4", {"more": slicenn.at[0]})
    with pytest.raises(slicenn.SliceError, match="outside any region"):
        backend.snn.unload(model)


def test_pickled_drop_in_layers_keep_their_classes_and_values(backend):
    found, snn = unpickled(f"{backend.name}_layers"), backend.snn
    kinds = (snn.SlicedLinear, snn.SlicedEmbedding, snn.SlicedTensor)
    for (layer, weight), kind in zip(found, kinds, strict=True):
        assert isinstance(layer, kind)
        assert_array_equal(backend.numpy(layer.weight), weight)
        assert_array_equal(backend.numpy(snn.leaf(layer, "first")), weight[1:3, :2])


def test_a_pickled_layer_keeps_its_state_dict_format():
    (linear, _), (table, _), _ = unpickled("torch_layers")
    assert list(linear.state_dict()) == [name for name, _ in linear.named_parameters()]
    assert list(table.state_dict()) == ["weight"]


def test_a_pickled_summary_has_its_rows_and_text(backend):
    found, (model, _) = unpickled(f"{backend.name}_summary"), prepared(backend, "wide")
    rows = {row.address: row.shape for row in found["summary"] if row.trainable}
    assert rows == {address: x.shape for address, x in backend.trainable(model).items()}
    assert str(found["summary"]) == found["text"]


def test_pickled_regions_and_patterns_select_what_they_did():
    found, expected = unpickled("regions"), recipes.regions()
    assert list(map(repr, found["regions"].values())) == list(map(repr, expected.values()))
    for name, region in found["regions"].items():
        assert_array_equal(region.mask(recipes.SHAPE), expected[name].mask(recipes.SHAPE))
    rows = found["pattern"].at(head=1).mask(recipes.SHAPE)[:, 0]
    assert rows.nonzero()[0].tolist() == [4, 5, 6, 7]


def test_a_pickled_valve_opens():
    valve = unpickled("valve")
    assert repr(valve) == "<closed valve of shape (2,)>"
    valve.open()
    assert repr(valve) == "<open valve of shape (2,)>"


def test_pickled_functions_and_classes_are_the_public_ones():
    for path, value in unpickled("callables").items():
        package, _, name = path.rpartition(".")
        assert value is getattr(importlib.import_module(package), name)


@pytest.mark.parametrize("pattern", ["torch_*", "mlx_*", "regions.pickle"])
def test_pickles_open_in_a_process_that_has_imported_nothing(pattern):
    files = [*FOLDER.glob(f"{pattern}/*.pickle"), *FOLDER.glob(pattern)]
    files = sorted(file for file in files if file.suffix == ".pickle")
    assert files
    code = "import pickle, sys\nfor file in sys.argv[1:]: pickle.load(open(file, 'rb'))"
    assert subprocess.run([sys.executable, "-c", code, *files]).returncode == 0


def resumed(run, folder, callback=None):
    trainer = trainers_2.trainer(run, folder)
    if callback:
        trainer.remove_callback(slicenn.hf.RegionsCallback)
        trainer.add_callback(callback)
    trainer.train(str(FOLDER / f"trainer_{run}" / "checkpoint-2"))
    return trainer.model


def assert_ends_as_the_unbroken_run(run, model):
    assert_leaves(TORCH, model, FOLDER / f"trainer_{run}" / "end.npz", RATE / 1000)


@pytest.mark.parametrize("run", trainers_2.RUNS)
def test_a_trainer_resumes_as_if_unbroken(run, tmp_path):
    assert_ends_as_the_unbroken_run(run, resumed(run, tmp_path))


def test_a_pickled_callback_resumes_a_run(tmp_path):
    model = resumed("callback", tmp_path, unpickled("callback"))
    assert_ends_as_the_unbroken_run("callback", model)


@pytest.mark.parametrize("run", ["with_regions", "stock"])
def test_unload_gives_the_base_after_a_trainer_resumed(run, tmp_path):
    model = resumed(run, tmp_path)
    slicenn.unload(model)
    assert_values(TORCH.state(model), TORCH.state(trainers_2.stock()[0]))


def test_a_token_file_loads_and_unloads():
    model, tokenizer = trainers_2.stock()
    model.requires_grad_(False)
    assert slicenn.hf.load_tokens(model, tokenizer, FOLDER / "tokens.safetensors") == [6, 4, 8, 9]
    assert tokenizer.encode("w4 <b> <a>") == [4, 9, 8]
    assert_leaves(TORCH, model, FOLDER / "trainer_with_regions" / "end.npz")
    slicenn.unload(model)
    assert_values(TORCH.state(model), TORCH.state(trainers_2.stock()[0]))
