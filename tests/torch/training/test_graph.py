"""can_backward, backward and reach, against what a real backward pass does."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import SliceError, at
from slicenn.torch._compat import autograd


def runs(output):
    try:
        output.backward(torch.ones_like(output))
    except RuntimeError:
        return False
    return True


def observed(model, output):
    """What `reach` must say, learned by running the backward pass."""
    if output.requires_grad:
        output.sum().backward()
    return {
        address: "frozen" if not p.requires_grad else "unreached" if p.grad is None else "reached"
        for address, p in snn.leaves(model).items()
    }


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, None)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class SquareOnce(Square):
    clear_saved_tensors_on_access = True


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin()


GRAPHS = {
    "leaf": lambda x: x,
    "nothing saved": lambda x: (x + 1).sum(),
    "saved input": lambda x: x.sin().sum(),
    "saved output": lambda x: x.exp() + 1,
    "one of two saved": lambda x: x * torch.ones(4),
    "saved list": lambda x: x[torch.tensor([1, 3]), torch.tensor([0, 2])],
    "optional absent": lambda x: nn.functional.layer_norm(x, (4,)),
    "custom": Square.apply,
    "custom, read once": SquareOnce.apply,
    "offloaded": offloaded,
    "checkpointed": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(torch.sin, x, use_reentrant=True),
    "compiled": lambda x: compiled(lambda x: x.sin())(x),
    "scaled": lambda x: snn.scale_gradient(x, 2),
    "detached": lambda x: x.detach(),
    "integer": lambda x: x.argmax(),
    "no derivative": lambda x: x // 2,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_can_backward_foretells_the_first_pass_and_the_second(name):
    output = GRAPHS[name](torch.rand(16, 4, requires_grad=True))
    for _ in range(2):
        assert snn.can_backward(output) == runs(output)


def test_can_backward_foretells_both_passes_through_a_split_layer(split):
    output = split(nn.Linear(4, 4), "", {"a": at[0]})(torch.rand(16, 4, requires_grad=True))
    for _ in range(2):
        assert snn.can_backward(output) == runs(output)


def test_a_retained_graph_can_run_again_until_a_shared_part_is_freed():
    hidden = torch.ones(2, requires_grad=True).exp()
    a, b = hidden.sum(), hidden.mean()
    a.backward(retain_graph=True)
    assert snn.can_backward(a)
    b.backward()
    assert not snn.can_backward(a)
    assert not runs(a)


@pytest.mark.parametrize("function", [torch.sin, Square.apply])
def test_a_saved_tensor_that_was_overwritten(function):
    x = torch.ones(2, requires_grad=True)
    output = function(x)
    x.detach().add_(1)
    assert not snn.can_backward(output)
    assert not runs(output)


def test_reading_the_graph_runs_nothing(split):
    calls = []
    model = nn.Sequential(split(nn.Linear(4, 4), "", {"a": at[0]}), nn.Tanh())
    hidden = checkpoint(model, torch.ones(16, 4), use_reentrant=False)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: calls.append(1) or t):
        output = Square.apply(hidden.sin()).sum()
    model.register_forward_pre_hook(lambda *_: calls.append(2))
    hidden.grad_fn.register_prehook(lambda _: calls.append(3))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: calls.append(4))
    assert snn.can_backward(output)
    assert set(snn.reach(model, output).values()) == {"reached"}
    assert calls == []
    assert [p.grad for p in model.parameters()] == [None] * 4
    output.backward()
    assert set(calls) == {1, 2, 3, 4}


def test_a_graph_that_is_deep_and_has_exponentially_many_paths():
    model = nn.Linear(1, 1)
    output = model.bias
    for depth in range(100_000):
        output = output + output
        if depth == 90_000:
            earlier = output
    assert snn.can_backward(output)
    assert snn.reach(model, output) == {"weight": "unreached", "bias": "reached"}
    del output  # freeing a walked graph must not overflow the stack either
    assert snn.can_backward(earlier)


def test_a_walked_graph_is_freed_with_its_output():
    saved = torch.ones(2, requires_grad=True).exp()
    output, alive = Square.apply(saved).sin().sum(), weakref.ref(saved)
    assert snn.can_backward(output)
    gc.disable()
    try:
        del saved, output
        assert alive() is None
    finally:
        gc.enable()


def test_many_outputs_share_one_walk(monkeypatch):
    visits, intact = [], autograd.saved_tensors_intact
    monkeypatch.setattr(
        autograd, "saved_tensors_intact", lambda node: visits.append(1) or intact(node)
    )
    outputs = [torch.ones((), requires_grad=True)]
    for _ in range(200):
        outputs.append(outputs[-1] + 1)
    assert all(snn.backward(outputs))
    assert len(visits) == outputs[0].grad == 201


def test_backward_from_just_the_outputs_that_can():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    freed, shared = x.exp().sum(), x * x
    freed.backward()
    x.grad = None
    outputs = [shared.sum(), x.detach(), freed + x.sum(), None, 0.0, shared, x.argmax()]
    expected = [True, False, False, False, False, True, False]
    assert [snn.can_backward(output) for output in outputs] == expected
    grads = [None] * 5 + [torch.tensor([10.0, 0.0]), None]
    assert snn.backward(iter(outputs), grads, retain_graph=True) == expected
    assert x.grad.tolist() == [22, 4]
    assert snn.backward(shared, torch.ones(2)) == [True]
    assert x.grad.tolist() == [24, 8]
    assert snn.backward(outputs) == [False] * 7
    assert snn.backward([]) == []


@pytest.mark.parametrize(
    ("grads", "cause"),
    [
        (None, "output 1: it is not a real scalar"),
        ([None], "2 outputs and 1 grads"),
        ([None, torch.ones(3)], r"output 1: .* shape \(3,\)"),
        ([None, 1.0], "output 1: its grad is a float"),
    ],
)
def test_bad_grads_are_refused_before_any_pass(grads, cause):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(SliceError, match=cause):
        snn.backward([x.sum(), x * 2], grads)
    assert x.grad is None


@pytest.mark.parametrize(
    "call", [snn.can_backward, snn.backward, lambda o: snn.reach(nn.GELU(), o)]
)
def test_a_dict_of_outputs_is_refused(call):
    with pytest.raises(SliceError, match=r"output\.loss"):
        call({"loss": torch.ones(1)})


POINTS = np.zeros((8, 8), bool)
POINTS[[0, 5], [1, 2]] = True
REGIONS = {
    "rows": {"a": at[-2:], "b": at[0]},
    "columns": {"a": at[:, :2], "b": at[:, 5]},
    "block and points": {"a": at[2:4, 2:4], "b": POINTS},
    "many": {name: at[i] for i, name in enumerate("abcdefg")},
}


@pytest.mark.parametrize("regions", REGIONS)
@pytest.mark.parametrize("training", ["*", "a", "rest"])
@pytest.mark.parametrize("batch", [1, 32])
def test_reach_on_the_tuned_paths(split, regions, training, batch):
    model = nn.ModuleList([nn.Embedding(8, 8), *(nn.Linear(8, 8) for _ in range(4))])
    split(model, "*.weight", REGIONS[regions])
    snn.train_only(model, training)
    table, used, detached, behind_gate, _ = model
    hidden = table(torch.zeros(batch, dtype=torch.int64))
    y, valve = snn.gate(behind_gate(hidden))
    output = used(hidden) + snn.stop_gradient(detached(hidden)) + y
    assert snn.reach(model, output)[f"3.weight:{training.replace('*', 'b')}"] == "reached"
    valve.close()
    answer = snn.reach(model, output)
    assert answer == observed(model, output)
    assert {"reached", "unreached"} <= set(answer.values())


def test_reach_from_a_weight_a_leaf_several_outputs_and_no_graph(split):
    layer = split(nn.Linear(2, 3), "", {"a": at[0]})

    def reached(output):
        return [a for a, state in snn.reach(layer, output).items() if state == "reached"]

    with torch.no_grad():
        assert reached(layer.weight) == ["weight:rest", "weight:a"]
        assert snn.can_backward(layer.weight)
        assert reached(layer(torch.ones(2))) == []
    assert reached([snn.leaf(layer, "bias:a"), snn.leaf(layer, "weight:a") * 2]) == [
        "weight:a",
        "bias:a",
    ]
    assert snn.backward(layer.weight, torch.ones(3, 2)) == [True]
    assert snn.leaf(layer, "weight:a").grad.tolist() == [[1, 1]]


def test_reach_through_a_compiled_block(split):
    model = nn.ModuleList(split(nn.Linear(4, 4), "", {"a": at[0]}) for _ in range(2))
    snn.freeze(model, "rest")
    output = compiled(lambda x: model[0](x).tanh())(torch.ones(4))
    answer = snn.reach(model, output)
    assert answer == observed(model, output)
    assert (answer["0.weight:a"], answer["1.weight:a"]) == ("reached", "unreached")


class Reversible(torch.autograd.Function):
    """Like a reversible layer, it keeps a module to run again."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.blocks = [block]
        return block(x)


@pytest.mark.parametrize(
    "hide", [lambda block, x: checkpoint(block, x, use_reentrant=True), Reversible.apply]
)
def test_reach_does_not_guess_what_is_hidden(hide):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    output = hide(model[1], model[0](torch.ones(2)))
    with pytest.raises(SliceError, match=r"'1\.weight'.*use_reentrant=False"):
        snn.reach(model, output)
    snn.freeze(model, "1")
    assert list(snn.reach(model, output).values()) == ["reached"] * 2 + ["frozen"] * 2
