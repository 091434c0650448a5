"""Pins what slicenn assumes of torch's private API, so that an upgrade fails here first.

`is_running` and what `ddp.py` reads need two ranks: see `tests/distributed`.
`test_graph.py` and `test_gradients.py` pin the functions that read autograd graphs.
"""

import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from slicenn.torch._compat import internals


def test_tracing_is_true_under_each_transform_only():
    seen = []

    def probe(x):
        seen.append(internals.tracing())
        return x.sum()

    x = torch.ones(2)
    probe(x)
    torch.func.vmap(probe)(x)
    torch.func.grad(probe)(x)
    torch.compile(probe, fullgraph=True, backend="eager")(x)
    with forward_ad.dual_level():
        probe(x)
    assert seen == [False, True, True, True, True]


def test_any_autocast():
    with torch.autocast("cpu"):
        assert internals.any_autocast()
    assert not internals.any_autocast()


def test_never_compiled_runs_eagerly():
    inner = internals.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + inner(), backend="eager")(torch.zeros(())) == 0


def test_is_batched():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(internals.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_storageless_tensor_passes_for_a_parameter():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, *args, **kwargs):
            assert func is internals.DEVICE_QUERY
            return torch.device("cpu")

    huge = torch.empty(10**6, 10**6, device="meta").t()
    tensor = internals.storageless(Empty, huge)
    assert (tensor.stride(), tensor.is_cpu, isinstance(tensor, nn.Parameter)) == (
        huge.stride(),
        True,
        False,
    )
    internals.pass_for_parameter(tensor)
    assert isinstance(tensor, nn.Parameter)


def test_version_history_and_storage_follow_views():
    tensor = (torch.ones(4, requires_grad=True) * 2).view(2, 2)
    version, history = internals.version(tensor), internals.history(tensor)
    tensor.detach()[0].zero_()
    assert internals.version(tensor) > version
    assert internals.history(tensor) is history
    tensor[0].zero_()
    assert internals.history(tensor) is not history
    assert internals.share_storage(tensor, tensor.detach()[1])
    assert not internals.share_storage(tensor, tensor.clone())


def test_writes_arguments():
    aten = torch.ops.aten
    operators = [aten.add.Tensor, aten.add_.Tensor, aten.add.out, torch.ops.c10d.broadcast_.default]
    assert [internals.writes_arguments(op) for op in operators] == [False, True, True, True]


def test_gradient_hooks_are_seen():
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        parameter = nn.Parameter(torch.ones(1))
        with register(parameter, print):
            assert internals.has_gradient_hooks(parameter)
        assert not internals.has_gradient_hooks(parameter)


def test_module_tables_are_live():
    layer = nn.Linear(2, 2, bias=False)
    assert list(internals.own_parameters(layer)) == ["weight", "bias"]
    assert vars(layer)[internals.PARAMETERS] is internals.own_parameters(layer)
    internals.set_own_parameters(layer, {})
    assert not list(layer.parameters())
    assert list(internals.own_children(nn.Sequential(layer, layer))) == ["0", "1"]


def test_a_tensor_rebuilt_from_the_host_loads_as_weights():
    class Stored:
        def __reduce__(self):
            return internals.rebuilt_from_host(values)

    values, file = torch.randn(3).bfloat16(), io.BytesIO()
    torch.save(Stored(), file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), values)


def test_convolve_applies_the_padding_mode():
    layer, x = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular", bias=False), torch.randn(1, 4)
    assert internals.convolves_as(layer, nn.Conv1d)
    assert_close(internals.convolve(layer, x, 2 * layer.weight), 2 * layer(x))


def test_sampled_products():
    a, b = torch.randn(3, 5), torch.randn(4, 5)
    rows, starts, columns = torch.tensor([[0, 0, 2], [0, 2, 2], [3, 1, 1]])
    assert_close(
        internals.sampled_products(a, b, rows, starts, columns), (a[rows] * b[columns]).sum(1)
    )


def test_grouped_mm_is_the_public_function():
    x, experts, ends = (
        torch.randn(4, 4),
        torch.randn(2, 4, 4),
        torch.tensor([1, 4], dtype=torch.int32),
    )
    expected = torch.cat([F.linear(x[:1], experts[0].T), x[1:] @ experts[1]])
    assert_close(internals.grouped_mm(x, experts, ends), expected)
