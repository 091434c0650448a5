"""Fused experts with regions, under each of transformers' ways to run them."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import assert_same_function, backward, twins
from tests.torch.kernels.test_costs import Allocations
from tests.torch.kernels.test_devices import SYNCS

each_way = pytest.mark.parametrize("way", ["eager", "grouped_mm", "batched_mm"])
EXPERTS, WIDTH = 16, 32


def mixture(way, family="Mixtral"):
    """One layer. Mixtral's experts are outputs by inputs; those of GptOss are transposed."""
    torch.manual_seed(0)
    config = getattr(tf, f"{family}Config")(
        vocab_size=8,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=1,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        initializer_range=0.2,
        experts_implementation=way,
    )
    return getattr(tf, f"{family}ForCausalLM")(config).eval()


def routed(model, tokens):
    """The model's experts, and inputs for them."""
    chosen = torch.rand(tokens, EXPERTS).topk(2).indices
    inputs = torch.randn(tokens, WIDTH), chosen, torch.rand(tokens, 2)
    return model.model.layers[0].mlp.experts, inputs


@torch.no_grad()
def move_regions(model, stock):
    for address, leaf in snn.leaves(model).items():
        if ":" in address and not address.endswith(":rest"):
            leaf.add_(torch.randn_like(leaf) / 4)
    stock.load_state_dict(model.state_dict())


@each_way
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
@pytest.mark.parametrize("unit", ["inputs", "outputs", "elements"])
def test_chosen_experts_compute_what_stock_ones_do(way, family, unit):
    stock = mixture(way, family)
    model, ids = copy.deepcopy(stock), torch.randint(8, (1, 24))
    with torch.no_grad():
        base = stock(ids).logits
    snn.choose(model, "*.experts", share=0.1, unit=unit)
    move_regions(model, stock)
    for length in (2, 24):
        assert_same_function(model, stock, ids[:, :length], atol=1e-4, rtol=1e-4)
    expected = {address: leaf.grad for address, leaf in snn.leaves(model, "chosen").items()}
    snn.train_only(model, "chosen")
    model.zero_grad()
    backward(model, ids)
    found = {address: leaf.grad for address, leaf in snn.leaves(model, "chosen").items()}
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(model(ids[:, :1]).logits, stock(ids[:, :1]).logits, atol=1e-4, rtol=1e-4)
        with snn.disabled(model):
            assert_close(model(ids).logits, base)


@each_way
@pytest.mark.parametrize(
    "regions",
    [
        {"a": at[[9, 2]]},
        {"a": at[:, :, :8]},
        {f"r{i}": at[:, :, i] for i in range(6)},
        {"a": at[3:9, 4:12], "b": at[1]},
    ],
    ids=["experts", "inputs", "many", "blocks"],
)
def test_any_regions_give_the_stock_result(split, way, regions):
    stock, inputs = routed(mixture(way), 20)
    experts = split.twin(stock, "*_proj", regions)
    move_regions(experts, stock)
    assert_same_function(experts, stock, *inputs, atol=1e-4, rtol=1e-4)
    assert all(leaf.grad is not None for leaf in experts.parameters())


@each_way
def test_regions_are_wider_than_half_precision_experts(way):
    stock, (x, chosen, shares) = routed(mixture(way).bfloat16(), 20)
    experts = copy.deepcopy(stock)
    snn.choose(experts, "", share=0.1)
    assert {leaf.dtype for leaf in snn.leaves(experts, "chosen").values()} == {torch.float32}
    inputs = x.bfloat16(), chosen, shares.bfloat16()
    assert_same_function(experts, stock, *inputs, atol=0.25, rtol=0.05)


def test_a_path_to_the_experts_chooses_from_their_matrices_alone():
    model = mixture("eager", "GptOss")
    with pytest.raises(SliceError, match="matches no parameter or layer"):
        snn.choose(model, "*.mlp", share=0.1)
    snn.choose(model, "model.layers.0.mlp.experts", share=0.1)
    names = [address.rpartition(".")[2] for address in snn.leaves(model, "chosen")]
    assert names == ["gate_up_proj:chosen", "down_proj:chosen"]


def cost(experts, inputs):
    with FlopCounterMode(display=False) as counter, Allocations() as seen:
        backward(experts.forward, *inputs)
    return counter.get_total_flops(), sum(seen.sizes)


