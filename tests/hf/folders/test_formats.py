"""A sample of each format version is in `tests/data`. Every later release must open them.

Never write one again. Version 1's holds `base()` with the values that `expected()` gives.
"""

from pathlib import Path

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import hf

SAMPLE = Path(__file__).parents[2] / "data" / "format1.safetensors"


def base():
    config = tf.GPT2Config(vocab_size=50, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    config.bos_token_id = config.eos_token_id = 0
    model = tf.GPT2LMHeadModel(config)
    model.conv, model.norm = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    return model


def expected():
    state = {key: value.clone() for key, value in base().state_dict().items()}
    table = torch.cat([state["lm_head.weight"], torch.arange(8.0).view(2, 4)])
    table[[9, 5]] = torch.tensor([[9.0], [5.0]])
    state["lm_head.weight"] = state["transformer.wte.weight"] = table
    state["transformer.h.0.attn.c_attn.weight"][:, :4] += 1
    state["transformer.h.0.attn.c_attn.bias"] += 1
    state["transformer.ln_f.bias"] += 1
    state["conv.weight"].view(-1)[::5] += 1
    state["norm.running_mean"] += 2
    return state


def test_load_tokens_opens_it(tokenizer):
    model = base().requires_grad_(False)
    assert hf.load_tokens(model, tokenizer, SAMPLE) == [50, 51, 9, 5]
    assert_close(model.state_dict(), expected())
    assert tokenizer.decode([50, 51], skip_special_tokens=True) == "<plural>"
    assert not snn.leaf(model, "tokens").requires_grad
    assert snn.leaf(model, "new").requires_grad


def test_load_regions_opens_it():
    model = base()
    with pytest.warns(UserWarning, match="Use load_tokens"):
        snn.load_regions(model, SAMPLE)
    assert_close(model.state_dict(), expected())


def bpe_tokenizer():
    inner = Tokenizer(models.BPE({chr(ord("A") + i): i for i in range(50)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner)


def test_version_2_opens_with_its_merges_and_overlays():
    model, tokenizer, state = base(), bpe_tokenizer(), base().state_dict()
    assert hf.load_tokens(model, tokenizer, SAMPLE.with_stem("format2")) == [50, 51]
    assert tokenizer.encode("ABC CAB") == [51, 2, 50]
    table = torch.cat([state["lm_head.weight"], torch.arange(8.0).view(2, 4)])
    state["lm_head.weight"] = state["transformer.wte.weight"] = table
    state["transformer.h.0.mlp.c_fc.weight"][[3, 1]] += 1
    state["conv.weight"].view(-1)[::5] += 1
    assert_close(model.state_dict(), state)
    assert snn.leaf(model, "*.c_fc.weight:rest").shape == (4, 16)
