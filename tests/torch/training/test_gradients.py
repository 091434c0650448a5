"""stop_gradient, scale_gradient and gate, against masks applied by hand and `detach`."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slicenn.torch as snn
from slicenn import SliceError, at, pattern

# torch warns itself as it loads its forward-mode rules, traces a Function, and resumes a graph.
pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*Function'> should not be instantiated:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]


def marked(key):
    mask = np.zeros((4, 6), bool)
    mask[key] = True
    return mask


SCATTER = np.random.default_rng(0).random((4, 6)) < 0.4
WHERES = {
    "block": (at[1:3, ::2], marked(np.s_[1:3, ::2])),
    "last": (at[..., -1], marked(np.s_[:, -1])),
    "backwards": (at[2::-2], marked([0, 2])),
    "nothing": (at[:0], marked([])),
    "complement": (~(at[0] | at[:, 1]), ~(marked(0) | marked(np.s_[:, 1]))),
    "pattern": (pattern("row (head d)", head=3).at(head=1), marked(np.s_[:, 2:4])),
    "mask region": (at[SCATTER], SCATTER),
    "numpy": (SCATTER, SCATTER),
    "tensor": (torch.tensor(SCATTER), SCATTER),
    "nested list": (SCATTER.tolist(), SCATTER),
    "last axis": (torch.arange(6) > 3, marked(np.s_[:, 4:])),
    "column": (np.arange(4)[:, None] == 2, marked(2)),
    "true": (True, marked(...)),
    "slice": (slice(1, 3), marked([1, 2])),
    "list": ([1, 2], marked([1, 2])),
    "range": (range(1, 3), marked([1, 2])),
    "indices": (torch.tensor([1, 2]), marked([1, 2])),
}


def gated(x, where=None):
    y, valve = snn.gate(x)
    valve.close(where)
    return y


def scaled(x, where=None):
    return snn.scale_gradient(x, -2, where)


def zeroed(x, where=None):
    return snn.scale_gradient(x, 0, where)


VERBS = [(snn.stop_gradient, 0), (gated, 0), (scaled, -2)]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def gradient(function, x, *args):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *args), x)[0]


@pytest.mark.parametrize(("verb", "factor"), VERBS)
@pytest.mark.parametrize("name", WHERES)
def test_where_selects(verb, factor, name):
    where, mask = WHERES[name]
    x, cotangent = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
    y = verb(x, where)
    y.backward(cotangent)
    assert torch.equal(y, x)
    assert torch.equal(x.grad, cotangent * torch.tensor(np.where(mask, factor, 1)))


@pytest.mark.parametrize("verb", [snn.stop_gradient, gated, zeroed])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.complex64])
def test_special_values_pass_and_special_gradients_stop(verb, dtype):
    values = torch.tensor([math.inf, -math.inf, math.nan, -0.0, 1.0], dtype=dtype)
    x = values.clone().requires_grad_()
    y = verb(x, at[:4])
    assert torch.equal(y.detach().view(torch.uint8), values.view(torch.uint8))
    y.backward(values)
    assert x.grad.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("verb", [snn.stop_gradient, gated, scaled])
@pytest.mark.parametrize("where", [None, at[0]])
def test_writing_to_the_result_leaves_x_alone(verb, where):
    x = -torch.ones(2, requires_grad=True)
    verb(x, where).relu_()
    assert x.tolist() == [-1, -1]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0)])
def test_scalars_and_empty_batches(shape):
    for where in (at[...], ~at[...], torch.tensor(True)):
        x = torch.ones(shape)
        assert gradient(lambda x, w: snn.stop_gradient(x, w).sum(), x, where).shape == shape


def cubes(x):
    return snn.stop_gradient(x, at[-1]).pow(3).sum()


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_sum_of_cubes_with_the_last_stopped(wrap):
    assert gradient(wrap(cubes), torch.tensor([1.0, 2, 3])).tolist() == [3, 12, 0]
    with pytest.raises(SliceError, match="integer tensors have no gradient"):
        wrap(cubes)(torch.tensor([1, 2, 3]))


def test_plain_regions_and_boolean_tensors_compile_whole_at_any_size():
    def loss(x, factor):
        x = snn.stop_gradient(snn.stop_gradient(x, at[-1]), x == 0)
        return snn.scale_gradient(x, factor, at[:2]).sum()

    run = compiled(loss, fullgraph=True)
    for size, factor in [(3, 2.0), (4, -1.0), (6, 0.5)]:
        expected = [0, factor, *[1] * (size - 3), 0]
        assert gradient(run, torch.arange(float(size)), factor).tolist() == expected


def test_a_compiled_function_follows_the_region_it_is_given():
    run = compiled(lambda x, where: scaled(x, where).sum())
    for name in ("block", "last", "complement", "pattern", "numpy", "list"):
        where, mask = WHERES[name]
        assert gradient(run, torch.ones(4, 6), where).tolist() == np.where(mask, -2, 1).tolist()
    with pytest.raises(SliceError, match="out of range"):
        run(torch.ones(4, 6), at[:9])


@pytest.mark.parametrize(("verb", "factor"), VERBS)
def test_vmap_and_double_backward(verb, factor):
    x, scale = torch.randn(5, 3), torch.tensor([1.0, 1, factor])
    for where in (at[-1], at[[2]]):

        def loss(row, where=where):
            return verb(row, where).pow(3).sum()

        assert_close(vmap(grad(loss))(x), 3 * x**2 * scale)
        assert_close(gradient(lambda x: vmap(loss)(x).sum(), x), 3 * x**2 * scale)
        # The second pass goes through the same verb again.
        assert_close(torch.autograd.functional.hessian(loss, x[0]), (6 * x[0] * scale**2).diag())


@pytest.mark.parametrize(("verb", "factor"), [(snn.stop_gradient, 0), (scaled, -2)])
def test_a_mask_for_each_example_and_forward_mode(verb, factor):
    x = torch.randn(5, 3)
    expected = torch.where(x > 0, float(factor), 1)
    assert_close(vmap(grad(lambda row: verb(row, row > 0).sum()))(x), expected)
    assert_close(jvp(lambda x: verb(x, x > 0), (x,), (torch.ones(5, 3),))[1], expected)


@pytest.mark.parametrize(("verb", "factor"), [(snn.stop_gradient, 0), (scaled, -2)])
def test_vmap_inside_a_compiled_function(verb, factor):
    run = compiled(vmap(grad(lambda row: verb(row, at[1:]).sum())))
    assert run(torch.ones(2, 2)).tolist() == [[1, factor]] * 2


def test_factors_of_every_kind():
    def result(factor, dtype=torch.float32):
        return gradient(lambda x: snn.scale_gradient(x, factor).sum(), torch.ones(2, dtype=dtype))

    for factor in (3, 3.0, np.float32(3), torch.tensor(3), nn.Parameter(torch.tensor(3.0))):
        assert result(factor).tolist() == [3, 3]
    assert result(torch.tensor([1.0, -1])).tolist() == [1, -1]
    assert result(0.1, torch.float64).tolist() == [0.1, 0.1]


def test_a_factor_too_small_for_half_precision_still_scales():
    x = torch.ones(2, dtype=torch.float16, requires_grad=True)
    snn.scale_gradient(x, 2.0**-30, at[0]).backward(torch.full((2,), 2.0**15))
    assert x.grad.tolist() == [2.0**-15, 2.0**15]


@pytest.mark.parametrize("factor", [math.nan, math.inf, "2", None, 1j, at[0], torch.ones(2, 2)])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(SliceError, match="factor"):
        snn.scale_gradient(torch.ones(2), factor)


@pytest.mark.parametrize("verb", [snn.stop_gradient, gated, scaled])
@pytest.mark.parametrize(
    ("where", "cause"),
    [
        (torch.ones(4, dtype=torch.bool), "does not broadcast"),
        (np.ones((2, 4, 6), bool), "does not broadcast"),
        (torch.ones(4, 6), "float32"),
        (torch.ones(4, 6, dtype=torch.bfloat16), "bfloat16"),
        (torch.ones(4, 6, dtype=torch.int64), "integers"),
        ([0, 1, 1, 0, 0, 1], "integers"),
        (0, "integers"),
        ((1, 2), "tuple"),
        ("rest", "neither"),
        (at[4], "out of range"),
        (at[:, :7], "out of range"),
        (at[0, 0, 0], "more axes"),
    ],
)
def test_a_bad_where_is_refused(verb, where, cause):
    with pytest.raises(SliceError, match=f"where.*{cause}"):
        verb(torch.ones(4, 6), where)


@pytest.mark.parametrize("verb", [snn.stop_gradient, snn.gate, scaled])
@pytest.mark.parametrize("x", [torch.arange(3), torch.ones(3, dtype=torch.bool), [1.0], np.ones(2)])
def test_what_has_no_gradient_is_refused(verb, x):
    with pytest.raises(SliceError, match="x is"):
        verb(x)


@pytest.mark.parametrize(("verb", "factor"), VERBS)
def test_a_split_weight_as_x(split, verb, factor):
    layer = split(nn.Linear(2, 3, bias=False), "", {"last": at[-1]})
    verb(layer.weight, at[:, 0]).sum().backward()
    rest = [[factor, 1]] * 2 + ([[0, 0]] if split.overlay else [])  # an overlay covers its last row
    assert [p.grad.tolist() for p in layer.parameters()] == [rest, [[factor, 1]]]


@pytest.mark.parametrize("block_path", [snn.stop_gradient, gated])
def test_one_of_two_paths_is_blocked(block_path):
    """Before the forward pass or after it, the other path still trains the block."""
    model, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), torch.randn(5, 3)
    twin = copy.deepcopy(model)
    for (block, a, b), cut in ((model, block_path), (twin, torch.detach)):
        hidden = block(x)
        (a(cut(hidden)).square().sum() + b(hidden).square().sum()).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_valve_is_set_after_the_forward_pass_and_can_be_set_again():
    x, mask = torch.ones(3, requires_grad=True), torch.tensor([True, False, False])
    y, valve = snn.gate(x)
    loss = (10 * y + x).sum()

    def flow():
        return torch.autograd.grad(loss, x, retain_graph=True)[0].tolist(), repr(valve)

    assert flow() == ([11, 11, 11], "<open valve of shape (3,)>")
    valve.close()
    assert flow() == ([1, 1, 1], "<closed valve of shape (3,)>")
    with pytest.raises(SliceError):
        valve.close(at[7])
    assert flow()[0] == [1, 1, 1]
    valve.close(mask)
    mask.fill_(True)
    assert flow() == ([1, 11, 11], "<partly closed valve of shape (3,)>")
    valve.open()
    assert flow()[0] == [11, 11, 11]


RUNS = {
    "eager": lambda block, x: block(x),
    "compiled": lambda block, x: compiled(block)(x),
    "checkpointed": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "scaled": lambda block, x: scaled(block(x)),
    "gated twice": lambda block, x: snn.gate(block(x))[0],
}


@pytest.mark.parametrize("run", RUNS)
def test_a_closed_gate_leaves_no_gradient_even_behind_custom_functions(split, run):
    mask = np.zeros((6, 6), bool)
    mask[[0, 3], [1, 2]] = True
    block = nn.Sequential(*(split(nn.Linear(6, 6), "", {"a": r}) for r in (at[:2], mask)))
    snn.freeze(block, "1.weight:rest")
    head = nn.Linear(6, 1)
    y, valve = snn.gate(RUNS[run](block, torch.randn(32, 6)))
    loss = head(y).sum()
    valve.close()
    loss.backward(retain_graph=True)
    assert [p.grad for p in block.parameters()] == [None] * 7
    assert head.weight.grad.any()
    valve.open()
    loss.backward(retain_graph=True)
    assert all(p.grad.any() for p in block.parameters() if p.requires_grad)


def test_a_gate_inside_compiled_or_checkpointed_code():
    def block(x):
        y, valve = snn.gate(x.sin())
        valves.append(valve)
        return (y.exp() + x).sum()

    for run in (compiled(block), lambda x: checkpoint(block, x, use_reentrant=False)):
        valves, x = [], torch.ones(2, requires_grad=True)
        loss = run(x)
        valves[0].close()
        loss.backward()
        assert x.grad.tolist() == [1, 1]

    valves = []
    checkpoint(block, x, use_reentrant=True)
    with pytest.raises(SliceError, match="use_reentrant=False"):
        valves[0].close()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_gate_works_in_evaluation(mode):
    with mode():
        assert gated(torch.ones(2, requires_grad=True), at[0]).tolist() == [1, 1]


def test_a_reentrant_checkpoint_behind_a_closed_gate():
    block, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(SliceError, match="use_reentrant=False"):
        gated(checkpoint(block, x, use_reentrant=True)).sum().backward()
    assert block.bias.grad is None
    hidden = checkpoint(block, x, use_reentrant=True)
    (gated(hidden) + hidden).sum().backward()
    assert block.bias.grad.tolist() == [1, 1]
