"""A split model inside code that has never heard of slicenn gives the stock model's result."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import at
from tests.torch.helpers import assert_same_function, bf16_autocast

IDS = torch.arange(24).view(2, 12) % 10


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(3).to(self.weight.dtype)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Scaled(10, 6, padding_idx=0)
        self.position = nn.Parameter(torch.randn(12, 6))
        self.mix = nn.Conv1d(12, 12, 3, padding=1)
        self.norm = nn.LayerNorm(6)
        self.hidden = nn.Linear(6, 6)
        self.head = nn.Linear(6, 10)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.mix(self.embed(ids) + self.position)
        return self.head(self.hidden(self.norm(x)).tanh())


def split_net(split, model):
    split(model, "embed", {"new": at[[8, 3]]})
    split(model, "position", {"block": at[2:4, ::2]})
    split(model, "mix", {"left": at[:, :5]})
    split(model, "norm.*", {"odd": at[1::2]})
    split(model, "hidden", {"diagonal": np.eye(6, dtype=bool)})
    return model


@pytest.fixture
def stock():
    return Net()


@pytest.fixture
def model(split, stock):
    return split_net(split, copy.deepcopy(stock))


def loss(model, ids=IDS):
    return model(ids).square().mean()


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        for ids in IDS.split(1):
            loss(model, ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def test_same_function(model, stock):
    assert_same_function(model, stock, IDS)
    assert all(
        isinstance(a, type(b)) for a, b in zip(model.modules(), stock.modules(), strict=True)
    )


def test_accumulation_and_clipping(model, stock):
    train(model)
    train(stock)
    assert_close(model.state_dict(), stock.state_dict())


def test_hooks_keep_running(split, stock):
    stock.hidden.register_forward_pre_hook(lambda _, args: args[0] * 2)
    stock.head.register_forward_hook(lambda layer, _, y: y + layer.weight.sum())
    assert_same_function(split_net(split, copy.deepcopy(stock)), stock, IDS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_casts(model, stock, dtype):
    assert_close(model.to(dtype).state_dict(), stock.to(dtype).state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embed.weight
    assert_close(model(IDS), stock(IDS), rtol=0, atol=50 * torch.finfo(dtype).eps)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_independent_and_keep_their_ties(model, stock, clone):
    loss(model).backward()
    copied = clone(model)
    train(model)
    assert list(snn.leaves(copied)) == list(snn.leaves(model))
    assert_same_function(copied, stock, IDS)


def test_merged_model_unpickles_without_slicenn(split):
    model = nn.Sequential(snn.SlicedLinear(3, 4, regions={"a": at[0]}), nn.GRU(4, 2))
    split(model, "1.weight_*", {"a": at[:2]})
    snn.merge(model)
    code = "import pickle, sys, torch; sys.modules['slicenn'] = None\n"
    code += "pickle.load(sys.stdin.buffer)(torch.ones(1, 3))"
    assert subprocess.run([sys.executable, "-c", code], input=pickle.dumps(model)).returncode == 0


@pytest.mark.parametrize("assign", [False, True])
def test_built_on_meta_then_loaded_from_a_stock_checkpoint(split, stock, assign):
    with torch.device("meta"):
        model = split_net(split, Net())
        assert model(IDS.to("meta")).shape == (2, 12, 10)
    if not assign:
        model.to_empty(device=IDS.device)
        model.head.weight = model.embed.weight  # to_empty unties stock layers too
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=assign)
    assert_same_function(model, stock, IDS)


def test_meta_weight_takes_an_assigned_parameter(split):
    layer = split(nn.Linear(3, 4, False, "meta"), "", {"a": at[[2]]})
    values = torch.randn(4, 3)
    layer.weight = nn.Parameter(values)
    assert torch.equal(snn.leaf(layer, "a"), values[[2]])


def test_safetensors_both_ways(model, stock, tmp_path):
    train(model)
    save_model(model, tmp_path / "split")
    load_model(stock, tmp_path / "split")
    assert_same_function(model, stock, IDS)
    train(stock)
    save_model(stock, tmp_path / "stock")
    load_model(model, tmp_path / "stock")
    assert_same_function(model, stock, IDS)


def test_autocast(model, stock):
    with bf16_autocast():
        assert_same_function(model, stock, IDS, atol=0.5, rtol=0.05)


def test_inference_mode_first_then_training(split, stock):
    with torch.inference_mode():
        made_inside = split_net(split, copy.deepcopy(stock))
        assert_close(made_inside(IDS), stock(IDS))
    model = split_net(split, copy.deepcopy(stock))
    with torch.inference_mode():
        assert_close(model(IDS), stock(IDS))
        assert_close(model.state_dict(), stock.state_dict())
    assert_same_function(model, stock, IDS)


def test_split_under_inference_mode_still_trains(split, stock):
    model = copy.deepcopy(stock)
    with torch.inference_mode():
        split_net(split, model)
    train(model)
    train(stock)
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, stock, reentrant):
    def run(ids):
        anchor = torch.zeros((), requires_grad=True)
        return checkpoint(lambda zero: model(ids) + zero, anchor, use_reentrant=reentrant)

    assert_same_function(model, stock, IDS, run=run)


def test_double_backward(model, stock):
    for net in (model, stock):
        grads = torch.autograd.grad(loss(net), list(net.parameters()), create_graph=True)
        sum(g.square().sum() for g in grads).backward()
    for name, parameter in stock.named_parameters():
        assert_close(model.get_parameter(name).grad.clone(), parameter.grad, atol=1e-3, rtol=1e-4)


def test_torch_func(model, stock):
    def results(net):
        values = {name: p.detach() for name, p in net.named_parameters()}

        def objective(values, ids):
            return functional_call(net, values, ids).square().mean()

        per_sample = vmap(grad(objective), in_dims=(None, 0))(values, IDS[:, None])
        norms = sum(g.flatten(1).square().sum(1) for g in per_sample.values())
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(v, v) for name, v in values.items()}
            tangent = forward_ad.unpack_dual(objective(duals, IDS)).tangent
        ensemble = vmap(objective, in_dims=(0, None))(stack_module_state([net, net])[0], IDS)
        return norms, jvp(lambda v: objective(v, IDS), (values,), (values,)), tangent, ensemble

    assert_close(results(model), results(stock), rtol=1e-4, atol=1e-4)
    assert_same_function(model, stock, IDS)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_without_graph_breaks(model, stock, backend):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same_function(model, stock, IDS, run=compiled, atol=1e-4, rtol=1e-4)


def test_compiled_model_follows_a_later_freeze_and_split(split, model, stock):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(IDS)
    with torch.compiler.set_stance("fail_on_recompile"):
        model(IDS)
        compiled(IDS)
    split(compiled, "embed", {"other": at[1]})
    snn.train_only(compiled, "other")
    loss(compiled).backward()
    loss(stock).backward()
    assert [a for a, p in snn.leaves(compiled).items() if p.grad is not None] == [
        "embed.weight:other",
        "head.bias:other",
    ]
    assert_close(snn.leaf(model, "embed:other").grad, stock.embed.weight.grad[1:2])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.9's own loader
def test_export_with_a_dynamic_batch(model, stock, strict, tmp_path):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (IDS,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    ids = IDS.repeat(3, 1)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(ids), stock(ids))
    assert_same_function(model, stock, IDS)


def test_averaged_model(model, stock):
    averages = []
    for net in (model, stock):
        average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
        for _ in range(3):
            train(net, 1)
            average.update_parameters(net)
        averages.append(average(IDS))
    assert_close(*averages, atol=1e-4, rtol=1e-4)


def test_splitting_frees_the_original_storage(stock):
    storage = weakref.ref(stock.embed.weight.untyped_storage())
    gc.disable()
    try:
        snn.split(stock, "embed", {"new": at[-2:]})
        assert storage() is None
    finally:
        gc.enable()
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in stock.parameters())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        return nn.functional.linear(x, self.fused[torch.tensor(3)]) + x @ self.fused[0]


class Listed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Tanh())
        self.list = nn.Tanh()
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return super().forward(x) * self.scale


class InLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.list = nn.ParameterList([torch.randn(8)])
        self.dict = nn.ParameterDict({"a": nn.Parameter(torch.randn(8))})

    def forward(self, x):
        return x * self.list[0] + sum(self.dict.values())


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


@pytest.mark.parametrize("region", [at[:2], at[::3], at[..., [1, 0]], at[0] | at[..., 0]], ids=repr)
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(8),
        lambda: nn.RMSNorm(8),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.PReLU(4),
        lambda: nn.LSTM(8, 4, num_layers=2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(8, 4),
        lambda: nn.RNN(8, 4),
        lambda: Attention(8, 2),
        lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True),
        Experts,
        Listed,
        InLists,
    ],
)
def test_any_parameter_of_any_module(split, make, region):
    stock, x = make().double(), torch.randn(3, 4, 8).double()
    model = copy.deepcopy(stock)
    split(model, "*", {"part": region})
    assert len(snn.leaves(model, "part")) >= 1
    assert_same_function(model, stock, x)
    with torch.no_grad():
        for net in (model, stock):
            for parameter in net.parameters():
                parameter.mul_(0.5)
        assert_close(copy.deepcopy(model).eval()(x), stock.eval()(x))
    snn.merge(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert_close(dict(model.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0)
    assert_same_function(model.train(), stock.train(), x)
