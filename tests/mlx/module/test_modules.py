"""A split module under MLX's own methods."""

import copy
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten

import slicenn.mlx as snn
from slicenn.mlx import SliceError, at
from tests.contract.backends import MLX, fit
from tests.mlx.helpers import close, random, same, same_parameters

STOCK = [
    (lambda: nn.LayerNorm(4), (2, 4)),
    (lambda: nn.RMSNorm(4), (2, 4)),
    (lambda: nn.GroupNorm(2, 4), (2, 3, 4)),
    (lambda: nn.InstanceNorm(4, affine=True), (2, 3, 4)),
    (lambda: nn.BatchNorm(4), (3, 4)),
    (lambda: nn.PReLU(4), (2, 4)),
    (lambda: nn.Conv1d(4, 4, 2, groups=2), (2, 3, 4)),
    (lambda: nn.ConvTranspose2d(4, 3, 2), (1, 2, 2, 4)),
    (lambda: nn.GRU(4, 3), (2, 3, 4)),
    (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), (2, 4)),
]


@pytest.mark.parametrize(("make", "shape"), STOCK)
def test_every_parameter_of_a_stock_module(make, shape):
    model, loss = MLX.seeded(make()), fit(MLX, shape)
    stock = copy.deepcopy(model)
    expected = MLX.gradients(stock, loss)
    for path in expected:
        snn.split(model, path, {"last": at[-1]})
    found = MLX.gradients(model, loss)
    for path, gradient in expected.items():
        close(found[f"{path}:last"], gradient[-1:], 1e-4)
        close(found[f"{path}:rest"], gradient[:-1], 1e-4)
    snn.merge(model)
    same_parameters(model, stock)
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = [random(3, 3), random(3, 3, seed=1)]
        self.named = {"gain": random(3), "layer": MLX.seeded(nn.Linear(3, 3))}

    def __call__(self, x):
        for matrix in self.stack:
            x = x @ matrix
        return self.named["layer"](x) * self.named["gain"]


def test_parameters_in_lists_and_dicts(tmp_path):
    model, stock, loss = Nested(), Nested(), fit(MLX, (2, 3))
    optimizer, twin = optim.Adam(0.1), optim.Adam(0.1)
    for _ in range(2):
        MLX.step(model, optimizer, loss)
        MLX.step(stock, twin, loss)
        snn.split(model, "stack.1", {"top": at[0]}, optimizer=optimizer)
        snn.split(model, "named.gain", {"top": at[0]}, optimizer=optimizer)
    close(loss(model), loss(stock))
    model.freeze()
    snn.unfreeze(model, "top")
    assert set(MLX.gradients(model, loss)) == {"stack.1:top", "named.gain:top"}
    with pytest.raises(SliceError, match=r"stack\.1: this would discard its regions"):
        model.stack = []
    with pytest.raises(TypeError):
        model.named["gain"] = mx.zeros(3)
    model.save_weights(str(tmp_path / "all.npz"))
    close(loss(Nested().load_weights(str(tmp_path / "all.npz"))), loss(stock))
    model.unfreeze()
    snn.merge(model, optimizer=optimizer)
    MLX.step(model, optimizer, loss)
    MLX.step(stock, twin, loss)
    close(model.stack[1], stock.stack[1])
    close(model.named["gain"], stock.named["gain"])


def test_a_subclass_keeps_its_own_call():
    class Scaled(nn.Embedding):
        def __call__(self, x):
            return 3 * super().__call__(x)

    table, ids = Scaled(5, 2), mx.array([4, 0])
    expected = table(ids)
    snn.split(table, "", {"last": at[-1]})
    same(table(ids), expected)
    snn.merge(table)
    assert type(table) is Scaled


def test_stock_freezing_reaches_the_leaves():
    model = nn.Sequential(snn.SlicedLinear(3, 4, regions={"rows": [3, 0]}))
    biases = {"layers.0.bias:rest", "layers.0.bias:rows"}
    model.freeze(keys="weight", strict=True)
    assert MLX.trainable(model) == biases
    model.freeze()
    assert MLX.trainable(model) == set()
    model.unfreeze(keys="bias")
    assert MLX.trainable(model) == biases
    model.layers[0].unfreeze(recurse=False)
    assert MLX.trainable(model) == set(snn.leaves(model))


def test_unfreezing_a_leaf_of_a_child_that_was_frozen_by_key():
    model = MLX.mlp()
    snn.split(model, "a.weight", {"top": at[0]})
    model.freeze(keys=["a", "b"])
    snn.unfreeze(model, "top")
    assert MLX.trainable(model) == {"a.weight:top", "c.weight", "c.bias"}


