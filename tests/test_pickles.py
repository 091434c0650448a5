"""A pickled object names only public things, and gives back what went into it."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import zipfile

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import slicenn
import slicenn.hf
from slicenn import at, pattern
from tests.released import recipes, trainers_2
from tests.released.models_2 import BACKENDS, KINDS, prepared
from tests.released.recipes_2 import drop_in_layers

TORCH, MLX = BACKENDS["torch"], BACKENDS["mlx"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


def named_in(data):
    """Each module and name that a pickle refers to, read from its opcodes."""
    pushed, memo, found = [], {}, set()
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            found.add(tuple(argument.split()))
        elif opcode.name == "STACK_GLOBAL":
            found.add((pushed[-2], pushed[-1]))
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = pushed[-1]
        elif opcode.name != "FRAME":
            pushed.append(memo.get(argument) if opcode.name.endswith("GET") else argument)
    return {(module, name) for module, name in found if module.startswith("slicenn")}


def private_names(data):
    return {(module, name) for module, name in named_in(data) if "._" in f"{module}.{name}"}


def round_trip(value):
    data = pickle.dumps(value)
    assert not private_names(data)
    return pickle.loads(data)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    archive = zipfile.ZipFile(file)
    (entry,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
    assert not private_names(archive.read(entry))
    file.seek(0)
    return torch.load(file, weights_only=False)


def trained(backend, kind):
    model, optimizer = prepared(backend, kind)
    backend.step(model, optimizer)
    return model, optimizer


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key in expected:
        assert_array_equal(found[key], expected[key], err_msg=key, strict=True)


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_check_sees_a_private_name(protocol):
    data = pickle.dumps([slicenn.SlicedLinear, type(at[0]), type(~at[0])], protocol)
    assert {name for _, name in private_names(data)} == {"Indexed", "_Complement"}
    assert ("slicenn.torch.layers", "SlicedLinear") in named_in(data)


@each_kind
@pytest.mark.parametrize("clone", [round_trip, through_torch_save, copy.deepcopy])
def test_a_model_and_its_optimizer_train_on_as_the_originals_do(backend, kind, clone):
    run = trained(backend, kind)
    twin = clone(run)
    before = backend.trainable(run[0])
    backend.step(*twin)
    assert_same(backend.trainable(run[0]), before)
    backend.step(*run)
    assert_same(backend.trainable(twin[0]), backend.trainable(run[0]))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "whole"])
def test_an_unpickled_model_unloads_to_the_base(backend, kind):
    model = round_trip(trained(backend, kind)[0])
    backend.snn.unload(model)
    assert_same(backend.state(model), backend.state(backend.stock(kind)))


@each_kind
def test_what_other_verbs_leave_on_a_model_pickles_too(backend, kind, tmp_path):
    backend.snn.save_regions(trained(backend, kind)[0], tmp_path / "file")
    model = backend.stock(kind)
    backend.snn.load_regions(model, tmp_path / "file")
    if kind != "whole":
        with backend.snn.disabled(model):
            backend.output(model)
    model = round_trip(model)
    backend.snn.unload(model)
    assert_same(backend.state(model), backend.state(backend.stock(kind)))


def test_an_unpickled_model_knows_that_its_base_was_trained(backend):
    model = round_trip(trained(backend, "whole")[0])
    with pytest.raises(slicenn.SliceError, match="outside any region"):
        backend.snn.unload(model)


@pytest.mark.parametrize("clone", [round_trip, copy.deepcopy])
def test_tied_layers_stay_tied_through_a_later_split(clone):
    model = clone(trained(TORCH, "wide")[0])
    slicenn.split(model, "0", {"more": at[0]})
    assert model[4].weight is model[0].weight
    assert slicenn.leaf(model[4], "weight:more") is slicenn.leaf(model[0], "weight:more")


def test_a_shallow_copy_shares_the_leaves(backend):
    layer = backend.layers(trained(backend, "chosen")[0])[1]
    assert backend.snn.leaf(copy.copy(layer), "chosen") is backend.snn.leaf(layer, "chosen")


def test_a_model_is_not_pickled_while_it_is_disabled(backend):
    model, _ = trained(backend, "chosen")
    with backend.snn.disabled(model), pytest.raises(slicenn.SliceError, match="disabled"):
        pickle.dumps(model)


@each_kind
@pytest.mark.parametrize("format", ["dense", "regions"])
def test_torch_state_dicts_name_nothing_of_slicenn(kind, format):
    model, optimizer = trained(TORCH, kind)
    slicenn.set_state_dict_format(model, format)
    state = [model.state_dict(), optimizer.state_dict(), model[0].weight]
    assert not named_in(pickle.dumps(state))
    assert_same(
        {k: TORCH.numpy(v) for k, v in through_torch_save(state)[0].items()}, TORCH.state(model)
    )


def int8_layer(library):
    stock = torch.nn.Linear(32, 32)
    if library == "torchao":
        quantize_(stock, Int8WeightOnlyConfig())
        vars(stock).pop("extra_repr", None)  # torchao puts one there that no pickle can hold
        return stock
    layer = bnb.nn.Linear8bitLt(32, 32, has_fp16_weights=False)
    layer.load_state_dict(stock.state_dict())
    return layer.to("cpu")


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_int8_layers(library):
    torch.manual_seed(0)
    layer, x = int8_layer(library), torch.randn(2, 32)
    slicenn.split(layer, "weight", {"left": at[:, :2]})
    assert torch.equal(round_trip(layer)(x), layer(x))


def test_drop_in_layers(backend):
    for layer in drop_in_layers(backend, backend.layers(backend.stock("plain"))[0].weight):
        found = round_trip(layer)
        assert type(found) is type(layer)
        assert_array_equal(backend.numpy(found.weight), backend.numpy(layer.weight))


def test_a_model_with_tokens_and_its_callback():
    model, tokenizer = trainers_2.stock()
    slicenn.hf.add_tokens(model, tokenizer, ["<a>"])
    found, callback = round_trip((model, slicenn.hf.RegionsCallback(tokenizer)))
    assert_same(TORCH.state(found), TORCH.state(model))
    assert callback.tokenizer.encode("<a>") == tokenizer.encode("<a>")


def test_regions_and_patterns():
    for region in recipes.regions().values():
        found = round_trip(region)
        assert repr(found) == repr(region)
        assert_array_equal(found.mask(recipes.SHAPE), region.mask(recipes.SHAPE))
    heads = pattern("(head d) ...", head=3)
    assert repr(round_trip(heads).at(head=1)) == repr(heads.at(head=1))
    assert repr(round_trip(at)[1:]) == "at[1:]"


def test_a_summary(backend):
    summary = backend.snn.summary(*prepared(backend, "wide"))
    found = round_trip(summary)
    assert (list(found), str(found)) == (list(summary), str(summary))


@pytest.mark.parametrize("kind", ["chosen", "quantized"])
def test_a_snapshot_watches_the_model_that_it_was_pickled_with(backend, kind):
    model, optimizer = prepared(backend, kind)
    snapshot = backend.snn.snapshot(model)
    *twin, found = round_trip((model, optimizer, snapshot))
    assert found.moved() == {}
    backend.step(*twin)
    assert snapshot.moved() == {}
    backend.step(model, optimizer)
    assert found.moved() == snapshot.moved() != {}


def test_a_valve():
    valve = slicenn.gate(torch.ones(2))[1]
    valve.close(at[0])
    assert repr(round_trip(valve)) == "<partly closed valve of shape (2,)>"


def test_public_functions_classes_and_methods():
    methods = [slicenn.Region.mask, slicenn.Valve.close, slicenn.SlicedLinear.from_module]
    for value in [*recipes.callables().values(), *methods]:
        assert pickle.loads(pickle.dumps(value)) == value


def test_an_error():
    assert type(pickle.loads(pickle.dumps(slicenn.SliceError("no")))) is slicenn.SliceError


@pytest.mark.parametrize("change", [(b"I1\n", b"I99\n"), (b"region.indexed", b"region.future")])
def test_a_pickle_from_a_later_release_is_refused(change):
    with pytest.raises(slicenn.SliceError, match="Upgrade slicenn"):
        pickle.loads(pickle.dumps(at[:], protocol=0).replace(*change))


def test_a_pickle_imports_only_its_own_back_end():
    value = (*trained(MLX, "quantized"), at[np.eye(2, dtype=bool)], pattern("a b"))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], input=pickle.dumps(value)).returncode == 0
