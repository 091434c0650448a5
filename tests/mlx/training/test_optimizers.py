import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import slicenn.mlx as snn
from slicenn.mlx import SliceError, at
from tests.contract.backends import MLX, assert_close, fit
from tests.mlx.helpers import close, random, same, same_parameters, stepper

LOSS = fit(MLX)
compiled_or_not = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def split_mlp():
    model = MLX.mlp()
    snn.split(model, "b", {"top": at[:3]})  # as large as `rest`, so that no shape tells them apart
    return model


def adam(model):
    decay = optim.cosine_decay(0.1, 100)
    return snn.optimizer(model, {"top": optim.Adam(decay, bias_correction=True)}, optim.AdamW(0.01))


def moved_by(model, step):
    before = snn.snapshot(model)
    step()
    return set(before.moved())


@compiled_or_not
def test_freezing_takes_effect_between_steps(compiled):
    model = split_mlp()
    snn.train_only(model, "top")
    step = stepper(model, adam(model), LOSS, compiled)
    changes = [
        lambda: None,
        lambda: snn.train_only(model, "rest"),
        lambda: snn.unfreeze(model, "top", "c"),
        lambda: snn.freeze(model, "c.bias"),  # of a module that is not split
        lambda: model.b.freeze(keys="weight"),
        lambda: model.unfreeze(),
        lambda: snn.train_only(model, "top"),
    ]
    for change in changes:
        change()
        for _ in range(3):  # the first two may be traced anew in any case, as state is made
            assert moved_by(model, step) == MLX.trainable(model)


def test_a_freeze_after_compiling_with_a_stock_optimizer():
    model = split_mlp()
    step = stepper(model, optim.AdamW(0.1), LOSS, compiled=True)
    step(), step(), step()
    snn.freeze(model, "top", "a")
    assert moved_by(model, step) == {"b.weight:rest", "b.bias:rest", "c.weight", "c.bias"}


def test_going_back_to_earlier_flags_needs_no_new_trace():
    model, traces = split_mlp(), []
    optimizer = adam(model)
    optimizer.init(model.trainable_parameters())
    step = stepper(model, optimizer, lambda m: traces.append(1) or LOSS(m), compiled=True)
    for selector in ["top", "rest"] * 3:
        snn.train_only(model, selector)
        step()
    assert len(traces) == 2


def test_gradients_from_before_a_freeze_are_dropped():
    model = split_mlp()
    _, grads = nn.value_and_grad(model, LOSS)(model)
    snn.train_only(model, "top")
    assert moved_by(model, lambda: adam(model).update(model, grads)) == {
        "b.weight:top",
        "b.bias:top",
    }
    snn.merge(model)
    with pytest.raises(SliceError, match="a gradient but no such parameter"):
        snn.optimizer(model, {}, optim.SGD(0.1)).update(model, grads)


def test_parameterless_modules_and_a_frozen_last_layer():
    first = snn.SlicedLinear(4, 4, bias=False, regions={"top": at[:2]})
    model = nn.Sequential(nn.Identity(), first, nn.Tanh(), nn.Dropout(0.0), nn.Linear(4, 2))
    model.layers[-1].freeze()
    before, grads = MLX.values(model), MLX.gradients(model, LOSS)
    MLX.step(model, snn.optimizer(model, {"top": optim.SGD(1.0), "rest": optim.SGD(0.1)}), LOSS)
    rates = {"layers.1.weight:top": 1.0, "layers.1.weight:rest": 0.1}
    assert_close(
        MLX.values(model), before | {a: before[a] - r * grads[a] for a, r in rates.items()}
    )


@pytest.mark.parametrize("kind", ["Adam", "Adafactor", "Muon", "Lion", "Adagrad", "RMSprop"])
def test_a_leaf_follows_a_parameter_of_its_own(kind):
    tensor, alone = snn.SlicedTensor(random(5, 3), {"top": at[:2]}), MLX.bare(random(5, 3)[:2])
    make = lambda: getattr(optim, kind)(optim.exponential_decay(0.1, 0.5))  # noqa: E731
    MLX.train(
        tensor,
        snn.optimizer(tensor, {"top": make()}, optim.SGD(1.0)),
        lambda m: (m() ** 3).sum(),
        3,
    )
    MLX.train(alone, make(), lambda m: (m() ** 3).sum(), 3)
    close(snn.leaf(tensor, "top"), alone.table)


def test_schedules_run_on_while_their_leaves_are_frozen():
    model, scheduled = split_mlp(), optim.SGD(optim.linear_schedule(1.0, 0.0, 10))
    optimizer = snn.optimizer(model, {"top": scheduled}, optim.SGD(0.01))
    snn.freeze(model, "top")
    MLX.train(model, optimizer, LOSS, 4)
    assert optimizer.step.item() == 4
    close(optimizer.learning_rate, 0.7)


def test_rates_are_set_group_by_group():
    model, top = split_mlp(), optim.SGD(0.1)
    optimizer = snn.optimizer(model, {"top": top}, optim.SGD(0.01))
    with pytest.raises(SliceError, match="2 groups, each with its own rate"):
        optimizer.learning_rate = 0.5
    step = stepper(model, optimizer, LOSS, compiled=True)
    step(), step()
    top.learning_rate = 0.0
    assert moved_by(model, step) == set(snn.leaves(model)) - {"b.weight:top", "b.bias:top"}


