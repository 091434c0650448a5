"""`layer.weight[a:b]`: the stock values, from only the leaves under it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import at
from tests.torch.helpers import bf16_autocast
from tests.torch.kernels.test_costs import Allocations

ROWS, WIDTH = 400, 16
BY_ROWS = {"last rows": at[-3:], "scattered rows": at[[391, 5, 204, 6]]}
REGIONS = BY_ROWS | {
    "every other row": at[::2],
    "columns": at[:, [5, 1]],
    "block": at[[300, 7]] & at[:, 2:4],
    "mask": at[np.random.default_rng(0).random((ROWS, WIDTH)) < 0.05],
}
X = torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH)


def heads(split, region):
    """A split layer whose region has moved and which has grown, and a stock one with its values."""
    head = split(nn.Linear(WIDTH, ROWS, bias=False), "", {"part": region})
    snn.grow(head, "", 2)
    nn.init.normal_(snn.leaf(head, "part"))
    stock = nn.Linear(WIDTH, ROWS + 2, bias=False)
    stock.load_state_dict(head.state_dict())
    return head, stock


def ramp(columns):
    return torch.linspace(-1, 1, 3 * columns).view(3, columns)


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_slices_and_their_products_have_the_stock_gradients(split, region):
    results = []
    for layer in heads(split, region):
        w = layer.weight
        values = [w[5].clone(), w[-1].double(), w.narrow(0, 3, 300).clone()]
        for part in (w[10:20], w[4:207, :], w.chunk(2)[1], w[:]):
            values += [F.linear(X, part, torch.ones(len(part))), ramp(len(part)) @ part]
            values += [torch.mm(X, part.t()), part.double()]
        sum(value.square().mean() for value in values).backward()
        results.append((values, w.grad.clone()))
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_a_write_to_a_slice_changes_those_rows_alone(split, region):
    head, stock = heads(split, region)
    for layer in (head, stock):
        layer.weight.data[4:300].mul_(2)
        layer.weight.data[-4:].copy_(torch.ones(WIDTH))
    assert_close(head.state_dict(), stock.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def chunked(weight, size):
    """The products that a fused loss makes with each chunk of the vocabulary."""
    logits, grad = torch.empty(3, len(weight)), torch.zeros(3, WIDTH)
    for start in range(0, len(weight), size):
        chunk = weight if size == len(weight) else weight[start : start + size].to(X.dtype)
        tile = logits[:, start : start + size]
        torch.mm(X, chunk.t(), out=tile)
        grad.addmm_(tile, chunk.float())
        torch.addmm(grad, tile, chunk, out=grad)
        grad += torch.mm(tile, chunk, out=torch.empty(3, WIDTH))
    return logits, grad


@pytest.mark.parametrize("size", [150, ROWS + 2])
@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_a_chunked_head_copies_a_chunk_at_most(split, region, size):
    head, stock = heads(split, region)
    with Allocations() as seen:
        found = chunked(head.weight, size)
    assert_close(found, chunked(stock.weight, size), atol=1e-4, rtol=1e-4)
    is_by_rows = any(region is each for each in BY_ROWS.values())
    assert seen.largest <= (found[0].numel() if is_by_rows else size * WIDTH)


def test_a_cast_rounds_wider_rows_as_the_layer_does(split):
    head = split(nn.Linear(WIDTH, ROWS).bfloat16(), "weight", {"a": at[3]}, dtype=torch.float32)
    nn.init.normal_(snn.leaf(head, "a"))
    with torch.no_grad():
        assert torch.equal(head.weight[:9].float(), head.weight.clone()[:9].float())


def test_products_with_a_slice_follow_autocast(split):
    head, stock = heads(split, BY_ROWS["scattered rows"])
    with bf16_autocast():
        found, expected = ([X @ m.weight[:9].T, ramp(9) @ m.weight[:9]] for m in (head, stock))
    assert_close(found, expected, atol=0.05, rtol=0.02)


class WholeGradient(torch.autograd.Function):
    """Like a fused loss, it saves the weight, and returns a gradient for all of it."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return (X @ weight.t()).square().sum() / 2

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        ctx.saved_type = type(weight)
        return (X @ weight.t()).t() @ (X * grad)


def test_a_weight_that_is_saved_through_hooks_comes_back_without_a_copy(split):
    head, stock = heads(split, BY_ROWS["scattered rows"])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        loss = WholeGradient.apply(head.weight)
    (loss + WholeGradient.apply(stock.weight)).backward()
    assert loss.grad_fn.saved_type is type(head.weight)
    assert_close(head.weight.grad.clone(), stock.weight.grad, atol=1e-4, rtol=1e-4)


def test_a_whole_gradient_is_the_only_tensor_of_the_tables_size(split):
    head, stock = heads(split, BY_ROWS["scattered rows"])
    snn.train_only(head, "part")
    with Allocations() as seen:
        WholeGradient.apply(head.weight).backward()
    WholeGradient.apply(stock.weight).backward()
    grad = snn.leaf(head, "part").grad
    assert_close(grad, stock.weight.grad[[391, 5, 204, 6]])
    assert sum(size >= ROWS * WIDTH // 2 for size in seen.sizes) == 1
    assert grad.untyped_storage().nbytes() == grad.nbytes