def test_indices_never_enter_the_gradient():
    table = snn.SlicedEmbedding(9, 4, regions={"rows": [7, 1, 4]})
    layer = snn.SlicedLinear(4, 4, regions={"dots": mx.eye(4).astype(mx.bool_)})
    model = nn.Sequential(table, layer)
    mx.eval(model(mx.array([1])))  # makes the plans and their indices
    model.freeze().unfreeze()
    _, grads = nn.value_and_grad(model, lambda: model(mx.array([1, 2])).sum())()
    assert [g.shape for _, g in tree_flatten(grads)] == [(6, 4), (3, 4), (4, 4), (4,), (4,)]
    assert all(p.dtype == mx.float32 for _, p in tree_flatten(model.parameters()))


def test_running_statistics_are_no_leaves():
    norm = nn.BatchNorm(3)
    snn.unfreeze(norm, "*")
    assert list(norm.trainable_parameters()) == ["weight", "bias"]
    with pytest.raises(SliceError, match="running_mean: it is a running statistic"):
        snn.split(norm, "running_mean", {"first": at[0]})


def test_writes_reach_the_leaves():
    layer, stock = snn.SlicedLinear(3, 4, regions={"block": at[1:3, :2]}), nn.Linear(3, 4)
    snn.freeze(layer, "rest")
    for each in (layer, stock):
        each.weight = random(4, 3)
        each.weight[0] = 0
        each.weight *= 2
        held = each.weight
        held[1, 1] = 5
        held -= 1
        each.update({"weight": each["weight"] + 1})
        held[2] = 9  # the layer has moved on to another array
    same(layer.weight, stock.weight)
    same(snn.leaf(layer, "block"), stock.weight[1:3, :2])
    assert MLX.trainable(layer) == {"weight:block", "bias"}


def test_an_edited_transpose_is_used_as_edited():
    layer = snn.SlicedLinear(3, 4, regions={"top": at[0]})
    transposed = layer.weight.T
    transposed *= 0
    assert not (random(2, 3) @ transposed).any()


def test_initializers_may_fill_what_a_holed_rest_stores_under_its_regions():
    layer, x = snn.SlicedLinear(8, 8, regions={"block": at[1:3, ::3]}), random(2, 8)
    layer.apply(nn.init.normal())
    snn.freeze(layer, "rest")
    close(layer(x), mx.matmul(x, layer.weight.transpose()) + layer.bias)


def test_wrong_writes_raise():
    layer = snn.SlicedLinear(3, 4, regions={"top": at[:2]})
    before, key = MLX.everything(layer), list(layer.parameters())[1]
    for value in (mx.zeros((1, 3)), mx.zeros((4, 3), mx.int32), None):
        with pytest.raises(SliceError, match="weight: this would discard its regions"):
            layer.weight = value
    with pytest.raises(SliceError, match="bias: this would discard"):
        del layer.bias
    with pytest.raises(SliceError, match=r"weight:top.*has shape \(2, 3\), and cannot take \(1, 3"):
        layer.update({key: mx.zeros((1, 3))})
    assert MLX.everything(layer) == before


def test_sharing_an_array_is_no_tie():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model.layers[1].weight = model.layers[0].weight
    with pytest.raises(SliceError, match=r"hold one array, which does not tie them.*as_linear"):
        snn.split(model, "layers.0", {"last": at[-1]})


def test_integers_cannot_be_split_or_train():
    model = MLX.bare([1, 2, 3])
    with pytest.raises(SliceError, match=r"table: it is an array of .*int"):
        snn.split(model, "table", {"first": at[0]})
    with pytest.raises(SliceError, match=r"table: .*int.* cannot train"):
        snn.train_only(model, "*")


@pytest.mark.parametrize("region", [at[[4, 1]], at[:, 0], at[1:3, 1]])
def test_ids_wrap_as_in_mlx_and_give_nan_out_of_range(region):
    stock = nn.Embedding(300, 3)
    table = snn.SlicedEmbedding.from_module(stock, {"part": region})
    for ids in (mx.array([[-1, 4], [-299, 0]]), mx.array([4, 255], mx.uint8), mx.array(1), 4, [1]):
        same(table(ids), stock(ids))
    assert mx.isnan(table(mx.array([300, -301, 2**30]))).all()
    with pytest.raises(ValueError, match="ids must be integers"):
        table(mx.array([1.0]))


def test_an_input_that_is_too_wide():
    with pytest.raises(ValueError, match=r"\(2, 5\) does not fit a weight of shape \(3, 4\)"):
        snn.SlicedLinear(4, 3, regions={"left": at[:, :2]})(mx.ones((2, 5)))


