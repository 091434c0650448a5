"""Split layers under transformers' and accelerate's ways of loading and placing a model."""

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

import slicenn.torch as snn
from slicenn import SliceError, at


class SplitFromTheStart(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        snn.split(self, "*q_proj", {"left": at[:, :2]})
        snn.split(self, "model.embed_tokens", {"new": at[-2:]})


@pytest.mark.parametrize("tied", [False, True])
def test_from_pretrained_fills_layers_that_are_split_from_the_start(tied, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=9, num_hidden_layers=1, tie_word_embeddings=tied, **sizes)
    stock = LlamaForCausalLM(config)
    stock.save_pretrained(tmp_path)
    model = SplitFromTheStart.from_pretrained(tmp_path)
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert len(snn.leaves(model, "left", "new")) == 2


def test_hooked_layer_runs_after_a_merge():
    layer, x = snn.SlicedLinear(4, 6, regions={"a": at[0]}), torch.randn(4)
    expected = add_hook_to_module(layer, ModelHook())(x)
    snn.merge(layer)
    assert_close(layer(x), expected)


def test_offloading_needs_the_split_first_and_region_keys():
    model, x = nn.Sequential(snn.SlicedLinear(4, 6, regions={"a": at[0]})), torch.randn(4)
    expected = model(x)
    snn.set_state_dict_format(model, "regions")
    assert_close(cpu_offload(model, "cpu")(x), expected)
    with pytest.raises(SliceError, match="offloaded"):
        snn.split(model, "0", {"b": at[1]})
