"""`layer.weight` of a split layer: each use gives the stock result, or raises."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import SliceError, at
from tests.torch.helpers import state

X = torch.linspace(-1, 1, 40).view(10, 4)
IDS = torch.tensor([5, 0, -1])


@pytest.fixture(params=[at[[4, 1]], at[:, 1:3], at[1:3, :2]], ids=repr)
def pair(request, split):
    stock = nn.Linear(4, 6)
    return split.twin(stock, "", {"part": request.param}), stock


class Opaque(torch.autograd.Function):
    """Like a fused kernel, it takes the weight without passing through `__torch_function__`."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight * weight

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


READS = {
    "arithmetic": lambda w: 2 * w + w**2 - 1 / (w + 9),
    "linear": lambda w: F.linear(X, w),
    "linear by keyword": lambda w: F.linear(input=X, weight=w, bias=torch.ones(6)),
    "linear with a scalar bias": lambda w: F.linear(X, w, torch.tensor(1.0)),
    "times the transpose": lambda w: X @ w.T,
    "transposed twice": lambda w: torch.matmul(torch.ones(9, 6), w.t().transpose(0, 1)),
    "transposed with itself": lambda w: torch.ones(9, 6) @ w.transpose(1, 1),
    "on the left": lambda w: w @ X.T,
    "with itself": lambda w: w @ w.T,
    "addmm": lambda w: torch.addmm(torch.ones(10, 1), X, w.T, beta=2),
    "einsum": lambda w: torch.einsum("oi,bi->bo", w, X),
    "embedding": lambda w: F.embedding(IDS % 6, w, padding_idx=0),
    "embedding in the transpose": lambda w: F.embedding(IDS % 4, w.T),
    "embedding bag": lambda w: F.embedding_bag((IDS % 6)[None], w),
    "rows by tensor": lambda w: w[IDS],
    "rows by list": lambda w: w[[1, 2]],
    "row": lambda w: w[-2] * w[torch.tensor(1)],
    "by NumPy mask": lambda w: w[np.eye(6, 4, dtype=bool)],
    "by NumPy integers": lambda w: w[np.int64(1), None] + w[np.array([0]), ...] + w[[True] * 6],
    "by mask": lambda w: w[w > 0],
    "slices": lambda w: w[1:, ::2].T.reshape(-1),
    "chunks": lambda w: w.chunk(2)[1] * torch.unbind(w)[0],
    "iteration": lambda w: torch.stack(list(w)),
    "cat": lambda w: torch.cat([w, w]),
    "diagonal": lambda w: w.diagonal() * 2,
    "reductions": lambda w: w.norm() + w.max(1).values + torch.linalg.svdvals(w)[0],
    "casts": lambda w: w.to(X).float().contiguous().double(),
    "as a model for a cast": lambda w: (
        X.double().to(w) @ w.T + w.new_ones(6) + torch.ones_like(w)[0, 0]
    ),
    "detached": lambda w: w * w.detach() * w.data + (X @ w.detach().T).sum(),
    "custom function": Opaque.apply,
    "custom function of a view": lambda w: Opaque.apply(w.T[1:]) + Opaque.apply(w[1]).sum(),
    "checkpoint": lambda w: checkpoint(F.linear, X, w, use_reentrant=False),
    "copied into": lambda w: torch.zeros(6, 4).copy_(w),
    "assigned into": lambda w: (out := torch.zeros(2, 4), out.__setitem__(0, w[2]))[0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reads_are_current_and_differentiable(pair, read):
    results = []
    for layer in pair:
        weight = layer.weight
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.mul_(2)
        y = read(weight).clone()
        (y * y).sum().backward()
        results.append((y, layer.weight.grad.clone()))
    assert_close(*results)


def assign(layer, name, value):
    setattr(layer, name, value)


def add_to_data(layer):
    layer.weight.data += 1


def add_to_attribute(layer):
    layer.weight += 1


WRITES = {
    **{
        f.__name__: lambda m, f=f: f(m.weight)
        for f in (
            nn.init.zeros_,
            nn.init.normal_,
            nn.init.kaiming_uniform_,
            nn.init.xavier_normal_,
            nn.init.trunc_normal_,
            nn.init.orthogonal_,
            nn.init.eye_,
        )
    },
    "sparse_": lambda m: nn.init.sparse_(m.weight, 0.5),
    "reset_parameters": lambda m: m.reset_parameters(),
    "item": lambda m: m.weight.__setitem__((1, 2), 7),
    "data item": lambda m: m.weight.data.__setitem__([1, 3], 7),
    "mask": lambda m: m.weight.data.__setitem__(m.weight > 0, 0),
    "row from row": lambda m: m.weight.data.__setitem__(0, m.weight.data[1]),
    "row": lambda m: m.weight[4].fill_(3),
    "row of data": lambda m: m.weight.data[4][1:].fill_(3),
    "two rows": lambda m: torch._foreach_add_([m.weight[4], m.weight[0], m.weight[4]], 1.0),
    "chain": lambda m: m.weight.detach().T[1].mul_(2).add_(1),
    "flat view": lambda m: m.weight.view(-1)[::5].zero_(),
    "chunk": lambda m: m.weight.chunk(3)[2].neg_(),
    "diagonal": lambda m: m.weight.diagonal().fill_(1),
    "idle casts": lambda m: m.weight.float().cpu().to("cpu").clamp_(min=0),
    "view_as": lambda m: m.weight.data.view(-1).view_as(m.weight).zero_(),
    "out": lambda m: torch.add(m.weight, 1, out=m.weight),
    "inplace=True": lambda m: F.relu(m.weight, inplace=True),
    "foreach": lambda m: torch._foreach_mul_([m.weight, m.bias], 0.5),
    "operator": lambda m: torch.ops.aten.mul_.Scalar(m.weight, 3),
    "data": lambda m: assign(m.weight, "data", torch.ones(6, 4)),
    "data +=": add_to_data,
    "+=": add_to_attribute,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_regions(pair, write, mode):
    before = pair[1].weight.clone()
    for layer in pair:
        torch.manual_seed(1)
        with mode():
            write(layer)
    assert not torch.equal(pair[1].weight, before)
    assert_close(pair[0].state_dict(), pair[1].state_dict(), rtol=0, atol=0)


def test_data_can_be_written_while_gradients_are_recorded(pair):
    for layer in pair:
        layer.weight.data[1] = layer.bias[:4]
    assert_close(pair[0].state_dict(), pair[1].state_dict())


REFUSED = {
    "optimizer": lambda m: torch.optim.SGD([m.weight], lr=1),
    "safetensors": lambda m: save({"weight": m.weight}),
    "data_ptr": lambda m: m.weight.data_ptr(),
    "hook": lambda m: m.weight.register_hook(print),
    "autograd.grad": lambda m: torch.autograd.grad(m(X).sum(), m.weight, allow_unused=True),
    "new parameter on its data": lambda m: nn.Parameter(m.weight.data),
    "reentrant checkpoint": lambda m: checkpoint(
        torch.sum, m.weight, use_reentrant=True
    ).backward(),
    "replacement": lambda m: assign(m, "weight", nn.Parameter(torch.ones(6, 4))),
    "removal": lambda m: assign(m, "weight", None),
    "functional_call": lambda m: torch.func.functional_call(m, {"weight": torch.ones(6, 4)}, X),
    "larger data": lambda m: assign(m.weight, "data", torch.ones(7, 4)),
    "other dtype": lambda m: assign(m.weight, "data", m.weight.data.double()),
    "recorded write": lambda m: m.weight.mul_(2),
    "recorded write to a row": lambda m: m.weight[0].mul_(2),
    "resize": lambda m: m.weight.data.resize_(2, 2),
    "transpose in place": lambda m: m.weight.data.t_(),
    "freezing a slice": lambda m: assign(m.weight[:2], "requires_grad", False),
    "pruning": lambda m: prune.l1_unstructured(m, "weight", 0.5),
}


@pytest.mark.parametrize("misuse", REFUSED.values(), ids=REFUSED)
def test_what_cannot_work_raises(pair, misuse):
    before = state(pair[0])
    with pytest.raises(SliceError, match="weight: "):
        misuse(pair[0])
    assert state(pair[0]) == before


def test_naming_it_among_the_inputs_of_backward_raises(pair):
    with pytest.raises(SliceError, match="no gradient arrives"):
        pair[0](X).sum().backward(inputs=[pair[0].weight])


def test_data_kept_before_an_assignment_holds_the_old_values(pair):
    for layer in pair:
        average, row = torch.ones(6, 4), layer.weight.detach()[1]
        layer.weight.data, average = average, layer.weight.data
        assert layer.weight.sum() == 24
        average += row.clone()
        layer.weight.data, average = average, layer.weight.data
        assert average.sum() == 24
    assert_close(pair[0].state_dict(), pair[1].state_dict(), rtol=0, atol=0)


def test_its_data_cannot_become_another_tensors(pair):
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        pair[1].weight.data = pair[0].weight.data
    assert_close(pair[0](X), pair[1](X))


def test_autograd_ignores_writes_to_data_only(split):
    layer, x = split(nn.Linear(4, 6), "", {"a": at[:2]}), X.clone().requires_grad_()
    loss = layer(x).sum()
    layer.weight.data[0].clamp_(-9, 9)
    loss.backward(retain_graph=True)
    layer.weight.detach().clamp_(-9, 9)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_kept_gradient_does_not_follow_later_passes(pair):
    kept = []
    for layer in pair:
        for scale in (1, 2):
            layer.zero_grad()
            layer(scale * X.abs()).sum().backward()
            kept.append(layer.weight.grad)
    assert_close([grad.clone() for grad in kept[:2]], kept[2:])


def test_marks_on_the_weight_last(split):
    layer = nn.Linear(4, 6)
    layer.weight.before = 1
    split(layer, "", {"a": at[0]})
    layer.weight.after = 2
    assert (layer.weight.before, layer.weight.after) == (1, 2)
    assert not hasattr(layer.weight, "never")
    snn.merge(layer)
    assert vars(layer.weight) == {"before": 1, "after": 2}


@pytest.mark.on_cpu
def test_numpy_array_is_read_only(pair):
    for array in (pair[0].weight.detach().numpy(), np.asarray(pair[0].weight.data)):
        np.testing.assert_array_equal(array, pair[1].weight.detach())
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


def test_copies_are_plain_and_independent(pair):
    file = io.BytesIO()
    torch.save({"weight": pair[0].weight, "row": pair[0].weight.data[1]}, file)
    file.seek(0)
    loaded = torch.load(file)
    copies = [
        copy.deepcopy(pair[0].weight),
        loaded["weight"],
        torch.tensor(pair[0].weight.tolist()),
    ]
    nn.init.zeros_(pair[0].weight)
    assert [type(tensor) for tensor in copies] == [nn.Parameter, nn.Parameter, torch.Tensor]
    assert_close([*copies, loaded["row"]], [pair[1].weight] * 3 + [pair[1].weight[1]])


def test_requires_grad_sets_every_leaf(pair):
    pair[0].weight.requires_grad = False
    assert not any(leaf.requires_grad for leaf in snn.leaves(pair[0], "weight").values())
    assert not pair[0].weight.requires_grad
    pair[0].weight.requires_grad_()
    assert all(leaf.requires_grad for leaf in pair[0].parameters())


def test_edits_of_the_gradient_reach_the_leaves(pair):
    for layer in pair:
        assert layer.weight.grad is None
        layer(X).square().sum().backward()
        layer.weight.grad[:2] = 0
        layer.weight.grad *= 2
        layer.weight.grad = layer.weight.grad + 1
        nn.utils.clip_grad_norm_([layer.weight], 0.5)
        torch.optim.SGD(layer.parameters(), lr=1).step()
        layer.weight.grad = None
        assert layer.weight.grad is None
    assert_close(pair[0].state_dict(), pair[1].state_dict())


def test_handle_from_before_a_merge_raises(pair):
    old = pair[0].weight
    snn.merge(pair[0])
    with pytest.raises(SliceError, match="Read it from the layer again"):
        old.sum()


@pytest.mark.parametrize("frozen", [False, True])
def test_assignment_ties_a_plain_layer(split, frozen):
    table, head = split(nn.Embedding(6, 4), "", {"new": at[-2:]}), nn.Linear(4, 6)
    table.requires_grad_(not frozen)
    head.weight = table.weight
    model = nn.Sequential(table, head)
    assert head.weight is table.weight
    assert list(snn.leaves(model)) == ["0.weight:rest", "0.weight:new", "1.bias"]
    snn.merge(model)
    assert head.weight is table.weight
    assert type(head.weight) is nn.Parameter


def test_write_keeps_the_bits_of_untouched_wide_elements(split):
    layer = split.twin(nn.Linear(4, 6).bfloat16(), "weight", {"wide": at[:2]}, dtype=torch.float32)
    wide = snn.leaf(layer, "wide")
    wide.data += 1e-5
    expected = wide.detach().clone()
    layer.weight.data[0] = expected[0] = 1
    assert torch.equal(wide, expected)
