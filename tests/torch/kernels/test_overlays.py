"""An overlay's product: what it costs, and that it always reads the current values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

import slicenn.torch as snn
from tests.hf.models import tiny
from tests.torch.helpers import backward
from tests.torch.kernels.test_costs import SIZE, Allocations, each_region, flops


def overlaid(region):
    layer = nn.Linear(SIZE, SIZE, bias=False)
    snn.split(layer, "", {"part": region}, overlay=True)
    snn.train_only(layer, "part")
    return layer


@each_region
def test_nothing_copies_the_weight(region):
    layer, x = nn.Linear(SIZE, SIZE, bias=False), torch.randn(16, SIZE)
    memory, stock = layer.weight.data_ptr(), layer.weight.detach().clone()
    with Allocations() as seen:
        snn.split(layer, "", {"part": region}, overlay=True)
        snn.train_only(layer, "part")
        backward(layer, x)
        snn.leaf(layer, "part").data += 1
        assert layer.state_dict()["weight"].shape == stock.shape
        with snn.disabled(layer):
            y = layer(x)
        snn.unload(layer)
    assert seen.largest <= SIZE * SIZE // 16
    assert layer.weight.data_ptr() == memory
    assert torch.equal(layer.weight, stock)
    assert torch.equal(y, F.linear(x, stock))


@each_region
def test_a_step_costs_the_frozen_layers_products_and_three_thin_ones(region):
    x = torch.randn(16, SIZE)
    frozen = flops(nn.Linear(SIZE, SIZE, bias=False).requires_grad_(False), x)
    assert flops(overlaid(region), x) <= frozen * (1 + 3 / 64)  # each is 1/32 of a product


def fused_step(layer, leaf):
    leaf.grad = torch.ones_like(leaf)
    torch.optim.AdamW([leaf], lr=0.5, fused=True).step()


def through_numpy(layer, leaf):
    leaf.detach().numpy().flat[-1] += 1


WRITES = {
    "fused AdamW": fused_step,
    ".data in place": lambda layer, leaf: leaf.data.add_(1),
    ".data assigned": lambda layer, leaf: setattr(leaf, "data", leaf.data + 1),
    "NumPy": through_numpy,
    "a loop over all": lambda layer, leaf: [p.data.normal_() for p in layer.parameters()],
    "only rest": lambda layer, leaf: snn.leaf(layer, "rest").data.zero_(),
}


@each_region
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.on_cpu
def test_decoding_sees_a_write_that_bumps_no_version(region, write):
    layer, x = overlaid(region), torch.randn(1, SIZE)
    mask, leaf = torch.tensor(region.mask((SIZE, SIZE))), snn.leaf(layer, "part")
    with torch.no_grad():
        before = layer(x)
        write(layer, leaf)
        expected = layer.weight.clone()
        assert torch.equal(expected[~mask], snn.leaf(layer, "rest")[~mask])
        assert torch.equal(expected[mask].sort()[0], leaf.flatten().sort()[0])
        assert_close(layer(x), F.linear(x, expected), atol=1e-4, rtol=1e-5)
        assert not torch.equal(layer(x), before)


@each_region
def test_a_backward_pass_sees_the_values_of_its_forward_pass(region):
    layer, x = overlaid(region), torch.randn(4, SIZE, requires_grad=True)
    snn.leaf(layer, "part").data += 1
    weight, y = layer.weight.detach().clone(), layer(x)
    with snn.disabled(layer):
        with torch.no_grad():
            layer(x)
        assert_close(
            torch.autograd.grad(y.sum(), x)[0], weight.sum(0).expand(4, -1), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("unit", ["inputs", "outputs", "elements"])
def test_fused_experts_are_chosen_and_train(unit):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 20}
    config = MixtralConfig(
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=2, **sizes
    )
    stock, ids = MixtralForCausalLM(config), torch.arange(20)[None]
    model = copy.deepcopy(stock)
    snn.choose(model, share=0.25, unit=unit)
    snn.train_only(model, "chosen")
    for each in (model, stock):
        each(ids, labels=ids).loss.backward()
    path = "model.layers.0.mlp.experts.down_proj"
    leaf, found = snn.leaf(model, f"{path}:chosen"), model.get_parameter(path).grad.clone()
    assert leaf.shape == {"inputs": (2, 16, 6), "outputs": (2, 4, 24), "elements": (192,)}[unit]
    assert found.count_nonzero() == 192
    assert_close(found, stock.get_parameter(path).grad * (found != 0))


def test_choosing_by_gradient_leaves_no_trace_and_holds_few_gradients():
    layers = [nn.Linear(8, 8) for _ in range(16)]
    model, x, asked = nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Dropout()), torch.randn(4, 8), []
    model(x).square().sum().backward()
    model[-1].eval()
    norm, grad = copy.deepcopy(model[-2].state_dict()), model[-2].weight.grad.clone()
    state = torch.get_rng_state()

    def loss(model, x):
        asked.append(sum(p.requires_grad for p in model.parameters()))
        return (model(x) * torch.randn(8)).sum()

    snn.choose(model, share=0.25, by="gradient", loss=loss, batches=[x])
    assert max(asked) == 2
    assert_close((model[-2].state_dict(), model[-2].weight.grad), (norm, grad), rtol=0, atol=0)
    assert (model[-2].training, model[-1].training) == (True, False)
    assert all(p.requires_grad for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_weight_split_on_meta_remembers_what_is_first_loaded():
    stock, layer = nn.Linear(4, 6), nn.Linear(4, 6, device="meta")
    snn.choose(layer, "", share=0.5)
    layer.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    snn.leaf(layer, "chosen").data += 1
    snn.unload(layer)
    assert torch.equal(layer.weight, stock.weight)


def test_a_second_model_on_the_same_memory_is_left_alone():
    layer, reference = nn.Linear(4, 6), nn.Linear(4, 6, device="meta")
    reference.load_state_dict(layer.state_dict(), assign=True)
    stock = layer.weight.detach().clone()
    snn.choose(layer, "", share=0.5)
    snn.leaf(layer, "chosen").data += 1
    with torch.no_grad():
        layer(torch.ones(4))
    assert torch.equal(reference.weight, stock)


@pytest.mark.parametrize("by", ["random", "magnitude", torch.abs])
def test_choosing_in_a_loaded_model_keeps_its_memory(by, tmp_path):
    tiny("llama").bfloat16().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    memory = [parameter.data_ptr() for parameter in model.parameters()]
    snn.choose(model, by=by)
    assert [p.data_ptr() for name, p in model.named_parameters() if ":chosen" not in name] == memory


def test_disabled_inside_a_compiled_function():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    stock = layer(x)
    snn.choose(layer, share=0.25)
    snn.train_only(layer, "chosen")
    nn.init.ones_(snn.leaf(layer, "chosen"))

    @torch.compile(backend="eager")
    def both(x):
        with snn.disabled(layer):
            reference = layer(x)
        return reference, layer(x)

    for _ in range(2):
        assert_close(both(x), (stock, F.linear(x, layer.weight.clone(), layer.bias)))
