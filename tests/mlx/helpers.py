import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from tests.contract.backends import MLX, assert_close, assert_equal, normal


def random(*shape, seed=0):
    return mx.array(normal(*shape, seed=seed))


def close(found, expected, tolerance=1e-5):
    assert_close(MLX.numpy(mx.array(found)), MLX.numpy(mx.array(expected)), tolerance)


def same(found, expected):
    assert found.dtype == expected.dtype
    assert_equal(MLX.numpy(found), MLX.numpy(expected))


def same_parameters(model, other):
    found, expected = (dict(tree_flatten(m.parameters())) for m in (model, other))
    assert list(found) == list(expected)
    for key in expected:
        same(found[key], expected[key])


def stepper(model, optimizer, loss, compiled=False):
    """A training step, as MLX's manual writes it."""
    state = [model.state, optimizer.state]

    def step():
        value, grads = nn.value_and_grad(model, loss)(model)
        optimizer.update(model, grads)
        return value

    run = mx.compile(step, inputs=state, outputs=state) if compiled else step
    return lambda: mx.eval(run(), state)