@pytest.mark.parametrize("region", [at[1:3], at[:, [2, 0]], at[1:3, 1], random(4, 4) > 0])
def test_transforms(region):
    stock, x = nn.Linear(4, 4), random(3, 4)
    layer = snn.SlicedLinear.from_module(stock, {"part": region})
    snn.train_only(layer, "part")
    close(mx.vmap(layer)(x), stock(x))
    close(mx.compile(layer)(x), stock(x))
    close(mx.jvp(layer, [x], [x])[1][0], x @ stock.weight.T)
    expected = MLX.gradients(layer, lambda m: (m(x) ** 2).sum())
    for address, found in MLX.gradients(
        layer, lambda m: (nn.utils.checkpoint(m)(x) ** 2).sum()
    ).items():
        close(found, expected[address])


def test_gradient_verbs_under_transforms():
    def cubes(x):
        return (snn.stop_gradient(x, at[2]) ** 3).sum()

    x, expected = mx.array([1.0, 2.0, 3.0]), [3, 12, 0]
    close(mx.compile(mx.grad(cubes))(x), expected)
    close(mx.vmap(mx.grad(cubes))(x[None])[0], expected)
    close(mx.grad(lambda x: mx.vmap(cubes, 1)(x).sum())(x[:, None])[:, 0], expected)
    close(mx.grad(lambda x: mx.grad(cubes)(x).sum())(x), [6, 12, 0])
    close(mx.jvp(cubes, [x], [mx.array([1, 1, mx.inf])])[1][0], 15)
    by_value = mx.compile(mx.grad(lambda x: snn.scale_gradient(x, -x, x > 1).sum()))
    close(by_value(x), [1, -2, -3])


def test_reach_takes_a_function_and_leaves_statistics_alone():
    model, x = nn.Sequential(nn.BatchNorm(3)), random(4, 3)
    found = snn.reach(model, lambda m, x: (m(x).sum(), "more"), x)
    assert found == {"layers.0.weight": "reached", "layers.0.bias": "reached"}
    same(model.layers[0].running_mean, mx.zeros(3))
    with pytest.raises(SliceError, match="carries no graph"):
        snn.reach(model, model(x).sum())


def run_without(module, code):
    script = f"import sys\nsys.modules[{module!r}] = None\n{code}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_it_works_without_torch(tmp_path):
    code = f"""
import mlx.core as mx, mlx.nn as nn, mlx.optimizers as optim
import slicenn.mlx as snn, slicenn.mlx.lm
table = nn.Embedding(5, 2)
snn.grow(table, "", 1, init=mx.zeros(2))
snn.train_only(table, "new")
_, grads = nn.value_and_grad(table, lambda: table(mx.array([5])).sum())()
snn.optimizer(table, {{"new": optim.SGD(1.0)}}).update(table, grads)
snn.save_regions(table, {str(tmp_path / "rows.safetensors")!r})
snn.load_regions(table, {str(tmp_path / "rows.safetensors")!r})
print(snn.summary(table).trainable, snn.leaf(table, "new").tolist())
"""
    done = run_without("torch", code)
    assert done.stdout == "2 [[-1.0, -1.0]]\n", done.stderr


def test_the_missing_extra_is_named():
    assert "slicenn[mlx]" in run_without("mlx", "import slicenn.mlx").stderr


@pytest.mark.parametrize("path", ["weights.0", "layer"])
def test_regions_train_after_the_stock_freeze_of_a_model_with_a_list(path):
    model = nn.Module()
    model.layer, model.weights = nn.Linear(4, 4), [random(4, 4), random(4, 4)]
    model.freeze()
    snn.choose(model, path, share=0.25)
    snn.train_only(model, "chosen")
    before = snn.leaf(model, "chosen")
    loss = nn.value_and_grad(model, lambda: (model.weights[0] + model.layer.weight).sum())
    optim.SGD(1.0).update(model, loss()[1])
    close(snn.leaf(model, "chosen"), before - 1)


def test_train_only_inside_a_compiled_step():
    layer, optimizer = nn.Linear(4, 4), optim.SGD(1.0)
    weight, bias, state = layer.weight, layer.bias, [layer.state, optimizer.state]

    def step():
        snn.train_only(layer, "bias")
        optimizer.update(layer, nn.value_and_grad(layer, lambda: layer(mx.ones(4)).sum())()[1])

    mx.compile(step, inputs=state, outputs=state)()
    same(layer.weight, weight)
    close(layer.bias, bias - 1)
