"""Adapters to and from PEFT itself."""

import json

import peft
import pytest
import torch
from torch.testing import assert_close

import slicenn.torch as snn
from slicenn import SliceError, at, hf
from tests.hf.models import TOKENS, WORDS, outputs, state, tiny, tiny_tokenizer, train

PROBE = [9, WORDS, 4, WORDS + 2, WORDS + 1]
NAMES = ["gpt2", "llama", "llama-untied", "gemma3", "qwen-padded", "t5", "bart", "clip"]


def resized(name):
    model = tiny(name)
    model.resize_token_embeddings(max(WORDS + 3, model.config.vocab_size), mean_resizing=False)
    return model


def peft_trained(name, config, folder):
    model = peft.get_peft_model(resized(name), config)
    train(model, PROBE)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", NAMES)
def test_peft_loads_an_exported_adapter(name, tokenizer, tmp_path):
    model = tiny(name)
    hf.add_tokens(model, tokenizer, TOKENS)
    hf.split_tokens(model, [9, 4])
    snn.train_only(model, "new", "tokens")
    train(model, PROBE)
    snn.freeze(model, "tokens")
    hf.export_peft(model, tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(resized(name), tmp_path / "adapter")
    assert_close(outputs(loaded, PROBE), outputs(model, PROBE))


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_that_peft_wrote_imports(name, tokenizer, tmp_path):
    ids = [WORDS + 2, 9, WORDS, WORDS + 1, 4]
    targets = ["embed_tokens", "lm_head"] if name in ("llama-untied", "qwen-padded") else None
    config = peft.TrainableTokensConfig(token_indices=ids, target_modules=targets)
    theirs, model = peft_trained(name, config, tmp_path), tiny(name)
    hf.add_tokens(model, tokenizer, TOKENS)
    assert hf.import_peft(model, str(tmp_path)) == ids
    assert_close(outputs(model, PROBE), outputs(theirs, PROBE))
    assert {len(leaf) for leaf in snn.leaves(model, "tokens").values()} == {2}


@pytest.mark.parametrize(
    ("name", "indices"),
    [("llama", [9, 4]), ("llama-untied", {"embed_tokens": [9, 4], "lm_head": [7]})],
)
def test_the_token_rows_of_a_lora_adapter_import(name, indices, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=indices)
    theirs, model = peft_trained(name, config, tmp_path).merge_and_unload(), tiny(name)
    with pytest.warns(UserWarning, match="only token rows"):
        hf.import_peft(model, tmp_path)
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(model.state_dict()[key], theirs.state_dict()[key][:WORDS])
        assert not torch.equal(model.state_dict()[key], tiny(name).state_dict()[key])


@pytest.mark.xfail(
    peft.__version__ < "0.22", reason="PEFT leaves out the bias of a head that it adapts"
)
def test_a_head_with_a_frozen_bias_exports(tmp_path):
    model = tiny("bert")
    hf.split_tokens(model, [9, 4])
    snn.train_only(model, "*.weight:tokens")
    train(model, [9, 4, 9])
    hf.export_peft(model, tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny("bert"), tmp_path)
    assert_close(outputs(loaded, [9, 4, 5]), outputs(model, [9, 4, 5]))


def test_a_round_trip_keeps_fp32_rows(tmp_path):
    model, other = tiny("llama-untied").bfloat16(), tiny("llama-untied").bfloat16()
    hf.split_tokens(model, [9, 4])
    snn.train_only(model, "tokens")
    train(model, [9, 4, 9])
    hf.export_peft(model, tmp_path)
    hf.import_peft(other, tmp_path)
    assert_close(snn.leaves(other), snn.leaves(model), rtol=0, atol=0)


def test_export_refuses_what_an_adapter_cannot_hold(tokenizer, tmp_path):
    def refused(message):
        with pytest.raises(SliceError, match=message):
            hf.export_peft(model, tmp_path / "adapter")
        assert not (tmp_path / "adapter").exists()

    model = tiny("phi").requires_grad_(False)
    refused("no token rows")
    hf.add_tokens(model, tokenizer, TOKENS)
    refused("lm_head.bias:new")
    snn.split(model, "lm_head.weight", {"corner": at[:2, :2]})
    snn.train_only(model, "*.weight:new", "corner")
    refused("corner")
    snn.train_only(model, "*.weight:new")
    snn.leaf(model, "*.embed_tokens:rest").data[0] += 1
    refused("embed_tokens.weight:rest")


def test_import_refuses_with_nothing_changed(tokenizer, tmp_path):
    def refused(message, model):
        before = state(model, tokenizer)
        with pytest.raises(SliceError, match=message):
            hf.import_peft(model, tmp_path)
        assert state(model, tokenizer) == before

    refused("adapter's folder", tiny("llama"))
    peft_trained("llama", peft.TrainableTokensConfig(token_indices=[4, WORDS]), tmp_path)
    refused("Add the tokens first", tiny("llama"))
    refused("no embedding or head", resized("gpt2"))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"token_indices": [4]}))
    refused("do not fit", resized("llama"))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    refused("no trainable tokens", resized("llama"))
    (tmp_path / "adapter_model.safetensors").write_bytes(b"short")
    refused("damaged", resized("llama"))


def test_an_adapter_for_one_owner_of_a_tied_table_is_refused(tokenizer, tmp_path):
    config = peft.TrainableTokensConfig(token_indices=[4], target_modules=["lm_head"])
    peft_trained("llama-untied", config, tmp_path)
    with pytest.raises(SliceError, match="tied"):
        hf.import_peft(tiny("llama"), tmp_path)


def test_rows_left_out_of_an_adapter_are_not_left_out_silently(tokenizer, file, tmp_path):
    model = peft.get_peft_model(tiny("qwen-padded"), peft.LoraConfig(target_modules=["q_proj"]))
    hf.add_tokens(model, tokenizer, TOKENS)
    model.state_dict()
    with pytest.warns(UserWarning, match="no part of a PEFT adapter"):
        model.save_pretrained(tmp_path)
    hf.save_tokens(model, tokenizer, file, "new")
    model.save_pretrained(tmp_path)
    train(model, PROBE)
    snn.freeze(model, "new")
    with pytest.warns(UserWarning, match="'new' is in no file"):
        model.save_pretrained(tmp_path)
    hf.load_tokens(model, tokenizer, file)
    model.save_pretrained(tmp_path)


def test_a_table_with_an_adapter_cannot_grow():
    config, tokenizer = peft.LoraConfig(target_modules=["embed_tokens"]), tiny_tokenizer()
    model = peft.get_peft_model(tiny("qwen-two-spare"), config)
    before = state(model, tokenizer)
    with pytest.raises(SliceError, match="before calling get_peft_model"):
        hf.add_tokens(model, tokenizer, TOKENS)
    assert state(model, tokenizer) == before
    ids = hf.add_tokens(model, tokenizer, TOKENS[:2])
    assert outputs(model, ids).shape == (2, WORDS + 2)