def test_one_optimizer_for_two_selectors_steps_once():
    model, sgd = split_mlp(), optim.SGD(0.1)
    MLX.step(model, snn.optimizer(model, {"top": sgd, "a": sgd}, sgd), LOSS)
    assert sgd.step.item() == 1


@compiled_or_not
def test_saving_and_restoring_state(tmp_path, compiled):
    model, resumed = split_mlp(), split_mlp()
    optimizer, restored = adam(model), adam(resumed)
    step, resume = (
        stepper(model, optimizer, LOSS, compiled),
        stepper(resumed, restored, LOSS, compiled),
    )
    step(), step(), step(), resume(), resume()  # the second has a history of its own to forget
    model.save_weights(str(tmp_path / "model.safetensors"))
    mx.save_safetensors(str(tmp_path / "state.safetensors"), dict(tree_flatten(optimizer.state)))
    resumed.load_weights(str(tmp_path / "model.safetensors"))
    restored.state = tree_unflatten(mx.load(str(tmp_path / "state.safetensors")))
    step(), resume()
    same_parameters(resumed, model)


def test_state_of_another_split_is_refused():
    model, other = split_mlp(), MLX.mlp()
    snn.split(other, "b", {"top": at[3:]})
    optimizer = adam(model)
    MLX.step(model, optimizer, LOSS)
    with pytest.raises(SliceError, match="in a group that does not hold them"):
        adam(other).state = optimizer.state
    with pytest.raises(SliceError, match="not the state of an optimizer with 2 groups"):
        optimizer.state = optim.Adam(0.1).state


def test_a_trainable_leaf_with_no_optimizer():
    model = split_mlp()
    with pytest.raises(SliceError, match=r"'a\.weight'.*trainable, but in no group.*default="):
        snn.optimizer(model, {"top": optim.SGD(0.1)})
    snn.train_only(model, "top")
    optimizer = snn.optimizer(model, {"top": optim.SGD(0.1)})
    snn.unfreeze(model, "c.bias")
    before = MLX.everything(model)
    with pytest.raises(SliceError, match=r"'c\.bias': trainable, but in no group"):
        MLX.step(model, optimizer, LOSS)
    assert MLX.everything(model) == before
    assert [
        r.address for r in snn.summary(model, optimizer) if r.trainable and not r.in_optimizer
    ] == ["c.bias"]


@pytest.mark.parametrize("groups", [{}, ["top"], {"top": {"lr": 0.1}}, {"top": optim.Adam}])
def test_groups_must_map_to_optimizers(groups):
    with pytest.raises(SliceError, match="optimizer"):
        snn.optimizer(split_mlp(), groups)


@compiled_or_not
def test_a_stock_optimizer_follows_split_grow_and_merge(compiled):
    model, twin = (nn.Sequential(nn.Tanh(), MLX.mlp()) for _ in range(2))
    optimizer = optim.Adam(0.05, bias_correction=True)
    step = stepper(model, optimizer, LOSS, compiled)
    step(), step()
    snn.split(model, "*.b", {"rows": [4, 1], "block": at[2:4, :2]}, optimizer=optimizer)
    step(), step()
    snn.merge(model, optimizer=optimizer)
    step()
    MLX.train(twin, optim.Adam(0.05, bias_correction=True), LOSS, 5)
    assert_close(MLX.values(model), MLX.values(twin))
    snn.grow(model, "*.c", 1, optimizer=optimizer)
    assert moved_by(model, step) == set(snn.leaves(model))


def test_a_multi_optimizer_is_summarised_but_not_carried_over():
    model = MLX.mlp()
    multi = optim.MultiOptimizer([optim.SGD(1.0), optim.SGD(0.5)], [lambda p, _: "bias" in p])
    assert [row.lr for row in snn.summary(model, multi)] == [0.5, 1.0] * 3
    with pytest.raises(SliceError, match=r"Use slicenn\.mlx\.optimizer"):
        snn.split(model, "a", {"top": at[0]}, optimizer=multi)


def test_a_module_used_twice_takes_one_step():
    shared = snn.SlicedLinear(4, 4, bias=False, regions={"top": at[:2]})
    model, start, x = nn.Sequential(shared, shared), mx.array(shared.weight), random(2, 4)
    expected = start - 0.1 * mx.grad(lambda w: (x @ w.T @ w.T).sum())(start)
    MLX.step(model, snn.optimizer(model, {}, optim.SGD(0.1)), lambda m: m(x).sum())
    close(shared.weight, expected)


def test_apply_gradients_takes_a_plain_tree():
    tensor = snn.SlicedTensor(mx.ones(3), {"first": at[0]})
    optimizer = snn.optimizer(tensor, {"first": optim.SGD(1.0)}, optim.SGD(0.5))
    tensor.update(optimizer.apply_gradients(tensor.parameters(), tensor.parameters()))
    same(tensor(), mx.array([0.0, 0.5, 0.5]))