@each_way
@pytest.mark.parametrize("unit", ["inputs", "outputs"])
def test_a_step_makes_no_copy_or_gradient_of_the_frozen_experts(way, unit):
    experts, inputs = routed(mixture(way).requires_grad_(False), 10)
    floor_flops, floor_elements = cost(experts, inputs)
    snn.choose(experts, "", share=1 / 16, unit=unit)
    flops, elements = cost(experts, inputs)
    assert flops <= 1.1 * floor_flops  # which leaves `grouped_mm` out, since torch cannot count it
    assert elements - floor_elements <= 0.5 * sum(p.numel() for p in experts.parameters())


@each_way
def test_decoding_reads_only_the_experts_that_it_uses(way):
    experts, inputs = routed(mixture(way), 1)
    with torch.no_grad(), Allocations() as floor:
        experts(*inputs)
    snn.choose(experts, "", share=1 / 16)
    with torch.no_grad(), Allocations() as seen:
        experts(*inputs)
    assert sum(seen.sizes) - sum(floor.sizes) < experts.down_proj[0].numel()


@pytest.mark.parametrize("unit", ["inputs", "outputs"])
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm"])
def test_chosen_experts_never_make_a_gpu_wait(way, tokens, unit):
    experts, inputs = routed(mixture(way).bfloat16(), tokens)
    snn.choose(experts, "", share=0.1, unit=unit)
    snn.train_only(experts, "chosen")
    experts.to("meta")
    x, chosen, shares = (tensor.to("meta") for tensor in inputs)
    with Allocations() as seen:
        experts(x.bfloat16().requires_grad_(), chosen, shares).sum().backward()
    assert not (SYNCS | {"lift_fresh"}) & set(seen.operations)  # which makes indices on the host


class ScalingExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        picked = self.weight[torch.tensor([3, 0, -1, 1])]
        picked.mul_(2)
        return torch.bmm(x, picked) + torch.bmm(x, self.weight) + torch.bmm(self.weight.mT, x.mT).mT


@pytest.mark.parametrize("region", [at[:, 1:3], at[:, :, [4, 0]]], ids=repr)
def test_picked_experts_are_a_copy_that_can_be_edited(region):
    stock = ScalingExperts()
    experts = twins(stock, "weight", {"a": region}, overlay=True)
    move_regions(experts, stock)
    assert_same_function(experts, stock, torch.randn(4, 3, 6))
    assert_close(experts.state_dict(), stock.state_dict())


def test_muon_moves_one_expert_as_it_would_a_matrix_of_its_own():
    """The recipe of the manual."""
    stock, inputs = routed(mixture("grouped_mm"), 40)
    experts = twins(stock, "down_proj", {"one": at[2]})
    snn.train_only(experts, "one")
    leaf, alone = snn.leaf(experts, "one"), nn.Parameter(stock.down_proj[2].detach().clone())
    matrix = leaf.detach()[0]
    optimizer = torch.optim.Muon([matrix, alone], lr=0.02)
    for _ in range(2):
        for model in (experts, stock):
            model.zero_grad()
            backward(model, *inputs)
        matrix.grad, alone.grad = leaf.grad[0], stock.down_proj.grad[2]
        optimizer.step()
        stock.down_proj.data[2] = alone.detach()
    assert matrix.grad.any()
    assert_close(experts.state_dict(), stock.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rows", [4, 24])
@pytest.mark.parametrize("region", [at[:, :, [1, 6]], at[:, 2:5], at[1]], ids=repr)
def test_rows_that_belong_to_no_expert_reach_no_gradient(region, rows):
    """Under expert parallelism, the rows after the last offset are left uninitialised."""
    values, x = torch.randn(4, 8, 8), torch.randn(rows, 8)
    ends = torch.tensor([1, 2, 2, rows - 1], dtype=torch.int32)
    layer = nn.ParameterDict({"weight": values})
    snn.split(layer, "weight", {"a": region}, overlay=True)
    x[-1], grads = torch.nan, []
    for weight in (layer.weight, values.clone().requires_grad_()):
        y = torch._grouped_mm(x, weight.mT, offs=ends)
        y.backward(torch.ones_like(y).index_fill(0, torch.tensor(rows - 1), torch.nan))
        grads.append(weight.grad.clone())
    assert_close(*grads)


def test_chosen_experts_compile_into_one_graph():
    stock, inputs = routed(mixture("batched_mm"), 4)
    experts = copy.deepcopy(stock)
    snn.choose(experts, "", share=0.1)
    move_regions(experts, stock)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    assert_same_function(experts, stock, *inputs, run=compiled, atol=1e-4, rtol=1e-4)
