"""The record of the base in a torch model: what it costs, and tensors that are hard to read."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import slicenn.torch as snn
from slicenn import SliceError, at


def stack(layers=3, width=8, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "regions.safetensors"


def keys(file):
    return {key for key in safetensors.torch.load_file(file) if "/" not in key}


class Operations(TorchDispatchMode):
    """Counts operations, and keeps the size of the largest new tensor."""

    count = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += 1
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_a_loop_of_splits_reads_the_model_once():
    def operations(layers):
        model = stack(layers)
        with Operations() as counted:
            for number in range(layers):
                snn.split(model, str(number), {"rows": at[:2]})
        return counted.count

    assert operations(30) - operations(20) == operations(20) - operations(10)


def test_disabled_reads_a_frozen_model_only_once():
    model = stack(10)
    snn.choose(model)
    snn.train_only(model, "chosen")
    with snn.disabled(model):
        pass
    with Operations() as counted, snn.disabled(model):
        pass
    assert counted.count == 0


@pytest.mark.on_cpu
def test_no_weight_is_copied_and_little_is_fetched(file, monkeypatch):
    fetched, numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda t: fetched.append(t.nbytes) or numpy(t))
    model = stack(4, 2048)
    with Operations() as counted:
        snn.choose(model, share=0.001)
        snn.save_regions(model, file)
    assert counted.largest <= model[0].weight.numel() * 4 / 16
    assert len(fetched) <= 4 and sum(fetched) < 1000


def test_every_persistent_buffer_is_compared(file):
    def make():
        model = stack()
        model.register_buffer("count", torch.tensor(0))
        model.register_buffer("codebook", torch.zeros(300, 300))
        model.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        model.register_buffer("range", torch.empty(0))
        model.register_buffer("sparse", torch.eye(3).to_sparse())
        model.register_buffer("cache", torch.zeros(3), persistent=False)
        return model

    model, fresh = make(), make()
    snn.split(model, "0.weight", {"rows": at[:2]})
    model.count += 1
    model.codebook[299, 299], model.seen[1], model.cache[0] = 1, True, 1
    model.range = torch.tensor([-1.0, 1.0])
    snn.save_regions(model, file)
    assert keys(file) == {"0.weight:rows", "count", "codebook", "seen", "range"}
    snn.load_regions(fresh, file)
    assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    snn.unload(fresh)
    assert_close(fresh.state_dict(), make().state_dict(), rtol=0, atol=0)
    with pytest.raises(SliceError, match=r"codebook.*cannot be undone"):
        snn.unload(model)


def test_another_memory_format_or_alignment_is_no_change(file):
    model = nn.Sequential(nn.Conv2d(4, 64, 4), nn.Linear(64, 64)).half()
    snn.split(model, "0.bias", {"ends": at[[0, -1]]})
    model.to(memory_format=torch.channels_last)
    shifted = torch.cat([torch.zeros(1).half(), model[1].weight.detach().flatten()])
    model[1].weight.data = shifted[1:].view(64, 64)
    snn.save_regions(model, file)
    assert keys(file) == {"0.bias:ends"}


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_is_split_on_meta_takes_its_first_checkpoint_for_the_base(assign, file):
    with torch.device("meta"):
        model = stack()
    snn.split(model, "0", {"rows": at[:2]})
    snn.train_only(model, "rows")
    if not assign:
        model.to_empty(device=torch.get_default_device())
    model.load_state_dict(stack().state_dict(), assign=assign)
    snn.save_regions(model, file)
    assert keys(file) == {"0.weight:rows", "0.bias:rows"}
    with pytest.raises(SliceError, match="differ from those of the base"):
        snn.load_regions(nn.Sequential(stack()[0], *stack(seed=1)[1:]), file)
    snn.unfreeze(model, "2.bias")
    model[2].bias.data += 1
    snn.leaf(model, "0.bias:rest").data += 1
    snn.freeze(model, "2.bias")
    snn.save_regions(model, file)
    assert keys(file) == {"0.weight:rows", "0.bias:rows", "0.bias:rest", "2.bias"}


def test_where_only_a_layer_was_split_what_trains_elsewhere_is_saved(file):
    model = stack()
    snn.split(model[0], "weight", {"rows": at[:2]})
    model[1].requires_grad_(False)
    snn.save_regions(model, file)
    assert keys(file) == {"0.weight:rows", "2.weight", "2.bias"}


def test_unload_leaves_a_state_dict_and_shared_memory_as_they_were(file):
    model, fresh = stack(), stack()
    snn.train_only(model, "1")
    model[1].weight.data += 1
    snn.save_regions(model, file)
    snn.load_regions(fresh, file)
    state, parameter = fresh.state_dict(), fresh[1].weight
    snn.unload(fresh)
    assert fresh[1].weight is parameter and torch.equal(parameter, stack()[1].weight)
    assert np.array_equal(state["1.weight"].cpu(), model[1].weight.detach().cpu())
