"""A `SentenceTransformer` comes back from a saved folder as one."""

import copy
import json

import peft
import pytest
import sentence_transformers as st
import torch
import transformers as tf
from sentence_transformers.sentence_transformer import modules
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, hf
from tests.hf.checkpoints import editing, whole_tensors
from tests.hf.models import COMMON, TOKENS, WORDS
from tests.hf.trainers import padding_tokenizer

TEXTS = ["w4 <a> w9", "<b> w20 w21 w22 w23 w24 w25 w26"]


@pytest.fixture
def encoder(base):
    """It is put together by hand, so its checkpoint has none of what lies around the model."""
    tf.BertModel(tf.BertConfig(vocab_size=WORDS, **COMMON)).save_pretrained(base)
    padding_tokenizer().save_pretrained(base)
    parts = [modules.Transformer(str(base)), modules.Pooling(16, "max"), modules.Dense(16, 8)]
    prompts = {"prompts": {"query": "w7 "}, "default_prompt_name": "query"}
    encoder = st.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu", **prompts)
    encoder.max_seq_length = 6
    hf.add_tokens(encoder, encoder.tokenizer, TOKENS, init=torch.randn(3, 16))
    return encoder


def embed(encoder):
    return encoder.encode(TEXTS, convert_to_tensor=True)


def add_lora(encoder):
    encoder.add_adapter(peft.LoraConfig(target_modules=["value"], init_lora_weights=False))


@pytest.mark.parametrize("lora", [False, True])
def test_an_encoder_comes_back_whole(lora, encoder, base, folder, tmp_path):
    snn.choose(encoder, "*.linear", share=0.2)
    snn.leaf(encoder, "chosen").data += 0.5
    if lora:
        add_lora(encoder)
    hf.save(encoder, None, folder)
    assert json.loads((folder / "slicenn.json").read_text())["base"]["name"] == str(base)
    assert whole_tensors(folder) == set()
    loaded, tokenizer = hf.load(folder)
    assert type(loaded) is st.SentenceTransformer and tokenizer is loaded.tokenizer
    assert_close(embed(loaded), embed(encoder), rtol=0, atol=0)
    hf.save(loaded, tokenizer, tmp_path / "again")
    assert_close(embed(hf.load(tmp_path / "again")[0]), embed(encoder), rtol=0, atol=0)


def test_a_fresh_encoder_takes_the_folder_s_adapter_with_its_tokens(encoder, base, folder):
    fresh = st.SentenceTransformer(str(base), device="cpu")
    trained = copy.deepcopy(fresh)
    hf.add_tokens(trained, trained.tokenizer, TOKENS)
    add_lora(trained)
    hf.save(trained, trained.tokenizer, folder)
    hf.load_tokens(fresh, fresh.tokenizer, folder)
    assert_close(embed(fresh), embed(trained), rtol=0, atol=0)


def test_a_folder_can_name_no_code_of_its_own(encoder, folder):
    hf.save(encoder, None, folder)
    with editing(folder / "sentence_transformers/sentence_bert_config.json") as config:
        config["model_kwargs"] = {"attn_implementation": "unknown"}
    hf.load(folder)
    with editing(folder / "sentence_transformers/modules.json") as listed:
        listed[1]["type"] = "own.Pooling"
    (folder / "sentence_transformers/own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(SliceError, match="cannot be loaded here"):
        hf.load(folder)
    with editing(folder / "slicenn.json") as description:
        description["wrapper"] = "util"
    with pytest.raises(SliceError, match="has no class 'util'"):
        hf.load(folder)
