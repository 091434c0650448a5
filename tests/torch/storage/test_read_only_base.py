"""An overlay never writes to its base, so whatever shares that memory is left alone."""

import copy
import io
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import backward, bf16_autocast, twins

each_unit = pytest.mark.parametrize("unit", ["inputs", "outputs", "elements"])


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))


def train(model, unit="inputs"):
    snn.choose(model, share=0.1, unit=unit)
    snn.train_only(model, "chosen")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(12, 16)).square().mean().backward()
        optimizer.step()
    return model


def on_one_array(models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        array = parameters[0].detach().numpy().copy()
        for parameter in parameters:
            parameter.data = torch.from_numpy(array)


def on_one_flat_buffer(models):
    flat = nn.utils.parameters_to_vector(models[0].parameters()).detach()
    for model in models:
        nn.utils.vector_to_parameters(flat, model.parameters())


@each_unit
@pytest.mark.parametrize("share", [on_one_array, on_one_flat_buffer])
@pytest.mark.on_cpu
def test_a_model_that_shares_the_base_is_unchanged(share, unit):
    trained, other, x = network(), network(), torch.randn(4, 16)
    share([trained, other])
    before, address = other(x), other[0].weight.data_ptr()
    train(trained, unit)
    assert snn.leaf(trained, "0.weight:rest").data_ptr() == address
    trained.load_state_dict(copy.deepcopy(trained.state_dict()))
    snn.merge(trained)
    assert not torch.allclose(trained(x), before)
    assert torch.equal(other(x), before)


@pytest.mark.on_cpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_leaves_its_parents_model_alone():
    def work():
        snn.choose(model, share=0.1)
        nn.init.ones_(snn.leaf(model, "0:chosen"))
        with torch.no_grad():
            sys.exit(int(torch.allclose(model(x), before)))

    model, x = network().share_memory(), torch.randn(4, 16)
    before = model(x).detach()
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert torch.equal(model(x), before)


@each_unit
def test_no_operation_writes_to_the_base(unit):
    class Writes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names = (argument.name for argument in func._schema.arguments)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            for argument in func._schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    for tensor in torch.utils._pytree.tree_leaves(given.get(argument.name)):
                        written.add(tensor.untyped_storage().data_ptr())
            return func(*args, **(kwargs or {}))

    model, written = network(), set()
    stock = [parameter.detach().clone() for parameter in model.parameters()]
    base = {model[number].weight.untyped_storage().data_ptr() for number in (0, 2)}
    with Writes():
        train(model, unit)
        with torch.no_grad(), snn.disabled(model):
            model(torch.ones(16))
        torch.save(model.state_dict(), io.BytesIO())
        snn.save_regions(model, io.BytesIO())
    assert written and not written & base
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    weights = [[tensor for tensor in each if tensor.dim() == 2] for each in (frozen, stock)]
    assert_close(*weights, rtol=0, atol=0)


@each_unit
@pytest.mark.on_cpu
def test_threads_serve_while_another_saves(unit):
    def serve():
        with torch.no_grad():
            outputs = [model(x)]
            while not done.is_set():
                outputs.append(model(x))
        return outputs

    def size():
        file = io.BytesIO()
        snn.save_regions(model, file)
        copy.deepcopy(model.state_dict())
        return file.tell()

    model, x, done = train(network(), unit), torch.randn(2, 16), threading.Event()
    expected, alone, interval = model(x).detach(), size(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            sizes = {size() for _ in range(10)}
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert sizes == {alone}
    assert all(torch.equal(y, expected) for server in servers for y in server.result())


@pytest.mark.on_cpu
def test_threads_take_gradients_of_one_model():
    def gradients(x):
        return torch.autograd.grad(model(x).square().sum(), regions)

    model, batches = train(network()), torch.randn(40, 12, 16)
    regions = list(snn.leaves(model, "chosen").values())
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(gradients, batches)), list(map(gradients, batches)))


@each_unit
def test_a_target_network_follows_writes_through_data(unit):
    source, x = train(network(), unit), torch.randn(1, 16)
    target = copy.deepcopy(source)
    for _ in range(3):
        for parameter in source.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
            ours.data.copy_(theirs.data)
        expected = F.linear(x, source[0].weight.clone(), source[0].bias.clone())
        assert_close(target[0](x), expected)
        with torch.no_grad():
            assert_close(target[0](x), expected)


