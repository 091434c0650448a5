"""slicenn leaves alone the models that have no regions."""

import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest

import slicenn.mlx as snn
from slicenn import at


def with_list():
    model = nn.Module()
    model.items_ = [mx.ones((4, 2)), mx.ones(2)]
    return model


def test_only_what_slicenn_froze_may_be_left_out_of_an_update():
    model = with_list()
    snn.split(model, "items_.0", {"a": at[0]})
    snn.train_only(model, "a")
    model.update(model.trainable_parameters())
    with pytest.raises(ValueError, match="invalid type"):
        nn.Linear(2, 2).update({"weight": {}})
    with pytest.raises(ValueError, match="invalid type"):
        with_list().update({"items_": [{}, {}]})


def test_methods_are_wrapped_only_when_needed():
    code = """if True:
        import mlx.nn as nn
        stock = dict(vars(nn.Module))
        changed = lambda: {name for name, value in vars(nn.Module).items() if stock[name] != value}
        import slicenn.mlx as snn
        assert changed() == {"load_weights"}, changed()
        snn.split(nn.Linear(2, 2), "", {"a": [0]})
        assert changed() == {"load_weights", "save_weights", "set_dtype"}, changed()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_change_to_one_layer_follows_its_other_paths():
    shared = nn.Linear(2, 2)
    model, optimizer = nn.Sequential(shared, shared), mlx.optimizers.Adam(0.1)
    del shared
    optimizer.init(model.trainable_parameters())
    snn.split(model, "layers.0", {"a": at[0]}, optimizer=optimizer)
    assert [set(state) for state in optimizer.state["layers"]] == [
        set(model.layers[0].parameters())
    ] * 2
