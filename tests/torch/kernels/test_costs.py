"""Pay for what trains: counts of allocations, FLOPs and host reads on the tuned paths."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.pytorch_utils import Conv1D

import slicenn.torch as snn
from slicenn import at
from tests.torch.helpers import assert_same_function, backward, twins

SIZE = 256
SCATTERED = np.random.default_rng(0).permutation(SIZE)[:8]
REGIONS = {
    "rows": at[-8:],
    "middle rows": at[100:108],
    "scattered rows": at[SCATTERED],
    "columns": at[:, :8],
    "scattered columns": at[:, SCATTERED],
    "block": at[SCATTERED] & at[:, 64:128],
    "mask": at[np.random.default_rng(0).random((SIZE, SIZE)) < 1 / 32],
}
each_region = pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)


class Allocations(TorchDispatchMode):
    """Records the size of each tensor that an operation made, views aside."""

    def __init__(self):
        super().__init__()
        self.sizes, self.operations = [0], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations.append(func.overloadpacket.__name__)
        if not any(value.alias_info for value in func._schema.returns):
            made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not t.is_meta]
            self.sizes += [tensor.numel() for tensor in made]
        return result

    @property
    def largest(self):
        return max(self.sizes)


def largest_allocation(layer, x):
    with Allocations() as seen:
        backward(layer, x)
    return seen.largest


def flops(layer, x):
    with FlopCounterMode(display=False) as counter:
        backward(lambda x: layer.forward(x), x)
    return counter.get_total_flops()


def training(layer, region, path="weight"):
    snn.split(layer, path, {"part": region})
    snn.train_only(layer, "part")
    return layer


class OwnForward(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), self.bias)


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@each_region
@pytest.mark.parametrize("cls", [nn.Linear, Conv1D, OwnForward, Transposing, Doubled])
@pytest.mark.parametrize("inputs", [1, 16])
def test_products_cost_what_a_frozen_layer_does(cls, region, inputs):
    x, stock = torch.randn(inputs, SIZE), cls(SIZE, SIZE)
    assert largest_allocation(stock, x) == SIZE * SIZE
    floor = flops(stock.requires_grad_(False), x)
    layer = training(stock, region)
    assert largest_allocation(layer, x) <= SIZE * SIZE // 8
    assert floor <= flops(layer, x) <= 1.03 * floor


def largest_in_compiled_graph(layer, x):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph))
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    backward(compiled, x)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        backward(compiled, x)
    return max(event.self_cpu_memory_usage for event in profile.events()) // 4


@pytest.mark.parametrize(
    ("cls", "region"),
    [
        (nn.Linear, "rows"),
        (Conv1D, "scattered rows"),
        (Doubled, "scattered columns"),
        (nn.Linear, "block"),
        (nn.Embedding, "scattered rows"),
    ],
)
def test_compiled_layers_do_not_assemble(cls, region):
    x = torch.arange(16) if cls is nn.Embedding else torch.randn(16, SIZE)
    layer = training(cls(SIZE, SIZE), REGIONS[region])
    assert 16 * SIZE <= largest_in_compiled_graph(layer, x) <= SIZE * SIZE // 8


@pytest.mark.parametrize("region", list(REGIONS)[:5])
def test_lookup_makes_no_second_table(region):
    table = training(nn.Embedding(SIZE, SIZE), REGIONS[region])
    assert largest_allocation(table, torch.arange(96, 112)) == 16 * SIZE


@pytest.mark.parametrize("cls", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("region", list(REGIONS)[:5])
def test_convolutions_by_channel_do_not_assemble(cls, region):
    layer = training(cls(SIZE, SIZE, 2), REGIONS[region])
    x = torch.randn(1, SIZE, *[3] * len(layer.kernel_size))
    assert largest_allocation(layer, x) <= layer.weight.numel() // 8


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_fused_experts_are_read_one_by_one(implementation):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = MixtralConfig(
        vocab_size=8,
        num_hidden_layers=1,
        num_local_experts=16,
        experts_implementation=implementation,
        **sizes,
    )
    stock, ids = MixtralForCausalLM(config), torch.tensor([[3, 5]])
    model = twins(stock, "*.experts.*_proj", {"some": at[[9, 2]], "next": at[3:5]})
    assert_same_function(model, stock, ids)
    assert all(leaf.grad is not None for leaf in snn.leaves(model, "*.experts").values())
    snn.train_only(model, "some")
    fused = model.model.layers[0].mlp.experts.gate_up_proj
    assert largest_allocation(model, ids) <= fused.numel() // 4


@pytest.mark.parametrize("rows", [at[-3:], at[[9000, 17, 4000]]])
def test_logits_of_a_vocabulary_head_are_never_copied(rows):
    stock, x = nn.Linear(8, 10_000).double(), torch.randn(16, 8).double().requires_grad_()
    head, grad = twins(stock, "", {"part": rows}), torch.randn(16, 10_000).double()
    assert_same_function(head, stock, x)
    snn.train_only(head, "part")
    with Allocations() as seen:
        head(x).backward(grad)
    assert sum(size > 15 * 10_000 for size in seen.sizes) == 1


def test_backward_keeps_only_the_trainable_columns_of_the_input():
    layer, saved = training(nn.Linear(SIZE, SIZE), REGIONS["columns"]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(torch.randn(100, SIZE, requires_grad=True))
    assert [t.untyped_storage().nbytes() for t in saved if len(t) == 100] == [100 * 8 * 4]


@pytest.mark.on_cpu
def test_shape_dtype_and_device_cost_nothing():
    layer = training(nn.Linear(SIZE, SIZE), REGIONS["rows"])
    with Allocations() as seen:
        facts = layer.weight.shape, layer.weight.dtype, layer.weight.device, layer.weight.T.size(0)
    assert facts == ((SIZE, SIZE), torch.float32, torch.device("cpu"), SIZE)
    assert seen.largest == 0


@each_region
@pytest.mark.parametrize("cls", [nn.Linear, nn.Embedding])
def test_no_values_cross_between_host_and_device(cls, region):
    """`meta` stands in for a GPU: it has no values to read back, and copies to it are counted."""
    layer = training(cls(SIZE, SIZE), region).to("meta")
    x = torch.empty((16, SIZE), dtype=torch.int64 if cls is nn.Embedding else None, device="meta")
    layer(x)
    with Allocations() as seen:
        layer(x).sum().backward()
    assert not {"_to_copy", "nonzero", "_local_scalar_dense", "lift_fresh"} & set(seen.operations)


def test_a_thousand_regions_take_few_products():
    layer = nn.Linear(16, 2000)
    snn.split(layer, "", {f"r{i}": at[i] for i in range(1000)})
    with Allocations() as seen:
        layer(torch.randn(16, 16))
    assert seen.operations.count("mm") == 2