@pytest.mark.parametrize("undo", [snn.unload, snn.merge, lambda model: model.double()])
def test_a_state_dict_keeps_the_training_whatever_follows(undo):
    model = train(network())
    state = model.state_dict()
    expected = copy.deepcopy(state)
    undo(model)
    assert_close(dict(state), dict(expected), rtol=0, atol=0, allow_subclasses=True)


def test_unload_refuses_a_base_that_a_quiet_write_changed():
    layer = train(network())[0]
    with snn.disabled(layer):
        pass
    layer.weight.data.mul_(0.5)
    with pytest.raises(SliceError, match="changed it outside any region"):
        snn.unload(layer)


@each_unit
@pytest.mark.parametrize("format", ["dense", "regions"])
def test_a_resumed_model_still_has_its_base(unit, format):
    stock, x = network(), torch.randn(4, 16)
    trained, resumed = train(copy.deepcopy(stock), unit), train(copy.deepcopy(stock), unit)
    snn.set_state_dict_format(trained, format)
    resumed.load_state_dict(trained.state_dict())
    assert torch.equal(resumed(x), trained(x))
    with snn.disabled(resumed):
        assert torch.equal(resumed(x), stock(x))


@each_unit
def test_what_to_empty_left_under_the_regions_is_never_read(unit):
    trained, x = train(network(), unit), torch.randn(4, 16)
    model = copy.deepcopy(trained).to_empty(device=x.device)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    model.load_state_dict(trained.state_dict())
    assert_close(model(x), trained(x))


def test_a_merge_that_is_interrupted_anywhere_can_be_run_again():
    def interrupt_at(count):
        def trace(frame, event, argument):
            if "slicenn" not in frame.f_globals.get("__name__", ""):
                return None
            if event == "line" and next(lines) == count:
                raise KeyboardInterrupt
            return trace

        lines = itertools.count()
        return trace

    def tied():
        model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
        model[1].weight = model[0].weight
        snn.split(model, "1", {"part": [4, 1]}, overlay=True)
        snn.leaf(model, "0:part").data += 1
        return model

    ids, tracer = torch.arange(6), sys.gettrace()
    for count in itertools.count(0, 3):
        model = tied()
        expected = model(ids)
        sys.settrace(interrupt_at(count))
        try:
            snn.merge(model)
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(tracer)
        assert_close(model(ids), expected)
        snn.merge(model)
        assert [type(layer) for layer in model] == [nn.Embedding, nn.Linear]
        assert model[1].weight is model[0].weight
        assert_close(model(ids), expected)
    assert count > 300


@pytest.mark.parametrize("region", [at[:, [1, 5]], at[[1, 5]], at[1:3, 2:4]])
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e30])
def test_a_load_replaces_what_uninitialised_memory_left_under_a_region(region, garbage):
    stock, layer = nn.Linear(32, 32), nn.Linear(32, 32)
    nn.init.constant_(layer.weight, garbage)
    snn.split(layer, "", {"part": region}, overlay=True)
    snn.train_only(layer, "part")
    layer.load_state_dict(stock.state_dict())
    x = torch.randn(3, 32)
    assert_close(backward(layer, x), backward(stock, x))


@pytest.mark.parametrize("trains", [(), ("part",), ("part", "rest")])
@pytest.mark.parametrize("recording", [False, True])
def test_an_input_that_overflowed_fp16_gives_infinities_and_not_nan(trains, recording):
    stock = nn.Linear(8, 8, dtype=torch.float16)
    layer = twins(stock, "", {"part": at[:, [1, 5]]}, overlay=True).requires_grad_(False)
    for name in trains:
        snn.unfreeze(layer, name)
    x = torch.zeros(8, 8, dtype=torch.float16).fill_diagonal_(torch.inf)
    with torch.set_grad_enabled(recording):
        assert torch.equal(layer(x), stock(x))


@each_unit
def test_second_derivatives_after_autocast(unit):
    def penalty_gradient(layer):
        with bf16_autocast():
            y = layer(x)
        (slope,) = torch.autograd.grad(y.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    stock, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(20, 32, requires_grad=True)
    model = copy.deepcopy(stock)
    snn.choose(model, share=0.02, unit=unit)
    snn.train_only(model, "chosen")
    assert_close(penalty_gradient(model), penalty_gradient(stock), atol=0.2, rtol=0.05)
